"""Device memory, a stream and CUDA graphs, through the driver API."""

import ctypes
import gc
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from edge.runtime.errors import EdgeError, UnavailableError

FP8_CAPABILITY = (8, 9)
CAPTURE_LOCK = threading.RLock()
"""Held to capture a graph or to wait for a whole context, since such a wait voids a capture."""


@dataclass(frozen=True)
class DeviceArray:
    """A view of contiguous device memory."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: Any = None
    """Keeps memory that another library allocated alive."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        return replace(self, pointer=self.pointer + self.first(start).nbytes).first(stop - start)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.pointer, False), "shape": self.shape, "typestr": self.dtype.str}

    def first(self, rows: int) -> "DeviceArray":
        return replace(self, shape=(rows, *self.shape[1:]))


@cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as module

        (status,) = module.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise UnavailableError("no NVIDIA driver was found") from error
    if status:
        raise UnavailableError(f"no usable NVIDIA GPU was found ({status.name})")
    return module


def call(function: str, *arguments: Any) -> Any:
    """Calls the driver, and returns the result that follows the status, if there is one."""
    status, *results = getattr(driver(), function)(*arguments)
    if status:
        raise EdgeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def require_gpu(index: int) -> None:
    count = call("cuDeviceGetCount")
    if not 0 <= index < count:
        raise EdgeError(f"there is no GPU {index}; this machine has {count}")


@contextmanager
def _entered(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextmanager
def capturing() -> Iterator[None]:
    """Around a capture. The garbage collector could close a dropped pipeline, which would void it."""
    with CAPTURE_LOCK:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@dataclass(frozen=True)
class Graph:
    """A captured CUDA graph. Close it only when the stream has finished with it."""

    launch: Callable[[], None]
    resources: ExitStack
    """The graph itself, and the memory and objects that it runs on."""

    def close(self) -> None:
        with CAPTURE_LOCK:
            self.resources.close()


class Gpu:
    """One stream on a device's primary context, and all that was allocated for it.

    Call its methods inside `current()`, which leaves any context of the caller's as it was.
    """

    def __init__(self, index: int) -> None:
        require_gpu(index)
        device = call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            code = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return call("cuDeviceGetAttribute", code, device)

        self.name: str = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.integrated = bool(attribute("INTEGRATED"))
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.memory_gib: int = math.ceil(call("cuDeviceTotalMem", device) / 2**30)
        """Rounded up, since each driver keeps back a different amount."""
        self._device, self.context = device, call("cuDevicePrimaryCtxRetain", device)
        self._owned = ExitStack()
        with self.current():
            non_blocking = driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value
            self.stream = self._own(call("cuStreamCreate", non_blocking), "cuStreamDestroy")

    def current(self) -> Any:
        return _entered(self.context)

    def can_read(self, pointer: int) -> bool:
        """Memory of another context, such as PyCUDA's own, is out of this one's reach."""
        owner = call(
            "cuPointerGetAttribute", driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer
        )
        return int(owner) == int(self.context)

    def require_format(self, precision: str) -> None:
        if precision == "fp8" and self.capability < FP8_CAPABILITY:
            raise EdgeError(f"the bundle is FP8, which the {self.name} lacks; export it with --int8 instead")

    def zeros(self, shape: tuple[int, ...], dtype: Any, owner: ExitStack | None = None) -> DeviceArray:
        """It is freed with its `owner`, or else when this is closed."""
        array = DeviceArray(0, shape, np.dtype(dtype))
        pointer = self._own(call("cuMemAlloc", max(array.nbytes, 1)), "cuMemFree", owner)
        return self.fill(replace(array, pointer=int(pointer)))

    def fill(self, array: DeviceArray, byte: int = 0) -> DeviceArray:
        call("cuMemsetD8Async", array.pointer, byte, array.nbytes, self.stream)
        return array

    def pinned(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Zeros in host memory that the GPU can copy from without stopping the caller, or read in place."""
        size, flags = math.prod(shape) * np.dtype(dtype).itemsize, driver().CU_MEMHOSTALLOC_DEVICEMAP
        address = int(self._own(call("cuMemHostAlloc", size, flags), "cuMemFreeHost"))
        ctypes.memset(address, 0, size)
        return np.frombuffer(memoryview((ctypes.c_byte * size).from_address(address)), dtype).reshape(shape)

    def mapped(self, pinned: np.ndarray) -> DeviceArray:
        pointer = call("cuMemHostGetDevicePointer", pinned.ctypes.data, 0)
        return DeviceArray(int(pointer), pinned.shape, pinned.dtype)

    def copy(self, target: DeviceArray, source: DeviceArray | np.ndarray) -> None:
        if isinstance(source, DeviceArray):
            call("cuMemcpyDtoDAsync", target.pointer, source.pointer, source.nbytes, self.stream)
        else:
            call("cuMemcpyHtoDAsync", target.pointer, source.ctypes.data, source.nbytes, self.stream)

    def copy_lines(
        self, target: int, source: int, width: int, lines: int, target_pitch: int, source_pitch: int
    ) -> None:
        """Copies `lines` of `width` bytes within the device. The pitches are from each line to the next."""
        copy = driver().CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = driver().CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch = source, source_pitch
        copy.dstDevice, copy.dstPitch = target, target_pitch
        copy.WidthInBytes, copy.Height = width, lines
        call("cuMemcpy2DAsync", copy, self.stream)

    def upload(self, target: DeviceArray, source: np.ndarray) -> None:
        """Waits for the copy, so that `source` need not outlive the call."""
        source = np.ascontiguousarray(source)
        self.copy(target, source)
        self.synchronize()

    def download(self, source: DeviceArray) -> np.ndarray:
        array = np.empty(source.shape, source.dtype)
        call("cuMemcpyDtoHAsync", array.ctypes.data, source.pointer, source.nbytes, self.stream)
        self.synchronize()
        return array

    def event(self) -> Any:
        untimed = driver().CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return self._own(call("cuEventCreate", untimed), "cuEventDestroy")

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None], resources: ExitStack) -> Graph:
        """Records what `enqueue` puts on the stream. The graph takes over the `resources` that it runs on."""
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with capturing():
            call("cuStreamBeginCapture", self.stream, mode)
            try:
                enqueue()
            except BaseException:
                with suppress(EdgeError):  # It would only say that the capture is void, and hide the cause.
                    call("cuGraphDestroy", call("cuStreamEndCapture", self.stream))
                raise
            graph = self._own(call("cuStreamEndCapture", self.stream), "cuGraphDestroy", resources)
        executable = self._own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy", resources)
        return Graph(lambda: call("cuGraphLaunch", executable, self.stream), resources.pop_all())

    def drain(self) -> None:
        """Waits before memory is freed. After a fault on the GPU, there is still memory to free."""
        with suppress(EdgeError):
            self.synchronize()

    def close(self) -> None:
        with CAPTURE_LOCK, self.current():
            self.drain()
            self._owned.close()
        call("cuDevicePrimaryCtxRelease", self._device)

    def _own(self, handle: Any, release: str, owner: ExitStack | None = None) -> Any:
        (owner or self._owned).callback(getattr(driver(), release), handle)
        return handle


def foreign_layout(source: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], np.dtype]:
    """The address, shape, strides in bytes and type that a `__cuda_array_interface__` gives."""
    interface = source.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or (
        math.prod(shape[i + 1 :]) * dtype.itemsize for i in range(len(shape))
    )
    return int(interface["data"][0]), shape, tuple(strides), dtype


def download_foreign(source: Any) -> np.ndarray:
    """Copies any array with a `__cuda_array_interface__` to the host, once its writers have finished."""
    pointer, shape, strides, dtype = foreign_layout(source)
    if 0 in shape:
        return np.empty(shape, dtype)
    reach = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    before = -sum(step for step in reach if step < 0)
    span = np.empty(sum(map(abs, reach)) + dtype.itemsize, np.uint8)
    attribute = driver().CUpointer_attribute
    with ExitStack() as stack:
        context = call("cuPointerGetAttribute", attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer)
        if not int(context):  # Memory from a pool belongs to a device, not to a context.
            index = call("cuPointerGetAttribute", attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
            device = call("cuDeviceGet", index)
            context = call("cuDevicePrimaryCtxRetain", device)
            stack.callback(call, "cuDevicePrimaryCtxRelease", device)
        with CAPTURE_LOCK, _entered(context):
            call("cuCtxSynchronize")  # PyTorch and PyCUDA do not say which stream writes the array.
            call("cuMemcpyDtoH", span.ctypes.data, pointer - before, span.nbytes)
    return np.ndarray(shape, dtype, span, before, strides)

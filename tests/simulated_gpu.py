"""Stands in for a GPU, which is the one thing that the `tensorrt` backend's host code cannot run without.

Device memory is host memory and an engine is its graph in ONNX Runtime. Every driver call also goes through
the real bindings, which check its arguments, and every TensorRT name must exist on the real class.
"""

import ctypes
import itertools
import re
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import tensorrt_rtx
from cuda.bindings import driver as real

from edge.runtime import engines, gpu
from edge.runtime.backends import racing
from edge.runtime.backends import tensorrt as backend
from edge.runtime.backends.cpu import open_session
from edge.runtime.feeds import nvidia

_OUTSIDE_A_CONTEXT = ("cuDriver", "cuDevice", "cuCtxPush", "cuPointer")


def view(pointer, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_byte * size).from_address(int(pointer)), dtype).reshape(shape)


class Driver:
    def __init__(self):
        self.live, self.calls = {}, []
        self.recording, self.capability, self.integrated = None, (9, 0), False
        self._ids, self._thread = itertools.count(1), threading.local()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def function(*arguments):
            with suppress(RuntimeError):  # Raised after the arguments were accepted, for want of a driver.
                getattr(real, name)(*arguments)
            assert self.contexts or name.startswith(_OUTSIDE_A_CONTEXT), f"{name} with no context"
            self.calls.append(name)
            return real.CUresult.CUDA_SUCCESS, self._perform(name, *arguments)

        return function

    def enqueue(self, work):
        work() if self.recording is None else self.recording.append(work)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _perform(self, name, *arguments):
        match name, *arguments:
            case "cuDeviceGetCount", *_:
                return 1
            case "cuDeviceGet", index:
                return real.CUdevice(index)
            case "cuDeviceGetName", length, _:
                return b"Simulated GPU".ljust(length, b"\0")
            case "cuDeviceGetAttribute", attribute, _:
                values = zip(
                    ("MAJOR", "MINOR", "INTEGRATED"), (*self.capability, self.integrated), strict=True
                )
                return dict(values).get(attribute.name.rpartition("_")[2], 0)
            case "cuDriverGetVersion", *_:
                return 13000
            case "cuMemHostGetDevicePointer", address, _:
                return real.CUdeviceptr(address)
            case (("cuDevicePrimaryCtxRetain" | "cuPointerGetAttribute"), *_):
                return real.CUcontext(1)
            case "cuCtxPushCurrent", context:
                self.contexts.append(context)
            case "cuCtxPopCurrent", *_:
                return self.contexts.pop()
            case (("cuMemAlloc" | "cuMemHostAlloc"), size, *_):
                memory = np.full(size, 0x7F, np.uint8)
                self.live[memory.ctypes.data] = memory
                return real.CUdeviceptr(memory.ctypes.data) if name == "cuMemAlloc" else memory.ctypes.data
            case "cuMemsetD8Async", pointer, value, size, _:
                ctypes.memset(int(pointer), value, size)
            case "cuMemcpy2DAsync", copy, _:
                for line in range(copy.Height):
                    target = int(copy.dstDevice) + line * copy.dstPitch + copy.dstXInBytes
                    source = int(copy.srcDevice) + line * copy.srcPitch
                    self.enqueue(partial(ctypes.memmove, target, source, copy.WidthInBytes))
            case _, target, source, size, *_ if name.startswith("cuMemcpy"):
                self.enqueue(partial(ctypes.memmove, int(target), int(source), size))
            case "cuStreamCreate", _:
                return self._handle(real.CUstream)
            case "cuEventCreate", _:
                return self._handle(real.CUevent)
            case "cuStreamBeginCapture", *_:
                self.recording = []
            case "cuStreamEndCapture", _:
                work, self.recording = self.recording, None
                return self._handle(real.CUgraph, work)
            case "cuGraphInstantiate", graph, _:
                return self._handle(real.CUgraphExec, self.live[int(graph)])
            case "cuGraphLaunch", graph, _:
                for work in self.live[int(graph)]:
                    work()
            case _, handle if "Free" in name or "Destroy" in name:
                del self.live[int(handle)]

    def _handle(self, kind, content=None):
        self.live[number := next(self._ids)] = content
        return kind(number)


class _Like:
    """Refuses any public name that the real class lacks."""

    def __init_subclass__(cls, real):
        assert all(hasattr(real, name) for name in vars(cls) if not name.startswith("_"))


def install(monkeypatch, library):
    """`library` is the C++ kernels, compiled for the CPU."""
    driver = Driver()

    class Kernels:
        def __getattr__(self, name):
            return lambda *inputs, **options: driver.enqueue(
                partial(getattr(library, name), *inputs, **options)
            )

    class Context(_Like, real=tensorrt_rtx.IExecutionContext):
        def __init__(self, session):
            self._session, self._shapes, self._addresses = session, {}, {}

        def set_optimization_profile_async(self, index, stream):
            self._profile = index
            return True

        def set_input_shape(self, name, shape):
            self._shapes[name] = shape
            return self._profile > 0 or shape[0] == 1

        def set_tensor_address(self, name, pointer):
            self._addresses[name] = pointer
            return True

        def set_device_memory(self, pointer, size):
            assert driver.live[pointer].nbytes >= size

        def execute_async_v3(self, stream):
            driver.enqueue(self._execute)
            return True

        def _execute(self):
            types = {
                i.name: re.sub("float$", "float32", i.type[len("tensor(") : -1])
                for i in self._session.get_inputs()
            }
            inputs = {name: view(self._addresses[name], self._shapes[name], types[name]) for name in types}
            for output, value in zip(
                self._session.get_outputs(), self._session.run(None, inputs), strict=True
            ):
                view(self._addresses[output.name], value.shape, value.dtype)[:] = value

    class Config(_Like, real=tensorrt_rtx.IRuntimeConfig):
        __slots__ = ("dynamic_shapes_kernel_specialization_strategy",)

        def set_execution_context_allocation_strategy(self, strategy):
            assert strategy.name == "USER_MANAGED"

    class Engine(_Like, real=tensorrt_rtx.ICudaEngine):
        device_memory_size_v2 = 1024

        def __init__(self, plan):
            self._session = open_session(plan, as_written=True)

        def create_runtime_config(self):
            return Config()

        def create_execution_context(self, config):
            return Context(self._session)

    class Runtime(_Like, real=tensorrt_rtx.Runtime):
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            return Engine(plan)

    monkeypatch.setattr(gpu, "driver", lambda: driver)
    monkeypatch.setattr(tensorrt_rtx, "Runtime", Runtime)
    for module in (engines, backend):
        monkeypatch.setattr(module, "tensorrt", lambda: tensorrt_rtx)
    monkeypatch.setattr(engines.EngineCache, "plan", lambda self, spec, limits: self._bundle.read(spec.file))
    for module in (backend, racing, nvidia):
        monkeypatch.setattr(module, "load_library", Kernels)
    return driver

"""Stands in for the CUDA driver, which the GPU backends' host code cannot run without, and is as strict.

Device memory is host memory. Work on a stream runs as late as it may: only when something waits for it.
Every call also goes through the real bindings, which check its arguments. simulated_tensorrt.py runs on this.
"""

import ctypes
import itertools
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cuda.bindings import driver as real

from edge.runtime import gpu
from edge.runtime.backends import graph_choice
from edge.runtime.backends import tensorrt as backend
from edge.runtime.feeds import nvidia
from tests import simulated_tensorrt

PRIMARY, ALIGNMENT = 1, 256
_OUTSIDE_A_CONTEXT = ("cuDriver", "cuDevice", "cuCtxPush", "cuPointer")
_VOID_A_CAPTURE = ("Alloc", "Free", "Synchronize", "cuGraphLaunch")


class Refusal(Exception):
    """The driver returns this status."""

    def __init__(self, name):
        self.status = getattr(real.CUresult, f"CUDA_ERROR_{name}")


@dataclass
class Stream:
    context: int
    queue: deque = field(default_factory=deque)
    submitted: int = 0
    recording: list | None = None
    capturer: int | None = None
    voided: bool = False

    def run(self, until=None):
        """The first `until` pieces of work that it was ever given, or all."""
        while self.queue and (until is None or self.submitted - len(self.queue) < until):
            self.queue.popleft()()


@dataclass
class Event:
    stream: Stream | None = None
    position: int = 0


class Driver:
    """`live` has all that was made and not yet freed, and `calls` the name of each call."""

    def __init__(self):
        self.live, self.calls = {}, []
        self.capability, self.integrated, self.multiprocessors, self.memory = (9, 0), False, 132, 80 << 30
        self.tensorrt = None
        self._streams, self._freed, self._foreign, self._retained = [], [], [], []
        self._ids, self._thread, self._lock = itertools.count(2), threading.local(), threading.RLock()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def function(*arguments):
            with suppress(RuntimeError):  # Raised after the arguments were accepted, for want of a driver.
                getattr(real, name)(*arguments)
            assert self.contexts or name.startswith(_OUTSIDE_A_CONTEXT), f"{name} with no context"
            self.calls.append(name)
            try:
                with self._lock:
                    if name == "cuMemcpyDtoH" or any(part in name for part in _VOID_A_CAPTURE):
                        self.forbid_in_capture(any_thread=name == "cuCtxSynchronize")
                    return real.CUresult.CUDA_SUCCESS, self._perform(name, *arguments)
            except Refusal as refusal:
                return refusal.status, None

        return function

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    @property
    def allocated(self):
        return sum(block.nbytes for block in self.live.values() if isinstance(block, np.ndarray))

    def count(self, kind):
        return sum(isinstance(thing, kind) for thing in self.live.values())

    def stream(self, handle):
        stream = self.live[int(handle)]
        assert self.contexts[-1:] == [stream.context], "the stream's context is not current"
        return stream

    def enqueue(self, handle, work):
        with self._lock:
            stream = self.stream(handle)
            (stream.queue if stream.recording is None else stream.recording).append(work)
            stream.submitted += stream.recording is None

    def forbid_in_capture(self, any_thread=False):
        for stream in self._streams:
            if stream.recording is not None and (any_thread or stream.capturer == threading.get_ident()):
                stream.voided = True
                raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def view(self, pointer, shape, dtype):
        """Of memory that is allocated now."""
        start, size = int(pointer), int(np.prod(shape)) * np.dtype(dtype).itemsize
        for address, block in self.live.items():
            if isinstance(block, np.ndarray) and address <= start and start + size <= address + block.nbytes:
                return block[start - address :][:size].view(dtype).reshape(shape)
        raise AssertionError(f"{size} bytes at {start:#x} are not within one live allocation")

    @contextmanager
    def foreign_context(self):
        """As PyCUDA makes one: it is not the primary one, and stays current."""
        self.contexts.append(context := next(self._ids))
        yield context
        assert self.contexts.pop() == context

    def foreign_array(self, array):
        """An array of the current context, or the primary one, that a stream has yet to write."""
        stream = Stream(self.contexts[-1] if self.contexts else PRIMARY, submitted=1)
        memory = np.zeros_like(array, order="C")
        stream.queue.append(partial(np.copyto, memory, array))
        self._streams.append(stream)
        self._foreign.append((memory, stream.context))
        return type("ForeignArray", (), {"__cuda_array_interface__": memory.__array_interface__})()

    def _perform(self, name, *arguments):
        if name.startswith(_OUTSIDE_A_CONTEXT) or name.startswith("cuCtx"):
            return self._device_call(name, *arguments)
        if name.startswith(("cuMemcpy", "cuMemset")):
            return self._copy(name, *arguments)
        match name, *arguments:
            case (("cuMemAlloc" | "cuMemHostAlloc"), size, *_):
                return self._allocate(size, real.CUdeviceptr if name == "cuMemAlloc" else int)
            case "cuMemHostGetDevicePointer", address, _:
                return real.CUdeviceptr(address)
            case "cuStreamCreate", _:
                self._streams.append(Stream(self.contexts[-1]))
                return self._handle(real.CUstream, self._streams[-1])
            case "cuStreamSynchronize", stream:
                self.stream(stream).run()
            case "cuEventCreate", _:
                return self._handle(real.CUevent, Event())
            case "cuEventRecord", event, stream:
                self.live[int(event)] = Event(self.stream(stream), self.stream(stream).submitted)
            case "cuEventSynchronize", event:
                if (event := self.live[int(event)]).stream:
                    event.stream.run(event.position)
            case "cuStreamBeginCapture", stream, _:
                if (stream := self.stream(stream)).recording is not None:
                    raise Refusal("ILLEGAL_STATE")
                stream.recording, stream.capturer, stream.voided = [], threading.get_ident(), False
            case "cuStreamEndCapture", stream:
                stream = self.stream(stream)
                work, stream.recording = stream.recording, None
                if stream.voided:
                    raise Refusal("STREAM_CAPTURE_INVALIDATED")
                return self._handle(real.CUgraph, work)
            case "cuGraphInstantiate", graph, _:
                return self._handle(real.CUgraphExec, tuple(self.live[int(graph)]))
            case "cuGraphLaunch", graph, stream:
                for work in self.live[int(graph)]:
                    self.enqueue(stream, work)
            case _, handle if "Free" in name or "Destroy" in name:
                self._freed.append(thing := self.live.pop(int(handle)))  # So its address is not given again.
                assert not (isinstance(thing, Stream) and thing.queue), "a stream went with work to do"
            case _:
                raise NotImplementedError(name)

    def _device_call(self, name, *arguments):
        match name, *arguments:
            case "cuDeviceGetCount", *_:
                return 1
            case "cuDeviceGet", index:
                return real.CUdevice(index)
            case "cuDeviceGetName", length, _:
                return b"Simulated GPU".ljust(length, b"\0")
            case "cuDeviceTotalMem", _:
                return self.memory
            case "cuDeviceGetAttribute", attribute, _:
                known = dict(zip(("MAJOR", "MINOR"), self.capability, strict=True))
                known |= {"INTEGRATED": self.integrated, "COUNT": self.multiprocessors}
                return known.get(attribute.name.rpartition("_")[2], 0)
            case "cuDriverGetVersion", *_:
                return 13000
            case "cuDevicePrimaryCtxRetain", _:
                self._retained.append(self._handle(int, "a reference to the primary context"))
                return real.CUcontext(PRIMARY)
            case "cuDevicePrimaryCtxRelease", _:
                del self.live[self._retained.pop()]
            case "cuPointerGetAttribute", _, pointer:
                owners = (
                    c for memory, c in self._foreign if 0 <= pointer - memory.ctypes.data < memory.nbytes
                )
                return real.CUcontext(next(owners, PRIMARY))
            case "cuCtxPushCurrent", context:
                self.contexts.append(int(context))
            case "cuCtxPopCurrent", *_:
                return real.CUcontext(self.contexts.pop())
            case "cuCtxSynchronize", *_:
                for stream in self._streams:
                    if stream.context == self.contexts[-1]:
                        stream.run()
            case _:
                raise NotImplementedError(name)

    def _copy(self, name, *arguments):
        """Host memory is read and written late too, as it is where the GPU can reach pageable memory."""

        def move(target, source, size, device_sides):
            for pointer in device_sides:
                self.view(pointer, size, np.uint8)
            ctypes.memmove(int(target), int(source), size)

        match name, *arguments:
            case "cuMemcpyDtoH", target, source, size:
                move(target, source, size, [])
            case "cuMemsetD8Async", pointer, value, size, stream:
                self.enqueue(stream, lambda: self.view(pointer, size, np.uint8).fill(value))
            case "cuMemcpy2DAsync", copy, stream:
                if copy.dstXInBytes + copy.WidthInBytes > copy.dstPitch or copy.WidthInBytes > copy.srcPitch:
                    raise Refusal("INVALID_VALUE")
                for line in range(copy.Height):
                    target = int(copy.dstDevice) + line * copy.dstPitch + copy.dstXInBytes
                    source = int(copy.srcDevice) + line * copy.srcPitch
                    self.enqueue(stream, partial(move, target, source, copy.WidthInBytes, [target, source]))
            case _, target, source, size, stream:
                sides = {"HtoD": [target], "DtoH": [source], "DtoD": [target, source]}[name[8:12]]
                self.enqueue(stream, partial(move, target, source, size, sides))

    def _allocate(self, size, kind):
        if not size:
            raise Refusal("INVALID_VALUE")
        if self.allocated + size > self.memory:
            raise Refusal("OUT_OF_MEMORY")
        spare = np.full(size + ALIGNMENT, 0x7F, np.uint8)
        block = spare[-spare.ctypes.data % ALIGNMENT :][:size]
        self.live[block.ctypes.data] = block
        return kind(block.ctypes.data)

    def _handle(self, kind, content):
        self.live[number := next(self._ids)] = content
        return kind(number)


def install(monkeypatch, library, folder):
    """`library` is the C++ kernels, compiled for the CPU. The engines go to `folder`, not to the bundle."""
    driver = Driver()

    class Kernels:
        def __getattr__(self, name):
            def launch(*inputs, **options):
                stream = options["stream"] if "stream" in options else inputs[-1]
                driver.enqueue(stream, partial(getattr(library, name), *inputs, **options))

            return launch

    monkeypatch.setattr(gpu, "driver", lambda: driver)
    for module in (backend, graph_choice, nvidia):
        monkeypatch.setattr(module, "load_library", Kernels)
    for count in ("_ROUNDS", "_LAUNCHES"):  # Its times mean nothing, and emulated kernels are slow.
        monkeypatch.setattr(graph_choice, count, 1)
    driver.tensorrt = simulated_tensorrt.install(monkeypatch, driver, folder)
    return driver

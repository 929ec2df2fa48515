"""What the GPU backends share: fixed buffers, batches padded to a few sizes, and a CUDA graph for each."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from edge.runtime.backends.contract import Backend, Options, Tensor
from edge.runtime.backends.racing import Race, Replay, race, why_no_kernels
from edge.runtime.bundle import Bundle, StageSpec, TensorSpec
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.gpu import CAPTURE_LOCK, DeviceArray, Gpu, call
from edge.runtime.tracing import span

log = logging.getLogger(__name__)

Buffers = dict[str, DeviceArray]


def default_batch_size(gpu: Gpu | None, bundle: Bundle) -> int:
    """Smaller on a Jetson, where the GPU shares the board's memory, and for many or large frames."""
    (rows, frames), inputs = (16, 32) if gpu and gpu.integrated else (128, 512), bundle.manifest.preprocessing
    tiles = math.ceil(inputs.image_size / 256) ** 2
    return min(rows, max(frames // inputs.images // tiles, 1))


class Extent(NamedTuple):
    """The padded sizes that one graph is captured for."""

    rows: int
    shared_rows: int
    lengths: tuple[tuple[str, int], ...]


@dataclass
class _Slot:
    """One stage's memory and graphs."""

    inputs: Buffers
    outputs: Buffers
    copied: Any
    """An event that follows the last read of `staging`."""
    staging: dict[str, np.ndarray] = field(default_factory=dict)
    mapped: bool = False
    """Whether the inputs are `staging` itself, which the GPU reads in place."""
    graphs: dict[Extent, Replay] = field(default_factory=dict)
    carries: dict[tuple[int, int], Replay] = field(default_factory=dict)
    """By size and step, the copies from outputs to inputs that `repeat` makes."""


class GraphBackend(Backend):
    variant = "gpu"

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self.stages = bundle.variant(self.variant).stages
        self.device = options.device
        self.gpu = Gpu(options.device)
        self._slots: dict[str, _Slot] = {}
        self.races: list[Race] = []
        """What timing each stage with and without the C++ kernels showed."""
        self.replay_log: list[tuple[str, Extent]] | None = None
        """While it is a list, each `replay` adds its arguments."""
        self.why_no_kernels = why_no_kernels(options)
        try:
            self.gpu.require_format(bundle.variant(self.variant).precision)
            with self.gpu.current():
                self.batch_size = self._load(bundle, options)
                for name, stage in self.stages.items():
                    self._slots[name] = self._slot(stage, mapped=self.gpu.integrated and name == "encode")
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _load(self, bundle: Bundle, options: Options) -> int:
        """Puts the stages on the GPU, and returns the batch size."""

    @abstractmethod
    def _record(self, stage: str, inputs: Buffers, outputs: Buffers, kernels: bool) -> Replay:
        """Captures a stage that reads and writes these buffers, with or without the C++ kernels."""

    @abstractmethod
    def _unload(self) -> None:
        """Drops what `_load` and `_record` made, even if they stopped midway."""

    def run(self, stage: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        slot = self._slots[stage]
        with self.gpu.current():
            with span("transfer"):
                extent = self._fill(stage, {name: inputs[name] for name in slot.inputs})
            self.replay(stage, extent)
            if slot.mapped:
                call("cuEventRecord", slot.copied, self.gpu.stream)
        return self._outputs(stage, extent._replace(rows=len(inputs[next(iter(slot.inputs))])))

    def repeat(self, stage: str, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Each run is two graph launches, with no copy to or from the host."""
        slot, rows = self._slots[stage], len(next(iter(inputs.values())))
        with self.gpu.current():
            with span("transfer"):
                extent = self._fill(stage, inputs)
            for name in slot.inputs.keys() - inputs.keys():
                self.gpu.clear(slot.inputs[name].first(extent.rows))
            self.replay(stage, extent)
        outputs = self._outputs(stage, extent._replace(rows=rows))
        for step in count():
            yield outputs
            with self.gpu.current():
                if (key := (extent.rows, step)) not in slot.carries:
                    with CAPTURE_LOCK:
                        slot.carries[key] = self.gpu.capture(partial(self._carry, slot, *key))
                slot.carries[key]()
                self.replay(stage, extent)

    def replay(self, stage: str, extent: Extent) -> None:
        """Runs a stage on the start of its buffers, as they are."""
        slot = self._slots[stage]
        if extent not in slot.graphs:
            inputs, outputs = self._inputs(stage, extent), self._outputs(stage, extent)
            with CAPTURE_LOCK:
                slot.graphs[extent] = self._faster_form(stage, inputs, outputs)
        if self.replay_log is not None:
            self.replay_log.append((stage, extent))
        with span(stage):
            slot.graphs[extent]()

    def upload(self, array: np.ndarray) -> Tensor:
        with self.gpu.current():
            copy, array = self.gpu.zeros(array.shape, array.dtype), np.ascontiguousarray(array)
            self.gpu.copy(copy, array)
            self.gpu.synchronize()
        return copy

    def fetch(self, tensor: Tensor) -> np.ndarray:
        return self.fetch_all({"": tensor})[""]

    def fetch_all(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        with self.gpu.current(), span("fetch"):
            return {name: self.gpu.download(tensor) for name, tensor in tensors.items()}

    def close(self) -> None:
        with CAPTURE_LOCK, self.gpu.current():
            with suppress(EdgeError):  # After a fault on the GPU, there is still memory to free.
                self.gpu.synchronize()
            self._slots.clear()
            self._unload()
        self.gpu.close()

    def _fill(self, stage: str, inputs: Mapping[str, Tensor]) -> Extent:
        """Copies inputs into the stage's buffers. Returns the padded sizes that hold them."""
        slot, spec, rows = self._slots[stage], self.stages[stage], max(map(len, inputs.values()))
        counts = rows, len(inputs[spec.shared]) if spec.shared else rows
        size, shared = (min(1 << (count - 1).bit_length(), self.batch_size) for count in counts)
        extent = Extent(size, shared, tuple(sorted(spec.lengths(inputs).items())))
        views = self._inputs(stage, extent)
        call("cuEventSynchronize", slot.copied)
        for name, value in inputs.items():
            buffer, view = slot.inputs[name], views[name]
            fits = len(value) <= len(view) and view.shape[1:] <= buffer.shape[1:]
            if not fits or (value.shape[1:], value.dtype) != (view.shape[1:], view.dtype):
                raise EdgeError(
                    f"{stage} takes {name} as {buffer.dtype} up to {buffer.shape}, "
                    f"not {value.dtype} {value.shape}"
                )
            if isinstance(value, np.ndarray):
                value = self._stage(slot, name, value, view.shape)
            if not (slot.mapped and isinstance(value, np.ndarray)):
                self.gpu.copy(view, value)
        call("cuEventRecord", slot.copied, self.gpu.stream)
        return extent

    def _inputs(self, stage: str, extent: Extent) -> Buffers:
        spec = self.stages[stage]
        return _views(self._slots[stage].inputs, spec.inputs, extent, spec.shared)

    def _outputs(self, stage: str, extent: Extent) -> Buffers:
        return _views(self._slots[stage].outputs, self.stages[stage].outputs, extent, "")

    def _carry(self, slot: _Slot, size: int, step: int) -> None:
        for name, buffer in slot.outputs.items():
            kind, _, target = name.partition("_")
            if kind == "next":
                self.gpu.copy(slot.inputs[target], buffer.first(size))
            elif kind == "new":
                self.gpu.copy_slots(slot.inputs[target], buffer.first(size), step)

    def _faster_form(self, stage: str, inputs: Buffers, outputs: Buffers) -> Replay:
        plain, spec = self._record(stage, inputs, outputs, kernels=False), self.stages[stage]
        if not spec.cut or self.why_no_kernels:
            return plain
        try:
            fused = self._record(stage, inputs, outputs, kernels=True)
            times = race(self.gpu, plain, fused, outputs, spec.tolerance)
        except Exception as error:  # Whatever went wrong, the plain form is already there.
            self.why_no_kernels = one_line(error)
            log.warning("not using the C++ kernels: %s", self.why_no_kernels)
            return plain
        self.races.append(result := Race(stage, len(next(iter(outputs.values()))), *times))
        return fused if result.kernels_us < result.plain_us else plain

    def _slot(self, stage: StageSpec, mapped: bool) -> _Slot:
        """A Jetson's GPU does not cache mapped memory, so that suits only the pixels, which it reads once."""
        slot = _Slot({}, {}, self.gpu.event(), mapped=mapped)
        for name, spec in stage.inputs.items():
            if mapped:
                slot.staging[name] = self.gpu.pinned((self.batch_size, *spec.shape), spec.dtype)
                slot.inputs[name] = self.gpu.mapped(slot.staging[name])
            else:
                slot.inputs[name] = self.gpu.zeros((self.batch_size, *spec.shape), spec.dtype)
        slot.outputs = {
            n: self.gpu.zeros((self.batch_size, *s.shape), s.dtype) for n, s in stage.outputs.items()
        }
        return slot

    def _stage(self, slot: _Slot, name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Copies a host array to pinned memory, with zeros for padding: a stale index may be out of range."""
        if name not in slot.staging:
            slot.staging[name] = self.gpu.pinned(slot.inputs[name].shape, value.dtype)
        staged = slot.staging[name].reshape(-1)[: math.prod(shape)].reshape(shape)
        staged[: len(value)], staged[len(value) :] = value, 0
        return staged


def _views(buffers: Buffers, specs: Mapping[str, TensorSpec], extent: Extent, shared: str) -> Buffers:
    lengths = dict(extent.lengths)
    return {
        name: DeviceArray(
            buffer.pointer,
            (extent.shared_rows if name == shared else extent.rows, *specs[name].shape_at(lengths)),
            buffer.dtype,
        )
        for name, buffer in buffers.items()
    }

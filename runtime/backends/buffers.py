"""A stage's fixed device memory, which its graphs of every size read and write."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.backends.device_memory import side_by_side, total_bytes
from edge.runtime.bundle import StageSpec, TensorSpec
from edge.runtime.errors import EdgeError
from edge.runtime.gpu import DeviceArray, Gpu, call

Buffers = dict[str, DeviceArray]


class Extent(NamedTuple):
    """The padded sizes that one graph is captured for."""

    rows: int
    shared_rows: int
    lengths: tuple[tuple[str, int], ...]


class StageBuffers:
    """If `mapped`, the inputs are pinned host memory, which the GPU reads in place."""

    def __init__(self, gpu: Gpu, name: str, spec: StageSpec, batch_size: int, mapped: bool) -> None:
        self._gpu, self._name, self._spec, self._batch_size = gpu, name, spec, batch_size
        self._mapped = mapped
        self._staging: dict[str, np.ndarray] = {}
        self._staging_read = gpu.event()
        if mapped:
            self._staging = {
                key: gpu.pinned((batch_size, *t.shape), t.dtype) for key, t in spec.inputs.items()
            }
            self._inputs = {key: gpu.mapped(pinned) for key, pinned in self._staging.items()}
        else:
            self._inputs = self._allocate(spec.inputs)
        self._outputs = self._allocate(spec.outputs)

    def extent(self, rows: int, shared_rows: int, lengths: Mapping[str, int]) -> Extent:
        """The padded sizes that hold these."""
        counts = rows, shared_rows if self._spec.shared else rows
        size, shared = (min(1 << (count - 1).bit_length(), self._batch_size) for count in counts)
        return Extent(size, shared, tuple((name, lengths[name]) for name in sorted(self._spec.max_lengths)))

    def inputs(self, extent: Extent) -> Buffers:
        return _views(self._inputs, self._spec.inputs, extent, self._spec.shared)

    def outputs(self, extent: Extent) -> Buffers:
        return _views(self._outputs, self._spec.outputs, extent, "")

    def fill(self, inputs: Mapping[str, Tensor]) -> Extent:
        """Copies inputs in, and returns the padded sizes that hold them.

        The padding is zeros too, since an index left there by an earlier call may be out of range.
        """
        rows = max(map(len, inputs.values()))
        extent = self.extent(rows, len(inputs.get(self._spec.shared, ())), self._spec.lengths(inputs))
        call("cuEventSynchronize", self._staging_read)
        for name, view in self.inputs(extent).items():
            self._require_fit(name, value := inputs[name], view)
            if isinstance(value, np.ndarray):
                staged = self._stage(name, value, view.shape)
                if not self._mapped:
                    self._gpu.copy(view, staged)
            else:
                self._gpu.copy(view, value)
                if len(value) < len(view):
                    self._gpu.fill(view[len(value) :])
        call("cuEventRecord", self._staging_read, self._gpu.stream)
        return extent

    def mark_launched(self) -> None:
        """Mapped inputs are in use until the graph that was just launched has run."""
        if self._mapped:
            call("cuEventRecord", self._staging_read, self._gpu.stream)

    def _allocate(self, specs: Mapping[str, TensorSpec]) -> Buffers:
        shapes = {
            n: DeviceArray(0, (self._batch_size, *t.shape), np.dtype(t.dtype)) for n, t in specs.items()
        }
        return side_by_side(shapes, self._gpu.zeros((total_bytes(shapes),), np.uint8).pointer)

    def _require_fit(self, name: str, value: Tensor, view: DeviceArray) -> None:
        buffer = self._inputs[name]
        fits = len(value) <= len(view) and view.shape[1:] <= buffer.shape[1:]
        if not fits or (value.shape[1:], value.dtype) != (view.shape[1:], view.dtype):
            raise EdgeError(
                f"{self._name} takes {name} as {buffer.dtype} up to {buffer.shape}, "
                f"not {value.dtype} {value.shape}"
            )

    def _stage(self, name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Copies a host array to pinned memory, and pads it."""
        if name not in self._staging:
            self._staging[name] = self._gpu.pinned(self._inputs[name].shape, value.dtype)
        staged = self._staging[name].reshape(-1)[: math.prod(shape)].reshape(shape)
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

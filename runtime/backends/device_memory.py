"""Groups of device arrays: allocating them side by side, and copying parts of them in few calls."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from edge.runtime.backends.contract import Index
from edge.runtime.gpu import DeviceArray, Gpu

_ALIGNMENT = 256
_STAGING_BYTES = 1 << 20
_MAX_PITCH = (1 << 31) - 1


def side_by_side(
    shapes: Mapping[str, DeviceArray], pointer: int, owner: object = None
) -> dict[str, DeviceArray]:
    """Arrays like these, from `pointer` on. Those of one size, as in a KV cache, are evenly spaced."""
    arrays = {}
    for name, like in shapes.items():
        arrays[name] = DeviceArray(pointer, like.shape, like.dtype, owner)
        pointer += _padded(like.nbytes)
    return arrays


def total_bytes(shapes: Mapping[str, DeviceArray]) -> int:
    return sum(_padded(like.nbytes) for like in shapes.values())


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Lease:
    """The arrays in one block refer to this. When the last goes, the block can be used again."""


class MemoryPool:
    """For one stream. Blocks are reused and not freed, since freeing waits for the whole GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._free: dict[int, list[int]] = defaultdict(list)

    def like(self, arrays: Mapping[str, DeviceArray]) -> dict[str, DeviceArray]:
        size = 1 << (total_bytes(arrays) - 1).bit_length()
        free, lease = self._free[size], _Lease()
        pointer = free.pop() if free else self._gpu.zeros((size,), np.uint8).pointer
        weakref.finalize(lease, free.append, pointer)
        return side_by_side(arrays, pointer, lease)


class _Layout(NamedTuple):
    """A `DeviceArray` that keeps no memory alive."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _Axis(NamedTuple):
    length: int
    target_stride: int
    source_stride: int


class Copier:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._used = gpu, 0
        self._staging = gpu.pinned((_STAGING_BYTES,), np.uint8)

    def copy(
        self, targets: Sequence[DeviceArray], to: Index, sources: Sequence[DeviceArray], of: Index
    ) -> None:
        """`target[to] = source[of]` for each pair."""
        for first, group in _evenly_spaced(_layouts(targets), _layouts(sources)):
            target, source = targets[first], sources[first]
            target_start, shape, target_strides = _select(target, to)
            source_start, source_shape, source_strides = _select(source, of)
            if (shape, target.dtype) != (source_shape, source.dtype):
                raise ValueError(f"cannot copy {source.dtype} {source_shape} to {target.dtype} {shape}")
            axes = [group, *map(_Axis, shape, target_strides, source_strides)]
            self._copy_strided(target_start, source_start, axes, target.dtype.itemsize)

    def upload(self, target: DeviceArray, source: np.ndarray) -> None:
        """A small array goes through pinned memory, so that nothing waits for it."""
        if source.nbytes > _STAGING_BYTES:
            return self._gpu.upload(target, source)
        if self._used + source.nbytes > _STAGING_BYTES:
            self._gpu.synchronize()
            self._used = 0
        staged = self._staging[self._used :][: source.nbytes].view(target.dtype).reshape(target.shape)
        staged[:] = source
        self._used += _padded(source.nbytes)
        self._gpu.copy(target, staged)

    def _copy_strided(self, target: int, source: int, axes: Sequence[_Axis], width: int) -> None:
        """The driver copies lines at a fixed pitch, so one call covers the longest axis."""
        if not all(axis.length for axis in axes):
            return
        outer: list[_Axis] = []
        for axis in reversed([axis for axis in axes if axis.length > 1]):
            if not outer and axis[1:] == (width, width):
                width *= axis.length
            elif outer and axis[1:] == tuple(outer[-1].length * stride for stride in outer[-1][1:]):
                outer[-1] = outer[-1]._replace(length=outer[-1].length * axis.length)
            else:
                outer.append(axis)
        lines, *loops = sorted(outer, reverse=True) or [_Axis(1, width, width)]
        for indices in product(*(range(axis.length) for axis in loops)):
            to = target + sum(i * axis.target_stride for i, axis in zip(indices, loops, strict=True))
            of = source + sum(i * axis.source_stride for i, axis in zip(indices, loops, strict=True))
            self._gpu.copy_lines(to, of, width, *lines)


@lru_cache(maxsize=256)
def _evenly_spaced(targets: tuple[_Layout, ...], sources: tuple[_Layout, ...]) -> list[tuple[int, _Axis]]:
    """Each run of like pairs that lie at fixed distances, as its first pair's place and one more axis.

    A step asks this of the same arrays again and again.
    """
    pairs, runs, start = list(zip(targets, sources, strict=True)), [], 0

    def distances(index: int) -> tuple[int, ...] | None:
        both = list(zip(pairs[index], pairs[index + 1], strict=True))
        alike = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in both)
        apart = all(DeviceArray(*a).nbytes <= b.pointer - a.pointer <= _MAX_PITCH for a, b in both)
        return tuple(b.pointer - a.pointer for a, b in both) if alike and apart else None

    gaps = [*map(distances, range(len(pairs) - 1)), None]
    while start < len(pairs):
        gap, count = gaps[start], 1
        while gap and gaps[start + count - 1] == gap:
            count += 1
        runs.append((start, _Axis(count, *gap or (0, 0))))
        start += count
    return runs


def _layouts(arrays: Sequence[DeviceArray]) -> tuple[_Layout, ...]:
    return tuple(_Layout(array.pointer, array.shape, array.dtype) for array in arrays)


def _select(array: DeviceArray, index: Index) -> tuple[int, tuple[int, ...], list[int]]:
    """The address, shape and strides of `array[index]`."""
    strides = [math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize for axis in range(len(array.shape))]
    parts = [range(length)[part] for length, part in zip(array.shape, index, strict=False)]
    start = array.pointer + sum(part.start * stride for part, stride in zip(parts, strides, strict=False))
    return start, (*map(len, parts), *array.shape[len(parts) :]), strides

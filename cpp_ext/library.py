"""Loads the kernels and calls them on raw device memory. It needs no torch."""

import ctypes
import logging
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_float, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from edge.cpp_ext.build import KernelError, cached_library, compile_library, find_nvcc, library_name

log = logging.getLogger(__name__)

TYPES = ("float16", "bfloat16", "float32")
MAX_WIDTH, MAX_REGIONS = 1024, 16
_FILTERS = ("bilinear", "bicubic", "lanczos")
SCALES = (2, 3, 4)
SLOTS = sum(SCALES)
_ELF_HEADER = struct.Struct("<4s36xQ10xHH2x")

Shape = Sequence[int]


class View(NamedTuple):
    """A tensor in device memory. Strides count elements."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def dense(cls, pointer: int, shape: tuple[int, ...], dtype: str) -> "View":
        return cls(pointer, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


def attention_shape(query: Shape, key: Shape, value: Shape, mask: Shape | None) -> tuple[int, ...]:
    """The result's shape. Raises ValueError unless the operands' shapes fit together."""
    fit = len(query) == len(key) == len(value) == 4
    if not (fit and (*query[:2], query[3]) == (*key[:2], key[3]) and (*key[:3],) == (*value[:3],)):
        raise ValueError(
            "query, key and value must be (B, H, Q, D), (B, H, N, D) and (B, H, N, E), "
            f"not {tuple(query)}, {tuple(key)} and {tuple(value)}"
        )
    if key[2] < 1 or not (1 <= key[3] <= MAX_WIDTH and 1 <= value[3] <= MAX_WIDTH):
        raise ValueError(
            f"attention needs a key, and widths from 1 to {MAX_WIDTH}; got {tuple(key)}, {tuple(value)}"
        )
    scores = (*query[:3], key[2])
    if mask is not None and (
        len(mask) != 4 or any(m != 1 and m != n for m, n in zip(mask, scores, strict=True))
    ):
        raise ValueError(f"the mask must be {scores}, with 1 for any axis that it shares, not {tuple(mask)}")
    return (*query[:3], value[3])


def relation_shape(projections: Shape, bias: Shape) -> tuple[int, ...]:
    """The result's shape. Raises ValueError unless the operands' shapes fit together."""
    fit = len(projections) == 4 and projections[2] == SLOTS and max(SCALES) <= projections[1] <= MAX_REGIONS
    if not (fit and tuple(bias) == (projections[0], len(SCALES), projections[3])):
        raise ValueError(
            f"projections and bias must be (B, M, {SLOTS}, W) and (B, {len(SCALES)}, W), with M from "
            f"{max(SCALES)} to {MAX_REGIONS}, not {tuple(projections)} and {tuple(bias)}"
        )
    return tuple(bias)


def type_code(*dtypes: str) -> int:
    if len(set(dtypes)) != 1 or dtypes[0] not in TYPES:
        raise TypeError(f"the tensors must all be one of {', '.join(TYPES)}, not {', '.join(dtypes)}")
    return TYPES.index(dtypes[0])


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 3))


class _Attention(ctypes.Structure):
    _fields_ = (
        ("tensors", _Tensor * 4),
        ("mask", c_void_p),
        ("mask_strides", c_int64 * 4),
        ("sizes", c_int32 * 6),
        ("scale", c_float),
        ("threshold", c_float),
    )


class _Picture(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("out", c_void_p), ("strides", c_int64 * 3), ("sides", c_int32 * 2))


class Library:
    """Each method puts one kernel on `stream`, in the current CUDA context, and returns at once."""

    OPERATORS = ("sparse_attention", "relation_pooling")

    def __init__(self, path: Path) -> None:
        try:
            self._c = ctypes.CDLL(str(path))
        except OSError as error:
            raise KernelError(
                f"cannot load the CUDA kernels ({error}); run `python -m edge.cpp_ext build`"
            ) from error
        self._c.edge_sparse_attention.argtypes = (ctypes.POINTER(_Attention), c_int32, c_void_p)
        self._c.edge_relation_pooling.argtypes = (*[c_void_p] * 3, *[c_int32] * 4, c_void_p)
        self._c.edge_resize.argtypes = (ctypes.POINTER(_Picture), *[c_int32] * 3, c_void_p)
        self._c.edge_status_text.restype = ctypes.c_char_p

    def sparse_attention(
        self,
        query: View,
        key: View,
        value: View,
        mask: View | None = None,
        *,
        out: View,
        stream: int,
        threshold: float,
        scale: float,
    ) -> None:
        tensors = (query, key, value, out)
        _require_result(
            out, attention_shape(query.shape, key.shape, value.shape, mask.shape if mask else None)
        )
        if any(t.strides[3] != 1 and t.shape[3] > 1 and 0 not in t.shape for t in tensors):
            raise ValueError("the last axis of each tensor must be contiguous")
        problem = _Attention(
            tensors=tuple((t.pointer, _used_strides(t)[:3]) for t in tensors),
            sizes=(*query.shape[:3], *key.shape[2:], value.shape[3]),
            scale=scale,
            threshold=threshold,
        )
        if mask:
            if mask.dtype != "bool":
                raise TypeError(f"the mask must be bool, not {mask.dtype}")
            problem.mask, problem.mask_strides = mask.pointer, _used_strides(mask)
        self._check(self._c.edge_sparse_attention(problem, type_code(*(t.dtype for t in tensors)), stream))

    def relation_pooling(self, projections: View, bias: View, *, out: View, stream: int) -> None:
        tensors = (projections, bias, out)
        _require_result(out, relation_shape(projections.shape, bias.shape))
        if any(
            _used_strides(t) != _used_strides(View.dense(0, t.shape, "")) for t in tensors if 0 not in t.shape
        ):
            raise ValueError("each tensor must be contiguous")
        batch, regions, _, width = projections.shape
        pointers, code = (t.pointer for t in tensors), type_code(*(t.dtype for t in tensors))
        self._check(self._c.edge_relation_pooling(*pointers, batch, regions, width, code, stream))

    def resize(
        self, pictures: Sequence[View], targets: Sequence[int], size: int, filter: str, stream: int
    ) -> None:
        """Stretches uint8 `(H, W, 3)` pictures to the `(size, size, 3)` at each target, as Pillow does."""
        rows: list[Any] = [
            (p.pointer, target, p.strides, p.shape[:2]) for p, target in zip(pictures, targets, strict=True)
        ]
        table = (_Picture * len(rows))(*rows)
        self._check(self._c.edge_resize(table, len(rows), size, 1 + _FILTERS.index(filter), stream))

    def _check(self, status: int) -> None:
        if status:
            raise KernelError(f"a CUDA kernel did not start: {self._c.edge_status_text(status).decode()}")


@cache
def load_library() -> Library:
    """The library in the cache, or else the one that was built at installation. A cut one is built again."""
    paths = [path for path in (cached_library(), Path(__file__).with_name(library_name())) if path.is_file()]
    if whole := next(filter(is_whole, paths), None):
        return Library(whole)
    if paths and find_nvcc():
        log.warning("%s is damaged, so the CUDA kernels are built again", paths[0])
        with suppress(OSError):  # The cache cannot be written.
            return Library(compile_library(cached_library()))
    if paths:
        raise KernelError(f"{paths[0]} is damaged; run `python -m edge.cpp_ext build`")
    raise KernelError("the CUDA kernels are not built; run `python -m edge.cpp_ext build`")


def is_whole(path: Path) -> bool:
    """Loading a cut library kills the process. An ELF file ends with its table of sections."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size:
        return False
    magic, table, entry_size, entries = _ELF_HEADER.unpack(header)
    return magic == b"\x7fELF" and table + entry_size * entries <= path.stat().st_size


def _used_strides(view: View) -> tuple[int, ...]:
    """An axis of length 1 gets stride 0, which broadcasts it and cannot spoil the alignment."""
    return tuple(stride * (length > 1) for length, stride in zip(view.shape, view.strides, strict=True))


def _require_result(out: View, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"the result must be {shape}, not {out.shape}")

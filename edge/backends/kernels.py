"""Triton kernels on NHWC int8 tensors, as PyTorch operators."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROW_ALIGNMENT = 32
"""The tensor cores take int8 in runs of 32, so a convolution's contiguous runs must be multiples of it."""

TILES = (
    (128, 64, 4, 3),
    (128, 128, 4, 3),
    (128, 128, 8, 4),
    (128, 256, 8, 3),
    (256, 64, 8, 4),
    (64, 128, 4, 4),
)
"""Output rows, output channels, warps and pipeline stages, among which large convolutions are tuned."""
SMALL_TILE = (64, 32, 4, 4)
"""A small convolution needs many tiles to fill the GPU, and is not worth the time that tuning takes."""
_SMALL_OUTPUT = 1 << 20


@triton.jit
def _to_int8(y):  # type: ignore[no-untyped-def]
    # Adding 1.5 * 2**23 leaves the value, rounded to even, in the low bits. A conversion is slower.
    y = tl.minimum(tl.maximum(y, -128.0), 127.0) + 12582912.0
    return y.to(tl.int32, bitcast=True).to(tl.int8)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def conv_kernel(  # type: ignore[no-untyped-def]
    x, weight, scale, bias, skip, out, rows, skip_scale,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr, N: tl.constexpr,
    KH: tl.constexpr, KW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, DILATION: tl.constexpr,
    SKIP: tl.constexpr, RELU: tl.constexpr, BK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):
    # fmt: on
    """An implicit GEMM: a row is an output pixel, a column an output channel, and depth runs over the taps."""
    # Neighbouring programs share their rows, so the input is fetched from memory once.
    column_tiles: tl.constexpr = (N + BN - 1) // BN
    m = tl.program_id(0) // column_tiles * BM + tl.arange(0, BM)
    n = tl.program_id(0) % column_tiles * BN + tl.arange(0, BN)
    inside = (m < rows)[:, None] & (n < N)[None, :]
    place = m[:, None] * N + n[None, :]
    if SKIP:
        shortcut = tl.load(skip + place, inside, 0)  # Early, so that it arrives during the products.

    # Past the edge, a tile repeats the last row and column, which spares the loop its masks.
    m, n = tl.minimum(m, rows - 1), tl.minimum(n, N - 1)
    top, left = m // OW % OH * STRIDE - PAD, m % OW * STRIDE - PAD
    k = tl.arange(0, BK)
    patches = x + (((m // (OH * OW) * H + top) * W + left) * C)[:, None] + k[None, :]
    filters = weight + n[None, :] * (KH * KW * C) + k[:, None]
    total = tl.zeros((BM, BN), tl.int32)
    for step in range(KH * KW * C // BK):
        tap = step * BK // C
        down, across = tap // KW * DILATION, tap % KW * DILATION
        offset = tl.multiple_of((down * W + across) * C + step * BK % C, 16)
        if PAD:
            real = (top + down >= 0) & (top + down < H) & (left + across >= 0) & (left + across < W)
            a = tl.load(patches + offset, real[:, None], 0)
        else:
            a = tl.load(patches + offset)
        total = tl.dot(a, tl.load(filters + step * BK), total, out_dtype=tl.int32)

    y = total.to(tl.float32) * tl.load(scale + n)[None, :] + tl.load(bias + n)[None, :]
    if SKIP:
        y += shortcut.to(tl.float32) * skip_scale
    if RELU:
        y = tl.maximum(y, 0.0)
    if out.dtype.element_ty == tl.int8:
        y = _to_int8(y)
    tl.store(out + place, y, inside)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def pool_kernel(  # type: ignore[no-untyped-def]
    x, out, rows, H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):
    # fmt: on
    m, c = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BC)
    inside = (m < rows)[:, None] & (c < C)[None, :]
    top, left = m // OW % OH * STRIDE - PAD, m % OW * STRIDE - PAD
    for tap in tl.static_range(SIZE * SIZE):
        # Clamping repeats a pixel of the same window, which leaves its maximum as it is.
        row = tl.minimum(tl.maximum(top + tap // SIZE, 0), H - 1)
        column = tl.minimum(tl.maximum(left + tap % SIZE, 0), W - 1)
        value = tl.load(x + (((m // (OH * OW) * H + row) * W + column) * C)[:, None] + c[None, :], inside, 0)
        best = value if tap == 0 else tl.maximum(best, value)  # noqa: F821 - the loop is unrolled
    tl.store(out + m[:, None] * C + c[None, :], best, inside)


def tile_options(tile: tuple[int, int, int, int]) -> dict[str, int]:
    return dict(zip(("BM", "BN", "num_warps", "num_stages"), tile, strict=True))


@cache
def _tuned_conv() -> Any:
    def narrow_enough(configs: list[Any], arguments: dict[str, Any], **sizes: Any) -> list[Any]:
        return [config for config in configs if config.kwargs["BN"] <= max(sizes["N"], 64)]

    configs = [triton.Config({"BM": bm, "BN": bn}, warps, stages) for bm, bn, warps, stages in TILES]
    key = ["H", "W", "C", "N", "KH", "STRIDE", "SKIP", "rows"]
    return triton.autotune(configs, key, {"early_config_prune": narrow_enough}, cache_results=True)(conv_kernel)


def contiguous_run(channels: int, kernel_width: int, padding: int, dilation: int) -> int:
    """How many bytes of a patch lie side by side. With no padding or gaps, that is a whole row of taps."""
    return channels * (kernel_width if padding == 0 and dilation == 1 else 1)


def _side(length: int, size: int, stride: int, padding: int, dilation: int = 1) -> int:
    return (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1


def _conv_output(x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int, dtype: torch.dtype) -> Tensor:
    height, width = (_side(x.shape[axis], weight.shape[axis], stride, padding, dilation) for axis in (1, 2))
    return x.new_empty((x.shape[0], height, width, weight.shape[0]), dtype=dtype)


@torch.library.custom_op("edge::int8_conv", mutates_args=())
def int8_conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    skip_scale: float,
    stride: int,
    padding: int,
    dilation: int,
    relu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`relu(conv(x, weight) * scale + bias + skip * skip_scale)`, rounded and saturated if `dtype` is int8.

    x: int8 `(B, H, W, C)`; weight: int8 `(N, KH, KW, C)`; scale, bias: FP32 `(N,)`; skip: int8, as the result
    """
    out = _conv_output(x, weight, stride, padding, dilation, dtype)
    (_, height, width, channels), (filters, kernel_height, kernel_width, _) = x.shape, weight.shape
    run, rows = contiguous_run(channels, kernel_width, padding, dilation), out.numel() // filters
    if run % ROW_ALIGNMENT or channels % 16:
        raise ValueError(f"{channels} input channels do not suit the INT8 kernel; pad them")
    _require_32_bit_offsets(x, out)
    arguments = (x.contiguous(), weight, scale, bias, x if skip is None else skip.contiguous(), out, rows, skip_scale)
    sizes = {"H": height, "W": width, "C": channels, "OH": out.shape[1], "OW": out.shape[2], "N": filters}
    sizes |= {"KH": kernel_height, "KW": kernel_width, "STRIDE": stride, "PAD": padding, "DILATION": dilation}
    sizes |= {"SKIP": skip is not None, "RELU": relu, "BK": math.gcd(run, 128)}

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, tile["BM"]) * triton.cdiv(filters, tile["BN"]),)

    if out.numel() <= _SMALL_OUTPUT or not x.is_cuda:
        conv_kernel[grid](*arguments, **sizes, **tile_options(SMALL_TILE))
    else:
        _tuned_conv()[grid](*arguments, **sizes)
    return out


@int8_conv.register_fake
def _(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    *_, stride, padding, dilation, _, dtype = arguments
    return _conv_output(x, weight, stride, padding, dilation, dtype)


def _pool_output(x: Tensor, size: int, stride: int, padding: int) -> Tensor:
    return x.new_empty((x.shape[0], *(_side(x.shape[axis], size, stride, padding) for axis in (1, 2)), x.shape[3]))


@torch.library.custom_op("edge::max_pool", mutates_args=())
def max_pool(x: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """Max pooling of `(B, H, W, C)` in any type. PyTorch's own takes no int8 on a GPU."""
    out = _pool_output(x, size, stride, padding)
    _require_32_bit_offsets(x)
    rows, lanes = out.numel() // x.shape[3], triton.next_power_of_2(x.shape[3])
    tile = max(2048 // lanes, 1)
    sizes = (*x.shape[1:], *out.shape[1:3], size, stride, padding, tile, lanes)
    pool_kernel[(triton.cdiv(rows, tile),)](x.contiguous(), out, rows, *sizes)
    return out


max_pool.register_fake(_pool_output)


def _require_32_bit_offsets(*tensors: Tensor) -> None:
    if max(tensor.numel() for tensor in tensors) >= 2**31 - 2**20:
        raise ValueError("a tensor is too large for the INT8 kernels; lower the batch size")

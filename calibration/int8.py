"""Quantized modules. Their PyTorch code defines the arithmetic, and exports as ONNX Q/DQ."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edge.calibration.fuse import Layer
from edge.calibration.observers import Range

FP8_MAX = 448
ROWS_AT_ONCE = 4096
"""Of a weight matrix, so that a large one is not copied several times over."""


@dataclass(frozen=True)
class Target:
    """What a kind of hardware can run in INT8."""

    dtype: torch.dtype
    """The type of all that is not quantized."""
    unsigned: bool
    """Whether activations are uint8 with a zero point, and every convolution's own result is quantized."""
    fp8: bool = False
    """Whether dense layers are FP8 instead."""


TARGETS = {
    "gpu": Target(torch.float16, unsigned=False),
    "cpu": Target(torch.float32, unsigned=True),
    "fp8": Target(torch.float16, unsigned=False, fp8=True),
}
"""A bundle's `gpu` variant is lowered for the first or the last."""


@torch.library.custom_op("edge::quantize", mutates_args=())
def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """ONNX's QuantizeLinear. The result has the type of `zero`."""
    if zero.is_floating_point():
        return (x / scale).clamp_(-FP8_MAX, FP8_MAX).to(zero.dtype)
    limits = torch.iinfo(zero.dtype)
    return (x / scale).round_().add_(zero).clamp_(limits.min, limits.max).to(zero.dtype)


@torch.library.custom_op("edge::dequantize", mutates_args=())
def dequantize(q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """ONNX's DequantizeLinear, with one scale or one for each index of axis 0."""
    shape = (-1,) + (1,) * (q.ndim - 1)
    return q.float().sub_(zero.float().view(shape)).mul_(scale.view(shape))


quantize.register_fake(lambda x, scale, zero: torch.empty_like(x, dtype=zero.dtype))
dequantize.register_fake(lambda q, scale, zero: torch.empty_like(q, dtype=torch.float32))


class Grid(nn.Module):
    """The 256 values of a quantized tensor: `(q - zero) * scale + offset`.

    A GPU takes no zero point, which would leave half of int8 unused after a ReLU. There the tensor is
    stored less an offset, which the layers on both sides fold into their biases. That is exact unless
    the tensor is `padded`.
    """

    scale: Tensor
    zero: Tensor

    def __init__(self, span: Range, target: Target, padded: bool) -> None:
        super().__init__()
        self.starts_at_zero = not span.signed and (target.unsigned or not padded)
        self.step = span.limit / (255 if self.starts_at_zero else 127)
        self.offset = 128 * self.step if self.starts_at_zero and not target.unsigned else 0.0
        zero = 128 if target.unsigned and span.signed else 0
        self.register_buffer("scale", torch.tensor(self.step))
        self.register_buffer("zero", torch.tensor(zero, dtype=torch.uint8 if target.unsigned else torch.int8))

    def quantize(self, x: Tensor) -> Tensor:
        return quantize(x, self.scale, self.zero)

    def dequantize(self, q: Tensor) -> Tensor:
        return dequantize(q, self.scale, self.zero)

    def snap(self, x: Tensor) -> Tensor:
        return self.dequantize(self.quantize(x))


class Quantize(nn.Module):
    """Where a float tensor enters INT8."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        return self.grid.quantize(x.float() - self.grid.offset if self.grid.offset else x.float())


class Dequantize(nn.Module):
    """Where a quantized tensor leaves it."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, q: Tensor) -> Tensor:
        return self.grid.dequantize(q) + self.grid.offset if self.grid.offset else self.grid.dequantize(q)


class Int8Layer(nn.Module):
    """A `Layer` on quantized tensors, with a grid for each role. With none for `output`, it gives float."""

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor
    bias: Tensor
    bias_scale: Tensor
    bias_zero: Tensor

    def __init__(self, layer: Layer, mean: Tensor, grids: dict[str, Grid], target: Target) -> None:
        super().__init__()
        self.input, self.skip = grids["input"], grids.get("skip")
        self.product, self.output = grids.get("product"), grids.get("output")
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.pool, self.dtype = layer.pool, target.dtype
        # Saturating at the bottom of a grid that starts at zero is already a ReLU.
        self.relu = layer.relu and not (self.output and self.output.starts_at_zero)

        scale = weight_scales(layer.weight, layer.bias, self.input.step, target)
        weight = _round_kernels(layer.weight / scale[:, None, None, None])
        taps = weight.sum((2, 3)) * scale[:, None]
        bias = layer.bias + (layer.weight.sum((2, 3)) - taps) @ mean.to(taps)  # Undoes rounding's mean error.
        bias += taps.sum(1) * self.input.offset
        bias += (self.skip.offset if self.skip else 0) - (self.output.offset if self.output else 0)

        self.register_buffer("weight", weight.to(torch.int8))
        self.register_buffer("weight_scale", scale)
        self.register_buffer("weight_zero", torch.zeros_like(scale, dtype=torch.int8))
        if target.unsigned:
            self.register_buffer("bias_scale", scale * self.input.step)
            self.register_buffer("bias_zero", torch.zeros_like(scale, dtype=torch.int32))
            bias = (bias / self.bias_scale).round().int()
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        weight = dequantize(self.weight, self.weight_scale, self.weight_zero)
        bias = (
            self.bias
            if self.bias.is_floating_point()
            else dequantize(self.bias, self.bias_scale, self.bias_zero)
        )
        y = torch.conv2d(self.input.dequantize(x), weight, bias, self.stride, self.padding, self.dilation)
        if self.skip and skip is not None:
            y = (self.product.snap(y) if self.product else y) + self.skip.dequantize(skip)
        y = y.relu() if self.relu else y
        if self.pool:
            y = self.pool(self.output.snap(y) if self.output else y)
        return self.output.quantize(y) if self.output else y.to(self.dtype)


def weight_scales(weight: Tensor, bias: Tensor, input_step: float | Tensor, target: Target) -> Tensor:
    """One for each filter. A floor keeps a dead channel's scale positive, and its bias within 32 bits."""
    peaks = torch.cat([_peaks(rows, target) for rows in weight.split(ROWS_AT_ONCE)])
    floor = (bias.abs() / input_step / 2**30).clamp(min=1e-12)
    return torch.maximum(peaks / 127, floor)


def _peaks(weight: Tensor, target: Target) -> Tensor:
    """The magnitude in each filter that becomes 127.

    Without VNNI, x86 adds each two neighbouring uint8 x int8 products in 16 bits, which saturates unless
    the two weights sum to 128 or less. Bounding those sums keeps nearly a bit more than 7-bit weights do.
    """
    filters = weight.movedim(1, -1).flatten(1)
    if target.unsigned:
        filters = torch.cat([filters, filters[:, 1:] + filters[:, :-1]], 1)
    return filters.abs().amax(1)


def _round_kernels(weight: Tensor) -> Tensor:
    """Rounds so that each spatial kernel keeps its sum: neighbouring pixels are alike, so errors cancel."""
    exact = weight.flatten(2)
    rounded = exact.round()
    if exact.shape[2] > 1:
        error = exact - rounded
        missing = error.sum(2, keepdim=True).round()
        rank = (error * missing.sign()).argsort(dim=2, descending=True, stable=True).argsort(2)
        rounded += missing.sign() * (rank < missing.abs())
    return rounded.clamp(-127, 127).view(weight.shape)

"""A transformer's linear layer, in float and quantized. The quantized code exports as ONNX Q/DQ."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from edge.calibration.int8 import FP8_MAX, Target, dequantize, quantize, weight_scales
from edge.calibration.statistics import Statistics

Workload = Literal["", "pictures", "prompt", "step"]
"""What a stage's dense layers do, which decides how they are quantized.

`pictures` are alike and many, so a layer may keep one fixed scale. A `prompt` may hold any text, so each
token gets its own. A `step` is bound by memory, so a GPU quantizes only its weights.
"""

ALIGNMENT = 32
"""The tensor cores take a layer whose number of inputs is a multiple of this."""
_FP8_HEADROOM = 4
"""FP8 has range to spare, so values may be this many times their observed peak."""


class Dense(nn.Module):
    """`linear(norm(x))`. It holds a norm that nothing else reads, so that smoothing can fold into that."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, norm: nn.Module | None = None) -> None:
        super().__init__()
        self.norm = norm or nn.Identity()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.norm(x), self.weight, self.bias)


class QuantizedDense(nn.Module):
    """The input, less its mean and divided by its gains, is scaled by `limit` or by each token's peak."""

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor
    bias: Tensor
    bias_scale: Tensor
    bias_zero: Tensor
    scale: Tensor
    zero: Tensor
    mean: Tensor
    ungain: Tensor

    def __init__(
        self, dense: Dense, mean: Tensor, gain: Tensor, limit: float | None, target: Target, step: bool
    ) -> None:
        super().__init__()
        self.weights_only, self.per_token = step and not target.unsigned, limit is None
        self.dtype, fp8 = target.dtype, target.fp8 and not self.weights_only
        mean, gain = mean.to(dense.weight), gain.to(dense.weight)
        bias = dense.weight @ mean + (0 if dense.bias is None else dense.bias)
        self._smooth(copy.deepcopy(dense.norm), mean, gain)
        top = FP8_MAX / _FP8_HEADROOM if fp8 else 127
        self.register_buffer("scale", torch.tensor((limit or 1.0) / top))
        stored = torch.float8_e4m3fn if fp8 else torch.int8
        zero = torch.tensor(128, dtype=torch.uint8) if target.unsigned else torch.zeros((), dtype=stored)
        self.register_buffer("zero", zero)

        weight = dense.weight * gain
        if fp8:
            scale = weight.abs().max().clamp(min=1e-12) / FP8_MAX
            rounded = (weight / scale).clamp(-FP8_MAX, FP8_MAX)
        else:
            scale = weight_scales(weight, bias, self.scale, target)
            rounded = (weight / scale[:, None]).round()
        self.register_buffer("weight", rounded.to(stored))
        self.register_buffer("weight_scale", scale)
        self.register_buffer("weight_zero", torch.zeros_like(scale, dtype=stored))
        if target.unsigned and not self.per_token:
            self.register_buffer("bias_scale", scale * self.scale)
            self.register_buffer("bias_zero", torch.zeros_like(scale, dtype=torch.int32))
            bias = (bias / self.bias_scale).round().int()
        self.register_buffer("bias", bias)
        self.kernel: nn.Module | None = None
        """A backend's own `product`."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        rows = x.flatten(0, -2).float()
        if not self.folded:
            rows = (rows - self.mean) * self.ungain
        product = self.kernel or self.product
        if self.weights_only or not self.per_token:
            y = product(rows, self.bias)
        else:
            peak = rows.abs().amax(1, keepdim=True).clamp(min=1e-6)
            y = product(rows / peak, None) * peak + self.bias
        return y.to(self.dtype).reshape(*x.shape[:-1], len(self.bias))

    def extra_repr(self) -> str:
        return f"per_token={self.per_token}, weights_only={self.weights_only}"

    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """FP32 `rows`, quantized unless only the weights are, times the weights."""
        if bias is not None and not bias.is_floating_point():
            bias = dequantize(bias, self.bias_scale, self.bias_zero)
        if torch.compiler.is_exporting():
            weight = dequantize(self.weight, self.weight_scale, self.weight_zero)
        elif rows.is_cpu and self.weight.dtype == torch.int8 and not self.weights_only:
            return self._integer_product(rows) + (0 if bias is None else bias)
        else:
            weight = self._float_weight
        if self.weights_only:
            assert bias is not None
            return nn.functional.linear(*(x.to(self.dtype) for x in (rows, weight, bias)))
        rows = dequantize(quantize(rows, self.scale, self.zero), self.scale, self.zero)
        return nn.functional.linear(rows, weight, bias)

    def _integer_product(self, rows: Tensor) -> Tensor:
        """The same arithmetic, at a third of the time that the accuracy check would take in float."""
        levels = (rows / self.scale).round_().clamp_(-128, 127).to(torch.int8)
        return torch._int_mm(levels, self.weight.T) * (self.scale * self.weight_scale)

    @cached_property
    def _float_weight(self) -> Tensor:
        return dequantize(self.weight, self.weight_scale, self.weight_zero)

    def _smooth(self, norm: nn.Module, mean: Tensor, gain: Tensor) -> None:
        self.folded = isinstance(norm, nn.LayerNorm)
        if isinstance(norm, nn.LayerNorm):
            norm.load_state_dict({"weight": norm.weight / gain, "bias": (norm.bias - mean) / gain})
        else:
            self.register_buffer("mean", mean)
            self.register_buffer("ungain", 1 / gain)
        self.norm = norm.to(self.dtype)


class _HalfEmbedding(nn.Module):
    """Words stored in FP16, which would otherwise be a third of a quantized model's memory on a CPU."""

    def __init__(self, embedding: nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.dtype = nn.Parameter(embedding.weight.half(), False), dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.weight).to(self.dtype)


def dense_layers(module: nn.Module) -> dict[str, Dense]:
    """Those that can be quantized."""
    named = module.named_modules()
    return {n: part for n, part in named if isinstance(part, Dense) and part.weight.shape[1] % ALIGNMENT == 0}


def quantized(dense: Dense, name: str, statistics: Statistics, target: Target, work: Workload) -> nn.Module:
    span = statistics.ranges[name].get("input")
    mean, gain = statistics.means[name], statistics.gains[name]
    return QuantizedDense(dense, mean, gain, span.limit if span else None, target, work == "step")


@torch.no_grad()
def lower_dense(
    module: nn.Module, target: Target, statistics: Statistics, work: Workload, float_layers: Collection[str]
) -> nn.Module:
    """A copy of `module` in which each layer that has statistics is quantized, except `float_layers`."""
    lowered: dict[str, nn.Module] = {
        name: quantized(dense, name, statistics, target, work)
        for name, dense in dense_layers(module).items()
        if name in statistics.ranges and name not in float_layers
    }
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding):
            lowered[name] = _HalfEmbedding(part, target.dtype)
    # What is replaced is never copied, and its replacement goes in after the cast, to keep FP32 scales.
    blanks = {id(module.get_submodule(name)): nn.Identity() for name in lowered}
    result = copy.deepcopy(module, blanks).to(target.dtype)
    for name, part in lowered.items():
        result.set_submodule(name, part)
    return result.eval().requires_grad_(False)

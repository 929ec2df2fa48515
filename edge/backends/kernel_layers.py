"""Puts the Triton kernels in place of an INT8 graph's layers."""

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import pad

from edge.backends.ops import ROW_ALIGNMENT, contiguous_run, fused_conv, max_pool
from edge.calibration.fuse import Layer, module_of
from edge.calibration.int8 import Grid, Int8Layer, Quantize


class KernelLayer(nn.Module):
    """A layer as one kernel launch, or two with pooling. It writes int8 if it has an `output` grid."""

    weight: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: Layer | Int8Layer, output: Grid | None) -> None:
        super().__init__()
        if isinstance(layer, Int8Layer):
            scale, bias = layer.weight_scale * layer.input.step, layer.bias
            skip_step, self.dtype, self.relu = layer.skip.step if layer.skip else 1.0, layer.dtype, layer.relu
        else:
            bias = layer.bias.float() - (output.offset if output else 0)
            scale, skip_step, self.dtype = torch.ones_like(bias), 1.0, layer.weight.dtype
            self.relu = layer.relu and not (output and output.starts_at_zero)
        out_step, self.dtype = (output.step, torch.int8) if output else (1.0, self.dtype)
        self.skip_scale, self.pool = skip_step / out_step, layer.pool
        self.register_buffer("scale", scale / out_step)
        self.register_buffer("bias", bias / out_step)

        weight = layer.weight.detach().permute(0, 2, 3, 1)
        self.geometry = (layer.stride, layer.padding, layer.dilation)
        self.fold = None
        if weight.shape[3] < 16 and layer.dilation == 1:
            self.fold, self.geometry = _Fold(weight.shape[1:3], layer.stride, layer.padding), (1, 0, 1)
            weight = self.fold.weight(weight)
        self.spare_channels = -weight.shape[3] % 16
        if (
            contiguous_run(weight.shape[3] + self.spare_channels, weight.shape[2], *self.geometry[1:])
            % ROW_ALIGNMENT
        ):
            self.spare_channels += 16
        self.register_buffer("weight", pad(weight, (0, self.spare_channels)).contiguous())

    @property
    def is_plain(self) -> bool:
        """Whether it is one launch, from int8 to int8."""
        return self.weight.dtype == self.dtype == torch.int8 and not (
            self.fold or self.spare_channels or self.pool
        )

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x, skip = x.permute(0, 2, 3, 1), None if skip is None else skip.permute(0, 2, 3, 1)
        x = self.fold(x) if self.fold else x
        x = (pad(x, (0, self.spare_channels)) if self.spare_channels else x).contiguous()
        y = fused_conv(
            x,
            self.weight,
            self.scale,
            self.bias,
            skip,
            self.skip_scale,
            *self.geometry,
            self.relu,
            self.dtype,
        )
        if self.pool:
            y = max_pool(y, self.pool.kernel_size, self.pool.stride, self.pool.padding)
        return y.permute(0, 3, 1, 2)


class _Fold(nn.Module):
    """Folds each stride x stride block of pixels into one pixel, for NHWC inputs and weights alike.

    A stem's 3 channels are too few to load in vectors. Folded, it has more, with stride 1 and no padding.
    """

    def __init__(self, kernel: torch.Size, stride: int, padding: int) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = tuple(kernel), stride, padding

    def weight(self, weight: Tensor) -> Tensor:
        below, right = (-side % self.stride for side in self.kernel)
        return self._blocks(pad(weight, (0, 0, 0, right, 0, below)))

    def forward(self, x: Tensor) -> Tensor:
        below = self._far_margin(x.shape[1], self.kernel[0])
        right = self._far_margin(x.shape[2], self.kernel[1])
        return self._blocks(pad(x, (0, 0, self.padding, right, self.padding, below)))

    def _far_margin(self, length: int, kernel: int) -> int:
        """The padding after the last pixel that leaves exactly the blocks that the folded kernel reads."""
        outputs = (length + 2 * self.padding - kernel) // self.stride + 1
        return (outputs - 1 + -(-kernel // self.stride)) * self.stride - length - self.padding

    def _blocks(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.stride)).unflatten(3, (-1, self.stride)).transpose(2, 3).flatten(3)


class _InlineQuantize(nn.Module):
    """`Quantize` in plain operators, which `torch.compile` fuses with the work on either side."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.step, self.offset = grid.step, grid.offset

    def forward(self, x: Tensor) -> Tensor:
        return ((x.float() - self.offset) / self.step).round().clamp(-128, 127).to(torch.int8)


def use_kernels(stage: nn.Module) -> nn.Module:
    """Changes a stage that was lowered for the GPU in place, and returns it. An FP16 stage keeps cuDNN.

    In an INT8 stage the float layers use the kernel too, so that they can write int8 directly.
    """
    if not isinstance(stage, fx.GraphModule) or not any(isinstance(m, Int8Layer) for m in stage.modules()):
        return stage
    for node in stage.graph.nodes:
        part = module_of(stage, node)
        if isinstance(part, Int8Layer):
            stage.set_submodule(node.target, KernelLayer(part, part.output))
        elif isinstance(part, Layer):
            user, *others = node.users
            follower = module_of(stage, user)
            grid = follower.grid if isinstance(follower, Quantize) and not others else None
            stage.set_submodule(node.target, KernelLayer(part, grid))
            if grid:
                stage.set_submodule(user.target, nn.Identity())
        elif isinstance(part, Quantize):
            stage.set_submodule(node.target, _InlineQuantize(part.grid))
    return stage

"""Puts the Triton kernels in place of a lowered graph's INT8 layers."""

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import pad

from edge.backends.kernels import ROW_ALIGNMENT, contiguous_run, int8_conv, max_pool
from edge.calibration.fuse import module_of
from edge.calibration.int8 import Int8Layer, Quantize


class KernelLayer(nn.Module):
    """An `Int8Layer` as one kernel launch, or two with pooling."""

    weight: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        out_step = layer.output.step if layer.output else 1.0
        self.skip_scale = layer.skip.step / out_step if layer.skip else 0.0
        self.dtype = torch.int8 if layer.output else layer.dtype
        self.relu, self.pool = layer.relu, layer.pool
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        weight = layer.weight.permute(0, 2, 3, 1)
        _, height, width, channels = weight.shape

        # A stem's 3 channels are too few to load in vectors. Folding each stride x stride block of pixels
        # into one pixel turns it into an unpadded convolution with stride 1 and more channels.
        self.kernel = (height, width) if channels < 16 and self.dilation == 1 else None
        if self.kernel:
            weight = _fold(
                pad(weight, (0, 0, 0, -width % self.stride, 0, -height % self.stride)), self.stride
            )
        self.spare_channels = -weight.shape[3] % 16
        run = contiguous_run(
            weight.shape[3] + self.spare_channels, weight.shape[2], self._geometry[1], self.dilation
        )
        self.spare_channels += 16 if run % ROW_ALIGNMENT else 0

        self.register_buffer("weight", pad(weight, (0, self.spare_channels)).contiguous())
        self.register_buffer("scale", layer.weight_scale * (layer.input.step / out_step))
        self.register_buffer("bias", layer.bias / out_step)

    @property
    def _geometry(self) -> tuple[int, int, int]:
        return (1, 0, 1) if self.kernel else (self.stride, self.padding, self.dilation)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x, skip = x.permute(0, 2, 3, 1), None if skip is None else skip.permute(0, 2, 3, 1)
        if self.kernel:
            below, right = (self._far_margin(x.shape[axis + 1], self.kernel[axis]) for axis in (0, 1))
            x = _fold(pad(x, (0, 0, self.padding, right, self.padding, below)), self.stride)
        if self.spare_channels:
            x = pad(x, (0, self.spare_channels))
        arguments = (
            self.weight,
            self.scale,
            self.bias,
            skip,
            self.skip_scale,
            *self._geometry,
            self.relu,
            self.dtype,
        )
        y = int8_conv(x.contiguous(), *arguments)
        if self.pool:
            y = max_pool(y, self.pool.kernel_size, self.pool.stride, self.pool.padding)
        return y.permute(0, 3, 1, 2)

    def _far_margin(self, length: int, kernel: int) -> int:
        """The padding after the last pixel that leaves exactly the blocks that the folded kernel reads."""
        outputs = (length + 2 * self.padding - kernel) // self.stride + 1
        return (outputs - 1 + -(-kernel // self.stride)) * self.stride - length - self.padding


class InlineQuantize(nn.Module):
    """`Quantize` in plain operators, which `torch.compile` fuses with the work on either side."""

    def __init__(self, original: Quantize) -> None:
        super().__init__()
        self.step, self.offset = original.grid.step, original.grid.offset

    def forward(self, x: Tensor) -> Tensor:
        return ((x.float() - self.offset) / self.step).round().clamp(-128, 127).to(torch.int8)


def use_kernels(module: nn.Module) -> nn.Module:
    """Changes a stage that was lowered for the GPU in place, and returns it."""
    if isinstance(module, fx.GraphModule):
        for node in module.graph.nodes:
            if isinstance(part := module_of(module, node), Int8Layer):
                module.set_submodule(node.target, KernelLayer(part))
            elif isinstance(part, Quantize):
                module.set_submodule(node.target, InlineQuantize(part))
    return module


def _fold(x: Tensor, block: int) -> Tensor:
    """`(B, H, W, C)` to `(B, H / block, W / block, block * block * C)`."""
    return x.unflatten(1, (-1, block)).unflatten(3, (-1, block)).transpose(2, 3).flatten(3)

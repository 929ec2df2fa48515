"""The operators as parts of a model. Export and the GPU backends look for these, to offer their kernels."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from edge.cpp_ext import ops, reference


class KernelModule(nn.Module):
    """It runs its reference, which needs no library, until `use_kernel` is set."""

    operator: ClassVar[str]
    """The name of the `Library` method that takes the same tensors."""
    use_kernel = False

    def attributes(self, *inputs: Tensor) -> dict[str, float]:
        """That method's other arguments."""
        return {}


class RelationPooling(KernelModule):
    operator = "relation_pooling"
    terms: Tensor
    means: Tensor

    def __init__(self, regions: int) -> None:
        super().__init__()
        for name, table in zip(
            ("terms", "means"), reference.subset_tables(regions, torch.empty(0)), strict=True
        ):
            self.register_buffer(name, table, persistent=False)

    def forward(self, projections: Tensor, bias: Tensor) -> Tensor:
        if self.use_kernel:
            return ops.relation_pooling(projections, bias)
        return reference.relation_pooling(projections, bias, (self.terms, self.means))


class SparseAttention(KernelModule):
    operator = "sparse_attention"

    def __init__(self, threshold: float = -math.inf) -> None:
        super().__init__()
        self.threshold = max(threshold, torch.finfo(torch.float32).min)  # JSON has no infinity.

    def attributes(self, *inputs: Tensor) -> dict[str, float]:
        return {"threshold": self.threshold, "scale": inputs[0].shape[3] ** -0.5}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        attend = ops.sparse_attention if self.use_kernel else reference.sparse_attention
        return attend(query, key, value, mask, **self.attributes(query))


def kernel_modules(module: nn.Module) -> dict[str, KernelModule]:
    return {name: part for name, part in module.named_modules() if isinstance(part, KernelModule)}

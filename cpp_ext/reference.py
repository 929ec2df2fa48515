"""PyTorch definitions of the operators. They run on any device and export as standard ONNX."""

from itertools import combinations

import torch
from torch import Tensor, nn

SCALES = (2, 3, 4)
SLOTS = sum(SCALES)


class RelationPooling(nn.Module):
    """For each scale d, the mean of `relu(P[d,1][i1] + ... + P[d,d][id] + b[d])` over all i1 < ... < id.

    projections: `(batch, regions, SLOTS, width)`, with the slots of scale 2 first, then 3, then 4
    bias: `(batch, len(SCALES), width)`
    result: `(batch, len(SCALES), width)`
    """

    terms: Tensor
    means: Tensor

    def __init__(self, regions: int) -> None:
        super().__init__()
        subsets = [
            (s, subset) for s, size in enumerate(SCALES) for subset in combinations(range(regions), size)
        ]
        terms = torch.zeros(len(subsets), regions * SLOTS + len(SCALES))
        members = torch.zeros(len(SCALES), len(subsets))
        for row, (scale, subset) in enumerate(subsets):
            slots = [region * SLOTS + slot for slot, region in enumerate(subset, sum(SCALES[:scale]))]
            terms[row, [*slots, regions * SLOTS + scale]] = 1
            members[scale, row] = 1
        self.register_buffer("terms", terms, persistent=False)
        self.register_buffer("means", members / members.sum(1, keepdim=True), persistent=False)

    def forward(self, projections: Tensor, bias: Tensor) -> Tensor:
        return self.means @ (self.terms @ torch.cat([projections.flatten(1, 2), bias], 1)).relu()

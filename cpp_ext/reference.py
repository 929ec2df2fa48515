"""The operators' definitions. They run on any device, give the gradients, and export as standard ONNX."""

from itertools import combinations

import torch
from torch import Tensor

from edge.cpp_ext.library import SCALES, SLOTS


def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, threshold: float, scale: float
) -> Tensor:
    """Softmax attention over the valid keys whose score reaches `threshold`, or else the first best one.

    query: `(B, H, Q, D)`; key: `(B, H, N, D)`; value: `(B, H, N, E)`; result: `(B, H, Q, E)`
    mask: bool `(B, H, Q, N)`, true where a key is valid; any axis may be 1. A row with none gives zeros.
    """
    return attention_weights(query, key, mask, threshold, scale) @ value


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, threshold: float, scale: float
) -> Tensor:
    scores = (query * scale) @ key.mT
    lowest = torch.finfo(scores.dtype).min  # Finite, so that a row with no valid key stays finite.
    if mask is not None:
        scores = torch.where(mask, scores, lowest)
    best = torch.arange(key.shape[2], device=key.device) == scores.argmax(-1, keepdim=True)
    weights = torch.where((scores >= max(threshold, lowest)) | best, scores, lowest).softmax(-1)
    return weights if mask is None else torch.where(mask, weights, 0)


def relation_pooling(
    projections: Tensor, bias: Tensor, tables: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """For each scale d, the mean of `relu(P[d,1][i1] + ... + P[d,d][id] + bias[d])` over all i1 < ... < id.

    projections: `(B, M, 9, W)`, with the 2 slots of scale 2 first, then 3, then 4
    bias and result: `(B, 3, W)`
    """
    terms, means = tables or subset_tables(int(projections.shape[1]), projections)
    return means @ (terms @ torch.cat([projections.flatten(1, 2), bias], 1)).relu()


def subset_tables(regions: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices: one adds up each subset's terms, and the other averages each scale's subsets."""
    subsets = [(s, subset) for s, size in enumerate(SCALES) for subset in combinations(range(regions), size)]
    rows = []
    for scale, subset in subsets:
        columns = [region * SLOTS + slot for slot, region in enumerate(subset, sum(SCALES[:scale]))]
        rows.append(columns + [regions * SLOTS + scale] * (max(SCALES) + 1 - len(columns)))
    indices = torch.tensor(rows, device=like.device)  # Padded with repeats of the bias's column.
    terms = like.new_zeros(len(rows), regions * SLOTS + len(SCALES)).scatter(1, indices, 1)
    members = terms[:, -len(SCALES) :].T
    return terms, members / members.sum(1, keepdim=True)

"""Chooses the range that a tensor is quantized over, from a histogram of fixed size."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BINS = 2048
_SMALLEST = 1e-6
"""The range of a tensor that was always zero, so that every scale is positive."""


class Range(NamedTuple):
    limit: float
    signed: bool
    """Whether it runs from -limit to limit. Otherwise it starts at 0."""


class Histogram:
    """Counts magnitudes in `BINS` equal bins. Exact zeros are left out, since every grid holds them."""

    def __init__(self) -> None:
        self.counts = torch.zeros(BINS, dtype=torch.float64)
        self.span = 0.0
        self.peak = 0.0
        self.signed = False

    def add(self, values: Tensor) -> None:
        values = values.detach().float()
        if values.ndim == 4:
            values = values.movedim(1, -1)  # The order in memory, which spares a copy.
        low, high = (float(bound) for bound in values.aminmax())
        if not math.isfinite(high - low):
            raise ValueError("an activation is not finite")
        self.signed |= low < 0
        self.peak = max(self.peak, high, -low)
        if self.peak == 0:
            return
        self.span = self.span or self.peak
        while self.span < self.peak:
            self.counts = torch.cat([self.counts.view(-1, 2).sum(1), torch.zeros(BINS // 2)])
            self.span *= 2
        self.counts += torch.histc(values.abs() if low < 0 else values, BINS, 0, self.span).cpu()
        self.counts[0] -= values.numel() - int(values.count_nonzero())
        self.counts.clamp_(min=0)

    def range(self, observer: str) -> Range:
        limit = OBSERVERS[observer](self) if self.counts.any() else self.peak
        return Range(max(min(limit, self.peak), _SMALLEST), self.signed)

    @property
    def edges(self) -> Tensor:
        """Each bin's upper edge."""
        return torch.arange(1, BINS + 1, dtype=torch.float64) * (self.span / BINS)

    @property
    def levels(self) -> int:
        return 127 if self.signed else 255


def _max(histogram: Histogram) -> float:
    return histogram.peak


def _percentile(histogram: Histogram, share: float = 0.99999) -> float:
    total = histogram.counts.cumsum(0)
    return float(histogram.edges[torch.searchsorted(total, share * total[-1])])


def _mse(histogram: Histogram) -> float:
    """The limit with the least squared error from rounding and clipping together."""
    limits = histogram.edges[7::8, None]
    centres = histogram.edges - histogram.span / BINS / 2
    error = torch.where(centres > limits, (centres - limits) ** 2, (limits / histogram.levels) ** 2 / 12)
    return float(limits[(error @ histogram.counts).argmin()])


def _entropy(histogram: Histogram) -> float:
    """The limit whose quantized distribution has the least KL divergence from the observed one."""

    def divergence(bins: int) -> float:
        kept = histogram.counts[:bins]
        observed = kept.clone()
        observed[-1] += histogram.counts[bins:].sum()
        level = torch.arange(bins) * histogram.levels // bins
        used = (observed > 0).double()
        spread = level.bincount(kept) / level.bincount(used).clamp(min=1)
        p = observed / observed.sum()
        q = (spread[level] * used / observed.sum()).clamp(min=1e-12)
        return float(torch.xlogy(p, p / q).sum())

    return float(histogram.edges[min(range(256, BINS + 1, 32), key=divergence) - 1])


OBSERVERS: dict[str, Callable[[Histogram], float]] = {
    "mse": _mse,
    "max": _max,
    "percentile": _percentile,
    "entropy": _entropy,
}

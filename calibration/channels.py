"""Measures each channel of each tensor: its values, and how much an error in it moves the graph's output."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, fx

from edge.calibration.watch import Inputs, Seen, tensor_keys, watch, watch_tensors

_PIXELS = (0, 2, 3)


@dataclass
class Channels:
    """Running statistics, one value a channel."""

    low: Tensor = field(default_factory=lambda: torch.tensor(torch.inf))
    high: Tensor = field(default_factory=lambda: torch.tensor(-torch.inf))
    mean: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    square: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    images: int = 0

    def add(self, x: Tensor) -> None:
        rows = x.movedim(1, -1).flatten(0, 2)
        self.images += len(x)
        share = len(x) / self.images
        self.low = torch.minimum(self.low, rows.amin(0))
        self.high = torch.maximum(self.high, rows.amax(0))
        self.mean = self.mean + (rows.mean(0) - self.mean) * share
        self.square = self.square + (rows.square().mean(0) - self.square) * share

    def move(self, shift: Tensor) -> None:
        """Accounts for `shift` being added to the tensor."""
        self.square = self.variance + (self.mean + shift) ** 2
        self.low = self.low + shift
        self.high = self.high + shift
        self.mean = self.mean + shift

    @property
    def variance(self) -> Tensor:
        return (self.square - self.mean**2).clamp(min=0)


@torch.no_grad()
def measure_channels(graph: fx.GraphModule, batches: Sequence[Inputs]) -> dict[str, Channels]:
    """Statistics by tensor key."""
    found: dict[str, Channels] = defaultdict(Channels)
    for inputs in batches:
        watch_tensors(graph, inputs, lambda key, x: found[key].add(x))
    return dict(found)


def measure_influence(graph: fx.GraphModule, batches: Sequence[Inputs]) -> dict[str, Tensor]:
    """The share of the output's variance that an error of variance 1 in a channel would add.

    It is given by tensor key. Zeros count for nothing, since rounding keeps them. One backward pass
    along a random direction estimates every channel at once.
    """
    keys = tensor_keys(graph)
    random = torch.Generator().manual_seed(0)
    total: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0.0))
    hooked: set[str] = set()
    energy = 0.0

    def add(key: str, nonzero: Tensor, gradient: Tensor) -> None:
        total[key] = total[key] + (gradient.square() * nonzero).sum(_PIXELS)

    def hook(name: str, seen: Seen) -> None:
        for role, key in keys[name].items():
            if key not in hooked:
                hooked.add(key)
                seen[role].register_hook(partial(add, key, seen[role] != 0))

    for inputs in batches:
        hooked.clear()
        with torch.enable_grad():
            outputs = watch(graph, inputs, hook)
            torch.autograd.backward(outputs, [torch.randn(y.shape, generator=random).to(y) for y in outputs])
        energy += sum(float(y.detach().var()) * y.numel() for y in outputs)
        del outputs  # With them go the hooks and their masks.
    return {key: value / max(energy, 1e-20) for key, value in total.items()}

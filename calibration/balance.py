"""Rescales channels so that one INT8 scale suits a whole tensor, without changing what the graph computes.

A layer's output channel may be divided by any gain if its readers multiply it back, since ReLU and max
pooling commute with that. Residual connections tie several layers to the same gains.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, fx

from edge.calibration.channels import Channels
from edge.calibration.fuse import layers, operands
from edge.calibration.watch import tensor_keys

_STEPS = 60
_MAX_GAIN = 32.0
"""Keeps the layers that stay in FP16 well inside its range."""


def find_shifts(graph: fx.GraphModule, channels: Mapping[str, Channels]) -> dict[str, Tensor]:
    """The mean of each shortcut convolution, which is better added by the layer that it joins."""
    found, shifts = layers(graph), {}
    for node, _ in found.values():
        skip = operands(node).get("skip")
        if skip and skip.target in found and len(skip.users) == 1 and skip is not node.args[0]:
            layer = found[skip.target][1]
            if not layer.relu:
                shifts[str(skip.target)] = channels[skip.name].mean
    return shifts


def find_gains(
    graph: fx.GraphModule, channels: Mapping[str, Channels], influence: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Each layer's gains, chosen to give the least rounding noise at the graph's output."""
    gains: dict[str, Tensor] = {}
    for writers, readers in _groups(graph):
        gains |= dict.fromkeys(writers, _best_gain(graph, writers, readers, channels, influence))
    return gains


@torch.no_grad()
def apply_balance(graph: fx.GraphModule, shifts: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> None:
    for name, (node, layer) in layers(graph).items():
        sources = {role: str(source.target) for role, source in operands(node).items()}
        if name in shifts:
            layer.bias -= shifts[name].to(layer.bias)
        if sources.get("skip") in shifts:
            layer.bias += shifts[sources["skip"]].to(layer.bias)
        if name in gains:
            layer.weight /= gains[name].to(layer.bias)[:, None, None, None]
            layer.bias /= gains[name].to(layer.bias)
        if sources["input"] in gains:
            layer.weight *= gains[sources["input"]].to(layer.bias)[:, None, None]


def _groups(graph: fx.GraphModule) -> Iterator[tuple[list[str], list[str]]]:
    """Each set of layers that must share gains, with the layers that convolve its tensors."""
    found = layers(graph)
    tied = {node: {node} for node, _ in found.values()}
    for node, _ in found.values():
        if skip := operands(node).get("skip"):
            group = tied[node] | tied.get(skip, {skip})
            tied |= dict.fromkeys(group, group)
    for group in {id(group): group for group in tied.values()}.values():
        if all(other.target in found for node in group for other in (node, *node.users)):
            writers = [name for name, (node, _) in found.items() if node in group]
            if len({len(found[name][1].bias) for name in writers}) == 1:
                yield writers, [name for name, (node, _) in found.items() if node.args[0] in group]


@torch.enable_grad()
def _best_gain(
    graph: fx.GraphModule,
    writers: list[str],
    readers: list[str],
    channels: Mapping[str, Channels],
    influence: Mapping[str, Tensor],
) -> Tensor:
    """Small gains spread a channel over more steps of its tensor, but coarsen the weights that read it."""
    found, keys = layers(graph), tensor_keys(graph)
    tensors = {keys[name][role] for name in writers for role in ("output", "product")} & channels.keys()
    peaks = {key: torch.maximum(channels[key].high, -channels[key].low) for key in sorted(tensors)}
    # A channel that was quiet on these images may be loud on others.
    peaks = {key: peak + peak.median() / 2 + 1e-6 for key, peak in peaks.items()}
    levels = {key: 127 if channels[key].low.min() < 0 else 255 for key in peaks}
    weights = {name: found[name][1].weight.abs().amax((2, 3)) for name in readers}

    def noise(gain: Tensor) -> Tensor:
        total = torch.tensor(1e-20)
        for key, peak in peaks.items():
            step = ((peak / gain).log() * 16).logsumexp(0).div(16).exp() / levels[key]  # A smooth maximum.
            total = total + step**2 * (influence[key] * gain**2).sum()
        for name, weight in weights.items():
            steps = (weight * gain).amax(1) / 127
            signal = (channels[keys[name]["input"]].variance / gain**2).sum() * found[name][1].weight.shape[2]
            total = total + (influence[keys[name]["product"]] * steps**2).sum() * signal
        return total

    log_gain = (peaks[keys[writers[-1]]["output"]].log() / 2).requires_grad_()
    optimizer = torch.optim.Adam([log_gain], lr=0.1)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        noise(log_gain.exp()).log().backward()
        optimizer.step()
    return (log_gain - log_gain.mean()).detach().exp().clamp(1 / _MAX_GAIN, _MAX_GAIN)

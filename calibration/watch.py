"""Runs a fused graph while looking at the tensors in and around each layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from edge.calibration.fuse import Layer, layers, operands

Inputs = Sequence[Tensor]
Seen = dict[str, Tensor]
"""A layer's tensors by role: `input`, `skip` if it has one, `product` (the convolution's own), `output`."""


def watch(graph: fx.GraphModule, inputs: Inputs, visit: Callable[[str, Seen], None]) -> list[Tensor]:
    """Calls `visit(layer name, tensors)` for each layer. Returns the graph's float outputs."""

    class Watcher(fx.Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            layer = self.fetch_attr(target)
            if not isinstance(layer, Layer):
                return super().call_module(target, args, kwargs)
            seen = dict(zip(("input", "skip"), args, strict=False))
            if torch.is_grad_enabled():
                seen["input"].requires_grad_()
            seen["product"] = layer.product(seen["input"])
            seen["output"] = layer.finish(seen["product"], seen.get("skip"))
            visit(target, seen)
            return seen["output"]

    outputs = Watcher(graph).run(*(x.detach() for x in inputs))
    return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.is_floating_point()]


def tensor_keys(graph: fx.GraphModule) -> dict[str, dict[str, str]]:
    """For each layer and role, a key that is the same wherever the tensor is the same."""
    keys = {}
    for name, (node, layer) in layers(graph).items():
        keys[name] = {role: source.name for role, source in operands(node).items()} | {"output": node.name}
        plain = "skip" not in keys[name] and not layer.relu and not layer.pool
        keys[name]["product"] = node.name if plain else f"{node.name}:product"
    return keys


def watch_tensors(
    graph: fx.GraphModule, inputs: Inputs, visit: Callable[[str, Tensor], None]
) -> list[Tensor]:
    """As `watch`, but calls `visit(key, tensor)` once for each tensor that may be quantized."""
    keys, done = tensor_keys(graph), set()

    def each_once(name: str, seen: Seen) -> None:
        for role, key in keys[name].items():
            if key not in done and (role != "product" or "skip" in seen):
                done.add(key)
                visit(key, seen[role])

    return watch(graph, inputs, each_once)

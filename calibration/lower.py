"""Rewrites a stage for one target: INT8 layers joined by INT8 tensors, and the rest in the target's float."""

from collections.abc import Collection

import torch
from torch import fx, nn

from edge.calibration.fuse import Layer, fuse, layers, operands
from edge.calibration.int8 import Dequantize, Grid, Int8Layer, Quantize, Target
from edge.calibration.observers import Range
from edge.calibration.statistics import Statistics


def layer_grids(ranges: dict[str, Range], target: Target, layer: Layer) -> dict[str, Grid]:
    """The grids of an INT8 layer that has float on every side."""
    roles = ["input", "output"] if target.unsigned else ["input"]
    if "skip" in ranges:
        roles += ["skip", "product"] if target.unsigned else ["skip"]
    return {role: Grid(ranges[role], target, role == "input" and layer.padding > 0) for role in roles}


@torch.no_grad()
def lower(
    module: nn.Module, target: Target, statistics: Statistics | None, float_layers: Collection[str] = ()
) -> fx.GraphModule:
    """A copy of `module` for `target`. Without statistics, every layer stays in float."""
    if statistics is None:
        return fuse(module).to(target.dtype)
    graph = statistics.balanced(module)
    chosen = {node: layer for name, (node, layer) in layers(graph).items() if name not in float_layers}

    def grid_of(tensor: fx.Node, span: Range) -> Grid:
        readers = [user for user in tensor.users if user in chosen and user.args[0] is tensor]
        return Grid(span, target, padded=any(chosen[reader].padding for reader in readers))

    lowered = {}
    for node, layer in chosen.items():
        name = str(node.target)
        ranges = statistics.ranges[name]
        grids = layer_grids(ranges, target, layer)
        grids |= {role: grid_of(tensor, ranges[role]) for role, tensor in operands(node).items()}
        if all(user in chosen for user in node.users):
            grids["output"] = grid_of(node, ranges["output"])
        lowered[node] = Int8Layer(layer, statistics.means[name], grids, target).to(layer.weight.device)

    graph.to(target.dtype)  # Before the INT8 layers go in, since their scales stay in FP32.
    for node, int8 in lowered.items():
        graph.set_submodule(str(node.target), int8)
    _convert_at_borders(graph, lowered)
    graph.recompile()
    return graph


def _convert_at_borders(graph: fx.GraphModule, lowered: dict[fx.Node, Int8Layer]) -> None:
    for tensor in list(graph.graph.nodes):
        int8_users = [user for user in tensor.users if user in lowered]
        grid = lowered[tensor].output if tensor in lowered else None
        if grid:
            converter: nn.Module = Dequantize(grid)
            users = [user for user in tensor.users if user not in lowered]
        elif users := int8_users:
            first = lowered[users[0]]
            converter = Quantize(first.input if users[0].args[0] is tensor or not first.skip else first.skip)
        if users:
            graph.add_submodule(name := f"{tensor.name}_converter", converter)
            with graph.graph.inserting_after(tensor):
                converted = graph.graph.call_module(name, (tensor,))
            for user in users:
                user.replace_input_with(tensor, converted)

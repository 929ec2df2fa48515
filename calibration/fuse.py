"""Rewrites a network so that each convolution, with what one kernel can do after it, is a single layer."""

import copy
import operator
from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Layer(nn.Module):
    """`pool(relu(conv(x) + skip))`, where each step after the convolution is optional."""

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        bias = torch.zeros_like(conv.weight[:, 0, 0, 0]) if conv.bias is None else conv.bias
        self.weight, self.bias = nn.Parameter(conv.weight, False), nn.Parameter(bias, False)
        self.stride = conv.stride[0]
        self.padding = int(conv.padding[0])
        self.dilation = conv.dilation[0]
        self.relu = False
        self.pool: nn.MaxPool2d | None = None

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return self.finish(self.product(x), skip)

    def product(self, x: Tensor) -> Tensor:
        return torch.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)

    def finish(self, y: Tensor, skip: Tensor | None) -> Tensor:
        y = y if skip is None else y + skip
        y = y.relu() if self.relu else y
        return self.pool(y) if self.pool else y


class _Tracer(fx.Tracer):
    """Looks only inside modules that hold a convolution, so the others may contain any code."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.Conv2d) or not any(isinstance(child, nn.Conv2d) for child in m.modules())


def fuse(module: nn.Module) -> fx.GraphModule:
    """A copy that computes the same in inference, with BatchNorm folded and convolutions as `Layer`s."""
    module = copy.deepcopy(module).eval().requires_grad_(False)
    graph = fx.GraphModule(module, _Tracer().trace(module))
    for node in list(graph.graph.nodes):
        if isinstance(module_of(graph, node), (nn.Identity, nn.Dropout)):
            _absorb(node.args[0], node)
    calls = Counter(node.target for node in graph.graph.nodes)
    for node in list(graph.graph.nodes):
        conv = module_of(graph, node)
        if type(conv) is nn.Conv2d and calls[node.target] == 1:
            _fuse_from(graph, node, conv)
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph.to(memory_format=torch.channels_last)


def module_of(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return graph.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def layers(graph: fx.GraphModule) -> dict[str, tuple[fx.Node, Layer]]:
    """The graph's layers by name, in the order that they run."""
    found = ((node, module_of(graph, node)) for node in graph.graph.nodes)
    return {str(node.target): (node, layer) for node, layer in found if isinstance(layer, Layer)}


def operands(node: fx.Node) -> dict[str, fx.Node]:
    """A layer's `input` and, if it has one, its `skip`."""
    return dict(zip(("input", "skip"), cast(tuple[fx.Node, ...], node.args), strict=False))


def _fuse_from(graph: fx.GraphModule, node: fx.Node, conv: nn.Conv2d) -> None:
    def follower() -> Any:
        return next(iter(node.users)) if len(node.users) == 1 else None

    if type(norm := module_of(graph, follower())) is nn.BatchNorm2d and norm.track_running_stats:
        conv = fuse_conv_bn_eval(conv, norm)
        graph.set_submodule(str(node.target), conv)
        _absorb(node, follower())
    square = all(isinstance(v, tuple) and v[0] == v[1] for v in (conv.stride, conv.padding, conv.dilation))
    if conv.groups != 1 or conv.padding_mode != "zeros" or not square:
        return
    layer = Layer(conv)
    graph.set_submodule(str(node.target), layer)
    add = follower()
    if add and add.target is operator.add and len(add.all_input_nodes) == 2:
        (skip,) = set(add.all_input_nodes) - {node}
        add.prepend(node)
        node.args = (*node.args, skip)
        _absorb(node, add)
    if isinstance(module_of(graph, follower()), nn.ReLU):
        layer.relu = True
        _absorb(node, follower())
    if isinstance(pool := module_of(graph, follower()), nn.MaxPool2d) and _is_plain(pool):
        layer.pool = pool
        _absorb(node, follower())


def _is_plain(pool: nn.MaxPool2d) -> bool:
    sizes = (pool.kernel_size, pool.stride, pool.padding)
    return all(isinstance(size, int) for size in sizes) and pool.dilation == 1 and not pool.ceil_mode


def _absorb(keeper: Any, node: fx.Node) -> None:
    node.replace_all_uses_with(keeper)
    node.graph.erase_node(node)

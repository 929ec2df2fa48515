"""Exports each of our operators as an ONNX function, whose body is its reference in standard operators."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from edge.cpp_ext.modules import KernelModule, kernel_modules
from edge.export.graphs import as_function, to_onnx
from edge.export.weights import WeightsFile
from edge.models.base import Stage

DOMAIN = "edge"

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Call:
    """One use of an operator. Each has a function of its own, since a body is traced at fixed sizes."""

    module: KernelModule
    inputs: tuple[Tensor, ...]
    output: Tensor


class _Placeholder(nn.Module):
    """Exports as one node for each call, named after its function."""

    def __init__(self, functions: dict[Shapes, tuple[str, Call]]) -> None:
        super().__init__()
        self.functions = functions

    def forward(self, *inputs: Tensor) -> Tensor:
        name, call = self.functions[_row_shapes(inputs)]
        shape = (inputs[0].shape[0], *call.output.shape[1:])
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{name}", inputs, dtype=call.output.dtype, shape=shape, version=1
        )


def to_onnx_with_functions(
    stage: Stage, weights: WeightsFile | None = None
) -> tuple[onnx.ModelProto, dict[str, Call]]:
    """The stage's graph, and the call behind each function in it."""
    if not kernel_modules(stage.module):
        return to_onnx(stage, weights), {}
    module, calls = copy.deepcopy(stage.module), dict[str, Call]()
    for path, by_shape in _trace_calls(stage).items():
        named = {
            shapes: (f"{call.module.operator}_{len(calls) + i}", call)
            for i, (shapes, call) in enumerate(by_shape.items())
        }
        module.set_submodule(path, _Placeholder(named))
        calls |= dict(named.values())
    model = to_onnx(replace(stage, module=module), weights)
    model.functions.extend(_function(name, call) for name, call in calls.items())
    return model, calls


@torch.no_grad()
def _trace_calls(stage: Stage) -> dict[str, dict[Shapes, Call]]:
    found: dict[str, dict[Shapes, Call]] = {}
    with ExitStack() as hooks:
        for path, module in kernel_modules(stage.module).items():
            hooks.enter_context(module.register_forward_hook(partial(_note, found.setdefault(path, {}))))
        stage.module(*stage.example(3).values())
    return found


def _note(
    calls: dict[Shapes, Call], module: KernelModule, inputs: tuple[Tensor, ...], output: Tensor
) -> None:
    calls[_row_shapes(inputs)] = Call(module, inputs, output)


def _row_shapes(tensors: tuple[Tensor, ...]) -> Shapes:
    return tuple(tuple(tensor.shape[1:]) for tensor in tensors)


def _function(name: str, call: Call) -> onnx.FunctionProto:
    inputs = {f"input_{index}": tensor.contiguous() for index, tensor in enumerate(call.inputs)}
    body = to_onnx(Stage(call.module, lambda _: inputs, ("result",)))
    return as_function(DOMAIN, name, body)

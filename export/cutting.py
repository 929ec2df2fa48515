"""Cuts a graph at our operators, so that the runtime can launch their kernels between TensorRT engines."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import NodeProto, helper

from edge.export.functions import Call
from edge.models.base import Stage
from edge.runtime.backends.cpu import open_session
from edge.runtime.bundle import Cut, GraphSpec, KernelSpec, TensorSpec
from edge.runtime.errors import EdgeError


@dataclass
class _Piece:
    """The nodes between two kernels."""

    nodes: set[int] = field(default_factory=set)
    inputs: dict[str, None] = field(default_factory=dict)
    outputs: dict[str, None] = field(default_factory=dict)


def cut(
    model: onnx.ModelProto, calls: Mapping[str, Call], stage: Stage, prefix: str
) -> tuple[Cut, dict[str, onnx.ModelProto]]:
    """The steps that do the stage's work, and their graphs by file name."""
    graph, specs = model.graph, _row_tensors(model, stage)
    kernels = [node for node in graph.node if node.op_type in calls]
    made_by = {name: index for index, node in enumerate(graph.node) for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    ready, owners = {value.name for value in graph.input}, dict[str, _Piece]()

    def gather(piece: _Piece, names: Iterable[str]) -> None:
        """A float tensor that an earlier piece has is passed on. Sizes and indices are computed again."""
        todo = list(names)
        while todo:
            name = todo.pop()
            if name in ready or owners.get(name, piece) is not piece:
                piece.inputs[name] = None
                if name in owners:
                    owners[name].outputs[name] = None
            elif name and name not in constants and made_by[name] not in piece.nodes:
                piece.nodes.add(made_by[name])
                node = graph.node[made_by[name]]
                owners.update(
                    {
                        out: piece
                        for out in node.output
                        if out in specs and "float" in specs[out].dtype and out not in owners
                    }
                )
                todo += node.input

    pieces = []
    for wanted, kernel in [*((node.input, node) for node in kernels), (stage.outputs, None)]:
        pieces.append(piece := _Piece())
        if missing := [name for name in wanted if name not in specs]:
            raise EdgeError(f"cannot cut {prefix}: {missing[0]} does not have one row for each input")
        fresh = [name for name in wanted if name not in ready and name not in owners]
        gather(piece, fresh)
        owners |= dict.fromkeys(fresh, piece)
        for name in set(wanted) & owners.keys():
            owners[name].outputs[name] = None
        ready |= set(kernel.output) if kernel else set()

    steps: list[GraphSpec | KernelSpec] = []
    graphs: dict[str, onnx.ModelProto] = {}
    for piece, kernel in zip(pieces, [*kernels, None], strict=True):
        if piece.outputs:
            inputs, outputs = (
                {name: specs[name] for name in sorted(names)} for names in (piece.inputs, piece.outputs)
            )
            steps.append(step := GraphSpec(f"{prefix}.{len(graphs)}.onnx", inputs, outputs))
            graphs[step.file] = _extract(model, [graph.node[index] for index in sorted(piece.nodes)], step)
        if kernel:
            call = calls[kernel.op_type]
            attributes = call.module.attributes(*call.inputs)
            steps.append(
                KernelSpec(
                    call.module.operator,
                    list(kernel.input),
                    {name: specs[name] for name in kernel.output},
                    attributes,
                )
            )
    return steps, graphs


def _row_tensors(model: onnx.ModelProto, stage: Stage) -> dict[str, TensorSpec]:
    """The tensors that have one row for each input, found by running the graph at two batch sizes."""
    exposed = copy.deepcopy(model)
    names = [name for node in model.graph.node for name in node.output]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in stage.outputs)
    session, runs = open_session(exposed.SerializeToString(), as_written=True), []
    for rows in (2, 3):
        inputs = {name: tensor.numpy() for name, tensor in stage.example(rows).items()}
        values = inputs | dict(zip(names, session.run(names, inputs), strict=True))
        runs.append(
            {
                name: TensorSpec(v.dtype.name, v.shape[1:])
                for name, v in values.items()
                if v.shape[:1] == (rows,)
            }
        )
    return {name: spec for name, spec in runs[0].items() if runs[1].get(name) == spec}


def _extract(model: onnx.ModelProto, nodes: list[NodeProto], step: GraphSpec) -> onnx.ModelProto:
    def declare(tensors: Mapping[str, TensorSpec]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), ["batch", *spec.shape]
            )
            for name, spec in tensors.items()
        ]

    used = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = helper.make_graph(nodes, step.file, declare(step.inputs), declare(step.outputs), constants)
    opsets = [entry for entry in model.opset_import if not entry.domain]
    return helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)

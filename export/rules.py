"""TensorRT's rules for a graph. One that breaks them is refused, or runs slower in INT8 than in FP16."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_WEIGHTED = ("Conv", "Gemm", "MatMul")
_MAX_TOP_K = 3840
_BANNED = {
    **dict.fromkeys(
        ("Loop", "Scan", "If", "GRU", "LSTM", "RNN"), "control flow cannot be captured in a CUDA graph"
    ),
    **dict.fromkeys(("NonZero", "NonMaxSuppression"), "a shape that depends on data cannot be captured"),
    **dict.fromkeys(("SplitToSequence", "SequenceConstruct"), "TensorRT has no sequences"),
    "BatchNormalization": "it must be folded into the convolution before it",
}


def violations(model: onnx.ModelProto) -> list[str]:
    """Each broken rule, with the node that breaks it."""
    rules = _Rules(model.graph)
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    found = [] if opset in (19, 20) else [f"opset {opset} is not 19 or 20"]
    defined = {(function.domain, function.name) for function in model.functions}
    nodes = [node for node in model.graph.node if (node.domain, node.op_type) not in defined]
    nodes += [node for function in model.functions for node in function.node]
    return found + [f"{node.op_type} {node.name}: {fault}" for node in nodes for fault in rules.of(node)]


def cast_pixels_first(graph: onnx.GraphProto) -> None:
    """Has `Shape` read a uint8 input after its `Cast`. The exporter reads every size from the inputs."""
    for name in _uint8_inputs(graph):
        readers = [node for node in graph.node if name in node.input]
        cast = next((node for node in readers if node.op_type == "Cast"), None)
        shapes = [node for node in readers if node.op_type == "Shape"]
        if cast and shapes:
            for node in shapes:
                node.input[0] = cast.output[0]
            graph.node.sort(key=lambda node: name not in node.input)


def _uint8_inputs(graph: onnx.GraphProto) -> set[str]:
    return {value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8}


class _Rules:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._pixels = _uint8_inputs(graph)
        self._writer = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def of(self, node: NodeProto) -> Iterator[str]:
        if node.domain not in ("", "ai.onnx"):
            yield "it is not a standard operator"
        if self._pixels.intersection(node.input) and node.op_type != "Cast":
            yield "a uint8 input may feed only a Cast"
        if node.op_type in _BANNED:
            yield _BANNED[node.op_type]
        elif node.op_type in (_Q, _DQ):
            yield from self._scales(node)
        elif node.op_type in _WEIGHTED:
            yield from self._weighted(node)
        elif node.op_type == "Add":
            yield from self._residual(node)
        elif node.op_type == "TopK" and (self._value(node.input[1]) > _MAX_TOP_K).any():
            yield f"k is over {_MAX_TOP_K}"
        elif node.op_type == "Pow" and self._kind(node.input[0]) == "Sub" and self._feeds(node, "ReduceMean"):
            yield "a decomposed LayerNorm overflows in FP16; use LayerNormalization"

    def _scales(self, node: NodeProto) -> Iterator[str]:
        scale = self._value(node.input[1])
        if scale.dtype != np.float32 or not (scale.size and np.isfinite(scale).all() and (scale > 0).all()):
            yield "scales must be constant, FP32, finite and positive"
        zero = self._value(node.input[2] if len(node.input) > 2 else "")
        if zero.dtype.name not in ("int8", "float8_e4m3fn") or zero.astype(np.float32).any():
            yield "the zero point must be an int8 or FP8 0"
        if scale.size > 1 and node.input[0] not in self._constants:
            yield "per-channel scales are for weights only"

    def _weighted(self, node: NodeProto) -> Iterator[str]:
        data, weight, *bias = (self._kind(name) == _DQ for name in node.input)
        if node.op_type == "Conv" and data != weight:
            yield "its input and its weights must both be quantized, or neither"
        if any(bias):
            yield "the bias must stay float"

    def _residual(self, node: NodeProto) -> Iterator[str]:
        fused = [name for name in node.input if self._is_int8_conv(name)]
        quantized = [name for name in node.input if self._kind(name) == _DQ]
        if fused and not quantized and not any(name in self._constants for name in node.input):
            yield "the skip input must be quantized"
        if len(quantized) == 2 and any(self._is_int8_conv(self._before_pair(name)) for name in quantized):
            yield "the convolution's output must not be quantized before the add"

    def _is_int8_conv(self, name: str) -> bool:
        return self._kind(name) == "Conv" and self._kind(self._writer[name].input[0]) == _DQ

    def _before_pair(self, name: str) -> str:
        """The tensor that a Q and DQ pair was made from."""
        source = self._writer[name].input[0]
        return self._writer[source].input[0] if self._kind(source) == _Q else ""

    def _feeds(self, node: NodeProto, kind: str) -> bool:
        return any(reader.op_type == kind for reader in self._readers[node.output[0]])

    def _kind(self, name: str) -> str:
        return self._writer[name].op_type if name in self._writer else ""

    def _value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else np.empty(0)

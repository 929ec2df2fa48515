"""Stores a variant's large tensors as ONNX external data: in one file, and once for all the stages."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnxscript import ir

from edge.export import blocks

_LEAST_BYTES = 1 << 12
_ALIGNMENT = 64
_READ_AS_STORED = ("Gemm", "Gather", "DequantizeLinear")
"""Simplifying a graph never changes the weights of these operators."""


def detach_weights(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Turns large weights into inputs, so that they are not copied each time that the graph is."""
    detached = {}
    for name, value in list(graph.initializers.items()):
        tensor, readers = value.const_value, [use.node for use in value.uses()]
        as_stored = all(node.op_type in _READ_AS_STORED or node.domain == blocks.DOMAIN for node in readers)
        if tensor is not None and as_stored and _is_large(tensor):
            detached[name] = tensor
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
    return detached


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[bytes, int] = {}
        path.write_bytes(bytes(_ALIGNMENT))  # An empty file cannot be mapped.

    def attach(self, graph: onnx.GraphProto, detached: Mapping[str, ir.TensorProtocol]) -> None:
        """Makes external data of its large initializers, and of the detached weights that it reads."""
        for initializer in graph.initializer:
            if _is_large(tensor := ir.from_proto(initializer)):
                initializer.CopyFrom(self._stored(initializer.name, tensor))
        read = {name for node in graph.node for name in node.input}
        graph.initializer.extend(self._stored(name, x) for name, x in detached.items() if name in read)
        for value in [value for value in graph.input if value.name in detached]:
            graph.input.remove(value)

    def _stored(self, name: str, tensor: ir.TensorProtocol) -> onnx.TensorProto:
        data = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._offsets[digest] = file.tell()
                file.write(data)
        stored = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        stored.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {
            "location": self.path.name,
            "offset": self._offsets[digest],
            "length": len(data),
        }.items():
            stored.external_data.add(key=key, value=str(value))
        return stored


def _is_large(tensor: ir.TensorProtocol) -> bool:
    """Vectors, such as scales, stay in the graph, where the checks read them."""
    return len(tensor.shape) > 1 and tensor.nbytes >= _LEAST_BYTES

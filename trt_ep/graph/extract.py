"""Cuts a set of nodes out as a model of its own."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx

from trt_ep.graph.model import Constant, Graph, bodies, walk, without_shape
from trt_ep.spec import dtypes
from trt_ep.spec.digest import digest
from trt_ep.spec.partitioning import Bytes, Subgraph

_PROTOBUF_LIMIT = 1_800_000_000
_NODE_NAME = re.compile(r"node_(\d+)_")


@dataclass(frozen=True)
class Piece:
    """A model that lacks only its constants."""

    model: onnx.ModelProto
    constants: Mapping[str, Constant]

    def for_onnxruntime(self) -> Subgraph:
        size = sum(len(constant.data or b"") for constant in self.constants.values())
        return self._serialize(inline=self.constants if size < _PROTOBUF_LIMIT else ())

    def for_tensorrt(self) -> Subgraph:
        # A support query is sent no weights, but the parser checks the values of scales and zero points.
        nodes = (node for outer in self.model.graph.node for node in walk(outer))
        quantizers = (node for node in nodes if node.op_type in ("QuantizeLinear", "DequantizeLinear"))
        return self._serialize(inline={name for node in quantizers for name in node.input[1:]})

    def digests(self) -> tuple[str, str]:
        """Of the structure, and of the constants' values."""
        values = (
            part
            for name, constant in self.constants.items()
            for part in (name.encode(), constant.header.SerializeToString(), constant.digest.encode())
        )
        return digest(self.model.SerializeToString(deterministic=True)), digest(*values)

    def _serialize(self, inline: Collection[str]) -> Subgraph:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        weights: dict[str, Bytes] = {}
        for name, constant in self.constants.items():
            apart = constant.data is not None and name not in inline
            constant.write(model.graph.initializer.add(), name, str(len(weights)) if apart else None)
            if apart and constant.data is not None:
                weights[name] = constant.data
        return Subgraph(model.SerializeToString(), weights)


def boundary(graph: Graph, nodes: Sequence[int]) -> tuple[list[str], list[str]]:
    """The tensors that enter and leave a set of nodes, constants aside."""
    inside = set(nodes)
    read = dict.fromkeys(name for index in nodes for name in graph.nodes[index].inputs)
    results = set(graph.outputs)
    inputs = [name for name in read if name not in graph.constants and graph.producer.get(name) not in inside]
    outputs = [
        name
        for index in nodes
        for name in graph.nodes[index].outputs
        if name in results or not inside.issuperset(graph.consumers.get(name, ()))
    ]
    return inputs, outputs


def extract(graph: Graph, nodes: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> Piece:
    """Names are kept, so that ONNX Runtime's errors speak of the user's model. Inferred shapes are not asserted."""
    model = graph.empty_model()
    model.graph.node.extend(graph.nodes[index].proto for index in nodes)
    for name in inputs:
        declared = name in graph.inputs
        model.graph.input.add(name=name, type=graph.types[name] if declared else _bare_type(graph, name))
    for name in outputs:
        model.graph.output.add(name=name, type=_bare_type(graph, name))
    used = (*(name for index in nodes for name in graph.nodes[index].inputs), *outputs)
    return Piece(model, {name: graph.constants[name] for name in used if name in graph.constants})


def extract_canonical(graph: Graph, nodes: Sequence[int]) -> tuple[Piece, dict[str, str]]:
    """The nodes under names that are safe for TensorRT and depend on nothing else in the model.

    Also returns each tensor's new name. Free dimensions lose theirs: TensorRT holds two dimensions
    of one name to be equal, and ONNX Runtime does not.
    """
    inputs, outputs = boundary(graph, nodes)
    piece = extract(graph, nodes, inputs, outputs)
    names = {name: f"input_{i}" for i, name in enumerate(inputs)}
    names |= {name: f"output_{i}" for i, name in enumerate(outputs)}

    def rename(name: str) -> str:
        return name and names.setdefault(name, f"tensor_{len(names)}")

    for value in piece.model.graph.input:
        spec = graph.spec(value.name)
        shape = [size if isinstance(size, int) else None for size in spec.shape or ()]
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtypes.BY_NAME[spec.type].onnx, shape))
    for value in (*piece.model.graph.input, *piece.model.graph.output):
        value.name = rename(value.name)
    for position, outer in enumerate(piece.model.graph.node):
        for count, node in enumerate(walk(outer)):
            node.name = f"node_{position}_{count}"
            node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
            node.domain = "" if node.domain == "ai.onnx" else node.domain
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
            for body in bodies(node):
                body.name = "body"
                body.ClearField("value_info")
                for value in (*body.input, *body.output):
                    value.name = rename(value.name)
                for tensor in body.initializer:
                    tensor.name = rename(tensor.name)
    return Piece(piece.model, {rename(name): constant for name, constant in piece.constants.items()}), names


def smallest_piece() -> Piece:
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[1] input_0) => (float[1] output_0) {output_0 = Relu(input_0)}'
    )
    return Piece(onnx.parser.parse_model(text), {})


def named_positions(message: str) -> list[int]:
    """Which nodes of a canonical piece a message from TensorRT names."""
    return list(dict.fromkeys(map(int, _NODE_NAME.findall(message))))


def _bare_type(graph: Graph, name: str) -> onnx.TypeProto | None:
    return without_shape(graph.types[name]) if name in graph.types else None

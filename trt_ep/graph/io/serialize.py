"""Serializes onnx_ir models for TensorRT and ONNX Runtime, and avoids copying the weights where it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph import efficient_nms
from trt_ep.graph.context import ValueContext
from trt_ep.graph.io.wire import WEIGHT_BYTES
from trt_ep.graph.nodes import all_graphs, bodies, reads
from trt_ep.graph.types import type_proto
from trt_ep.spec.digest import Bytes
from trt_ep.spec.partitioning import Subgraph

PROTOBUF_LIMIT = 1_800_000_000
"""The bytes of weights that one message can hold, with room for the rest of a model."""


def is_weight(value: ir.Value) -> bool:
    """Returns whether the value is a constant so large that its contents decide nothing about the graph's structure."""
    tensor = value.const_value
    return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= WEIGHT_BYTES


def to_proto(
    model: ir.Model, apart: Callable[[ir.Value], bool] = is_weight
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Returns the model as a message, and separately the constants that `apart` picks, to which the message refers.

    Only inputs keep their shapes. If inferred shapes were declared, a flaw in inference would become an error.
    """
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    weights: dict[str, ir.TensorProtocol] = {}
    proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in sorted(model.opset_imports.items()))
    proto.graph.name = "trt_ep"
    for value in model.graph.inputs:
        proto.graph.input.add(name=value.name, type=type_proto(value))
    for value in model.graph.outputs:
        output_type = type_proto(value, with_shape=False)
        proto.graph.output.add(name=value.name, type=output_type if output_type.ByteSize() else None)
    for node in model.graph:
        ir.serde.serialize_node_into(proto.graph.node.add(), node)
    for body in graphs_in(proto.graph)[1:]:
        body.ClearField("value_info")
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        target = proto.graph.initializer.add(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        if apart(value):
            target.data_location = onnx.TensorProto.EXTERNAL
            target.external_data.add(key="location", value=str(len(weights)))
            weights[name] = tensor
        elif tensor.dtype == ir.DataType.STRING:
            target.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
        else:
            target.raw_data = tensor.tobytes()
    return proto, weights


def for_onnxruntime(model: ir.Model) -> Subgraph:
    """Serializes the model as one message, or with its weights apart if they would pass protobuf's limit.

    It renames plugin nodes and the values of some bodies, so give it a copy.
    """
    for body in model.graph.subgraphs():
        for value in (*body.inputs, *body.outputs):
            value.name = ValueContext(value).name_for_operator or value.name
    functions = efficient_nms.functions_for(model)
    needs_weights_apart = is_too_large(model)
    proto, weights = to_proto(model, lambda value: needs_weights_apart and is_weight(value))
    _declare_captured_types(model, proto)
    if functions:
        proto.functions.extend(functions)
        proto.ir_version = max(proto.ir_version, 8)
    return Subgraph(proto.SerializeToString(), {name: raw_bytes(tensor) for name, tensor in weights.items()})


def _declare_captured_types(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Has the body of an operator such as BeamSearch declare the type of each value that it captures.

    ONNX Runtime 1.23 passes those types on to the bodies of ONNX's own operators only.
    """
    for graph, graph_proto in zip(all_graphs(model.graph), graphs_in(proto.graph), strict=True):
        for position, node in enumerate(graph):
            if not node.domain:
                continue
            for body, body_proto in zip(bodies(node), bodies_of(graph_proto.node[position]), strict=True):
                for value in dict.fromkeys(value for inner in body for value in reads(inner)):
                    if value.graph is not body and value.type is not None:
                        body_proto.value_info.add(name=value.name, type=type_proto(value, with_shape=False))


def is_too_large(model: ir.Model) -> bool:
    """Returns whether the model's weights would not fit in one protobuf message."""
    weights = (value.const_value for value in model.graph.initializers.values() if is_weight(value))
    return sum(tensor.nbytes for tensor in weights if tensor) > PROTOBUF_LIMIT


def raw_bytes(tensor: ir.TensorProtocol) -> Bytes:
    """Returns a tensor's contents in ONNX's layout. It copies them only if they are not in that layout already."""
    if isinstance(tensor, ir.PackedTensor):
        return np.ascontiguousarray(tensor.numpy_packed()).reshape(-1).data
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yields the graphs in the attributes of a protobuf node."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        else:
            yield from attribute.graphs


def graphs_in(owner: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.GraphProto]:
    """Returns a protobuf graph and then all the bodies inside it, or just the bodies inside a function."""
    graphs = [owner] if isinstance(owner, onnx.GraphProto) else []
    for node in owner.node:
        for body in bodies_of(node):
            graphs += graphs_in(body)
    return graphs


def trivial_subgraph() -> Subgraph:
    """Returns a model of one Relu, which any working builder accepts."""
    graph = "g (float[1] input_0) => (float[1] output_0) { output_0 = Relu(input_0) }"
    return Subgraph(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString())


def from_subgraph(subgraph: Subgraph) -> ir.Model:
    """Reads a serialized subgraph back as a model, with every type that ONNX's inference can give."""
    proto = onnx.load_model_from_string(subgraph.model)
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto)
    model = ir.from_proto(proto)
    for name, data in subgraph.weights.items():
        value = model.graph.initializers[name]
        assert value.const_value is not None
        value.const_value = tensor_from_bytes(data, value.const_value.dtype, value.const_value.shape.numpy())
    return model


def tensor_from_bytes(data: Bytes, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """Returns a tensor that shares these bytes. This is the reverse of `raw_bytes`."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(np.frombuffer(data, np.uint8), dtype, shape=shape)
    return ir.Tensor(np.frombuffer(data, dtype.numpy()).reshape(shape), dtype)

"""From onnx_ir to the bytes that TensorRT and ONNX Runtime read, with no copy of the weights that can be spared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph import efficient_nms
from trt_ep.graph.io.wire import WEIGHT_BYTES
from trt_ep.graph.types import type_proto
from trt_ep.spec.digest import Bytes
from trt_ep.spec.partitioning import Subgraph

PROTOBUF_LIMIT = 1_800_000_000
"""The bytes of weights that one message can hold, with room for the rest of a model."""


def is_weight(value: ir.Value) -> bool:
    """Whether it is a constant so large that its contents decide nothing about the graph's structure."""
    tensor = value.const_value
    return tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= WEIGHT_BYTES


def to_proto(
    model: ir.Model, apart: Callable[[ir.Value], bool] = is_weight
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model with only references to the constants that `apart` picks, and those constants.

    Only inputs keep their shapes: an inferred one that was asserted would turn a flaw in inference into an error.
    """
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    weights: dict[str, ir.TensorProtocol] = {}
    proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in sorted(model.opset_imports.items()))
    proto.graph.name = "trt_ep"
    for value in model.graph.inputs:
        proto.graph.input.add(name=value.name, type=type_proto(value))
    for value in model.graph.outputs:
        proto.graph.output.add(name=value.name, type=t if (t := type_proto(value, False)).ByteSize() else None)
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
    """One message, unless that would pass protobuf's limit. It renames the model's plugin nodes, so give it a copy."""
    functions = efficient_nms.functions_for(model)
    proto, weights = to_proto(model, is_weight if is_too_large(model) else lambda _: False)
    if functions:
        proto.functions.extend(functions)
        proto.ir_version = max(proto.ir_version, 8)
    return Subgraph(proto.SerializeToString(), {name: raw_bytes(tensor) for name, tensor in weights.items()})


def is_too_large(model: ir.Model) -> bool:
    """Whether its weights would not fit in one protobuf message."""
    weights = (value.const_value for value in model.graph.initializers.values() if is_weight(value))
    return sum(tensor.nbytes for tensor in weights if tensor) > PROTOBUF_LIMIT


def raw_bytes(tensor: ir.TensorProtocol) -> Bytes:
    """A tensor's contents as ONNX lays them out, in place where they already lie so."""
    if isinstance(tensor, ir.PackedTensor):
        return np.ascontiguousarray(tensor.numpy_packed()).reshape(-1).data
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def graphs_in(graph: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.GraphProto]:
    """A graph in protobuf, and then all the bodies inside it."""
    inner = (g for node in graph.node for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs))
    return [*([graph] if isinstance(graph, onnx.GraphProto) else []), *(each for g in inner for each in graphs_in(g))]


def trivial_subgraph() -> Subgraph:
    """One Relu, which any working builder takes."""
    graph = "g (float[1] input_0) => (float[1] output_0) { output_0 = Relu(input_0) }"
    return Subgraph(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString())


def from_subgraph(subgraph: Subgraph) -> ir.Model:
    """The model again, with every type that ONNX's inference can give."""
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
    """The reverse of `raw_bytes`, with no copy."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(np.frombuffer(data, np.uint8), dtype, shape=shape)
    return ir.Tensor(np.frombuffer(data, dtype.numpy()).reshape(shape), dtype)

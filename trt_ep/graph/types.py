"""Converts types and shapes between onnx_ir, protobuf and `TensorSpec`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from trt_ep.graph.context import ValueContext
from trt_ep.spec.partitioning import Dim, TensorSpec

_ELEMENT_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}
_TENSOR_TYPES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType}


def type_name(proto: onnx.TypeProto) -> str:
    """Returns the type as ONNX Runtime writes it, or an empty string if any part of it is unknown."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return _wrapped("tensor(", element_name(proto.tensor_type.elem_type))
        case "sparse_tensor_type":
            return _wrapped("sparse_tensor(", element_name(proto.sparse_tensor_type.elem_type))
        case "sequence_type":
            return _wrapped("seq(", type_name(proto.sequence_type.elem_type))
        case "optional_type":
            return _wrapped("optional(", type_name(proto.optional_type.elem_type))
        case "map_type":
            return _wrapped(f"map({element_name(proto.map_type.key_type)},", type_name(proto.map_type.value_type))
    return ""


def _wrapped(opening: str, inner: str) -> str:
    return f"{opening}{inner})" if inner else ""


def element_name(code: int) -> str:
    """Returns the name of an ONNX element type in lower case, or an empty string for an unknown number."""
    return _ELEMENT_NAMES.get(code, "")


def type_proto(value: ir.Value, with_shape: bool = True) -> onnx.TypeProto:
    """Returns the value's type as a protobuf message, which is empty if the type is unknown."""
    proto = onnx.TypeProto()
    protobuf_type = ValueContext(value).protobuf_type
    if protobuf_type is not None:
        proto.CopyFrom(protobuf_type)
    elif value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if with_shape and value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def set_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    """Gives the value this type and shape, unless the type is incomplete."""
    name = type_name(proto)
    if "map(" in name or "sparse_tensor(" in name:
        ValueContext(value).protobuf_type = proto
    elif name:
        value.type = ir.serde.deserialize_type_proto_for_type(proto)
        value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def type_text(value: ir.Value) -> str:
    """Returns the value's type as ONNX Runtime writes it, or an empty string if it is unknown."""
    if isinstance(value.type, ir.TensorType):
        return _TENSOR_TYPES[value.type.dtype]
    return type_name(type_proto(value))


def spec_of(value: ir.Value) -> TensorSpec:
    """Returns what is known of the value, as plain data."""
    if not isinstance(value.type, ir.TensorType):
        return TensorSpec(value.name or "", type_text(value))
    shape = None
    if value.shape is not None:
        shape = tuple(size if isinstance(size, int) else size.value for size in value.shape)
    return TensorSpec(value.name or "", type_text(value), shape, ValueContext(value).element_formulas)


def declared_spec(info: onnx.ValueInfoProto) -> TensorSpec:
    """Returns an input or output as the file declares it."""
    if not info.type.tensor_type.HasField("shape"):
        return TensorSpec(info.name, type_name(info.type))
    return TensorSpec(info.name, type_name(info.type), tuple(map(_declared_dim, info.type.tensor_type.shape.dim)))


def _declared_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or None


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    """Returns the declaration of an input or output. This is the reverse of `declared_spec`."""
    proto = _type_named(spec.type, spec.shape)
    return onnx.ValueInfoProto(name=spec.name, type=proto if proto.ByteSize() else None)


def _type_named(name: str, shape: Sequence[Dim] | None = None) -> onnx.TypeProto:
    kind, _, inner = name[:-1].partition("(")
    match kind:
        case "tensor":
            return onnx.helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), shape)
        case "sparse_tensor":
            return onnx.helper.make_sparse_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), shape)
        case "seq":
            return onnx.helper.make_sequence_type_proto(_type_named(inner))
        case "optional":
            return onnx.helper.make_optional_type_proto(_type_named(inner))
        case "map":
            key, _, value = inner.partition(",")
            return onnx.helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), _type_named(value))
    return onnx.TypeProto()


def static_sizes(value: ir.Value) -> list[int | None] | None:
    """Returns the value's shape with None for each free dimension, or None if its rank is unknown."""
    if value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def element_count(value: ir.Value) -> int | None:
    """Returns the number of elements in the value, or None unless all its sizes are fixed."""
    sizes = static_sizes(value)
    if sizes is None or None in sizes:
        return None
    return math.prod(size for size in sizes if size is not None)

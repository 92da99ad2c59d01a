"""Types and shapes, between onnx_ir, protobuf and `TensorSpec`. onnx_ir has no maps, so those ride in `meta`."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from trt_ep.spec.partitioning import Dim, TensorSpec


def type_name(proto: onnx.TypeProto) -> str:
    """The type as ONNX Runtime writes it, or empty if any part is unknown."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            form, inner = "tensor({})", element_name(proto.tensor_type.elem_type)
        case "sparse_tensor_type":
            form, inner = "sparse_tensor({})", element_name(proto.sparse_tensor_type.elem_type)
        case "sequence_type":
            form, inner = "seq({})", type_name(proto.sequence_type.elem_type)
        case "optional_type":
            form, inner = "optional({})", type_name(proto.optional_type.elem_type)
        case "map_type":
            form, inner = f"map({element_name(proto.map_type.key_type)},{{}})", type_name(proto.map_type.value_type)
        case _:
            return ""
    return inner and form.format(inner)


def element_name(code: int) -> str:
    """ONNX's element type in lower case, or empty if it has none of that number."""
    return onnx.TensorProto.DataType.Name(code).lower() if code and code in onnx.TensorProto.DataType.values() else ""


def type_proto(value: ir.Value, with_shape: bool = True) -> onnx.TypeProto:
    """The value's type, which is empty if unknown."""
    proto = onnx.TypeProto()
    if "type" in value.meta:
        proto.CopyFrom(value.meta["type"])
    elif value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if with_shape and value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def set_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    """Gives the value this type and shape, unless the type is incomplete."""
    name = type_name(proto)
    if "map(" in name or "sparse_tensor(" in name:
        value.meta["type"] = proto
    elif name:
        value.type = ir.serde.deserialize_type_proto_for_type(proto)
        value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def spec_of(value: ir.Value) -> TensorSpec:
    """What is known of the value, as plain data."""
    if not isinstance(value.type, ir.TensorType):
        return TensorSpec(value.name or "", type_name(type_proto(value)))
    shape = None if value.shape is None else tuple(s if isinstance(s, int) else s.value for s in value.shape)
    return TensorSpec(value.name or "", f"tensor({value.type.dtype.name.lower()})", shape, value.meta.get("values"))


def declared_spec(info: onnx.ValueInfoProto) -> TensorSpec:
    """An input or output as the file declares it."""
    if not info.type.tensor_type.HasField("shape"):
        return TensorSpec(info.name, type_name(info.type))
    dims = info.type.tensor_type.shape.dim
    shape = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims)
    return TensorSpec(info.name, type_name(info.type), shape)


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    """The reverse of `declared_spec`."""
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
    """The value's shape with None for each free dimension, or None if its rank is unknown."""
    return None if value.shape is None else [s if isinstance(s, int) and s >= 0 else None for s in value.shape]

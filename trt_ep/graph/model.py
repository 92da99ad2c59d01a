"""A graph in run order, with its large weights held apart so that copying it is cheap."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from trt_ep.spec.digest import digest
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Bytes, Signature, TensorSpec

# Tensors from this size up are weights: their values decide nothing about a graph's structure.
WEIGHT_BYTES = 4096
STANDARD_DOMAINS = ("", "ai.onnx")


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def walk(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, then all nodes in its bodies."""
    yield node
    for body in bodies(node):
        for inner in body.node:
            yield from walk(inner)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for body in bodies(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        for inner in body.node:
            yield from (name for name in _reads(inner) if name not in local)
            local.update(inner.output)
        yield from (value.name for value in body.output if value.name not in local)


class Node:
    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        standard = proto.domain in STANDARD_DOMAINS
        # With its domain, so that a foreign operator never passes for the standard one of that name.
        self.op = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs = tuple(name for name in dict.fromkeys(_reads(proto)) if name)  # With what its bodies capture.
        self.outputs = tuple(name for name in proto.output if name)

    @property
    def label(self) -> str:
        return f"{self.proto.name or self.outputs[0]} ({self.proto.op_type})"


@dataclass
class Constant:
    header: onnx.TensorProto  # Whole if `data` is None; otherwise only the type and shape.
    data: Bytes | None = None

    @classmethod
    def of(cls, tensor: onnx.TensorProto) -> Constant:
        if math.prod(tensor.dims) * 8 < WEIGHT_BYTES or tensor.data_type == onnx.TensorProto.STRING:
            whole = onnx.TensorProto()
            whole.CopyFrom(tensor)  # A view would keep all of the parent message in memory.
            whole.ClearField("doc_string")
            return cls(whole)
        data = tensor.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
        return cls.from_bytes(tensor, data)

    @classmethod
    def from_bytes(cls, like: onnx.TensorProto, data: Bytes) -> Constant:
        header = onnx.TensorProto(data_type=like.data_type, dims=like.dims)
        if len(data) >= WEIGHT_BYTES:
            return cls(header, data)
        header.raw_data = bytes(data)
        return cls(header)

    @classmethod
    def from_array(cls, array: Array) -> Constant:
        return cls.of(onnx.numpy_helper.from_array(array))

    def write(self, target: onnx.TensorProto, name: str, location: str | None = None) -> None:
        """Fills `target`: with a reference to `location` if one is given, else with the values."""
        target.CopyFrom(self.header)
        target.name = name
        if self.data is not None and location is not None:
            target.data_location = onnx.TensorProto.EXTERNAL
            target.external_data.add(key="location", value=location)
        elif self.data is not None:
            target.raw_data = bytes(self.data)

    def array(self) -> Array:
        whole = onnx.TensorProto()
        self.write(whole, "")
        return onnx.numpy_helper.to_array(whole)

    @cached_property
    def digest(self) -> str:
        return digest(self.data or b"")


@dataclass
class Graph:
    ir_version: int
    opsets: dict[str, int]
    signature: Signature
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, Constant]
    types: dict[str, onnx.TypeProto]
    declared: dict[str, onnx.TypeProto]  # What the file says of computed values, which may be wrong.
    symbols: dict[str, tuple[str, int]]
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    refined: bool = False
    producer: dict[str, int] = field(default_factory=dict)
    consumers: dict[str, list[int]] = field(default_factory=dict)

    def spec(self, name: str) -> TensorSpec:
        return self.specs.get(name) or TensorSpec(name, "")

    def constant(self, name: str) -> Array | None:
        """The value of a small constant."""
        constant = self.constants.get(name)
        return constant.array() if constant and constant.data is None else None

    def prune(self) -> None:
        """Drops what no output needs, and indexes the rest. Call it after changing `nodes`."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if any(name in needed and name not in self.constants for name in node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        self.nodes = kept[::-1]
        self.constants = {name: constant for name, constant in self.constants.items() if name in needed}
        self.producer = {name: index for index, node in enumerate(self.nodes) for name in node.outputs}
        self.consumers = {}
        for index, node in enumerate(self.nodes):
            for name in node.inputs:
                self.consumers.setdefault(name, []).append(index)

    def fingerprint(self) -> str:
        return digest(repr([(node.op, node.inputs, node.outputs) for node in self.nodes]).encode())

    def empty_model(self) -> onnx.ModelProto:
        """Stamped with the source's versions: ONNX Runtime refuses the newest that `onnx` knows."""
        model = onnx.ModelProto(ir_version=max(self.ir_version, 4))
        model.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in sorted(self.opsets.items()))
        model.graph.name = "trt_ep"
        return model


def type_name(proto: onnx.TypeProto) -> str:
    """As ONNX Runtime writes it, or empty if any part is unknown."""

    def element(code: int) -> str:
        known = code and code in onnx.TensorProto.DataType.values()
        return onnx.TensorProto.DataType.Name(code).lower() if known else ""

    match proto.WhichOneof("value"):
        case "tensor_type":
            form, inner = "tensor({})", element(proto.tensor_type.elem_type)
        case "sparse_tensor_type":
            form, inner = "sparse_tensor({})", element(proto.sparse_tensor_type.elem_type)
        case "sequence_type":
            form, inner = "seq({})", type_name(proto.sequence_type.elem_type)
        case "optional_type":
            form, inner = "optional({})", type_name(proto.optional_type.elem_type)
        case "map_type":
            form, inner = f"map({element(proto.map_type.key_type)},{{}})", type_name(proto.map_type.value_type)
        case _:
            return ""
    return inner and form.format(inner)


def spec_of(name: str, proto: onnx.TypeProto) -> TensorSpec:
    if not proto.tensor_type.HasField("shape"):
        return TensorSpec(name, type_name(proto))
    dims = proto.tensor_type.shape.dim
    shape = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims)
    return TensorSpec(name, type_name(proto), shape)


def without_shape(proto: onnx.TypeProto) -> onnx.TypeProto:
    bare = onnx.TypeProto()
    bare.CopyFrom(proto)
    inner = bare
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare

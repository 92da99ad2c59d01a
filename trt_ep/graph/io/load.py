"""From a file to a flat, sorted onnx_ir model in which every name is unique and every constant an initializer."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Collection, Iterable

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from trt_ep.errors import InvalidProtobuf
from trt_ep.graph import efficient_nms
from trt_ep.graph.io.limits import check_limits
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.serialize import graphs_in, tensor_from_bytes
from trt_ep.graph.io.validity import blaming_model, check_graph, check_inputs, mend_text
from trt_ep.graph.io.wire import split_weights
from trt_ep.graph.nodes import all_values, attribute, constant, op_of, operands, prune
from trt_ep.graph.types import declared_spec, set_type, static_sizes
from trt_ep.spec.options import FixedSizes
from trt_ep.spec.partitioning import Signature

_LARGEST_MESSAGE = 2**31 - 1024  # Protobuf's limit, less room for a tensor's other fields.


def load(file: ModelFile, overridden: Collection[str], fixed: FixedSizes = ()) -> tuple[ir.Model, Signature]:
    """The checked model and its signature. Initializers that are also inputs become constants, unless `overridden`."""
    proto, raw_weights = _parse(file)
    mend_text(proto)
    check_limits(proto, file.label)
    with blaming_model(file.label):
        check_inputs(proto.graph)
        _densify(proto)
        _fix_dimensions(proto.graph, fixed)
        signature = _signature(proto)
        model = _to_ir(proto)
        for position, tensor in enumerate(proto.graph.initializer):
            value = model.graph.initializers[tensor.name]
            value.const_value = _contents(value.const_value, file, raw_weights.get(position))
        for name in overridden:
            model.graph.initializers.pop(name).const_value = None
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        passes.TopologicalSortPass()(model)
        if model.functions:
            passes.InlinePass()(model)
        _name_uniquely(model.graph)
        _lift_constants(model.graph, file)
        prune(model.graph)
        efficient_nms.adopt_nodes(model)
        _restate_unbinds(model.graph)
        for node in model.graph.all_nodes():
            node.version = model.opset_imports.get(node.domain)
        check_graph(model.graph)
    return model, signature


def name_dimensions(inputs: Iterable[ir.Value]) -> dict[str, tuple[str, int]]:
    """Gives each free input axis its own name, safe in a formula, and returns the input and axis of each."""
    symbols: dict[str, tuple[str, int]] = {}
    for position, value in enumerate(inputs):
        if value.shape is not None and isinstance(value.type, ir.TensorType):
            sizes: list[int | str | None] = list(static_sizes(value) or ())
            for axis in (axis for axis, size in enumerate(sizes) if size is None):
                name = getattr(value.shape[axis], "value", None) or ""
                value.meta.setdefault("axis_names", {})[axis] = name
                if (
                    not re.fullmatch(r"(?!unk__)[A-Za-z][A-Za-z0-9_]*", name)
                    or name in symbols
                    or keyword.iskeyword(name)
                ):
                    name = f"input{position}_dim{axis}"
                sizes[axis], symbols[name] = name, (value.name or "", axis)
            value.shape = ir.Shape(sizes)
    return symbols


def _parse(file: ModelFile) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    try:
        structure, raw_weights = split_weights(memoryview(file.data))
        proto = onnx.load_model_from_string(structure)
    except (ValueError, DecodeError):
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        raise InvalidProtobuf(f"{file.label} is not a whole ONNX model: it is truncated, or another kind of file")
    return proto, raw_weights


def _fix_dimensions(graph: onnx.GraphProto, fixed: FixedSizes) -> None:
    """An output's dimension follows the input's of the same name."""
    inputs, by_name = {info.name: info.type.tensor_type.shape.dim for info in graph.input}, {}
    for name, axis, size in fixed:
        by_name[inputs[name][axis].dim_param] = size
        inputs[name][axis].dim_value = size
    for dim in (dim for info in graph.output for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param in by_name:
            dim.dim_value = by_name[dim.dim_param]


def _signature(proto: onnx.ModelProto) -> Signature:
    initialized = {tensor.name for tensor in proto.graph.initializer}
    inputs = list(map(declared_spec, proto.graph.input))
    return Signature(
        inputs=tuple(spec for spec in inputs if spec.name not in initialized),
        # Before IR version 4 every initializer had to be listed as an input.
        overridable=tuple(spec for spec in inputs if spec.name in initialized and proto.ir_version >= 4),
        outputs=tuple(map(declared_spec, proto.graph.output)),
        metadata={
            "producer_name": proto.producer_name,
            "graph_name": proto.graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": proto.graph.doc_string,
            "version": proto.model_version if proto.HasField("model_version") else 2**63 - 1,  # ONNX Runtime's default.
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        },
    )


def _to_ir(proto: onnx.ModelProto) -> ir.Model:
    """What the file says of computed values may be wrong, so it is kept aside, in `meta["declared"]`."""
    declared = {}
    for graph in (*graphs_in(proto.graph), *(body for function in proto.functions for body in graphs_in(function))):
        for info in (*graph.value_info, *graph.output, *graph.input):
            if graph is proto.graph:
                declared[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
            if graph is proto.graph or not info.type.HasField("tensor_type"):
                info.ClearField("type")
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        graph.ClearField("value_info")
        for node in graph.node:  # Hints for sharding, which nothing here follows.
            node.ClearField("device_configurations")
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    model = ir.from_proto(proto)
    model.graph.outputs[:] = dict.fromkeys(model.graph.outputs)
    for value in model.graph.inputs:
        set_type(value, declared[value.name or ""])
    for value in (value for node in model.graph for value in node.outputs if value.name in declared):
        value.meta["declared"] = declared[value.name or ""]
    return model


def _densify(proto: onnx.ModelProto) -> None:
    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        name, bounds = sparse.values.name, sparse.dims if indices.ndim == 2 else math.prod(sparse.dims)
        if math.prod(sparse.dims) * values.itemsize >= _LARGEST_MESSAGE:
            raise ValueError(f"the sparse tensor {name!r} would take more than 2 GB")
        if ((indices < 0) | (indices >= np.array(bounds))).any():
            raise ValueError(f"the sparse tensor {name!r} has an index outside its shape {list(sparse.dims)}")
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, array.shape)] = values
        return onnx.numpy_helper.from_array(array, name)

    owners: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for owner in owners:
        for graph in graphs_in(owner):
            graph.initializer.extend(map(dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        for node in (*owner.node, *(node for graph in graphs_in(owner) for node in graph.node)):
            for each in (each for each in node.attribute if (node.op_type, each.name) == ("Constant", "sparse_value")):
                each.CopyFrom(onnx.helper.make_attribute("value", dense(each.sparse_tensor)))


def _name_uniquely(graph: ir.Graph) -> None:
    """The main graph's names come first, and so stay the user's. A node with no name takes its first output's."""
    for node in graph.all_nodes():
        if not node.name or re.fullmatch(rf"node_{re.escape(node.op_type)}_\d+", node.name):  # onnx_ir's invention.
            node.name = next((value.name for value in node.outputs if value.name), node.op_type)
    kinds: list[list[ir.Value | ir.Node]] = [list(all_values(graph)), list(graph.all_nodes())]
    for things in kinds:
        taken, seen = {thing.name for thing in things}, set()
        for count, thing in enumerate(things):
            if (name := thing.name) in seen:
                while name in taken:
                    name = f"{name}_{count}"
                thing.name = name
            taken.add(name)
            seen.add(name)


def _lift_constants(main: ir.Graph, file: ModelFile) -> None:
    """Each output of a body must come from a node of its own, so a Constant that gives one stays."""
    for graph in (main, *main.subgraphs()):
        for position, value in enumerate([] if graph is main else list(graph.outputs)):
            if value.is_initializer() or value in graph.outputs[:position]:
                graph.append(copy := ir.node("Identity", [value], name=f"{value.name}/output_{position}"))
                graph.outputs[position], copy.outputs[0].name = copy.outputs[0], copy.name
        for value in [] if graph is main else list(graph.initializers.values()):
            graph.initializers.pop(value.name or "").const_value = _contents(value.const_value, file)
            main.register_initializer(value)
        for node in graph:
            for each in [each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]:
                node.attributes[each.name] = ir.AttrTensor(each.name, _contents(each.value, file))
            if op_of(node) == "Constant" and (graph is main or not node.outputs[0].is_graph_output()):
                old = node.outputs[0]
                if len(node.attributes) != 1 or (tensor := ir.convenience.get_const_tensor(old)) is None:
                    raise ValueError(f"the Constant {node.name!r} must have exactly one value")
                new = ir.Value(name=old.name, const_value=tensor)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                main.register_initializer(new)
                graph.remove(node, safe=True)
    for value in main.initializers.values():
        assert value.const_value is not None
        value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(value.const_value.shape.numpy())


def _restate_unbinds(graph: ir.Graph) -> None:
    """With a length of 1 and keepdims=0, as from PyTorch, ONNX Runtime drops the axis and ONNX's inference keeps it."""
    for node in (node for node in graph.all_nodes() if op_of(node) == "SplitToSequence"):
        length = constant(operands(node, 2)[1])
        if length is not None and length.shape == () and length == 1 and not attribute(node, "keepdims", 1):
            node.resize_inputs(1)
            for value in (value for body in graph.subgraphs() for value in body.outputs if value.producer()):
                value.shape = None  # The exporter declared it by that same inference.


def _contents(tensor: ir.TensorProtocol | None, file: ModelFile, data: memoryview | None = None) -> ir.TensorProtocol:
    """The tensor as an array, checked against its shape. `data` and external data are used where they lie."""
    assert tensor is not None
    shape = tensor.shape.numpy()
    if tensor.dtype == ir.DataType.STRING:
        if (count := tensor.numpy().size) != math.prod(shape):
            raise ValueError(f"the tensor {tensor.name!r} has {count} strings, which does not suit its shape")
        return tensor
    size = math.ceil(math.prod(shape) * tensor.dtype.itemsize)
    if isinstance(tensor, ir.ExternalTensor):
        start = tensor.offset or 0
        data = file.external(str(tensor.location))[start : start + size]
        if start < 0 or len(data) != size:
            raise InvalidProtobuf(
                f"{file.label}: {str(tensor.location)!r} is truncated, and lacks part of the tensor {tensor.name!r}"
            )
    data = memoryview(tensor.tobytes()) if data is None else data
    if len(data) != size or min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has {len(data)} bytes, which does not suit its shape")
    return tensor_from_bytes(data, tensor.dtype, shape)

"""Loads a file as a flat, sorted onnx_ir model in which every name is unique and every constant an initializer."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from trt_ep.errors import BeyondLimit, InvalidProtobuf
from trt_ep.graph import efficient_nms
from trt_ep.graph.context import ValueContext
from trt_ep.graph.io.limits import check_limits
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.serialize import graphs_in, tensor_from_bytes
from trt_ep.graph.io.validity import blaming_model, check_graph, check_inputs, escape_bad_text
from trt_ep.graph.io.wire import split_weights
from trt_ep.graph.nodes import (
    all_graphs,
    all_nodes,
    all_values,
    attribute,
    bodies,
    constant,
    has_body,
    is_used,
    op_of,
    operands,
    prune,
    type_from_contents,
)
from trt_ep.graph.types import declared_spec, set_type, static_sizes
from trt_ep.spec.options import FixedSizes
from trt_ep.spec.partitioning import Signature

_MAX_TENSOR_BYTES = 2**31 - 1024  # This is protobuf's limit, less room for a tensor's other fields.
_NO_VERSION = 2**63 - 1  # ONNX Runtime reports this for a model that states no version.
_PLAIN_NAME = re.compile(r"(?!unk__)[A-Za-z][A-Za-z0-9_]*")  # ONNX's inference invents the names that start unk__.


def load(file: ModelFile, overridden: Collection[str], fixed: FixedSizes = ()) -> tuple[ir.Model, Signature]:
    """Returns the checked model and its signature. Raises InvalidProtobuf or InvalidGraph for a malformed file.

    An initializer that is also an input becomes a constant, unless it is among the `overridden` ones.
    """
    proto, raw_weights = _parse(file)
    escape_bad_text(proto)
    check_limits(proto, file.label)
    with blaming_model(file.label):
        check_inputs(proto.graph)
        _densify(proto)
        for tensor in proto.graph.initializer:
            tensor.name = tensor.name or "trt_ep/nameless"  # Nothing can read such a tensor, so it is pruned.
        _drop_repeated_constants(proto.graph)
        _fix_dimensions(proto.graph, fixed)
        signature = _signature(proto)
        model = _to_ir(proto)
        for position, tensor in enumerate(proto.graph.initializer):
            value = model.graph.initializers[tensor.name]
            if is_used(value):  # ONNX Runtime does not look for the data of an unused weight either.
                value.const_value = _checked(value.const_value, file, raw_weights.get(position))
        for name in overridden:
            model.graph.initializers.pop(name).const_value = None
        passes.RemoveInitializersFromInputsPass()(model)
        if model.functions or not _is_flat_and_sorted(model.graph):
            passes.TopologicalSortPass()(model)
        if model.functions:
            passes.InlinePass()(model)
        _name_uniquely(model.graph)
        _check_inner_tensors(model.graph, file)
        _give_bodies_own_outputs(model.graph)
        _lift_constants(model)
        prune(model.graph)
        efficient_nms.normalize_nodes(model)
        _restate_unbinds(model.graph)
        for node in all_nodes(model.graph):
            node.version = model.opset_imports.get(node.domain)
        check_graph(model.graph)
    return model, signature


def name_dimensions(inputs: Iterable[ir.Value]) -> dict[str, tuple[str, int]]:
    """Gives each free input axis its own name, safe in a formula, and returns the input and axis of each."""
    symbols: dict[str, tuple[str, int]] = {}
    for position, value in enumerate(inputs):
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            continue
        dims: list[int | str] = []
        declared_names = {}
        for axis, size in enumerate(static_sizes(value) or ()):
            if size is not None:
                dims.append(size)
                continue
            name = getattr(value.shape[axis], "value", None) or ""
            declared_names[axis] = name
            if not _PLAIN_NAME.fullmatch(name) or name in symbols or keyword.iskeyword(name):
                name = f"input{position}_dim{axis}"
            dims.append(name)
            symbols[name] = (value.name or "", axis)
        ValueContext(value).declared_axis_names = declared_names
        value.shape = ir.Shape(dims)
    return symbols


def _parse(file: ModelFile) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Returns the model without its large weights, and the bytes of those by their position among the initializers."""
    try:
        structure, raw_weights = split_weights(memoryview(file.data))
        proto = onnx.load_model_from_string(structure)
    except (ValueError, DecodeError):
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        raise InvalidProtobuf(f"{file.label} is not a whole ONNX model: it is truncated, or another kind of file")
    return proto, raw_weights


def _fix_dimensions(graph: onnx.GraphProto, fixed: FixedSizes) -> None:
    """Gives input axes the sizes that the user fixed. An output's axis of the same name gets that size too."""
    inputs = {info.name: info.type.tensor_type.shape.dim for info in graph.input}
    by_name = {}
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
            "version": proto.model_version if proto.HasField("model_version") else _NO_VERSION,
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        },
    )


def _to_ir(proto: onnx.ModelProto) -> ir.Model:
    """Converts the model. The types that it declares for computed values may be wrong, so they are only kept aside."""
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
        for node in graph.node:
            node.ClearField("device_configurations")  # These are hints for sharding, which trt_ep does not follow.
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    model = ir.from_proto(proto)
    model.graph.outputs[:] = dict.fromkeys(model.graph.outputs)
    for value in model.graph.inputs:
        set_type(value, declared[value.name or ""])
    for value in (value for node in model.graph for value in node.outputs if value.name in declared):
        ValueContext(value).declared_type = declared[value.name or ""]
    return model


def _densify(proto: onnx.ModelProto) -> None:
    """Replaces each sparse initializer and sparse Constant with a dense one."""
    owners: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for owner in owners:
        nodes = list(owner.node)
        for graph in graphs_in(owner):
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
            nodes += graph.node
        for each in (each for node in nodes if node.op_type == "Constant" for each in node.attribute):
            if each.name == "sparse_value":
                each.CopyFrom(onnx.helper.make_attribute("value", _dense(each.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    values = onnx.numpy_helper.to_array(sparse.values)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    count = math.prod(sparse.dims)
    if count * values.itemsize >= _MAX_TENSOR_BYTES:
        raise BeyondLimit(f"The sparse tensor {name!r} would take more than 2 GB, which is trt_ep's limit")
    has_coordinates = indices.ndim == 2  # Otherwise each index is a position in the flattened tensor.
    bounds = np.array(sparse.dims if has_coordinates else count)
    if ((indices < 0) | (indices >= bounds)).any():
        raise ValueError(f"the sparse tensor {name!r} has an index outside its shape {list(sparse.dims)}")
    array = np.zeros(tuple(sparse.dims), values.dtype)
    coordinates = tuple(indices.T) if has_coordinates else np.unravel_index(indices, array.shape)
    array[coordinates] = values
    return onnx.numpy_helper.from_array(array, name)


def _drop_repeated_constants(graph: onnx.GraphProto) -> None:
    """Drops each Constant that writes the same name and value as an earlier one, which some exporters do."""
    first: dict[tuple[str, ...], onnx.NodeProto] = {}
    repeats = []
    for position, node in enumerate(graph.node):
        if node.op_type == "Constant" and not node.domain:
            earlier = first.setdefault(tuple(node.output), node)
            if earlier is not node and earlier.attribute == node.attribute:
                repeats.append(position)
    for position in reversed(repeats):
        del graph.node[position]


def _is_flat_and_sorted(graph: ir.Graph) -> bool:
    """Returns whether no node has a body, and each comes after those that it reads. This is quicker than sorting."""
    earlier: set[ir.Node | None] = {None}
    for node in graph:
        if has_body(node) or not earlier.issuperset(value.producer() for value in node.inputs if value is not None):
            return False
        earlier.add(node)
    return True


def _name_uniquely(graph: ir.Graph) -> None:
    """Gives each value and node a name that is unique across all bodies. A nameless node takes its first output's.

    onnx_ir's NameFixPass lets two branches use the same name, which would clash once an If is opened.
    """
    for node in all_nodes(graph):
        invented_by_onnx_ir = rf"node_{re.escape(node.op_type)}_\d+"
        if not node.name or re.fullmatch(invented_by_onnx_ir, node.name):
            node.name = next((value.name for value in node.outputs if value.name), node.op_type)
        for body in bodies(node) if node.domain else ():
            for value in (*body.inputs, *body.outputs):
                ValueContext(value).name_for_operator = value.name
    _rename_repeats(list(all_values(graph)))  # The main graph's values come first, and so keep the user's names.
    _rename_repeats(all_nodes(graph))


def _rename_repeats(named: Sequence[ir.Value | ir.Node]) -> None:
    taken = {each.name for each in named}
    seen = set()
    for position, each in enumerate(named):
        name = each.name
        if name in seen:
            while name in taken:
                name = f"{name}_{position}"
            each.name = name
        taken.add(name)
        seen.add(name)


def _check_inner_tensors(main: ir.Graph, file: ModelFile) -> None:
    """Checks and reads the tensors in attributes and in the initializers of bodies."""
    for body in all_graphs(main)[1:]:
        for value in body.initializers.values():
            value.const_value = _checked(value.const_value, file)
    for node in all_nodes(main):
        for name, each in list(node.attributes.items()):
            if each.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _checked(each.value, file))


def _give_bodies_own_outputs(main: ir.Graph) -> None:
    """Adds an Identity for each output of a body that is an initializer or a repeat, since each needs its own node."""
    for body in all_graphs(main)[1:]:
        for position, value in enumerate(list(body.outputs)):
            if value.is_initializer() or value in body.outputs[:position]:
                copy = ir.node("Identity", [value], name=f"{value.name}/output_{position}")
                body.append(copy)
                copy.outputs[0].name = copy.name
                body.outputs[position] = copy.outputs[0]


def _lift_constants(model: ir.Model) -> None:
    """Makes every constant an initializer of the main graph, except a Constant that gives an output of a body."""
    main = model.graph
    outputs = list(main.outputs)
    main.outputs.clear()  # The pass would skip a Constant that gives an output.
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    main.outputs.extend(main.initializers.get(value.name or "", value) for value in outputs)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    for node in all_nodes(main):
        if op_of(node) == "Constant" and len(node.attributes) != 1:
            raise ValueError(f"the Constant {node.name!r} must have exactly one value")
    for value in main.initializers.values():
        type_from_contents(value)


def _restate_unbinds(graph: ir.Graph) -> None:
    """Removes the length from a SplitToSequence with a length of 1 and keepdims=0, which PyTorch exports for `unbind`.

    ONNX Runtime drops the axis in that form and ONNX's inference keeps it. Without a length, both drop it.
    """
    for node in (node for node in all_nodes(graph) if op_of(node) == "SplitToSequence"):
        length = constant(operands(node, 2)[1])
        if length is not None and length.shape == () and length == 1 and not attribute(node, "keepdims", 1):
            node.resize_inputs(1)
            for value in (value for body in graph.subgraphs() for value in body.outputs if value.producer()):
                value.shape = None  # The exporter took this shape from the same mistaken inference.


def _checked(tensor: ir.TensorProtocol | None, file: ModelFile, data: memoryview | None = None) -> ir.TensorProtocol:
    """Returns the tensor as an array, without copying `data` or external data.

    Raises ValueError if its bytes do not suit its shape, and InvalidProtobuf if its external file is too short.
    """
    assert tensor is not None
    shape = tensor.shape.numpy()
    if tensor.dtype == ir.DataType.STRING:
        count = tensor.numpy().size
        if count != math.prod(shape):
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
    if data is None:
        data = memoryview(tensor.tobytes())
    if len(data) != size or min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has {len(data)} bytes, which does not suit its shape")
    return tensor_from_bytes(data, tensor.dtype, shape)

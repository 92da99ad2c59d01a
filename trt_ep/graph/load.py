"""From a file to a flat, sorted graph."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from trt_ep.errors import InvalidGraph, InvalidProtobuf
from trt_ep.graph.limits import check_limits
from trt_ep.graph.model import STANDARD_DOMAINS, Constant, Graph, Node, bodies, spec_of, walk
from trt_ep.graph.to_ir import to_ir
from trt_ep.graph.wire import split_weights
from trt_ep.host.model_file import ModelFile
from trt_ep.spec.partitioning import Signature


def load(file: ModelFile, overridden: Collection[str]) -> Graph:
    """Initializers that are also inputs become constants, except those named in `overridden`."""
    model, raw_weights = _parse(file)
    check_limits(model, file.label)
    signature = _signature(model)
    initialized = {tensor.name for tensor in model.graph.initializer} - set(overridden)
    inputs = [value for value in model.graph.input if value.name not in initialized]
    types, symbols = _name_dimensions(inputs)
    declared = {value.name: copy.deepcopy(value.type) for value in (*model.graph.value_info, *model.graph.output)}
    try:
        weights = _detach_weights(model, raw_weights, file, overridden)
        del model.graph.input[:]
        model.graph.input.extend(onnx.ValueInfoProto(name=name, type=proto) for name, proto in types.items())
        model = _flatten(model)
    except (ValueError, TypeError, IndexError, ir.serde.SerdeError, ir.passes.PassError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidGraph(f"{file.label} is not a valid model: {str(cause)[:300]}") from None

    graph = Graph(
        ir_version=model.ir_version,
        opsets={"" if o.domain in STANDARD_DOMAINS else o.domain: o.version for o in model.opset_import},
        signature=signature,
        inputs=list(types),
        outputs=list(dict.fromkeys(spec.name for spec in signature.outputs)),
        nodes=[Node(node) for node in model.graph.node],
        constants={
            tensor.name: weights[tensor.external_data[0].value] if tensor.external_data else Constant.of(tensor)
            for tensor in model.graph.initializer
        },
        types=types,
        declared=declared,
        symbols=symbols,
    )
    graph.prune()
    defined = {*graph.inputs, *graph.constants, *graph.producer}
    if missing := [name for name in (*graph.consumers, *graph.outputs) if name not in defined]:
        raise InvalidGraph(f"{file.label} is not a valid model: nothing produces the tensor {missing[0]!r}")
    return graph


def _parse(file: ModelFile) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    try:
        structure, raw_weights = split_weights(memoryview(file.data))
        model = onnx.load_model_from_string(structure)
    except (ValueError, DecodeError):
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InvalidProtobuf(f"{file.label} is not a whole ONNX model: it is truncated, or another kind of file")
    for sparse in model.graph.sparse_initializer:
        model.graph.initializer.append(_densify(sparse))
    del model.graph.sparse_initializer[:]
    return model, raw_weights


def _signature(model: onnx.ModelProto) -> Signature:
    initialized = {tensor.name for tensor in model.graph.initializer}
    inputs = [spec_of(value.name, value.type) for value in model.graph.input]
    return Signature(
        inputs=tuple(spec for spec in inputs if spec.name not in initialized),
        # Before IR version 4 every initializer had to be listed as an input.
        overridable=tuple(spec for spec in inputs if spec.name in initialized and model.ir_version >= 4),
        outputs=tuple(spec_of(value.name, value.type) for value in model.graph.output),
        metadata={
            "producer_name": model.producer_name,
            "graph_name": model.graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": model.graph.doc_string,
            "version": model.model_version if model.HasField("model_version") else 2**63 - 1,  # As ONNX Runtime.
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        },
    )


def _name_dimensions(
    inputs: Iterable[onnx.ValueInfoProto],
) -> tuple[dict[str, onnx.TypeProto], dict[str, tuple[str, int]]]:
    """Gives each free input dimension a name that is safe in a formula."""
    types: dict[str, onnx.TypeProto] = {}
    symbols: dict[str, tuple[str, int]] = {}
    for position, value in enumerate(inputs):
        types[value.name] = proto = onnx.TypeProto()
        proto.CopyFrom(value.type)
        for axis, dim in enumerate(proto.tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                continue
            if not re.fullmatch(r"(?!unk__)[A-Za-z][A-Za-z0-9_]*", dim.dim_param):
                dim.dim_param = f"input{position}_dim{axis}"
            symbols.setdefault(dim.dim_param, (value.name, axis))
    return types, symbols


def _detach_weights(
    model: onnx.ModelProto, raw_weights: dict[int, memoryview], file: ModelFile, overridden: Collection[str]
) -> dict[str, Constant]:
    """Leaves references in place of large initializers, and values in place of all other external data."""
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        for tensor in _inner_tensors(node):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = bytes(_external_bytes(tensor, file))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    constants = {}
    for index, tensor in enumerate(model.graph.initializer):
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        data = _external_bytes(tensor, file) if external else raw_weights.get(index)
        if data is not None and len(data) != _size_in_bytes(tensor):
            raise ValueError(f"the tensor {tensor.name!r} has {len(data)} bytes, which does not suit its shape")
        constants[tensor.name] = Constant.of(tensor) if data is None else Constant.from_bytes(tensor, data)
    del model.graph.initializer[:]
    weights = {}
    for index, (name, constant) in enumerate(constants.items()):
        if name not in overridden:
            weights[str(index)] = constant
            constant.write(model.graph.initializer.add(), name, location=str(index))
    return weights


def _inner_tensors(outer: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for node in walk(outer):
        for attribute in node.attribute:
            if attribute.name == "sparse_value" and node.op_type == "Constant":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _densify(attribute.sparse_tensor)))
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
        for body in bodies(node):
            yield from body.initializer


def _external_bytes(tensor: onnx.TensorProto, file: ModelFile) -> memoryview:
    where = {entry.key: entry.value for entry in tensor.external_data}
    location, start = where.get("location", ""), int(where.get("offset", 0))
    size = _size_in_bytes(tensor)
    data = file.external(location)[start : start + size]
    if start < 0 or len(data) != size:
        raise InvalidProtobuf(f"{file.label}: {location!r} is truncated, and lacks part of the tensor {tensor.name!r}")
    return data


def _size_in_bytes(tensor: onnx.TensorProto) -> int:
    return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _flatten(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = to_ir(proto)
    passes.TopologicalSortPass()(model)
    if model.functions:
        passes.InlinePass()(model)
    for node in model.graph:  # So that `explain()` can call a node by something that the user knows.
        node.name = node.name or next((value.name for value in node.outputs if value.name), None)
    passes.NameFixPass()(model)
    return ir.to_proto(model)

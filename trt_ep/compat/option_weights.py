"""Refuses the weights in ONNX Runtime's SessionOptions and RunOptions, since engines hold the model's own.

Neither class has a getter for its weights, so each is tried on a session of ONNX Runtime's with a tiny model.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Iterator

import numpy as np
import onnxruntime

from trt_ep.compat.model_settings import probe_session
from trt_ep.errors import AdapterInOptions, TrtEpError, WeightsInOptions
from trt_ep.fallback import given_weights
from trt_ep.fallback.ort_model import OrtModel, one_off
from trt_ep.graph.io import wire
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.wire import Message, field
from trt_ep.spec.partitioning import Subgraph

# Field numbers in onnx.proto:
_GRAPH_OUTPUTS = 12  # GraphProto
_SPARSE_INITIALIZERS = 15  # GraphProto
_OP_TYPE = 4  # NodeProto
_TENSOR = 5  # AttributeProto
_TENSOR_NAME = 8  # TensorProto
_RAW_DATA = 9  # TensorProto
_EXTERNAL_DATA = 13  # TensorProto
_SPARSE_VALUES = 1  # SparseTensorProto
_VALUE_NAME = 1  # ValueInfoProto
# Whole fields, as they are serialized:
_IR_VERSION_10 = b"\x08\x0a"
_OPSET_17 = b"\x10\x11"
_FLOAT = b"\x10\x01"
_EXTERNAL = b"\x70\x01"
# This matches a serialized node whose operator is Constant, or one of whose attributes is a graph.
_CONSTANT_OR_GRAPH = re.compile(rb"\x22\x08Constant|\xa0\x01\x05")

_seen_run_options: weakref.WeakSet[onnxruntime.RunOptions] = weakref.WeakSet()


def check_session_options(file: ModelFile, options: onnxruntime.SessionOptions | None) -> None:
    """Raises WeightsInOptions if ONNX Runtime would take any of the model's weights from the options."""
    if options is None:
        return
    try:
        constants = list(_constants(Message(file.data).message(wire.GRAPH)))
    except (ValueError, RecursionError):  # Loading the model will give a better message.
        return
    names = {name for name, _ in constants}
    try:
        session = probe_session(_tiny_model(external=False), options)
    except TrtEpError as error:
        if "Failed to find existing initializer" not in str(error):
            raise
        raise WeightsInOptions("add_external_initializers gives some") from None
    name = given_weights.find_given(session, names)
    if name:
        raise WeightsInOptions(f"add_initializer gives {name!r}")
    if any(is_external for _, is_external in constants):
        _check_external_data(options)
    given_weights.watch(options, names)


def check_run_options(options: object, has_overridable: bool) -> None:
    """Raises AdapterInOptions if the options have a LoRA adapter.

    An adapter overrides initializers, and can be added to options that have been used before. So the options are tried
    at every run only for a model with overridable initializers. For any other model they are tried once.
    """
    if not isinstance(options, onnxruntime.RunOptions) or (options in _seen_run_options and not has_overridable):
        return
    try:
        _tiny_session().run(None, {}, options)
    except TrtEpError as error:
        if "Invalid input name" in str(error):  # An adapter's weights are fed as inputs.
            raise AdapterInOptions(
                "A LoRA adapter in RunOptions would not reach TensorRT. Feed its weights as inputs."
            ) from None
    _seen_run_options.add(options)


def _check_external_data(options: onnxruntime.SessionOptions) -> None:
    try:
        probe_session(_tiny_model(external=True), options)
    except TrtEpError as error:  # The tiny model's data file is absent, and the error says where it was sought.
        if "table user provided" in str(error):
            raise WeightsInOptions("add_external_initializers_from_files_in_memory gives some") from None


def _constants(graph: Message) -> Iterator[tuple[str, bool]]:
    """Yields the name of each tensor that ONNX Runtime holds as an initializer, and whether its data is external."""
    sparse = [each.message(_SPARSE_VALUES) for each in graph.messages(_SPARSE_INITIALIZERS)]
    for tensor in (*graph.messages(wire.INITIALIZERS), *sparse):
        yield tensor.text(_TENSOR_NAME), bool(tensor.all(_EXTERNAL_DATA))
    for node in filter(_is_worth_parsing, graph.all(wire.NODES)):
        fields = Message(node)
        attributes = fields.messages(wire.ATTRIBUTES)
        if fields.text(_OP_TYPE) == "Constant":
            is_external = any(each.message(_TENSOR).all(_EXTERNAL_DATA) for each in attributes)
            yield fields.text(wire.OUTPUTS), is_external
        for attribute in attributes:
            if attribute.all(wire.BODY):
                yield from _constants(attribute.message(wire.BODY))


def _is_worth_parsing(node: memoryview) -> bool:
    """Whether a node may hold constants. Searching is quicker than parsing, except in a node that holds a plan."""
    return len(node) > wire.WEIGHT_BYTES or bool(_CONSTANT_OR_GRAPH.search(node))


@functools.cache
def _tiny_session() -> OrtModel:
    return one_off(_tiny_model(external=False), threads=1)


def _tiny_model(external: bool) -> Subgraph:
    """Returns a model whose only output is a scalar initializer. It is made without onnx, which is slow to load."""
    name = [b"trt_ep.probe"]
    if external:
        location = [*field(wire.KEY, [b"location"]), *field(wire.VALUE, name)]
        data = [*field(_EXTERNAL_DATA, location), _EXTERNAL]
    else:
        data = field(_RAW_DATA, [np.float32(0).tobytes()])
    tensor = [_FLOAT, *field(_TENSOR_NAME, name), *data]
    graph = [*field(wire.INITIALIZERS, tensor), *field(_GRAPH_OUTPUTS, field(_VALUE_NAME, name))]
    return Subgraph(b"".join([_IR_VERSION_10, *field(wire.GRAPH, graph), *field(wire.OPSETS, [_OPSET_17])]))

"""Nodes that TensorRT's parser would accept and turn into something else.

Whether an operator is supported is the parser's to say. This is only what it gets wrong.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx

from trt_ep.graph.model import STANDARD_DOMAINS, Graph, Node, attribute, bodies, type_name, walk
from trt_ep.spec import dtypes

_MAX_RANK = 8
_PLUGIN_DOMAINS = ("trt.plugins", "trt")
# Usable inside an engine, but not as its input or output.
_INNER_TYPES = {"tensor(float8e4m3fn)", "tensor(float8e8m0)", "tensor(float4e2m1)", "tensor(int4)"}


def screen(graph: Graph, exclude_ops: Collection[str]) -> dict[int, str]:
    """The nodes to keep from TensorRT, each with the reason."""
    reasons = {index: _objection(graph, node, exclude_ops) for index, node in enumerate(graph.nodes)}
    return {index: reason for index, reason in reasons.items() if reason}


def crossing_objection(graph: Graph, name: str, entering: bool) -> str | None:
    """Why a tensor cannot enter or leave an engine."""
    spec = graph.spec(name)
    if not dtypes.tensorrt_name(spec.type):
        return f"a {spec.type or 'tensor of unknown type'} cannot enter or leave an engine"
    if entering and spec.shape is None:
        return "it reads a tensor of unknown rank, which TensorRT takes for a scalar; declare the shape in the model"
    return None


def _objection(graph: Graph, outer: Node, exclude_ops: Collection[str]) -> str | None:
    for node in walk(outer.proto):
        if node.op_type in exclude_ops or f"{node.domain}.{node.op_type}" in exclude_ops:
            return f"exclude_ops lists {node.op_type}"
        if node.op_type == "TensorScatter":
            return "TensorRT would write the result over its input"
        if reason := _foreign(node) or _loop(graph, node) or _pooling(graph, node) or _recurrent(node):
            return reason
    specs = [graph.spec(name) for name in (*outer.inputs, *outer.outputs)]
    for name in (*(spec.type for spec in specs), *_types_in_bodies(outer.proto)):
        if name == "tensor(double)":
            return "TensorRT would compute float64 as float32; export the model in float32 if that is enough"
        if name and name not in _INNER_TYPES and not dtypes.tensorrt_name(name):
            return f"TensorRT has no type for {name}"
    if any(len(spec.shape or ()) > _MAX_RANK for spec in specs):
        return f"TensorRT allows at most {_MAX_RANK} dimensions"
    return None


def _types_in_bodies(outer: onnx.NodeProto) -> list[str]:
    codes, names = [], []
    for node in walk(outer):
        if node is not outer:
            codes += [a.i for a in node.attribute if a.name in ("to", "dtype")]
            codes += [a.t.data_type for a in node.attribute if a.HasField("t")]
        for body in bodies(node):
            codes += [tensor.data_type for tensor in body.initializer]
            names += [type_name(value.type) for value in (*body.input, *body.output)]
    return names + [type_name(onnx.helper.make_tensor_type_proto(code, None)) for code in codes]


def _foreign(node: onnx.NodeProto) -> str | None:
    if node.domain in STANDARD_DOMAINS or (node.domain in _PLUGIN_DOMAINS and not onnx.defs.has(node.op_type)):
        return None
    return f"TensorRT ignores domains, and could take {node.domain}.{node.op_type} for another operator"


def _loop(graph: Graph, node: onnx.NodeProto) -> str | None:
    if node.op_type != "Loop" or len(node.input) < 2:
        return None
    body = attribute(node, "body")
    trips, condition = node.input[:2]
    if not condition and not _keeps_going(graph, body):
        return "TensorRT ignores a loop body's condition when the loop is given none"
    has_scan_outputs = len(node.output) > len(node.input) - 2
    if has_scan_outputs and not (trips and _keeps_going(graph, body) and (not condition or _is_true(graph, condition))):
        return "the loop may exit early, and TensorRT would pad its scan outputs to the trip limit"
    return None


def _keeps_going(graph: Graph, body: onnx.GraphProto) -> bool:
    name = body.output[0].name
    for node in reversed(body.node):
        if name in node.output:
            if node.op_type == "Constant" and (value := attribute(node, "value")) is not None:
                return bool(onnx.numpy_helper.to_array(value).all())
            if node.op_type != "Identity":
                return False
            name = node.input[0]
    return name == body.input[1].name or _is_true(graph, name)


def _is_true(graph: Graph, name: str) -> bool:
    value = graph.constant(name)
    return value is not None and bool(value.all())


def _pooling(graph: Graph, node: onnx.NodeProto) -> str | None:
    if node.op_type not in ("MaxPool", "AveragePool", "LpPool") or not attribute(node, "ceil_mode"):
        return None
    kernel = attribute(node, "kernel_shape", [])
    rank = len(kernel)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    sizes = (graph.spec(node.input[0]).shape or (None,) * (rank + 2))[2:]
    for size, width, stride, dilation, before, after in zip(
        sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=False
    ):
        reach = (width - 1) * dilation + 1
        if isinstance(size, int):
            last_start = -((reach - size - before - after) // stride) * stride
            in_padding = last_start >= size + before
        else:
            in_padding = after + stride > reach
        if in_padding:
            return "with ceil_mode the last window can start in the padding, where TensorRT adds an element"
    return None


def _recurrent(node: onnx.NodeProto) -> str | None:
    if node.op_type in ("RNN", "GRU", "LSTM") and attribute(node, "layout"):
        return "TensorRT ignores layout=1; export the layer with the sequence axis first"
    return None

"""The rules of ONNX that the rest of trt_ep relies on. Whoever runs a node judges the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from trt_ep.errors import InvalidGraph, TrtEpError
from trt_ep.graph.nodes import bodies, label

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError)


@contextmanager
def blaming_model(model_label: str) -> Iterator[None]:
    """Turns what onnx and onnx_ir raise for a malformed model into one error, with its first cause."""
    try:
        yield
    except TrtEpError:
        raise
    except _MALFORMED as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidGraph(f"{model_label} is not a valid model: {str(cause)[:300] or repr(cause)}") from None


def mend_text(message: Any) -> None:
    """Escapes the bytes of a protobuf message's text that are not UTF-8. Protobuf gives such a field as `bytes`."""
    texts, parts = _fields(message.DESCRIPTOR)
    for name in texts:
        if isinstance(value := getattr(message, name), bytes):
            setattr(message, name, value.decode(errors="backslashreplace"))
        elif not isinstance(value, str) and bytes in map(type, value):
            value[:] = [each.decode(errors="backslashreplace") if isinstance(each, bytes) else each for each in value]
    for name in parts:
        if hasattr(value := getattr(message, name), "add"):
            for part in value:
                mend_text(part)
        elif message.HasField(name):
            mend_text(value)


def check_inputs(graph: onnx.GraphProto) -> None:
    """Raises ValueError unless each input has a name of its own."""
    for name, count in Counter(info.name for info in graph.input).items():
        if count > 1 or not name:
            raise ValueError(f"it has {count} inputs named {name!r}" if name else "an input has no name")


def check_graph(graph: ir.Graph, outer: tuple[ir.Graph, ...] = ()) -> None:
    """Raises ValueError for a tensor that nothing produces, or a malformed node. Each node must have its version."""
    scopes = (*outer, graph)
    for value in (*(value for node in graph for value in node.inputs if value is not None), *graph.outputs):
        source = value.producer()
        if not (value.is_graph_input() or value.is_initializer() or (source is not None and source.graph in scopes)):
            raise ValueError(f"nothing produces the tensor {value.name!r}")
    for node in graph:
        if problem := _fault_of(node):
            raise ValueError(f"the node {label(node)} {problem}")
        for body in bodies(node):
            check_graph(body, scopes)


def _fault_of(node: ir.Node) -> str | None:
    for each in node.attributes.values():
        if each.type == ir.AttributeType.UNDEFINED or each.is_ref():
            return f"has no value for its attribute {each.name!r}"
    least = 0 if node.domain else _least_inputs(node.op_type, node.version or 0)
    if len(node.inputs) < least:
        return f"needs {least} or more inputs, and has {len(node.inputs)}"
    if least and node.inputs[0] is None and node.op_type not in ("Loop", "Scan"):
        return "lacks its first input"
    for name in () if node.domain else _BODIES.get(node.op_type, ()):
        if (body := node.attributes.get(name)) is None or body.type != ir.AttributeType.GRAPH:
            return f"has no graph as its {name}"
        if node.op_type == "If" and (body.value.inputs or len(body.value.outputs) != len(node.outputs)):
            return f"needs a {name} with no inputs and as many outputs as itself"
    return None


@cache
def _least_inputs(op_type: str, version: int) -> int:
    try:
        return onnx.defs.get_schema(op_type, min(version, onnx.defs.onnx_opset_version())).min_input
    except (onnx.defs.SchemaError, TypeError):  # The second: a version that is no C integer.
        return 0


@cache
def _fields(descriptor: Any) -> tuple[list[str], list[str]]:
    """The names of a message's fields of text, and of those that hold messages."""
    texts = [field.name for field in descriptor.fields if field.type == field.TYPE_STRING]
    return texts, [field.name for field in descriptor.fields if field.message_type]

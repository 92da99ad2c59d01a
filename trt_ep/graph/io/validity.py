"""Checks those rules of ONNX that trt_ep relies on. TensorRT or ONNX Runtime reports a breach of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import onnx
import onnx_ir as ir
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from trt_ep.errors import InvalidGraph, TrtEpError
from trt_ep.graph.nodes import bodies, label

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError)


@contextmanager
def blaming_model(model_label: str) -> Iterator[None]:
    """Turns what onnx and onnx_ir raise for a malformed model into InvalidGraph, with the text of its root cause."""
    try:
        yield
    except TrtEpError:
        raise
    except _MALFORMED as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidGraph(f"{model_label} is not a valid model: {str(cause)[:300] or repr(cause)}") from None


def escape_bad_text(message: Message) -> None:
    """Escapes the bytes of a protobuf message's text that are not UTF-8. Protobuf gives such a field as `bytes`."""
    text_fields, message_fields = _field_names(message.DESCRIPTOR)
    for name in text_fields:
        value = getattr(message, name)
        if isinstance(value, bytes):
            setattr(message, name, escaped(value))
        elif not isinstance(value, str) and bytes in map(type, value):
            value[:] = list(map(escaped, value))
    for name in message_fields:
        value = getattr(message, name)
        if not isinstance(value, Message):  # The field is repeated.
            for part in value:
                escape_bad_text(part)
        elif message.HasField(name):
            escape_bad_text(value)


def escaped(text: str | bytes) -> str:
    """Returns the value of a text field, with each byte that is not UTF-8 escaped."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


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
    """Returns what is wrong with the node, as the rest of a sentence about it, or None."""
    for each in node.attributes.values():
        if each.type == ir.AttributeType.UNDEFINED or each.is_ref():
            return f"has no value for its attribute {each.name!r}"
    if node.domain:
        return None
    least = _least_inputs(node.op_type, node.version or 0)
    if len(node.inputs) < least:
        return f"needs {least} or more inputs, and has {len(node.inputs)}"
    if least and node.inputs[0] is None and node.op_type not in ("Loop", "Scan"):
        return "lacks its first input"
    for name in _BODIES.get(node.op_type, ()):
        body = node.attributes.get(name)
        if body is None or body.type != ir.AttributeType.GRAPH:
            return f"has no graph as its {name}"
        if node.op_type == "If" and (body.value.inputs or len(body.value.outputs) != len(node.outputs)):
            return f"needs a {name} with no inputs and as many outputs as itself"
    return None


@cache
def _least_inputs(op_type: str, version: int) -> int:
    try:
        return onnx.defs.get_schema(op_type, min(version, onnx.defs.onnx_opset_version())).min_input
    except (onnx.defs.SchemaError, TypeError):  # A version that fits no C integer raises TypeError.
        return 0


@cache
def _field_names(descriptor: Descriptor) -> tuple[list[str], list[str]]:
    """Returns the names of a message's text fields, and the names of its fields that hold messages."""
    fields = descriptor.fields
    texts = [field.name for field in fields if field.type == field.TYPE_STRING]
    return texts, [field.name for field in fields if field.message_type]

"""Finds weights and plans in a serialized model, so that they can be used without a copy.

Protobuf would copy each of them twice, which costs more than all the rest of loading.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from trt_ep.spec.digest import Bytes

WEIGHT_BYTES = 4096
"""Constants from this size up are weights."""

# These are field numbers from onnx.proto, grouped by their message.
# ModelProto
GRAPH = 7
OPSETS = 8
METADATA = 14
# GraphProto
NODES = 1
INITIALIZERS = 5
_GRAPH_INPUTS = 11
_GRAPH_OUTPUTS = 12
# NodeProto
OUTPUTS = 2
_OP_TYPE = 4
ATTRIBUTES = 5
# AttributeProto
ATTRIBUTE_NAME = 1
INTEGER = 3
STRING = 4
BODY = 6
# OperatorSetIdProto
OPSET_DOMAIN = 1
# StringStringEntryProto
KEY = 1
VALUE = 2
# TensorProto
RAW_DATA = 9

# A field's tag holds its number, and in its three lowest bits one of these wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # The bytes that a value takes, for the wire types of fixed size.

_IR_VERSION_10 = b"\x08\x0a"  # A serialized field of ModelProto.
_OPSET_17 = b"\x10\x11"  # A serialized OperatorSetIdProto.


class Message:
    """The fields of one message, as views of its bytes. Raises ValueError for bytes that are no message."""

    def __init__(self, data: Bytes) -> None:
        self._values: dict[int, list[memoryview]] = {}
        for tag, _, value in _fields(memoryview(data)):
            self._values.setdefault(tag, []).append(value)

    def all(self, number: int) -> list[memoryview]:
        """Returns the values of a field of bytes, text or messages."""
        return self._values.get(_tag(number, _LENGTH_DELIMITED), [])

    def last(self, number: int) -> memoryview:
        """Returns a single field's value, which is empty if it is absent. If it occurs twice, the last one counts."""
        return (self.all(number) or [memoryview(b"")])[-1]

    def messages(self, number: int) -> list[Message]:
        """Returns the messages in a repeated field."""
        return list(map(Message, self.all(number)))

    def message(self, number: int) -> Message:
        """Returns a field that is itself a message, which is empty if the field is absent."""
        return Message(self.last(number))

    def text(self, number: int) -> str:
        """Returns a string field, which is empty if absent."""
        return str(self.last(number), errors="replace")

    def number(self, number: int) -> int:
        """Returns an integer field, which is 0 if absent."""
        values = self._values.get(_tag(number, _VARINT))
        return _decode(values[-1], 0)[0] if values else 0


def op_type(node: memoryview) -> str:
    """Returns a serialized node's operator, without reading its attributes."""
    found = (value for tag, _, value in _fields(node) if tag == _tag(_OP_TYPE, _LENGTH_DELIMITED))
    return str(next(found, b""), errors="replace")


def field(number: int, chunks: Sequence[Bytes]) -> list[Bytes]:
    """Returns the chunks of a serialized field whose value is these chunks. It does not join or copy them."""
    return [_encode(_tag(number, _LENGTH_DELIMITED)) + _encode(sum(map(len, chunks))), *chunks]


def split_weights(model: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """Returns the model without the raw data of its large initializers, and that data by the initializer's position.

    Raises ValueError for bytes that are no protobuf message.
    """
    weights: dict[int, memoryview] = {}
    count = 0

    def keep_if_small(data: memoryview) -> bytes:
        weights.pop(count, None)  # If a tensor has this field twice, the last one counts.
        if len(data) < WEIGHT_BYTES:
            return bytes(data)
        weights[count] = data
        return b""

    def strip_tensor(tensor: memoryview) -> bytes:
        nonlocal count
        stripped = rewrite(tensor, RAW_DATA, keep_if_small)
        count += 1
        return stripped

    return rewrite(model, GRAPH, lambda graph: rewrite(graph, INITIALIZERS, strip_tensor)), weights


def inputs_alone(model: Bytes) -> bytes:
    """Returns a model that has only this model's inputs, each also as an output. Raises ValueError for bad bytes."""
    inputs = Message(model).message(GRAPH).all(_GRAPH_INPUTS)
    graph = [chunk for number in (_GRAPH_INPUTS, _GRAPH_OUTPUTS) for info in inputs for chunk in field(number, [info])]
    return b"".join([_IR_VERSION_10, *field(GRAPH, graph), *field(OPSETS, [_OPSET_17])])


def without(message: memoryview, number: int) -> bytes:
    """Returns the message without the field of this number."""
    return b"".join(whole for tag, whole, _ in _fields(message) if tag >> 3 != number)


def rewrite(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    """Returns the message with `change` applied to each value of one field."""
    parts: list[bytes | memoryview] = []
    for tag, whole, value in _fields(message):
        if tag == _tag(number, _LENGTH_DELIMITED):
            parts += field(number, [change(value)])
        else:
            parts.append(whole)
    return b"".join(parts)


def _tag(number: int, wire_type: int) -> int:
    return number << 3 | wire_type


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yields each field's tag, all its bytes, and the bytes of its value."""
    end = 0
    while end < len(message):
        start = end
        tag, at = _decode(message, start)
        if tag & 7 == _VARINT:
            _, end = _decode(message, at)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, at = _decode(message, at)
            end = at + size
        else:
            end = at + _FIXED_SIZES.get(tag & 7, len(message))
        if end > len(message) or tag < 8:
            raise ValueError("not a protobuf message")
        yield tag, message[start:end], message[at:end]


def _decode(message: memoryview, at: int) -> tuple[int, int]:
    """Returns the varint that starts at this position, and the position after it."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("not a protobuf message")


def _encode(value: int) -> bytes:
    """Returns the number as a varint."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

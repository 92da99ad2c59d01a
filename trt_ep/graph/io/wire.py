"""Finds weights and plans in a serialized model, so that they can be used where they lie.

Protobuf would copy each of them twice, which costs more than all the rest of loading.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from trt_ep.spec.digest import Bytes

WEIGHT_BYTES = 4096
"""Constants from this size up are weights."""

# Field numbers in onnx.proto:
GRAPH, OPSETS, METADATA = 7, 8, 14  # ModelProto
NODES, INITIALIZERS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 1, 5, 11, 12  # GraphProto
OUTPUTS, _OP_TYPE, ATTRIBUTES = 2, 4, 5  # NodeProto
ATTRIBUTE_NAME, INTEGER, STRING, BODY = 1, 3, 4, 6  # AttributeProto
OPSET_DOMAIN = 1  # OperatorSetIdProto
KEY, VALUE = 1, 2  # StringStringEntryProto
_RAW_DATA = 9  # TensorProto

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """The fields of one message, as views of its bytes. Raises ValueError if it is not one."""

    def __init__(self, data: Bytes) -> None:
        self._values: dict[int, list[memoryview]] = {}
        for tag, _, value in _fields(memoryview(data)):
            self._values.setdefault(tag, []).append(value)

    def all(self, number: int) -> list[memoryview]:
        """The values of a field of bytes, text or messages."""
        return self._values.get(number << 3 | _LENGTH_DELIMITED, [])

    def last(self, number: int) -> memoryview:
        """The value that counts, of a field that is not repeated. Empty if it is absent."""
        return (self.all(number) or [memoryview(b"")])[-1]

    def messages(self, number: int) -> list[Message]:
        """The values of a repeated field."""
        return list(map(Message, self.all(number)))

    def message(self, number: int) -> Message:
        """A field that is itself a message, which is empty if the field is absent."""
        return Message(self.last(number))

    def text(self, number: int) -> str:
        """A string field, which is empty if absent."""
        return str(self.last(number), errors="replace")

    def number(self, number: int) -> int:
        """An integer field, which is 0 if absent."""
        values = self._values.get(number << 3 | _VARINT)
        return _decode(values[-1], 0)[0] if values else 0


def op_type(node: memoryview) -> str:
    """A serialized node's operator, found without reading its attributes."""
    found = (value for tag, _, value in _fields(node) if tag == _OP_TYPE << 3 | _LENGTH_DELIMITED)
    return str(next(found, b""), errors="replace")


def field(number: int, chunks: Sequence[Bytes]) -> list[Bytes]:
    """A field whose value is these bytes, without joining them."""
    return [_encode(number << 3 | _LENGTH_DELIMITED) + _encode(sum(map(len, chunks))), *chunks]


def split_weights(model: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The model less the raw data of its large initializers, and that data by position. Raises ValueError."""
    weights: dict[int, memoryview] = {}
    count = 0

    def keep_if_small(data: memoryview) -> bytes:
        weights.pop(count, None)  # Of a repeated field, the last counts.
        if len(data) < WEIGHT_BYTES:
            return bytes(data)
        weights[count] = data
        return b""

    def strip_tensor(tensor: memoryview) -> bytes:
        nonlocal count
        stripped = rewrite(tensor, _RAW_DATA, keep_if_small)
        count += 1
        return stripped

    return rewrite(model, GRAPH, lambda graph: rewrite(graph, INITIALIZERS, strip_tensor)), weights


def inputs_alone(model: Bytes) -> bytes:
    """A model with the same inputs, each of which is also an output, and nothing else. Raises ValueError."""
    inputs = Message(model).message(GRAPH).all(_GRAPH_INPUTS)
    graph = [chunk for number in (_GRAPH_INPUTS, _GRAPH_OUTPUTS) for info in inputs for chunk in field(number, [info])]
    ir_version_10, opset_17 = b"\x08\x0a", b"\x10\x11"
    return b"".join([ir_version_10, *field(GRAPH, graph), *field(OPSETS, [opset_17])])


def without(message: memoryview, number: int) -> bytes:
    """The message less one field."""
    return b"".join(whole for tag, whole, _ in _fields(message) if tag >> 3 != number)


def rewrite(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    """The message with `change` applied to each value of one field."""
    parts: list[bytes | memoryview] = []
    for tag, whole, value in _fields(message):
        if tag == number << 3 | _LENGTH_DELIMITED:
            parts += field(number, [change(value)])
        else:
            parts.append(whole)
    return b"".join(parts)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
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
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("not a protobuf message")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

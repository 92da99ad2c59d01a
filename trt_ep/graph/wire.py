"""Finds weights in a serialized model, so that they can be used where they lie.

Protobuf would copy each of them twice, which costs more than all the rest of loading.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

WEIGHT_BYTES = 4096
"""Constants from this size up are weights."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Field numbers in ModelProto, GraphProto and TensorProto.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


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
        stripped = _rewrite(tensor, _RAW_DATA, keep_if_small)
        count += 1
        return stripped

    return _rewrite(model, _GRAPH, lambda graph: _rewrite(graph, _INITIALIZER, strip_tensor)), weights


def _rewrite(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    parts: list[bytes | memoryview] = []
    for tag, whole, value in _fields(message):
        if tag == number << 3 | _LENGTH_DELIMITED:
            changed = change(value)
            parts += (_encode(tag), _encode(len(changed)), changed)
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

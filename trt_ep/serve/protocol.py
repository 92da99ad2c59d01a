"""Tensors in the Open Inference Protocol: as JSON, or in its binary extension."""

from __future__ import annotations

import io
import json
import math
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_ep.compat.model_info import NodeArg
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import LARGEST_SIZE

_SPECIAL_NAMES = {"object": "BYTES", "bfloat16": "BF16"}
_DATATYPES = {name: _SPECIAL_NAMES.get(name, name.upper().replace("FLOAT", "FP")) for name in dtypes.BY_NUMPY}
_ELEMENTS = {datatype: dtypes.BY_NUMPY[name] for name, datatype in _DATATYPES.items()}
# For each kind of NumPy type except the floats, these are the types that its values may have in JSON.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_MAX_RANK = 32
# JSON has no NaN or infinity. Protobuf writes them as these strings, which NumPy and JavaScript convert back.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class _UnquotedConstant(str):
    """NaN or an infinity without quotes. That is not JSON, but Python's clients write it and Triton takes it."""


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    feeds: dict[str, Array]
    outputs: dict[str, bool]  # The outputs that the request names, and whether each is wanted in binary.
    binary_by_default: bool


def describe(args: Sequence[NodeArg]) -> list[dict[str, Any]]:
    """Returns inputs or outputs as the protocol's metadata lists them, with -1 for a free size."""
    return [
        {
            "name": arg.name,
            "datatype": _DATATYPES[dtypes.BY_NAME[arg.type].numpy_name] if arg.type in dtypes.BY_NAME else arg.type,
            "shape": [size if isinstance(size, int) else -1 for size in arg.shape],
        }
        for arg in args
    ]


def read_request(body: bytes, json_length: str | None) -> InferRequest:
    """Parses a body whose first `json_length` bytes, or all, are JSON. Raises InvalidArgument."""
    stream = io.BytesIO(body)
    try:
        fields = json.loads(
            stream.read(int(json_length or -1)),
            parse_constant=_UnquotedConstant,
            object_pairs_hook=_without_duplicate_keys,
        )
    except (ValueError, RecursionError, OverflowError) as error:
        expected = "JSON of the stated length" if json_length else "JSON"
        raise InvalidArgument(f"The request is not valid {expected}: {error}") from None
    feeds = {}
    for tensor in _field(fields, "inputs", list, "The request"):
        name = _field(tensor, "name", str, "An input")
        if name in feeds:
            raise InvalidArgument(f"The input {name!r} is given twice")
        feeds[name] = _read_tensor(tensor, f"The input {name!r}", stream)
    extra = len(body) - stream.tell()
    if extra:
        raise InvalidArgument(f"The request has {extra} bytes that belong to no input")
    binary = _parameter(fields, "binary_data_output", False, "The request")
    outputs = {
        _field(output, "name", str, "An output"): _parameter(output, "binary_data", binary, "An output")
        for output in _field(fields, "outputs", list, "The request", [])
    }
    return InferRequest(_field(fields, "id", str, "The request", "") or None, feeds, outputs, binary)


def write_response(model: str, request: InferRequest, outputs: Mapping[str, Any]) -> tuple[bytes, bytes | None]:
    """Returns the response's JSON, and the binary data that follows it, or None if there is none."""
    described = []
    blobs = []
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InvalidArgument(f"The output {name!r} is not a tensor, so HTTP cannot carry it. Ask for the others.")
        tensor: dict[str, Any] = {"name": name, "datatype": _DATATYPES[value.dtype.name], "shape": value.shape}
        if request.outputs.get(name, request.binary_by_default):
            blobs.append(_to_binary(value))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = _to_json(value)
        described.append(tensor)
    fields = {"model_name": model, "model_version": "1", "outputs": described}
    if request.id:
        fields["id"] = request.id
    return json.dumps(fields, allow_nan=False).encode(), b"".join(blobs) if blobs else None


def _to_json(value: Array) -> list[Any]:
    data: list[Any] = value.ravel().tolist()
    if _is_float(value.dtype):
        for index in np.flatnonzero(~np.isfinite(value)):
            data[index] = _NOT_FINITE[str(data[index])]
    return data


def _to_binary(value: Array) -> bytes:
    """Returns a tensor's bytes. Each string is preceded by its length."""
    if value.dtype != object:
        return value.tobytes()
    texts = [item.encode() for item in value.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def _is_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is a floating-point type. NumPy does not count bfloat16 and float8 among its own."""
    return dtype.kind not in _JSON_TYPES


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"an object has {repeated!r} twice")
    return fields


def _field(parent: object, name: str, kind: type, owner: str, default: Any = None) -> Any:
    """Returns a field of a JSON object, which must be of this type. `owner` names the object in the error."""
    if not isinstance(parent, dict):
        raise InvalidArgument(f"{owner} must be a JSON object")
    value = default if parent.get(name) is None else parent[name]
    if type(value) is not kind:
        raise InvalidArgument(f"{owner} needs {name!r} as a {'JSON object' if kind is dict else kind.__name__}")
    return value


def _parameter(parent: object, name: str, default: Any, owner: str) -> Any:
    return _field(_field(parent, "parameters", dict, owner, {}), name, type(default), owner, default)


def _read_tensor(tensor: object, owner: str, stream: io.BytesIO) -> Array:
    datatype = _field(tensor, "datatype", str, owner)
    shape = _field(tensor, "shape", list, owner)
    if datatype not in _ELEMENTS:
        raise InvalidArgument(f"{owner} has the unknown datatype {datatype!r}. {suggest(datatype, _ELEMENTS)}")
    shape = list(map(_as_integer, shape))
    if len(shape) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        wanted = f"a shape of at most {_MAX_RANK} whole numbers, none negative"
        raise InvalidArgument(f"{owner} needs {wanted}, not {reprlib.repr(shape)}")
    if math.prod(max(size, 1) for size in shape) > LARGEST_SIZE:
        raise InvalidArgument(f"{owner} has a shape that is too large: {shape}")
    dtype = _ELEMENTS[datatype].dtype
    size = _parameter(tensor, "binary_data_size", -1, owner)
    try:
        if size < 0:
            flat = _from_json(_field(tensor, "data", list, owner), dtype)
        else:
            data = stream.read(min(size, LARGEST_SIZE))
            if len(data) != size:
                raise ValueError(f"the request ends before its {size} bytes do")
            flat = _from_binary(data, dtype)
    except (ValueError, ArithmeticError) as error:
        raise InvalidArgument(f"{owner} does not hold {datatype} values: {error}") from None
    if flat.size != math.prod(shape):
        raise InvalidArgument(f"{owner} has {flat.size} values, but its shape {shape} needs {math.prod(shape)}")
    return flat.reshape(shape)


def _as_integer(item: object) -> object:
    """Converts a float such as 2.0, which many clients write for 2. One past 2**53 may have lost digits, and stays."""
    return int(item) if type(item) is float and item.is_integer() and abs(item) < 2**53 else item


def _from_json(data: list[Any], dtype: np.dtype[Any]) -> Array:
    """Returns JSON values as a flat array. Raises ValueError for one that the type cannot hold."""
    while data and all(type(item) is list for item in data):
        data = [item for row in data for item in row]
    types = set(map(type, data))
    if _is_float(dtype):
        return _floats_from_json(data, types, dtype)
    if float in types and dtype.kind in "iu":
        data = list(map(_as_integer, data))
        types = set(map(type, data))
    _check_types(types, _JSON_TYPES[dtype.kind])
    if dtype.kind in "iu" and data and not np.iinfo(dtype).min <= min(data) <= max(data) <= np.iinfo(dtype).max:
        raise ValueError("one is out of range")  # NumPy 1 would wrap it round.
    if dtype.kind == "O":
        "".join(data).encode()  # This raises for a lone surrogate, which JSON can spell and UTF-8 cannot.
    return np.array(data, dtype)


def _floats_from_json(data: list[Any], types: set[type], dtype: np.dtype[Any]) -> Array:
    words = []
    if types & {str, _UnquotedConstant}:
        words = [item for item in data if isinstance(item, str)]
        if set(words).issubset(_NOT_FINITE.values()):
            data = [float(item) if isinstance(item, str) else item for item in data]
            types = types - {str, _UnquotedConstant}
    _check_types(types, {int, float})
    with np.errstate(over="ignore"):
        array = np.array(data, float).astype(dtype)
    if np.count_nonzero(~np.isfinite(array)) > len(words):  # A finite number has overflowed.
        raise ValueError("one is out of range")
    return array


def _check_types(types: set[type], allowed: set[type]) -> None:
    """Raises ValueError for a value of another type, which NumPy would silently convert."""
    wrong = types - allowed
    if _UnquotedConstant in wrong:
        raise ValueError("one is a float")
    if wrong:
        raise ValueError(f"one is a {wrong.pop().__name__}")


def _from_binary(data: bytes, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8) != 0  # type: ignore[no-any-return]
    if dtype.kind != "O":
        return np.frombuffer(data, dtype)
    texts = []
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("the last one is cut short")
        texts.append(data[start:end].decode())
    return np.array(texts, dtype)

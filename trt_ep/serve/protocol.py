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

from trt_ep.api.session import NodeArg
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import LARGEST_SIZE

_SPECIAL_NAMES = {"object": "BYTES", "bfloat16": "BF16"}
_DATATYPES = {name: _SPECIAL_NAMES.get(name, name.upper().replace("FLOAT", "FP")) for name in dtypes.BY_NUMPY}
_ELEMENTS = {datatype: dtypes.BY_NUMPY[name] for name, datatype in _DATATYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_MAX_RANK = 32
# JSON has no such numbers. These strings are protobuf's for them, and NumPy and JavaScript convert them back.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class _Bare(str):
    """NaN or an infinity without quotes. That is not JSON, but Python's clients write it and Triton takes it."""


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    feeds: dict[str, Array]
    outputs: dict[str, bool]  # Those that were named, and whether each is wanted in binary.
    binary_by_default: bool


def describe(args: Sequence[NodeArg]) -> list[dict[str, Any]]:
    """Inputs or outputs as the protocol's metadata lists them, with -1 for a free size."""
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
        fields = json.loads(stream.read(int(json_length or -1)), parse_constant=_Bare, object_pairs_hook=_object)
    except (ValueError, RecursionError, OverflowError) as error:
        raise InvalidArgument(
            f"The request is not valid JSON{' of the stated length' * bool(json_length)}: {error}"
        ) from None
    feeds = {}
    for tensor in _field(fields, "inputs", list, "The request"):
        name = _field(tensor, "name", str, "An input")
        if name in feeds:
            raise InvalidArgument(f"The input {name!r} is given twice")
        feeds[name] = _read_tensor(tensor, f"The input {name!r}", stream)
    if extra := len(body) - stream.tell():
        raise InvalidArgument(f"The request has {extra} bytes that belong to no input")
    binary = _parameter(fields, "binary_data_output", False, "The request")
    outputs = {
        _field(output, "name", str, "An output"): _parameter(output, "binary_data", binary, "An output")
        for output in _field(fields, "outputs", list, "The request", [])
    }
    return InferRequest(_field(fields, "id", str, "The request", "") or None, feeds, outputs, binary)


def write_response(model: str, request: InferRequest, outputs: Mapping[str, Any]) -> tuple[bytes, bytes | None]:
    """The JSON, and the binary data that follows it, if any."""
    described, blobs = [], []
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InvalidArgument(f"The output {name!r} is not a tensor, so HTTP cannot carry it. Ask for the others.")
        tensor: dict[str, Any] = {"name": name, "datatype": _DATATYPES[value.dtype.name], "shape": value.shape}
        if request.outputs.get(name, request.binary_by_default):
            texts = [item.encode() for item in value.flat] if value.dtype == object else None
            blobs.append(
                value.tobytes() if texts is None else b"".join(len(t).to_bytes(4, "little") + t for t in texts)
            )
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
    for at in np.flatnonzero(~np.isfinite(value)) if value.dtype.kind not in _JSON_TYPES else ():
        data[at] = _NOT_FINITE[str(data[at])]
    return data


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return fields


def _field(parent: Any, name: str, kind: type, owner: str, default: Any = None) -> Any:
    if not isinstance(parent, dict):
        raise InvalidArgument(f"{owner} must be a JSON object")
    value = default if parent.get(name) is None else parent[name]
    if type(value) is not kind:
        raise InvalidArgument(f"{owner} needs {name!r} as a {'JSON object' if kind is dict else kind.__name__}")
    return value


def _parameter(parent: Any, name: str, default: Any, owner: str) -> Any:
    return _field(_field(parent, "parameters", dict, owner, {}), name, type(default), owner, default)


def _read_tensor(tensor: Any, owner: str, stream: io.BytesIO) -> Array:
    datatype, shape = _field(tensor, "datatype", str, owner), _field(tensor, "shape", list, owner)
    if datatype not in _ELEMENTS:
        raise InvalidArgument(f"{owner} has the unknown datatype {datatype!r}. {suggest(datatype, _ELEMENTS)}")
    shape = list(map(_whole, shape))
    if len(shape) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        wanted = f"a shape of at most {_MAX_RANK} whole numbers, none negative"
        raise InvalidArgument(f"{owner} needs {wanted}, not {reprlib.repr(shape)}")
    if math.prod(max(size, 1) for size in shape) > LARGEST_SIZE:
        raise InvalidArgument(f"{owner} has a shape that is too large: {shape}")
    dtype, size = _ELEMENTS[datatype].dtype, _parameter(tensor, "binary_data_size", -1, owner)
    try:
        if size < 0:
            flat = _from_json(_field(tensor, "data", list, owner), dtype)
        elif len(data := stream.read(min(size, LARGEST_SIZE))) != size:
            raise ValueError(f"the request ends before its {size} bytes do")
        else:
            flat = _from_binary(data, dtype)
    except (ValueError, ArithmeticError) as error:
        raise InvalidArgument(f"{owner} does not hold {datatype} values: {error}") from None
    if flat.size != math.prod(shape):
        raise InvalidArgument(f"{owner} has {flat.size} values, but its shape {shape} needs {math.prod(shape)}")
    return flat.reshape(shape)


def _whole(item: Any) -> Any:
    """Many clients write 2 as 2.0. Past 2**53 such a number may have lost digits on its way."""
    return int(item) if type(item) is float and item.is_integer() and abs(item) < 2**53 else item


def _from_json(data: list[Any], dtype: np.dtype[Any]) -> Array:
    while data and all(type(item) is list for item in data):
        data = [item for row in data for item in row]
    types, spelled = set(map(type, data)), []
    if float in types and dtype.kind in "iu":
        types = set(map(type, data := list(map(_whole, data))))
    if types & {str, _Bare} and dtype.kind not in _JSON_TYPES:
        spelled = [item for item in data if isinstance(item, str)]
        if set(spelled).issubset(_NOT_FINITE.values()):
            data, types = [float(item) if isinstance(item, str) else item for item in data], types - {str, _Bare}
    # NumPy would convert these without a word.
    if wrong := types - _JSON_TYPES.get(dtype.kind, {int, float}):
        raise ValueError(f"one is a {'float' if _Bare in wrong else wrong.pop().__name__}")
    if dtype.kind in "iu" and data and not np.iinfo(dtype).min <= min(data) <= max(data) <= np.iinfo(dtype).max:
        raise ValueError("one is out of range")  # NumPy 1 would wrap it round.
    if dtype.kind == "O":
        "".join(data).encode()  # Raises for half a surrogate pair, which JSON can spell and UTF-8 cannot.
    with np.errstate(over="ignore"):
        array = np.array(data, dtype) if dtype.kind in _JSON_TYPES else np.array(data, float).astype(dtype)
    if dtype.kind not in _JSON_TYPES and np.count_nonzero(~np.isfinite(array)) > len(spelled):
        raise ValueError("one is out of range")
    return array


def _from_binary(data: bytes, dtype: np.dtype[Any]) -> Array:
    if dtype.kind != "O":
        return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    texts, at = [], 0
    while at < len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        if at > len(data):
            raise ValueError("the last one is cut short")
        texts.append(data[start:at].decode())
    return np.array(texts, dtype)

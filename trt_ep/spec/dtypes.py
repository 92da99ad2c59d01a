"""Element types, as ONNX Runtime, ONNX, NumPy, TensorRT and DLPack name them."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class ElementType(NamedTuple):
    """One element type, under each library's name or number for it."""

    name: str
    onnx: int
    numpy_name: str
    tensorrt: str | None  # It is None for a type that cannot enter or leave an engine.
    dlpack_code: int | None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type, which for bfloat16 and float8 comes from ml_dtypes."""
        if self.name in NOT_IN_NUMPY:
            importlib.import_module("ml_dtypes")  # This registers the name with NumPy. It is slow, so it is done late.
        return np.dtype(self.numpy_name)


_TABLE = (
    ElementType("tensor(float)", 1, "float32", "FLOAT", 2),
    ElementType("tensor(uint8)", 2, "uint8", "UINT8", 1),
    ElementType("tensor(int8)", 3, "int8", "INT8", 0),
    ElementType("tensor(uint16)", 4, "uint16", None, 1),
    ElementType("tensor(int16)", 5, "int16", None, 0),
    ElementType("tensor(int32)", 6, "int32", "INT32", 0),
    ElementType("tensor(int64)", 7, "int64", "INT64", 0),
    ElementType("tensor(string)", 8, "object", None, None),
    ElementType("tensor(bool)", 9, "bool", "BOOL", 6),
    ElementType("tensor(float16)", 10, "float16", "HALF", 2),
    ElementType("tensor(double)", 11, "float64", None, 2),
    ElementType("tensor(uint32)", 12, "uint32", None, 1),
    ElementType("tensor(uint64)", 13, "uint64", None, 1),
    ElementType("tensor(bfloat16)", 16, "bfloat16", "BF16", 4),
    ElementType("tensor(float8e4m3fn)", 17, "float8_e4m3fn", None, 10),
    ElementType("tensor(float8e4m3fnuz)", 18, "float8_e4m3fnuz", None, 11),
    ElementType("tensor(float8e5m2)", 19, "float8_e5m2", None, 12),
    ElementType("tensor(float8e5m2fnuz)", 20, "float8_e5m2fnuz", None, 13),
)

BY_NAME = {entry.name: entry for entry in _TABLE}
BY_ONNX = {entry.onnx: entry for entry in _TABLE}
BY_NUMPY = {entry.numpy_name: entry for entry in _TABLE}
BY_TENSORRT = {entry.tensorrt: entry for entry in _TABLE if entry.tensorrt}

FLOAT = "tensor(float)"
STRING = "tensor(string)"
BFLOAT16 = "tensor(bfloat16)"
NOT_IN_NUMPY = frozenset(name for name in BY_NAME if name == BFLOAT16 or "float8" in name)
INDEX_TYPES = ("tensor(int32)", "tensor(int64)")


def tensorrt_name(type_name: str) -> str | None:
    """Returns TensorRT's name for a type such as "tensor(float)", or None if it cannot enter or leave an engine."""
    entry = BY_NAME.get(type_name)
    return entry.tensorrt if entry else None

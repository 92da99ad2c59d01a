"""Checks a feed against the model's inputs, and converts what needs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from trt_ep.api.ort_value import OrtValue
from trt_ep.errors import InvalidArgument, MissingInput, suggest
from trt_ep.gpu.adopt import adopt, is_foreign_tensor
from trt_ep.gpu.tensors import DeviceTensor, Gpu
from trt_ep.host.ort_model import unwrap
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Signature, TensorSpec
from trt_ep.spec.profiles import Shape

_MOST_SHAPES = 4096


class FeedChecker:
    def __init__(self, signature: Signature, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._required = [spec.name for spec in signature.inputs if not spec.type.startswith("optional")]
        self._optional = [spec.name for spec in signature.inputs if spec.type.startswith("optional")]
        self.specs = {spec.name: spec for spec in (*signature.inputs, *signature.overridable)}
        self.overridable = {spec.name for spec in signature.overridable}
        self._dtypes = {
            name: dtypes.BY_NAME[s.type].dtype for name, s in self.specs.items() if s.type in dtypes.BY_NAME
        }
        self._good_shapes: dict[str, set[Shape]] = {name: set() for name in self.specs}
        self._usual = [(s.name, self._dtypes.get(s.name), self._good_shapes[s.name]) for s in signature.inputs]

    def check(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns `feed` itself if it is just the model's inputs, as arrays of shapes that passed before."""
        if type(feed) is dict and len(feed) == len(self._usual):
            for name, dtype, good_shapes in self._usual:
                value = feed.get(name)
                if type(value) is not np.ndarray or value.dtype is not dtype or value.shape not in good_shapes:
                    break
            else:
                return feed
        if not hasattr(feed, "items"):
            raise InvalidArgument(f"The feed must map input names to values, not be a {type(feed).__name__}")
        given = {name: value for name, value in feed.items() if value is not None}
        if missing := [name for name in self._required if name not in given]:
            raise MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        return dict.fromkeys(self._optional) | {name: self.convert(name, value) for name, value in given.items()}

    def spec(self, name: str) -> TensorSpec:
        if name not in self.specs:
            raise InvalidArgument(f"The model has no input {name!r}. {suggest(name, self.specs)}")
        return self.specs[name]

    def convert(self, name: str, value: Any) -> Any:
        spec, dtype = self.spec(name), self._dtypes.get(name)
        if isinstance(value, OrtValue):
            value = value._for_session(self._gpu, name)
        if dtype is None:  # A sequence, a map or a rare type, which only ONNX Runtime will read and check.
            return value
        if type(value) is not DeviceTensor:
            value = self._to_tensor(name, value, dtype)
        if value.dtype != dtype:
            raise InvalidArgument(f"The input {name!r} must be {spec.type}, NumPy's {dtype}, but is {value.dtype}")
        good_shapes = self._good_shapes[name]
        if value.shape not in good_shapes:
            _check_shape(spec, value.shape)
            if len(good_shapes) >= _MOST_SHAPES:
                good_shapes.clear()
            good_shapes.add(value.shape)
        return value

    def _to_tensor(self, name: str, value: Any, dtype: np.dtype[Any]) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if dtype.kind == "O" and array.dtype.kind in "US":
                return array.astype(str).astype(object)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if isinstance(value, onnxruntime.OrtValue) and value.device_name() == "cpu":
            return unwrap(value)
        if is_foreign_tensor(value):
            return adopt(value, self._gpu, name)
        if not isinstance(value, list | tuple | int | float | str):
            raise InvalidArgument(f"The input {name!r} must be an array or a tensor, not {type(value).__name__}")
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"The input {name!r} cannot be read as {dtype}: {error}") from None


def _check_shape(spec: TensorSpec, shape: Shape) -> None:
    if spec.shape is None:
        return
    fits = len(shape) == len(spec.shape) and all(
        not isinstance(wanted, int) or wanted == size for wanted, size in zip(spec.shape, shape, strict=True)
    )
    if not fits:
        expected = ", ".join("?" if size is None else str(size) for size in spec.shape)
        raise InvalidArgument(f"The input {spec.name!r} must have shape [{expected}], but has {list(shape)}")

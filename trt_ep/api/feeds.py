"""Checks a feed against the model's inputs, and converts what needs it."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from trt_ep.api.ort_value import OrtValue, host_array
from trt_ep.errors import InvalidArgument, MissingInput, suggest
from trt_ep.gpu.imports import Waits, adopt, is_foreign_tensor
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Signature, TensorSpec

_NO_GPU = Waits(None)


class FeedChecker:
    """For one session. Any thread may call it."""

    def __init__(self, signature: Signature, gpu: DeviceResources | None) -> None:
        self._gpu = gpu
        self._required = [spec.name for spec in signature.inputs if not spec.type.startswith("optional")]
        self._optional = [spec.name for spec in signature.inputs if spec.type.startswith("optional")]
        self.specs = {spec.name: spec for spec in (*signature.inputs, *signature.overridable)}
        self.overridable = {spec.name for spec in signature.overridable}
        self._rules = {name: _rule(spec) for name, spec in self.specs.items()}
        self.kinds = {name: repr((spec.type, spec.shape)) for name, spec in self.specs.items()}
        self._usual = [(spec.name, *self._rules[spec.name]) for spec in signature.inputs]

    def check(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns `feed` itself if it is just the model's inputs, as arrays that need nothing done."""
        if type(feed) is dict and len(feed) == len(self._usual):
            for name, dtype, rank, fixed, sizes in self._usual:
                value = feed.get(name)
                if type(value) is not np.ndarray or value.dtype is not dtype:
                    break
                if value.ndim != rank or (fixed and fixed(value.shape) != sizes):
                    break
            else:
                return feed
        if not hasattr(feed, "items"):
            raise InvalidArgument(f"The feed must map input names to values, not be a {type(feed).__name__}")
        given = self.completed(feed)
        with Waits(self._gpu) as waits:
            return {name: None if value is None else self.convert(name, value, waits) for name, value in given.items()}

    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feed with None for just the optional inputs that it lacks. Raises if it lacks another."""
        given = {name: value for name, value in feed.items() if value is not None}
        if missing := [name for name in self._required if name not in given]:
            raise MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        return dict.fromkeys(self._optional) | given

    def spec(self, name: str) -> TensorSpec:
        """Raises if the model has no such input."""
        if name not in self.specs:
            raise InvalidArgument(f"The model has no input {name!r}. {suggest(name, self.specs)}")
        return self.specs[name]

    def convert(self, name: str, value: Any, waits: Waits = _NO_GPU) -> Any:
        """One input as the steps take it. Only another library's tensor, or an OrtValue, needs `waits`."""
        dtype, rank, fixed, sizes = self._rules.get(name) or _rule(self.spec(name))
        if isinstance(value, OrtValue):
            value = value._for_session(waits, name)
        if dtype is None:  # A sequence, a map or a rare type, which only ONNX Runtime will read and check.
            return value
        if type(value) is not DeviceTensor and (type(value) is not np.ndarray or value.dtype is not dtype):
            value = self._to_tensor(name, value, dtype, waits)
        if value.dtype is not dtype and value.dtype != dtype:
            kind = self.specs[name].type
            raise InvalidArgument(f"The input {name!r} must be {kind}, NumPy's {dtype}, but is {value.dtype}")
        if rank is not None and (len(value.shape) != rank or (fixed and fixed(value.shape) != sizes)):
            expected = ", ".join("?" if size is None else str(size) for size in self.specs[name].shape or ())
            raise InvalidArgument(f"The input {name!r} must have shape [{expected}], but has {list(value.shape)}")
        return value

    def _to_tensor(self, name: str, value: Any, dtype: np.dtype[Any], waits: Waits) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if dtype.kind == "O" and array.dtype.kind in "US":
                return array.astype(str).astype(object)
            if dtype.kind == "O" and array.dtype.type is np.void:
                return array.view(f"S{array.itemsize}").astype(str).astype(object)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if (shared := host_array(value)) is not None:
            return shared
        if is_foreign_tensor(value):
            return adopt(value, waits, name)
        if not isinstance(value, list | tuple | int | float | str):
            raise InvalidArgument(f"The input {name!r} must be an array or a tensor, not {type(value).__name__}")
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"The input {name!r} cannot be read as {dtype}: {error}") from None


def _rule(spec: TensorSpec) -> tuple[np.dtype[Any] | None, int | None, itemgetter[Any] | None, object]:
    """An input's type and rank, what picks its fixed sizes from a shape, and what that must give."""
    dtype = dtypes.BY_NAME[spec.type].dtype if spec.type in dtypes.BY_NAME else None
    axes = [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, int)]
    fixed = itemgetter(*axes) if axes else None
    return dtype, None if spec.shape is None else len(spec.shape), fixed, fixed(spec.shape or ()) if fixed else None

"""Checks a feed against the model's inputs, and converts what needs it."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from trt_ep.api.ort_value import OrtValue, Tensor, host_array
from trt_ep.errors import InvalidArgument, MissingInput, suggest
from trt_ep.gpu.imports import StreamWaits, import_tensor, is_foreign_tensor
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Signature, TensorSpec

_NO_GPU = StreamWaits(None)

_Rule = tuple["np.dtype[Any] | None", int | None, "itemgetter[Any] | None", object]
"""An input's dtype, its rank, a function that picks its fixed sizes from a shape, and what that must return."""


class FeedChecker:
    """Checks the feeds of one session. Any thread may call it."""

    def __init__(self, signature: Signature, gpu: DeviceResources | None) -> None:
        self._gpu = gpu
        self._required = [spec.name for spec in signature.inputs if not spec.type.startswith("optional")]
        self._optional = [spec.name for spec in signature.inputs if spec.type.startswith("optional")]
        self.specs = {spec.name: spec for spec in (*signature.inputs, *signature.overridable)}
        self.overridable = {spec.name for spec in signature.overridable}
        self.rules = {name: _rule(spec) for name, spec in self.specs.items()}
        # Inputs with equal declarations pass or fail the same checks.
        self.declarations = {name: repr((spec.type, spec.shape)) for name, spec in self.specs.items()}
        self._input_rules = [(spec.name, *self.rules[spec.name]) for spec in signature.inputs]

    def check(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the feed as the steps take it. Raises InvalidArgument or MissingInput if it does not suit the model.

        The usual feed, which has just the model's inputs as arrays that need no conversion, is returned as it is.
        """
        if type(feed) is dict and len(feed) == len(self._input_rules):
            for name, dtype, rank, pick_fixed, fixed_sizes in self._input_rules:
                value = feed.get(name)
                if type(value) is not np.ndarray or value.dtype is not dtype:
                    break
                if value.ndim != rank or (pick_fixed and pick_fixed(value.shape) != fixed_sizes):
                    break
            else:
                return feed
        if not hasattr(feed, "items"):
            raise InvalidArgument(f"The feed must map input names to values, not be a {type(feed).__name__}")
        given = self.completed(feed)
        with StreamWaits(self._gpu) as waits:
            return {name: None if value is None else self.convert(name, value, waits) for name, value in given.items()}

    def completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the feed with None for each optional input that it lacks. Raises MissingInput if it lacks another."""
        given = {name: value for name, value in feed.items() if value is not None}
        missing = [name for name in self._required if name not in given]
        if missing:
            raise MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        return dict.fromkeys(self._optional) | given

    def spec(self, name: str) -> TensorSpec:
        """Returns the named input's declaration. Raises InvalidArgument if the model has no such input."""
        if name not in self.specs:
            raise InvalidArgument(f"The model has no input {name!r}. {suggest(name, self.specs)}")
        return self.specs[name]

    def convert(self, name: str, value: Any, waits: StreamWaits = _NO_GPU) -> Any:
        """Checks one input, and returns it as the steps take it. Raises InvalidArgument.

        `waits` is needed only for an OrtValue or another library's tensor, which some stream may still be writing.
        """
        dtype, rank, pick_fixed, fixed_sizes = self.rules.get(name) or _rule(self.spec(name))
        if isinstance(value, OrtValue):
            value = value._for_session(waits, name)
        if dtype is None:  # Only ONNX Runtime reads sequences, maps and rare types, and it checks them itself.
            return value
        if type(value) is not DeviceTensor and (type(value) is not np.ndarray or value.dtype is not dtype):
            value = self._to_tensor(name, value, dtype, waits)
        if value.dtype is not dtype and value.dtype != dtype:
            kind = self.specs[name].type
            raise InvalidArgument(f"The input {name!r} must be {kind}, NumPy's {dtype}, but is {value.dtype}")
        if rank is not None and (len(value.shape) != rank or (pick_fixed and pick_fixed(value.shape) != fixed_sizes)):
            expected = ", ".join("?" if size is None else str(size) for size in self.specs[name].shape or ())
            raise InvalidArgument(f"The input {name!r} must have shape [{expected}], but has {list(value.shape)}")
        return value

    def _to_tensor(self, name: str, value: object, dtype: np.dtype[Any], waits: StreamWaits) -> Tensor:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if dtype.kind == "O" and array.dtype.kind in "US":
                return array.astype(str).astype(object)
            if dtype.kind == "O" and array.dtype.type is np.void:
                return array.view(f"S{array.itemsize}").astype(str).astype(object)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        shared = host_array(value)
        if shared is not None:
            return shared
        if is_foreign_tensor(value):
            return import_tensor(value, waits, name)
        if not isinstance(value, list | tuple | int | float | str):
            raise InvalidArgument(f"The input {name!r} must be an array or a tensor, not {type(value).__name__}")
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"The input {name!r} cannot be read as {dtype}: {error}") from None


def _rule(spec: TensorSpec) -> _Rule:
    dtype = dtypes.BY_NAME[spec.type].dtype if spec.type in dtypes.BY_NAME else None
    if spec.shape is None:
        return dtype, None, None, None
    fixed_axes = [axis for axis, size in enumerate(spec.shape) if isinstance(size, int)]
    if not fixed_axes:
        return dtype, len(spec.shape), None, None
    pick_fixed = itemgetter(*fixed_axes)
    return dtype, len(spec.shape), pick_fixed, pick_fixed(spec.shape)

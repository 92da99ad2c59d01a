"""Holds a run's inputs to an engine's conditions, before anything is enqueued. It copies nothing back from the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.spec.conditions import Condition, Reading, Sum
from trt_ep.spec.dtypes import Array

_Extremes = Callable[[Array], tuple[int, int]]


def _of_elements(array: Array) -> tuple[int, int]:
    """Finding an element's position takes a quarter of the time of NumPy's `min` and `max`, on a small array."""
    if array.size == 1:
        only = array.item()
        return only, only
    return array.item(array.argmin()), array.item(array.argmax())


def _of_row_sums(array: Array) -> tuple[int, int]:
    return _of_elements(np.add.reduce(array, -1))


# For each kind of reading: the function that finds it, and whether it is the first or the second of its results.
_READERS: dict[str, tuple[_Extremes, int]] = {
    "least": (_of_elements, 0),
    "greatest": (_of_elements, 1),
    "least_row_sum": (_of_row_sums, 0),
    "greatest_row_sum": (_of_row_sums, 1),
}


class InputChecks:
    """One engine's conditions. Each method raises InvalidArgument. Values that lie only on the GPU pass unchecked."""

    def __init__(self, conditions: Sequence[Condition], inputs: Sequence[str]) -> None:
        self._inputs = inputs
        self._on_shapes = [each for each in conditions if all(reading.kind == "size" for reading in each.readings)]
        self._on_values = [each for each in conditions if each not in self._on_shapes]
        # Most conditions only hold an input between two fixed numbers, and every run checks them, so they come first.
        self._others = []
        limits: dict[tuple[str, _Extremes], list[float]] = {}
        for condition in self._on_values:
            (first, *more) = condition.alternatives
            factor, reading = first.terms[0]
            if more or len(first.terms) > 1 or factor != (1, -1)[_READERS[reading.kind][1]]:
                self._others.append(condition)
                continue
            ends = limits.setdefault((inputs[reading.input], _READERS[reading.kind][0]), [-math.inf, math.inf])
            if factor == 1:
                ends[0] = max(ends[0], -first.constant)
            else:
                ends[1] = min(ends[1], first.constant)
        self._limits = [(name, extremes, low, high) for (name, extremes), (low, high) in limits.items()]

    def check_shapes(self, values: Mapping[str, Any]) -> None:
        """Checks the conditions on shapes alone, which is needed only once for each set of shapes."""
        if self._on_shapes:
            self._require(self._on_shapes, values)

    def check_values(self, values: Mapping[str, Any]) -> None:
        """Checks the conditions that read an input's elements."""
        for name, extremes, low, high in self._limits:
            array = values[name]
            if type(array) is not np.ndarray:
                array = array.host
            if array is not None and array.size:
                least, greatest = extremes(array)
                if least < low or greatest > high:
                    self._require(self._on_values, values)
        if self._others:
            self._require(self._others, values)

    def _require(self, conditions: Sequence[Condition], values: Mapping[str, Any]) -> None:
        for condition in conditions:
            for alternative in condition.alternatives:
                if self._may_hold(alternative, values):
                    break
            else:
                facts = dict.fromkeys(self._describe(reading, values) for reading in condition.readings)
                raise InvalidArgument(f"The input {' and '.join(facts)}, but {condition.requirement}")

    def _may_hold(self, alternative: Sum, values: Mapping[str, Any]) -> bool:
        total = alternative.constant
        for factor, reading in alternative.terms:
            number = self._read(reading, values)
            if number is None:
                return True
            total += factor * number
        return total >= 0

    def _read(self, reading: Reading, values: Mapping[str, Any]) -> int | None:
        value = values[self._inputs[reading.input]]
        if reading.kind == "size":
            size: int = value.shape[reading.axis]
            return size
        array = value if type(value) is np.ndarray else value.host
        extremes, which = _READERS[reading.kind]
        return extremes(array)[which] if array is not None and array.size else None

    def _describe(self, reading: Reading, values: Mapping[str, Any]) -> str:
        name = self._inputs[reading.input]
        if reading.kind == "size":
            return f"{name!r} has shape {list(values[name].shape)}"
        verb = "has a row that sums to" if reading.kind.endswith("row_sum") else "holds"
        return f"{name!r} {verb} {self._read(reading, values)}"

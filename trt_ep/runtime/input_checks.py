"""Holds a run's inputs to an engine's conditions, before anything is enqueued. It copies nothing back from the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.runtime.host_steps import Input, compute, on_host
from trt_ep.spec.conditions import Computed, Condition, HostSteps, Quantity, Reading, Sum
from trt_ep.spec.dtypes import Array

_FindExtremes = Callable[[Array], tuple[int, int]]

_INT64 = np.dtype(np.int64)
_MAX_ONES = 4096
_ONES = np.ones(_MAX_ONES, _INT64).tobytes()


def _of_elements(array: Array) -> tuple[int, int]:
    """Returns the least and the greatest element. On a small array, `argmin` takes a quarter of the time of `min`."""
    if array.size == 1:
        only = array.item()
        return only, only
    return array.item(array.argmin()), array.item(array.argmax())


def _of_row_sums(array: Array) -> tuple[int, int]:
    """Returns the extreme sums of the rows. Most masks hold only ones, which is quicker to see than to sum."""
    if array.dtype is _INT64 and array.size <= _MAX_ONES and _ONES.startswith(array.tobytes()):
        length = array.shape[-1]
        return length, length
    return _of_elements(np.add.reduce(array, -1))


# For each kind of quantity, this has the function that finds it, and its position among that function's results.
_READERS: dict[str, tuple[_FindExtremes, int]] = {
    "least": (_of_elements, 0),
    "greatest": (_of_elements, 1),
    "least_row_sum": (_of_row_sums, 0),
    "greatest_row_sum": (_of_row_sums, 1),
}


class InputChecks:
    """One engine's conditions. Each method raises InvalidArgument. Values that lie only on the GPU pass unchecked."""

    def __init__(self, conditions: Sequence[Condition], inputs: Sequence[str]) -> None:
        self._inputs = inputs
        on_shapes = [each for each in conditions if not each.reads_values]
        self._on_values = [each for each in conditions if each.reads_values]
        # Each token of a decoder has new shapes, so the first sum of each such condition is laid out to add up fast.
        self._size_sums = [(each, each.sums[0].constant, _sizes_in(each.sums[0], inputs)) for each in on_shapes]
        # Most conditions hold whenever one input stays between two fixed numbers. Every run checks them, so they
        # are merged into one pair of limits for each input.
        self._not_in_limits = []
        limits: dict[tuple[str, _FindExtremes], list[float]] = {}
        for condition in self._on_values:
            margin = condition.sums[0]
            reading = _limited_reading(margin)
            if reading is None:
                self._not_in_limits.append(condition)
                continue
            find_extremes, _ = _READERS[reading.kind]
            ends = limits.setdefault((inputs[reading.input], find_extremes), [-math.inf, math.inf])
            factor, _ = margin.terms[0]
            if factor > 0:
                ends[0] = max(ends[0], -(margin.constant // factor))
            else:
                ends[1] = min(ends[1], margin.constant // -factor)
        self._limits = [(name, find_extremes, low, high) for (name, find_extremes), (low, high) in limits.items()]

    def check_shapes(self, values: Mapping[str, Input]) -> None:
        """Checks the conditions on shapes alone, which is needed only once for each set of shapes."""
        doubtful = []
        for condition, total, sizes in self._size_sums:
            for factor, name, axis in sizes:
                total += factor * values[name].shape[axis]
            if total < 0 or not sizes:
                doubtful.append(condition)
        if doubtful:
            _Evaluation(self._inputs, values).require(doubtful)

    def check_values(self, values: Mapping[str, Input]) -> None:
        """Checks the conditions that read an input's elements."""
        conditions = self._not_in_limits
        for name, find_extremes, low, high in self._limits:
            value = values[name]
            array = value if isinstance(value, np.ndarray) else value.host  # A call of `on_host` would cost time.
            if array is not None and array.size:
                least, greatest = find_extremes(array)
                if least < low or greatest > high:
                    conditions = self._on_values
                    break
        if conditions:
            _Evaluation(self._inputs, values).require(conditions)


def _sizes_in(margin: Sum, inputs: Sequence[str]) -> list[tuple[int, str, int]]:
    """Returns each size's factor, input and axis, or nothing if the margin has a quantity that must be computed."""
    sizes = [(factor, inputs[each.input], each.axis) for factor, each in margin.terms if isinstance(each, Reading)]
    return sizes if len(sizes) == len(margin.terms) else []


def _limited_reading(margin: Sum) -> Reading | None:
    """Returns the margin's only quantity, if that is an input's least value held up or its greatest held down."""
    if len(margin.terms) != 1:
        return None
    factor, quantity = margin.terms[0]
    if isinstance(quantity, Computed) or quantity.kind == "size":
        return None
    is_limit = factor > 0 if quantity.kind.startswith("least") else factor < 0
    return quantity if is_limit else None


class _Evaluation:
    """Evaluates conditions on one run's inputs, and computes each tensor at most once."""

    def __init__(self, names: Sequence[str], values: Mapping[str, Input]) -> None:
        self._names = names
        self._values = values
        self._computed: dict[HostSteps, Array | None] = {}

    def require(self, conditions: Sequence[Condition]) -> None:
        """Raises InvalidArgument for the first condition that surely fails."""
        for condition in conditions:
            if not any(map(self._may_hold, condition.sums)):
                quantities = [quantity for each in condition.alternatives for _, quantity in each.terms]
                facts = filter(None, dict.fromkeys(map(self._describe, quantities)))
                raise InvalidArgument(f"The input {' and '.join(facts)}, but {condition.requirement}")

    def _may_hold(self, margin: Sum) -> bool:
        total = margin.constant
        for factor, quantity in margin.terms:
            number = self._read(quantity)
            if number is None:
                return True
            total += factor * number
        return total >= 0

    def _read(self, quantity: Quantity) -> int | None:
        """Returns the quantity, or None if its tensor is empty or cannot be had on the host."""
        if isinstance(quantity, Computed):
            array = self._compute(quantity.steps)
        elif quantity.kind == "size":
            return self._values[self._names[quantity.input]].shape[quantity.axis]
        else:
            array = on_host(self._values[self._names[quantity.input]])
        if array is None or not array.size:
            return None
        find_extremes, position = _READERS[quantity.kind]
        return find_extremes(array)[position]

    def _compute(self, steps: HostSteps) -> Array | None:
        if steps not in self._computed:
            result = compute(steps, [self._values[name] for name in self._names])
            is_integer = result is not None and result.dtype.kind == "i"  # Stored steps may have been tampered with.
            self._computed[steps] = result if is_integer else None
        return self._computed[steps]

    def _describe(self, quantity: Quantity) -> str | None:
        """Returns what the quantity is in this run, starting with an input's name, or None if it reads no input."""
        if isinstance(quantity, Computed):
            names = dict.fromkeys(repr(self._names[at]) for at in quantity.inputs("Input"))
            shapes = dict.fromkeys(map(self._describe_shape, quantity.inputs("InputSize")))
            if names:
                return f"{' with '.join(names)} leads to {self._read(quantity)}"
            if shapes:
                return f"{' and '.join(shapes)}, which leads to {self._read(quantity)}"
            return None
        if quantity.kind == "size":
            return self._describe_shape(quantity.input)
        verb = "has a row that sums to" if quantity.kind.endswith("row_sum") else "holds"
        return f"{self._names[quantity.input]!r} {verb} {self._read(quantity)}"

    def _describe_shape(self, position: int) -> str:
        name = self._names[position]
        return f"{name!r} has shape {list(self._values[name].shape)}"

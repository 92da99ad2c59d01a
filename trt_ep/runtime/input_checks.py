"""Holds a run's inputs to an engine's conditions, before anything is enqueued. It copies nothing back from the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.spec.conditions import Condition, Reading
from trt_ep.spec.dtypes import Array

_Terms = tuple[tuple[int, Callable[[Array], int] | None, str, int], ...]
_Check = tuple[list[tuple[int, _Terms]], Condition]


def _row_sums(array: Array) -> list[int]:
    sums: list[int] = np.add.reduce(array, -1).ravel().tolist()
    return sums


# Finding an element's position takes a quarter of the time of NumPy's `min` and `max`, on a small array.
_READERS: dict[str, Callable[[Array], int]] = {
    "least": lambda array: array.item(array.argmin()),
    "greatest": lambda array: array.item(array.argmax()),
    "least_row_sum": lambda array: min(_row_sums(array)),
    "greatest_row_sum": lambda array: max(_row_sums(array)),
}


class InputChecks:
    """One engine's conditions. Those on shapes alone need checking only once for each set of shapes."""

    def __init__(self, conditions: Sequence[Condition], inputs: Sequence[str]) -> None:
        self._inputs = inputs
        self.on_shapes: list[_Check] = []
        self.on_values: list[_Check] = []
        for condition in conditions:
            alternatives = [(each.constant, self._terms(each.terms)) for each in condition.alternatives]
            reads_values = any(reading.kind != "size" for reading in condition.readings)
            (self.on_values if reads_values else self.on_shapes).append((alternatives, condition))

    def require(self, checks: list[_Check], values: Mapping[str, Any]) -> None:
        """Raises InvalidArgument for the first condition that fails. Values that lie only on the GPU pass."""
        for alternatives, condition in checks:
            for total, terms in alternatives:
                for factor, read, name, axis in terms:
                    value = values[name]
                    if read is None:
                        total += factor * value.shape[axis]
                        continue
                    if type(value) is not np.ndarray:
                        value = value.host
                    if value is None or not value.size:
                        total = 0
                        break
                    total += factor * read(value)
                if total >= 0:
                    break
            else:
                self._refuse(condition, values)

    def _terms(self, terms: Sequence[tuple[int, Reading]]) -> _Terms:
        return tuple((factor, _READERS.get(each.kind), self._inputs[each.input], each.axis) for factor, each in terms)

    def _refuse(self, condition: Condition, values: Mapping[str, Any]) -> NoReturn:
        facts = []
        for reading in condition.readings:
            name = self._inputs[reading.input]
            value = values[name]
            array = value if type(value) is np.ndarray else value.host
            if reading.kind == "size" or array is None:
                facts.append(f"{name!r} has shape {list(value.shape)}")
            elif reading.kind.endswith("row_sum"):
                facts.append(f"{name!r} has a row that sums to {_READERS[reading.kind](array)}")
            else:
                facts.append(f"{name!r} holds {_READERS[reading.kind](array)}")
        raise InvalidArgument(f"The input {' and '.join(dict.fromkeys(facts))}, but {condition.requirement}")

"""What an engine's inputs must satisfy. ONNX Runtime rejects the rest, where TensorRT would silently give an answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["size", "least", "greatest", "least_row_sum", "greatest_row_sum"]


class Reading(NamedTuple):
    """A number that is read off one of an engine's inputs."""

    kind: Kind
    input: int
    axis: int = 0  # Only a size has one.


@dataclass(frozen=True)
class Sum:
    """A whole number that depends on the inputs: a constant, plus each reading times its factor."""

    constant: int = 0
    terms: tuple[tuple[int, Reading], ...] = ()

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + other, self.terms)
        factors = {reading: factor for factor, reading in self.terms}
        for factor, reading in other.terms:
            factors[reading] = factors.get(reading, 0) + factor
        terms = tuple((factor, reading) for reading, factor in factors.items() if factor)
        return Sum(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Sum:
        return Sum(self.constant * factor, tuple((own * factor, reading) for own, reading in self.terms if factor))

    def __sub__(self, other: Sum | int) -> Sum:
        return self + other * -1


@dataclass(frozen=True)
class Condition:
    """It holds if any of its alternatives is 0 or more."""

    alternatives: tuple[Sum, ...]
    requirement: str  # Such as "lookup (Gather) needs indices from -10 to 9".

    @property
    def readings(self) -> list[Reading]:
        """Each reading that it depends on, once."""
        return list(dict.fromkeys(reading for each in self.alternatives for _, reading in each.terms))

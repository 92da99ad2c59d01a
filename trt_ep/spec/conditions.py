"""What an engine's inputs must satisfy. ONNX Runtime rejects the rest, where TensorRT would silently give an answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["size", "least", "greatest", "least_row_sum", "greatest_row_sum"]


class Reading(NamedTuple):
    """A number that is read directly from one of an engine's inputs."""

    kind: Kind
    input: int  # The input's position.
    axis: int = 0  # Only a size has an axis.


class HostStep(NamedTuple):
    """One operation in computing a small tensor on the host.

    `op` is an ONNX operator whose attributes are in `numbers`, or else one of these:

    - "Input": the engine's input at position `numbers[0]`.
    - "InputSize": the size of that input along the axis `numbers[1]`.
    - "Constant": the bytes in `data`. `numbers` has ONNX's element type, and then the shape.
    - "Stack": a vector of its operands, which are scalars.
    """

    op: str
    operands: tuple[int, ...] = ()  # The positions of earlier steps.
    numbers: tuple[int, ...] = ()
    data: bytes = b""


HostSteps = tuple[HostStep, ...]


class Computed(NamedTuple):
    """The least or the greatest element of the tensor that the last of these steps gives."""

    kind: Literal["least", "greatest"]
    steps: HostSteps

    def inputs(self, op: Literal["Input", "InputSize"]) -> list[int]:
        """Returns the positions of the inputs whose values, or whose sizes, the steps read."""
        return [step.numbers[0] for step in self.steps if step.op == op and step.numbers]


Quantity = Reading | Computed


@dataclass(frozen=True)
class Sum:
    """A whole number that depends on the inputs: a constant, plus each quantity times its factor."""

    constant: int = 0
    terms: tuple[tuple[int, Quantity], ...] = ()

    @classmethod
    def of(cls, quantity: Quantity) -> Sum:
        """Returns the sum that is just this quantity."""
        return cls(0, ((1, quantity),))

    @property
    def depends_on_inputs(self) -> bool:
        """Whether it can differ from one run to the next."""
        quantities = [quantity for _, quantity in self.terms]
        return any(isinstance(each, Reading) or each.inputs("Input") or each.inputs("InputSize") for each in quantities)

    @property
    def is_never_negative(self) -> bool:
        """Whether it is a constant of 0 or more."""
        return not self.terms and self.constant >= 0

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + other, self.terms)
        factors = {quantity: factor for factor, quantity in self.terms}
        for factor, quantity in other.terms:
            factors[quantity] = factors.get(quantity, 0) + factor
        terms = tuple((factor, quantity) for quantity, factor in factors.items() if factor)
        return Sum(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Sum:
        if factor == 0:
            return Sum(0)
        return Sum(self.constant * factor, tuple((own * factor, quantity) for own, quantity in self.terms))

    def __sub__(self, other: Sum | int) -> Sum:
        return self + other * -1


@dataclass(frozen=True)
class Condition:
    """A requirement on the inputs, which holds if its shortcut or any of its alternatives is 0 or more.

    The alternatives are exact, so only they can refuse a run. The shortcut is a cautious estimate that is cheap to
    read, and spares most runs the host steps in the alternatives.
    """

    alternatives: tuple[Sum, ...]
    requirement: str  # Such as "lookup (Gather) needs indices from -10 to 9".
    shortcut: Sum | None = None

    @property
    def sums(self) -> tuple[Sum, ...]:
        """The shortcut and the alternatives, in the order in which to try them."""
        if self.shortcut is None:
            return self.alternatives
        return (self.shortcut, *self.alternatives)

    @property
    def readings(self) -> list[Reading]:
        """The numbers that it reads directly from the inputs."""
        return [quantity for each in self.sums for _, quantity in each.terms if isinstance(quantity, Reading)]

    @property
    def reads_values(self) -> bool:
        """Whether it depends on the elements of an input, and not on shapes alone."""
        quantities = [quantity for each in self.sums for _, quantity in each.terms]
        if any(isinstance(quantity, Computed) and quantity.inputs("Input") for quantity in quantities):
            return True
        return any(reading.kind != "size" for reading in self.readings)

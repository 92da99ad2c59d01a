"""Finds generous upper limits for an engine's free axes, within which TensorRT still allocates its memory statically.

TensorRT allocates inside every run of a profile in which one tensor can reach about 8 GB. So the axes are doubled in
turn, starting from a real run's shapes, for as long as the largest tensor stays well below that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trt_ep.spec.formulas import span_of
from trt_ep.spec.profiles import Axis, Shapes, Span

MAX_TENSOR_BYTES = 1 << 32
"""This leaves room for the padded copies that TensorRT makes, which the network does not show."""

Measure = Callable[[Shapes], int | None]
"""Gives the bytes of the network's largest tensor for these input shapes, or None if they do not suit the model."""


@dataclass(frozen=True)
class AxisGroup:
    """Axes that are equally long, and grow together."""

    axes: tuple[Axis, ...]
    usual: float  # The group whose size is the least multiple of this is doubled next.
    most: int
    power: int = 1  # The multiple is raised to this, so that an image's area keeps pace with its batch.


@dataclass(frozen=True)
class Growth:
    """Where the axes start, and how they may grow."""

    start: Shapes
    groups: tuple[AxisGroup, ...]
    formulas: Mapping[Axis, str] = field(default_factory=dict)  # For axes that follow from others, such as a mask's.
    names: Mapping[str, Axis] = field(default_factory=dict)  # The axis that each name in a formula stands for.

    def doubled(self, shapes: Shapes, groups: tuple[AxisGroup, ...]) -> Shapes:
        """Returns the shapes with these groups twice as long, and every formula worked out again."""
        sizes = [list(shape) for shape in shapes]
        for group in groups:
            for at, axis in group.axes:
                size = shapes[at][axis]
                sizes[at][axis] = max(min(2 * size or 1, group.most), -group.most)
        known = {name: Span(*[sizes[at][axis]] * 3) for name, (at, axis) in self.names.items()}
        for (at, axis), formula in self.formulas.items():
            if span := span_of(formula, known):
                sizes[at][axis] = span.opt
        return tuple(map(tuple, sizes))


def generous_limits(growth: Growth, measure: Measure) -> Shapes | None:
    """Returns the largest shapes for a profile, or None if the starting shapes cannot be measured or are too large."""
    shapes = growth.start
    largest = measure(shapes)
    if largest is None or largest > MAX_TENSOR_BYTES:
        return None

    moves = _independent_moves(growth, measure)
    budget = MAX_TENSOR_BYTES
    overshot: list[tuple[AxisGroup, ...]] = []
    while moves:
        move = min(moves, key=lambda groups: _progress(groups, shapes))
        larger = growth.doubled(shapes, move)
        size = measure(larger) if larger != shapes else budget + 1
        if size is not None and size <= budget:
            shapes = larger
            largest = size
            continue
        moves.remove(move)
        # The model's own limit, such as its table of positions, lies before the next doubling. The range takes that
        # in, though its end cannot be measured. Attention's scores grow with the square of a length.
        if size is None and 4 * largest <= budget:
            overshot.append(move)
            budget //= 4
    for move in overshot:
        shapes = growth.doubled(shapes, move)
    return shapes


def _independent_moves(growth: Growth, measure: Measure) -> list[tuple[AxisGroup, ...]]:
    """Returns the sets of groups that can each be doubled alone. Groups may be bound in ways that no name shows."""

    def size_of(group: AxisGroup, shapes: Shapes) -> int:
        at, axis = group.axes[0]
        return shapes[at][axis]

    # An axis of 1 broadcasts, which would hide that another must equal it.
    shapes = growth.doubled(growth.start, tuple(group for group in growth.groups if size_of(group, growth.start) == 1))
    if measure(shapes) is None:
        shapes = growth.start

    def can_grow(groups: tuple[AxisGroup, ...]) -> bool:
        return measure(growth.doubled(shapes, groups)) is not None

    moves: list[tuple[AxisGroup, ...]] = []
    bound: dict[int, tuple[AxisGroup, ...]] = {}
    for group in growth.groups:
        if can_grow((group,)):
            moves.append((group,))
        else:
            bound[size_of(group, shapes)] = (*bound.get(size_of(group, shapes), ()), group)
    rest: tuple[AxisGroup, ...] = ()  # Doubling these together keeps any sum or ratio between them.
    for equal in bound.values():
        if len(equal) > 1 and can_grow(equal):
            moves.append(equal)
        else:
            rest += equal
    return [*moves, rest] if rest else moves


def _progress(groups: tuple[AxisGroup, ...], shapes: Shapes) -> float:
    return min((abs(shapes[at][axis]) / group.usual) ** group.power for group in groups for at, axis in group.axes[:1])

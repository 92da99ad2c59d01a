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
"""The limit is well below 8 GB, because TensorRT makes padded copies that the network does not show."""

Measure = Callable[[Shapes], int | None]
"""A Measure returns the bytes of the network's largest tensor for some input shapes, or None if they do not fit."""


@dataclass(frozen=True)
class AxisGroup:
    """Axes that are equally long, and grow together."""

    axes: tuple[Axis, ...]
    usual: float  # A typical size. The group whose size is smallest in proportion to this is doubled next.
    most: int
    power: int = 1  # That proportion is raised to this power, so that an image's area keeps pace with its batch.


@dataclass(frozen=True)
class Growth:
    """Where the axes start, and how they may grow."""

    start: Shapes
    groups: tuple[AxisGroup, ...]
    formulas: Mapping[Axis, str] = field(default_factory=dict)  # Some axes, such as a mask's, follow from others.
    names: Mapping[str, Axis] = field(default_factory=dict)  # The axis that each name in a formula stands for.
    max_tensor_bytes: int = MAX_TENSOR_BYTES

    def doubled(self, shapes: Shapes, groups: tuple[AxisGroup, ...]) -> Shapes:
        """Returns the shapes with these groups twice as long, and every formula worked out again."""
        sizes = [list(shape) for shape in shapes]
        for group in groups:
            for at, axis in group.axes:
                size = shapes[at][axis]
                sizes[at][axis] = max(min(2 * size or 1, group.most), -group.most)
        named_sizes = {name: sizes[at][axis] for name, (at, axis) in self.names.items()}
        known = {name: Span(size, size, size) for name, size in named_sizes.items()}
        for (at, axis), formula in self.formulas.items():
            span = span_of(formula, known)
            if span:
                sizes[at][axis] = span.opt
        return tuple(map(tuple, sizes))


def generous_limits(growth: Growth, measure: Measure) -> Shapes | None:
    """Returns the largest shapes for a profile, or None if the starting shapes cannot be measured or are too large."""
    shapes = growth.start
    largest = measure(shapes)
    if largest is None or largest > growth.max_tensor_bytes:
        return None

    moves = _independent_moves(growth, measure)
    budget = growth.max_tensor_bytes
    overshot: list[tuple[AxisGroup, ...]] = []
    while moves:
        move = min(moves, key=lambda groups: _progress(groups, shapes))
        larger = growth.doubled(shapes, move)
        if larger == shapes:  # These axes have reached their upper bounds.
            moves.remove(move)
            continue
        size = measure(larger)
        if size is not None and size <= budget:
            shapes = larger
            largest = size
            continue
        moves.remove(move)
        # Shapes that cannot be measured have passed a limit of the model's own, such as its table of positions. To
        # cover every size up to that limit, the axes are doubled once more at the end. That is charged as four times
        # the bytes, because attention's scores grow with the square of a length.
        if size is None and 4 * largest <= budget:
            overshot.append(move)
            budget //= 4
    for move in overshot:
        shapes = growth.doubled(shapes, move)
    return shapes


def _independent_moves(growth: Growth, measure: Measure) -> list[tuple[AxisGroup, ...]]:
    """Returns the sets of groups that can each be doubled alone. Groups with different names may have to be equal."""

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
    coupled_by_size: dict[int, tuple[AxisGroup, ...]] = {}
    for group in growth.groups:
        if can_grow((group,)):
            moves.append((group,))
        else:
            size = size_of(group, shapes)
            coupled_by_size[size] = (*coupled_by_size.get(size, ()), group)
    rest: tuple[AxisGroup, ...] = ()  # Doubling these together keeps any sum or ratio between them.
    for equal in coupled_by_size.values():
        if len(equal) > 1 and can_grow(equal):
            moves.append(equal)
        else:
            rest += equal
    return [*moves, rest] if rest else moves


def _progress(groups: tuple[AxisGroup, ...], shapes: Shapes) -> float:
    """Returns how far these groups have grown, in proportion to their usual sizes.

    The furthest counts, so that a vector which must be as long as the batch grows as a batch does.
    """
    return max((abs(shapes[at][axis]) / group.usual) ** group.power for group in groups for at, axis in group.axes[:1])

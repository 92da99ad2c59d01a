"""The shapes that a program's runs have had, as a profile that a user can give to the next session."""

from __future__ import annotations

from collections.abc import Sequence

from trt_ep.runtime.engine_runner import EngineRunner
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.io_layout import usual_shapes
from trt_ep.spec.partitioning import Partitioning
from trt_ep.spec.profiles import Shape


def seen_profile(
    partitioning: Partitioning, steps: Sequence[EngineRunner | FallbackStep]
) -> dict[str, tuple[Shape, Shape, Shape]]:
    """Returns the least, usual and greatest shape of each input that can vary, or a shape tensor's values."""
    free = {spec.name for spec in partitioning.inputs if not all(type(size) is int for size in spec.shape or ())}
    inputs = {spec.name for spec in partitioning.signature.inputs}
    histories = [(step, step.history()) for step in steps]
    histories.sort(key=lambda pair: sum(runs for _, runs in pair[1]), reverse=True)

    usual: dict[str, Shape] = {}  # The step that has run most often decides each input's usual shape.
    seen: dict[str, list[Shape]] = {}
    for step, history in histories:
        if not history:
            continue
        not_empty = [(shapes, runs) for shapes, runs in history if not any(0 in shape for shape in shapes)]
        usual_here = usual_shapes(not_empty) or history[0][0]
        for at, (name, port) in enumerate(step.observed):
            if name in free or (name in inputs and port.is_shape_tensor):
                usual.setdefault(name, usual_here[at])
                seen.setdefault(name, [usual[name]]).extend(shapes[at] for shapes, _ in history)

    profile = {}
    for name, shapes in seen.items():
        axes = list(zip(*shapes, strict=True))
        profile[name] = tuple(map(min, axes)), usual[name], tuple(map(max, axes))
    return profile

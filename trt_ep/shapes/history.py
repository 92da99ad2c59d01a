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
    """The least, usual and greatest shape of each input that can vary. A shape tensor has its values instead."""
    free = {spec.name for spec in partitioning.inputs if not all(type(n) is int for n in spec.shape or ())}
    inputs = {spec.name for spec in partitioning.signature.inputs}
    histories = [(step, history) for step in steps if (history := step.history())]
    seen: dict[str, list[Shape]] = {}
    for step, history in sorted(histories, key=lambda pair: -sum(runs for _, runs in pair[1])):
        usual = usual_shapes([pair for pair in history if not any(0 in shape for shape in pair[0])]) or history[0][0]
        for at, (name, port) in enumerate(step.observed):
            if name in free or (name in inputs and port.is_shape_tensor):
                seen.setdefault(name, [usual[at]]).extend(shapes[at] for shapes, _ in history)
    return {
        name: (tuple(map(min, zip(*shapes, strict=True))), shapes[0], tuple(map(max, zip(*shapes, strict=True))))
        for name, shapes in seen.items()
    }

"""Finds the most generous ranges that the builder accepts, and never asks it twice for what it has refused."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable

from trt_ep.errors import BuildError
from trt_ep.shapes.ranges import Ranges, Width
from trt_ep.spec.digest import digest
from trt_ep.spec.profiles import Axis, Profiles, Shapes
from trt_ep.spec.records import Refusals
from trt_ep.store.artifacts import StoredPlan

log = logging.getLogger("trt_ep")

_MAX_REFUSALS = 256


class RangeSearch:
    """For one build. What it learns goes into `refusals`."""

    def __init__(self, ranges: Ranges, refusals: Refusals, build: Callable[[Profiles], StoredPlan]) -> None:
        self.met_transient_fault = False
        self._ranges = ranges
        self._refusals = refusals
        self._build = build

    def attempt(self, profiles: Profiles) -> StoredPlan:
        """Raises BuildError."""
        name, refused = digest(json.dumps(profiles).encode())[:16], self._refusals.builds
        if name in refused:
            raise BuildError(refused[name])
        try:
            return self._build(profiles)
        except BuildError as error:
            self.met_transient_fault |= error.transient
            if not error.transient:
                refused[name] = str(error)
            if len(refused) > _MAX_REFUSALS:
                del refused[next(iter(refused))]
            raise

    def widest(self, current: Profiles, shapes: Shapes, opt: Shapes, limits: Shapes | None) -> StoredPlan:
        """A plan for all of `current` and for `shapes`. Raises BuildError if not even those exact shapes build."""
        wanted = {(at, axis): Width(width) for at, axis, width in self._refusals.widths}
        for tuned in dict.fromkeys((opt, shapes)):
            try:
                return self.attempt(self._ranges.extended(current, shapes, tuned, wanted, limits))
            except BuildError as error:
                log.info("A wide profile does not build, so the axes at fault are looked for: %s", error)
                if "kOPT" not in str(error):  # TensorRT's word when it finds the usual shapes not to suit the model.
                    break
        groups = self._ranges.groups(shapes)
        widths = {axis: Width.PINNED for group in groups for axis in group}
        best = self.attempt(self._ranges.extended(current, shapes, tuned, widths, limits))

        def widen(axes: list[Axis], least: Width) -> bool:
            nonlocal best
            wider = widths | {axis: max(least, wanted.get(axis, Width.GENEROUS)) for axis in axes}
            try:
                if (profiles := self._ranges.extended(current, shapes, tuned, wider, limits)) != best.profiles:
                    best = self.attempt(profiles)
            except BuildError:
                return False
            widths.update(wider)
            return True

        pending = [groups]
        while pending:
            part = pending.pop()
            if widen([axis for group in part for axis in group], Width.GENEROUS):
                continue
            if len(part) > 1:
                pending += part[: len(part) // 2], part[len(part) // 2 :]
            else:
                widen(part[0], Width.GROWN)
        self._refusals.widths = [(*axis, int(width)) for axis, width in widths.items() if width]
        return best

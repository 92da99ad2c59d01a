"""Finds the most generous ranges that the builder accepts, and never asks it twice for what it has refused."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from trt_ep.errors import BuildError
from trt_ep.shapes.ranges import Ranges, Width
from trt_ep.spec.digest import digest
from trt_ep.spec.profiles import Axis, Profiles, Shapes, covers
from trt_ep.spec.records import Refusals
from trt_ep.store.artifacts import StoredPlan

log = logging.getLogger("trt_ep")

_MAX_REFUSALS = 256


class RangeSearch:
    """One build's search. It adds what the builder refuses to `refusals`."""

    def __init__(self, ranges: Ranges, refusals: Refusals, build: Callable[[Profiles], StoredPlan]) -> None:
        self.met_transient_fault = False
        self._ranges = ranges
        self._refusals = refusals
        self._build = build

    def attempt(self, profiles: Profiles) -> StoredPlan:
        """Returns a plan for exactly these profiles. Raises BuildError, at once if they have been refused before."""
        name = digest(json.dumps(profiles).encode())[:16]
        refused = self._refusals.builds
        if name in refused:
            log.info("A build is skipped, because it has failed before: %s", refused[name])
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

    def widest(
        self, current: Profiles, shapes: Shapes, opt: Shapes, limits: Shapes | None, reserve_limits: Shapes | None
    ) -> StoredPlan:
        """Returns a plan for all of `current` and for `shapes`. Raises BuildError if not even the exact shapes build.

        With `reserve_limits` it has a further profile that reaches those, if the builder takes it.
        """
        known_widths = {(at, axis): Width(width) for at, axis, width in self._refusals.widths}
        if reserve_limits:
            profiles = self._ranges.extended(current, shapes, opt, known_widths, limits)
            reserve = self._ranges.extended(current, shapes, opt, known_widths, reserve_limits)[-1]
            if not covers(profiles[-1], reserve):
                with suppress(BuildError):
                    return self.attempt((*profiles, reserve))

        for tuned_for in dict.fromkeys((opt, shapes)):
            try:
                return self.attempt(self._ranges.extended(current, shapes, tuned_for, known_widths, limits))
            except BuildError as error:
                log.info("A wide profile does not build, so the axes at fault are looked for")
                if "kOPT" not in str(error):  # TensorRT says kOPT when the usual shapes do not suit the model.
                    break

        def profiles_for(widths: Mapping[Axis, Width]) -> Profiles:
            return self._ranges.extended(current, shapes, tuned_for, widths, limits)

        return self._widen_by_halves(self._ranges.axes.groups(shapes), known_widths, profiles_for)

    def _widen_by_halves(
        self,
        groups: list[list[Axis]],
        known_widths: Mapping[Axis, Width],
        profiles_for: Callable[[Mapping[Axis, Width]], Profiles],
    ) -> StoredPlan:
        """Builds for the exact shapes, and then widens as many groups of axes as the builder takes."""
        widths = {axis: Width.PINNED for group in groups for axis in group}
        best = self.attempt(profiles_for(widths))

        def widen(axes: list[Axis], width: Width) -> bool:
            nonlocal best
            wider = widths | {axis: max(width, known_widths.get(axis, width)) for axis in axes}
            profiles = profiles_for(wider)
            try:
                if profiles != best.profiles:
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
                middle = len(part) // 2
                pending += [part[:middle], part[middle:]]
            else:
                widen(part[0], Width.GROWN)
        self._refusals.widths = [(*axis, int(width)) for axis, width in widths.items() if width != Width.GENEROUS]
        return best

"""What a run does when no profile holds its shapes."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trt_ep.compiler.ranges import GivenProfile
from trt_ep.engines.build_queue import Build, BuildQueue
from trt_ep.errors import BuildError, CacheMiss, NewShapeError, SessionClosed
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.dispatch import stepping_aside
from trt_ep.runtime.engine_step import EngineStep
from trt_ep.runtime.run import Run
from trt_ep.spec import profiles as profiles_of
from trt_ep.spec.options import Options
from trt_ep.spec.profiles import Shapes

log = logging.getLogger("trt_ep")

_MOST_REMEMBERED = 1024
_POLL_SECONDS = 0.05

Supply = Callable[[EngineStep, Shapes, Mapping[str, Any] | None], None]


class Unbuildable(BuildError):
    """No engine can be had for these shapes, so it is no use to try again."""


class Misses:
    def __init__(self, options: Options, gpu: Gpu, supply: Supply) -> None:
        self._options = options
        self._gpu = gpu
        self._supply = supply
        self._queue = BuildQueue()
        self._hopeless: dict[tuple[EngineStep, Shapes], str] = {}

    def handle(self, step: EngineStep, shapes: Shapes, run: Run, given: Sequence[GivenProfile]) -> str | None:
        """None if the run should ask for a slot again. Otherwise why the fallback must answer."""
        if reason := self._hopeless.get((step, shapes)):
            return reason
        described = profiles_of.describe(step.inputs, profiles_of.exactly(shapes))
        policy = "build" if run.warming else self._options.on_new_shape
        if policy in ("error", "fallback") and any(profile.holds(run.feeds, self._gpu.to_host) for profile in given):
            # The inputs are within the user's profiles. It is an inner tensor whose range only runs can show.
            policy = "build" if self._options.strict or not self._options.build else "background"
        if policy == "fallback":
            return f'no profile holds {described}, and on_new_shape is "fallback"'
        if policy == "error":
            ranges = "; ".join(profiles_of.describe(step.inputs, profile) for profile in step.manager.profiles)
            has = f"The engine has {ranges}" if ranges else "Give `profiles`, or call warmup() with sample inputs"
            raise NewShapeError(f'No profile holds {described}, and on_new_shape is "error". {has}.')

        build = self._queue.pending(step) or self._request(step, shapes, run, awaited=policy == "build")
        if policy == "background":
            return f"an engine for {described} is being built"
        with stepping_aside():
            while not build.done.wait(_POLL_SECONDS):
                run.check_terminate()
        if run.laps:
            run.laps.lap("wait", "wait for a build")
        if build.error is None or build.shapes != shapes:
            return None
        if self._fallback_may_answer(build.error):
            return str(build.error)
        raise copy.copy(build.error) from build.error  # Several threads may be raising it.

    def close(self) -> None:
        self._queue.close()

    def _fallback_may_answer(self, error: BaseException) -> bool:
        if isinstance(error, CacheMiss):
            return self._options.on_new_shape in ("background", "fallback")
        no_engine = isinstance(error, Unbuildable) or (isinstance(error, BuildError) and error.passing)
        return no_engine and not self._options.strict

    def _request(self, step: EngineStep, shapes: Shapes, run: Run, awaited: bool) -> Build:
        # Only a first build can lead to a new partitioning, which needs the feeds when the caller may have left.
        feeds = None if step.manager.engine else {k: copy.deepcopy(self._gpu.to_host(v)) for k, v in run.feeds.items()}

        def work() -> None:
            try:
                self._supply(step, shapes, feeds)
            except Exception as error:
                if isinstance(error, Unbuildable | CacheMiss) and self._fallback_may_answer(error):
                    if len(self._hopeless) >= _MOST_REMEMBERED:
                        self._hopeless.clear()
                    self._hopeless[step, shapes] = str(error)
                if not awaited and not isinstance(error, SessionClosed):
                    log.warning("A background build failed: %s", error)
                raise

        return self._queue.request(step, Build(shapes, work))

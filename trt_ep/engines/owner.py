"""One engine's owner: decides what a run does that the engine cannot serve, and has the next generation supplied."""

from __future__ import annotations

import copy
import logging
from typing import TYPE_CHECKING

from trt_ep.compiler.compiler import Compiler
from trt_ep.engines import failures
from trt_ep.engines.build_queue import Build
from trt_ep.engines.failures import Action
from trt_ep.engines.supplier import Request, Supplier
from trt_ep.engines.verifier import Verifier
from trt_ep.errors import BuildError, NewShapeError
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import forks
from trt_ep.host.locks import new_lock
from trt_ep.runtime.engine_runner import EngineRunner
from trt_ep.runtime.executor import Repartitioned
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.run import Run
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import Shapes, describe, exactly

if TYPE_CHECKING:
    from trt_ep.engines.program import Program

log = logging.getLogger("trt_ep")

_MAX_REMEMBERED = 1024
_MAX_BUILDS_FOR_A_RUN = 8


class EngineOwner:
    """Any thread that runs may call it. It hands all slow work to its supplier, on the build queue's thread."""

    def __init__(
        self,
        program: Program,
        compiler: Compiler,
        gpu: DeviceResources,
        partitioning: Partitioning,
        partition: Partition,
    ) -> None:
        self.partition = partition
        self.step = EngineRunner(partition, gpu, program.options, self)
        self.step.manager.variant = program.source.variant
        self.supplier = Supplier(program, compiler, gpu, partitioning, self.step)
        self.verifier = self.step.verifier = Verifier(program, self, gpu) if program.options.verify else None
        self.standby_reason: str | None = None  # Why the fallback last answered in this engine's place.
        self._program = program
        self._gpu = gpu
        self._options = program.options
        self._hopeless: dict[Shapes, str] = {}
        self._standby: FallbackStep | None = None
        self._standby_lock = new_lock()

    @property
    def fallback_runs(self) -> int:
        """How often the fallback has answered in the engine's place."""
        return self._standby.runs if self._standby else 0

    def on_miss(self, shapes: Shapes, run: Run) -> FallbackStep | None:
        """For shapes that no profile holds. None if the run should ask for a slot again, or else who answers."""
        if self not in self._program.owners:
            raise Repartitioned
        if reason := self._hopeless.get(shapes):
            return self.stand_in(reason)
        asked, policy = describe(self.step.inputs, exactly(shapes)), self._policy(shapes, run)
        if policy == "fallback":
            return self.stand_in(f'no profile holds {asked}, and on_new_shape is "fallback"')
        if policy == "error":
            ranges = "; ".join(describe(self.step.inputs, profile) for profile in self.supplier.profiles)
            has = f"The engine has {ranges}" if ranges else "Give `profiles`, or call warmup() with sample inputs"
            raise NewShapeError(f'No profile holds {asked}, and on_new_shape is "error". {has}.')
        if run.builds.count(self) >= _MAX_BUILDS_FOR_A_RUN:  # Other runs' builds may keep taking its profile's place.
            return self.on_refusal(BuildError(f"{_MAX_BUILDS_FOR_A_RUN} builds have left no engine for {asked}"))
        build = self._program.builds.pending(self) or self._request(shapes, run, awaited=policy == "build")
        if policy == "background":
            return self.stand_in(f"an engine for {asked} is being built")
        build.wait(run)
        if build.run is run:
            run.builds += (self,)
        # Another run's build may have failed for what that run fed, so only a run's own failure is final.
        return self.on_refusal(build.error) if build.error and build.run is run else None

    def on_refusal(self, error: BaseException) -> FallbackStep:
        """Who answers a run that met this error, which is raised if no one may."""
        if failures.after_all(error, self._options) is Action.FAIL:
            raise copy.copy(error) from error  # The original's traceback is that of the thread which built.
        return self.stand_in(str(error))

    def standby(self) -> FallbackStep:
        """The same nodes on ONNX Runtime."""
        if self._standby:
            return self._standby
        with forks.blocked(), self._standby_lock:
            if self._standby is None:
                partitioning = self.supplier.partitioning
                subgraph, alone = (
                    self._program.source.original(partitioning, self.partition),
                    len(partitioning.partitions) == 1,
                )
                self._standby = FallbackStep(self.partition, subgraph, self._gpu, self._options, alone)
            return self._standby

    def close(self) -> None:
        """No run may be under way."""
        self.step.manager.publish(None)
        self.supplier.close()
        if self._standby:
            self._standby.close()

    def _policy(self, shapes: Shapes, run: Run) -> str:
        policy, is_being_replaced = self._options.on_new_shape, self.supplier.holds(shapes)
        if run.warming is not None or is_being_replaced:
            return "build"
        if policy in ("error", "fallback") and (
            self.supplier.breaks_only_ties(shapes)
            or any(given.holds(run.feeds, self._gpu.to_host) for given in self._program.given)
        ):
            # The inputs are within the profiles. What fails is a tie, or an inner range that only runs can show.
            return "build" if self._options.strict or not self._options.build else "background"
        return policy

    def _request(self, shapes: Shapes, run: Run, awaited: bool) -> Build:
        # A build may need the feeds when the caller has left.
        feeds = {name: copy.deepcopy(self._gpu.to_host(v)) for name, v in run.feeds.items() if self._options.build}
        request = Request(shapes, feeds, tuple(run.delivered))

        def work() -> None:
            try:
                if self in self._program.owners:
                    self.supplier.supply(request)
            except Exception as error:
                if failures.after_all(error, self._options) is Action.GIVE_UP:
                    if len(self._hopeless) >= _MAX_REMEMBERED:
                        self._hopeless.clear()
                    self._hopeless[shapes] = str(error)
                raise

        return self._program.builds.request(self, Build(run if awaited else None, work))

    def stand_in(self, reason: str, warn: bool = True) -> FallbackStep:
        """The standby, for a run that it is to answer for this reason."""
        if warn and self.standby_reason is None:
            log.warning("The fallback answered in place of an engine of %s: %s", self.partition.extent, reason)
        self.standby_reason = reason
        return self.standby()

"""One engine's whole life: what a run does that it cannot serve, and how its next generation is built and loaded."""

from __future__ import annotations

import copy
import itertools
import logging
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from trt_ep.compiler.artifacts import StoredPlan
from trt_ep.compiler.compiler import Compiler
from trt_ep.engines import failures
from trt_ep.engines.build_queue import Build
from trt_ep.engines.failures import Action
from trt_ep.engines.ranges import Ranges
from trt_ep.errors import BuildError, CacheMiss, DeviceError, NewShapeError, OptionError
from trt_ep.gpu.device import EngineOrigin
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.engine import Engine, PlanRefused
from trt_ep.runtime.engine_step import EngineStep
from trt_ep.runtime.executor import Repartitioned
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.run import Run
from trt_ep.runtime.trace import Laps
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import Profiles, Shapes, describe, exactly, nearest

if TYPE_CHECKING:
    from trt_ep.engines.program import Program

log = logging.getLogger("trt_ep")

_MOST_REMEMBERED = 1024


class EngineOwner:
    """`on_miss` and `on_refusal` are for the threads that run. The rest is for the one that opens or builds."""

    def __init__(
        self, program: Program, compiler: Compiler, gpu: Gpu, partitioning: Partitioning, partition: Partition
    ) -> None:
        self.partition = partition
        self.step = EngineStep(partition, gpu, program.options, self)
        self.ranges = Ranges(partition, program.given)
        self.profiles: Profiles = ()  # They outlast an engine that is freed to make room for the next.
        self.standby_reason: str | None = None  # Why the fallback last answered in this engine's place.
        self._program = program
        self._partitioning = partitioning
        self._compiler = compiler
        self._gpu = gpu
        self._options = program.options
        self._learned = False
        self._unloaded: StoredPlan | None = None  # Built, but not yet loaded, so that it is not built again.
        self._hopeless: dict[Shapes, str] = {}
        self._standby: FallbackStep | None = None
        self._standby_lock = threading.Lock()

    @property
    def fallback_runs(self) -> int:
        """How often the fallback has answered in the engine's place."""
        return self._standby.runs if self._standby else 0

    def on_miss(self, shapes: Shapes, run: Run) -> FallbackStep | None:
        """For shapes that no profile holds. None if the run should ask for a slot again, or else who answers."""
        if self not in self._program.owners:
            raise Repartitioned
        if reason := self._hopeless.get(shapes):
            return self._stand_in(reason)
        asked, policy = describe(self.step.inputs, exactly(shapes)), self._policy(shapes, run)
        if policy == "fallback":
            return self._stand_in(f'no profile holds {asked}, and on_new_shape is "fallback"')
        if policy == "error":
            ranges = "; ".join(describe(self.step.inputs, profile) for profile in self.profiles)
            has = f"The engine has {ranges}" if ranges else "Give `profiles`, or call warmup() with sample inputs"
            raise NewShapeError(f'No profile holds {asked}, and on_new_shape is "error". {has}.')
        build = self._program.builds.pending(self) or self._request(shapes, run, awaited=policy == "build")
        if policy == "background":
            return self._stand_in(f"an engine for {asked} is being built")
        build.wait(run)
        return self.on_refusal(build.error) if build.error and build.shapes == shapes else None

    def on_refusal(self, error: BaseException) -> FallbackStep:
        """Who answers a run that met this error, which is raised if no one may."""
        if failures.after_all(error, self._options) is Action.FAIL:
            raise copy.copy(error) from error  # Several threads may be raising it.
        return self._stand_in(str(error))

    def standby(self) -> FallbackStep:
        """The same nodes on ONNX Runtime."""
        with self._standby_lock:
            if self._standby is None:
                subgraph, alone = self._program.source.original(self.partition), len(self._partitioning.partitions) == 1
                self._standby = FallbackStep(self.partition, subgraph, self._gpu, self._options, alone)
            return self._standby

    def close(self) -> None:
        """No run may be under way."""
        self.step.manager.publish(None)
        self._unloaded = None
        if self._standby:
            self._standby.close()

    def load_stored(self, shapes: Shapes | None) -> bool:
        """Loads a plan that is already built, if there is one that holds the shapes."""
        serves = partial(self.ranges.serve, shapes, self.profiles if self._options.build else ())
        if self._unloaded and serves(self._unloaded.profiles):
            return self._load(self._unloaded, cached=False)
        while stored := self._compiler.artifacts.load_plan(self.partition, serves):
            if self._load(stored, cached=True):
                self._program.cache_hits += 1
                return True
        return False

    def supply(self, shapes: Shapes | None, feeds: Mapping[str, Any] | None) -> None:
        """Gets an engine for the given profiles and for `shapes`, or else a new partitioning. Or it raises."""
        served = shapes is not None and self.step.manager.engine and nearest(self.profiles, shapes) is not None
        if served or self not in self._program.owners:
            return
        if shapes is not None and not self.ranges.admit(shapes):
            raise BuildError("a tensor's shape is not the one that ONNX's shape inference gives")
        artifacts, trace = self._compiler.artifacts, self._program.trace
        if self.load_stored(shapes):
            return
        if not self._options.build:
            asked = (exactly(shapes),) if shapes else self.ranges.whole or None
            raise artifacts.miss(artifacts.plan_key(self.partition, asked), "an engine")
        laps = Laps(trace) if trace else None
        try:
            with artifacts.locked(artifacts.plan_key(self.partition), self._compiler.check_open):
                if self.load_stored(shapes):  # Another process has just built it.
                    return
                self._unloaded = stored = self._build(shapes)
        except BuildError as error:
            self._after_failed_build(error, shapes, feeds)
        else:
            if stored:
                self._load(stored, cached=False)
            else:
                self._program.install(self._compiler.partitioning(stale=self._partitioning))
        finally:
            if laps:
                laps.finish("build", f"build an engine of {self.partition.extent}")

    def _policy(self, shapes: Shapes, run: Run) -> str:
        policy = self._options.on_new_shape
        if run.warming or nearest(self.profiles, shapes) is not None:  # The second: the engine is being replaced.
            return "build"
        if policy in ("error", "fallback") and any(p.holds(run.feeds, self._gpu.to_host) for p in self._program.given):
            # The inputs are within the user's profiles. It is an inner tensor whose range only runs can show.
            return "build" if self._options.strict or not self._options.build else "background"
        return policy

    def _request(self, shapes: Shapes, run: Run, awaited: bool) -> Build:
        # Only a first build can lead to a new partitioning, which needs the feeds when the caller may have left.
        feeds = None if self.profiles else {name: copy.deepcopy(self._gpu.to_host(v)) for name, v in run.feeds.items()}

        def work() -> None:
            try:
                self.supply(shapes, feeds)
            except Exception as error:
                if failures.after_all(error, self._options) is Action.GIVE_UP:
                    if len(self._hopeless) >= _MOST_REMEMBERED:
                        self._hopeless.clear()
                    self._hopeless[shapes] = str(error)
                raise

        return self._program.builds.request(self, Build(shapes, work, awaited))

    def _stand_in(self, reason: str) -> FallbackStep:
        if self.standby_reason is None:
            log.warning("The fallback answered in place of an engine of %s: %s", self.partition.extent, reason)
        self.standby_reason = reason
        return self.standby()

    def _build(self, shapes: Shapes | None) -> StoredPlan | None:
        """None if the partitioning is stale: other versions of onnx or onnx_ir have made another graph of it."""
        subgraph = self._program.source.as_built(self._partitioning, self.partition)
        if self.partition.digests not in self._program.source.lowered and subgraph.digests() != self.partition.digests:
            return None
        kept = (self.profiles[:-1] if self._learned else self.profiles) or self.ranges.whole
        *wider, narrowest = self.ranges.attempts(shapes, kept, self.profiles[len(kept) :])
        for profiles in wider:
            try:
                return self._compiler.build(self.partition, subgraph, profiles, learned=True)
            except BuildError as error:
                log.info("A wide profile does not build, so a narrower one is tried: %s", error)
        return self._compiler.build(self.partition, subgraph, narrowest, learned=narrowest != kept)

    def _after_failed_build(self, error: BuildError, shapes: Shapes | None, feeds: Mapping[str, Any] | None) -> None:
        shapes_at_fault = shapes is not None and (feeds is None or self.ranges.has_empty_tensor(shapes))
        if failures.after_build(error, self._options, shapes_at_fault) is not Action.SPLIT:
            raise BuildError(f"TensorRT cannot build for these shapes: {error}", transient=error.transient)
        if usual := self.ranges.narrower_than_given(shapes):
            try:
                self._compiler.trial(self._program.source.as_built(self._partitioning, self.partition), usual)
            except BuildError:
                pass
            else:
                ranges = "; ".join(describe(self.step.inputs, profile) for profile in self.ranges.whole)
                raise OptionError(f"TensorRT builds this model, but not for the profiles {ranges}: {error}")
        self._program.split(self.partition, error, feeds)

    def _load(self, stored: StoredPlan, cached: bool) -> bool:
        """False if the plan is passed over."""
        artifacts, manager, source = self._compiler.artifacts, self.step.manager, self._program.source
        # A plan with no receipt comes from rules that are gone, so nothing can say what TensorRT got for it.
        subgraph = partial(source.as_built, self._partitioning) if stored.receipt else source.original
        profiles = stored.profiles * self._options.engine.profile_copies
        origin = EngineOrigin(self.partition.network, profiles, stored.receipt, partial(subgraph, self.partition))
        kernels = artifacts.kernels_key(stored)
        for failed in itertools.count(1):
            try:
                with self._gpu.cuda.current():
                    saved, save = artifacts.load_blob(kernels), partial(artifacts.save_blob, kernels)
                    manager.publish(Engine(self._gpu, stored.plan, origin, self._options, saved, save))
                break
            except DeviceError as error:
                action = failures.after_load(error, self._options, failed, cached, replacing=bool(manager.engine))
                if action is Action.REBUILD:
                    log.warning(
                        "The cached engine %s cannot be used, and is built again: %s", stored.key.id[:12], error
                    )
                    artifacts.pass_over(stored)
                    return False
                if action is Action.MAKE_ROOM:
                    manager.drain()
                elif action is Action.FAIL and cached and type(error) is PlanRefused:
                    raise CacheMiss(
                        f"build=False, and the cached engine {stored.key.id[:12]} does not load: {error}"
                    ) from None
                elif action is Action.FAIL:
                    raise
        if self.partition.not_in_fp16 and not self.profiles:
            log.warning("An engine of %s is not in fp16: %s", self.partition.extent, self.partition.not_in_fp16)
        self.profiles, self._learned, self._unloaded = stored.profiles, stored.learned, None
        return True

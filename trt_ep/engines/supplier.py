"""Gets an engine's next generation: out of the cache or from the builder, and then onto the GPU."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trt_ep.compiler.compiler import Compiler
from trt_ep.engines import failures
from trt_ep.engines.failures import Action
from trt_ep.errors import BuildError, DeviceError, NoKernel, OptionError, OutOfMemory
from trt_ep.gpu.device import EngineOrigin
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime.engine import Engine, PlanRefused
from trt_ep.runtime.engine_runner import EngineRunner
from trt_ep.runtime.trace import Laps
from trt_ep.shapes.narrowing import RangeSearch
from trt_ep.shapes.ranges import Ranges
from trt_ep.spec.partitioning import RULES, Partitioning, ProfileMemory
from trt_ep.spec.profiles import Profiles, Shapes, Ties, describe, exactly, keeps_ties, nearest, opt_shapes
from trt_ep.spec.records import Refusals, VerificationResult
from trt_ep.store.artifacts import StoredPlan

if TYPE_CHECKING:
    from trt_ep.engines.program import Program

log = logging.getLogger("trt_ep")

_SUSPICIOUS_BUILDS = 4


class Request(NamedTuple):
    """The run, or the sample, that an engine is wanted for."""

    shapes: Shapes  # At the engine's inputs.
    feeds: Mapping[str, Any]  # The model's.
    outputs: tuple[str, ...] = ()


class Supplier:
    """Only the thread that opens the program, and after that the build queue's, may call it."""

    def __init__(
        self, program: Program, compiler: Compiler, gpu: DeviceResources, partitioning: Partitioning, step: EngineRunner
    ) -> None:
        self.ranges = Ranges(
            step.partition, partitioning, program.given, wide=not gpu.cuda.device.edition.times_kernels
        )
        self.profiles: Profiles = ()  # They outlast an engine that is freed to make room for the next.
        self.ties: Ties = ()
        self.memory: tuple[ProfileMemory, ...] = ()  # For each of the profiles, if the builder has told.
        self.partitioning = partitioning
        self.last_engine: Engine | None = None  # It may be closed, but keeps what `verify` found.
        self.stored: StoredPlan | None = None  # The present engine's plan, only until a compiled file is written.
        self._program = program
        self._compiler = compiler
        self._artifacts = compiler.artifacts
        self._gpu = gpu
        self._step = step
        self._partition = step.partition
        self._options = program.options
        self._refusals = Refusals()
        self._builds = 0
        self._unloaded: StoredPlan | None = None  # Built, but not yet loaded, so that it is not built again.

    def holds(self, shapes: Shapes) -> bool:
        """Whether the present engine, or the one that was last loaded, takes these shapes."""
        return nearest(self.profiles, shapes) is not None and keeps_ties(self.ties, shapes)

    def breaks_only_ties(self, shapes: Shapes) -> bool:
        """Whether the shapes are within the engine's ranges, but differ on axes that share a name."""
        return nearest(self.profiles, shapes) is not None and not keeps_ties(self.ties, shapes)

    def load_stored(self, shapes: Shapes | None) -> bool:
        """Loads a plan that is already built, if there is one that holds the shapes."""
        serves = partial(self._serves, shapes)
        if self._unloaded and serves(self._unloaded.profiles, self._unloaded.ties):
            return self._load(self._unloaded, cached=False)
        while stored := self._artifacts.load_plan(self._partition, serves):
            if self._load(stored, cached=True):
                self._program.cache_hits += 1
                return True
        return False

    def supply(self, request: Request | None) -> None:
        """Gets an engine for the user's profiles and for the request, or else a new partitioning. Or it raises."""
        shapes, artifacts = request.shapes if request else None, self._artifacts
        if shapes is not None and self._step.manager.engine and self.holds(shapes):
            return
        if shapes is not None and not self.ranges.admit(shapes):
            raise BuildError("a tensor's shape is not the one that ONNX's shape inference gives")
        if shapes is not None and self.ranges.is_beyond_profiles(shapes):
            raise BuildError("a value that decides a shape is beyond 2**31, which no profile can hold")
        if self.load_stored(shapes):
            return
        if not self._options.build and shapes is not None and self.breaks_only_ties(shapes):
            raise BuildError("axes that share a name in the model differ, and build=False forbids an engine for that")
        if not self._options.build:
            asked = (exactly(shapes),) if shapes else self.ranges.whole or None
            raise artifacts.no_plan(self._partition, asked, self.profiles)
        if request and self.profiles:
            with suppress(NoKernel):  # The builder looks only at the usual shapes, so it would not see a bad request.
                self._program.source.run_reference(self.partitioning, request.feeds, request.outputs)
        laps = Laps(self._program.trace) if self._program.trace else None
        try:
            with artifacts.locked(artifacts.plan_key(self._partition), self._compiler.check_open):
                if self.load_stored(shapes):  # Another process has just built it.
                    return
                self._unloaded = stored = self._build(shapes)
        except BuildError as error:
            self._after_failed_build(error, request)
        else:
            if stored:
                self._load(stored, cached=False)
            else:
                self._program.install(self._compiler.partitioning(stale=self.partitioning))
        finally:
            if laps:
                laps.finish("build", f"build an engine of {self._partition.extent}")

    def record(self, engine: Engine, finding: VerificationResult) -> None:
        """Keeps what `verify` found of an engine, for later sessions too. Any thread may call this."""
        earlier, engine.finding = engine.finding, finding
        if finding.status != "unjudged" or (earlier and earlier.status != "unjudged"):
            assert engine.key
            self._artifacts.save_verification(engine.key, finding)

    def close(self) -> None:
        """Lets go of a plan that never loaded."""
        self._unloaded = self.stored = None

    def _serves(self, shapes: Shapes | None, profiles: Profiles, ties: Ties) -> bool:
        if ties and self._program.keeps_plans:
            return False
        if not self._options.build:
            return self.ranges.serve(shapes, (), profiles, ties)
        has_new_tie = self.profiles and not all(any({*new} <= {*old} for old in self.ties) for new in ties)
        return not has_new_tie and self.ranges.serve(shapes, self.profiles, profiles, ties)

    def _ties_for(self, profiles: Profiles, shapes: Shapes | None) -> Ties:
        if self._program.keeps_plans:  # A compiled file has no source that could answer a run which breaks a tie.
            return ()
        return self.ranges.ties(profiles, shapes, self.ties if self.profiles else None)

    def _build(self, shapes: Shapes | None) -> StoredPlan | None:
        """None if the partitioning is stale: other versions of onnx or onnx_ir have made another graph of it."""
        partition, source, ranges = self._partition, self._program.source, self.ranges
        subgraph = source.as_built(self.partitioning, partition)
        if partition.digests not in source.lowered and subgraph.digests() != partition.digests:
            return None
        self._refusals = refusals = self._artifacts.load_refusals(partition) or self._refusals

        def build(profiles: Profiles) -> StoredPlan:
            return self._compiler.build(partition, subgraph, profiles, self._ties_for(profiles, shapes))

        search = RangeSearch(ranges, refusals, build)
        try:
            if shapes is None or (
                not ranges.has_gaps and nearest(ranges.whole, shapes) is not None and not self.profiles
            ):
                stored = search.attempt(ranges.whole)
            elif nearest(self.profiles, shapes) is not None:  # The engine was unloaded, or a tie has been broken.
                stored = search.attempt(self.profiles)
            else:
                tuned = next((opt_shapes(profile) for profile in (*self.profiles, *ranges.whole)), None)
                opt = ranges.usual(self._step.history()) or tuned or ranges.without_empty(shapes)
                limits = self._compiler.limits(subgraph, ranges.growth(shapes)) if ranges.starts_wide else None
                stored = search.widest(self.profiles, shapes, opt, limits)
        finally:
            if refusals.builds and not search.met_transient_fault:
                self._artifacts.save_refusals(partition, refusals)
        self._compiler.keep(partition, stored)
        self._builds += 1
        if self._builds == _SUSPICIOUS_BUILDS:
            log.warning(
                "An engine of %s keeps being rebuilt for new shapes, and now has %s. "
                "Give `profiles`: explain() shows the shapes so far.",
                partition.extent,
                describe(self._step.inputs, stored.profiles[-1]),
            )
        return stored

    def _after_failed_build(self, error: BuildError, request: Request | None) -> None:
        shapes_at_fault = bool(request and (self.profiles or self._is_unusual(request.shapes)))
        if failures.after_build(error, self._options, shapes_at_fault) is not Action.SPLIT:
            raise BuildError(f"TensorRT cannot build for these shapes: {error}", transient=error.transient)
        usual = exactly(request.shapes if request else opt_shapes(self.ranges.whole[0]))
        if self._program.given and self._partition.network.is_dynamic and self.ranges.whole != (usual,):
            with suppress(BuildError):
                self._compiler.trial(self._program.source.as_built(self.partitioning, self._partition), usual)
                given = (profile.for_partition(self._partition) for profile in self._program.given)
                ranges = "; ".join(describe(self._step.inputs, profile) for profile in given)
                raise OptionError(f"TensorRT builds this model, but not for the profiles {ranges}: {error}")
        self._program.split(self._partition, error, request.feeds if request else None)

    def _is_unusual(self, shapes: Shapes) -> bool:
        """Whether a first build may have failed for these shapes alone. Its nodes must then not be blamed for good."""
        if self.ranges.has_empty_tensor(shapes):
            return True
        sample = self._program.sample_for(self._partition) if self._partition.network.is_dynamic else None
        if sample is None or self.ranges.has_empty_tensor(sample.shapes):
            return self.ranges.is_extreme(shapes)
        if sample.shapes == shapes:
            return False
        try:
            self._compiler.trial(
                self._program.source.as_built(self.partitioning, self._partition), exactly(sample.shapes)
            )
        except BuildError:
            return False
        return True

    def _load(self, stored: StoredPlan, cached: bool) -> bool:
        """False if the plan is passed over."""
        with self._gpu.loading:
            if not self._publish(stored, cached):
                return False
        if self._partition.not_in_fp16 and not self.profiles:
            log.warning("An engine of %s is not in fp16: %s", self._partition.extent, self._partition.not_in_fp16)
        self.ties = stored.ties
        self.memory = stored.record.memory if stored.record else ()
        self.profiles, self._unloaded = stored.profiles, None
        self.stored = stored if self._program.keeps_plans else None
        return True

    def _publish(self, stored: StoredPlan, cached: bool) -> bool:
        manager = self._step.manager
        finding = self._artifacts.load_verification(stored.key) if self._options.verify else None
        for failed in itertools.count(1):
            try:
                with self._gpu.cuda.current():
                    engine = self._engine(stored)
                    if engine.is_cramped and (manager.engine or manager.rivals()):
                        engine.close()
                        raise OutOfMemory("Another engine holds the room for this one's weights")
                    engine.key, engine.finding = stored.key, finding
                    manager.publish(engine)
                    self.last_engine = engine
                break
            except DeviceError as error:
                can_make_room = bool(manager.engine or manager.rivals())
                action = failures.after_load(error, self._options, failed, cached, can_make_room)
                if action is Action.REBUILD:
                    log.warning(
                        "The cached engine %s cannot be used, and is built again: %s", stored.key.id[:12], error
                    )
                    self._artifacts.pass_over(stored)
                    return False
                if action is Action.MAKE_ROOM:
                    if manager.engine or not manager.evict_rivals():
                        manager.drain()
                elif action is Action.FAIL and cached and type(error) is PlanRefused:
                    raise self._artifacts.refusal(stored, error) from None
                elif action is Action.FAIL:
                    raise
        return True

    def _engine(self, stored: StoredPlan) -> Engine:
        source, artifacts = self._program.source, self._artifacts
        # Under rules that are gone, nothing can say what TensorRT got for a plan.
        record = stored.record if self.partitioning.rules == RULES else None
        subgraph = partial(source.as_built if record else source.original, self.partitioning, self._partition)
        profiles = stored.profiles * self._options.engine.profile_copies
        memory = stored.record.memory if stored.record else ()
        origin = EngineOrigin(self._partition.network, profiles, record, subgraph, stored.ties, memory)
        key = artifacts.kernels_key(stored)
        return Engine(
            self._gpu, stored.plan, origin, self._options, artifacts.load_blob(key), partial(artifacts.save_blob, key)
        )

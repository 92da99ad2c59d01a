"""EngineManager: one partition's engine, from its first build to its last run."""

from __future__ import annotations

import copy
import dataclasses
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import PartitionSource, Source
from trt_ep.engines import building
from trt_ep.engines.loading import load_and_publish
from trt_ep.engines.requests import BuildRequest, RepairRequest, Request
from trt_ep.engines.run_checker import Doubt, RunChecker
from trt_ep.engines.sample_runs import Sample, made_up_sample, tolerating_unfit_samples
from trt_ep.engines.verification import Verification
from trt_ep.errors import BuildError, CacheMiss, NewShapeError, NoKernel
from trt_ep.gpu.device import PlanInfo
from trt_ep.host import forks
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused, Engine, PlanRefused
from trt_ep.runtime.engine_runner import EngineRunner, Unserved
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import Run, Task, Values
from trt_ep.shapes.ranges import Ranges
from trt_ep.shapes.user_profiles import InputRanges, UserProfile
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import RULES, Partition, Partitioning
from trt_ep.spec.profiles import Profiles, Shapes, Ties, describe, exactly, keeps_ties, nearest, summarize
from trt_ep.spec.records import Refusals, VerificationResult
from trt_ep.store.artifacts import StoredPlan
from trt_ep.verify.repair import repair

log = logging.getLogger("trt_ep")

_MAX_HOPELESS_SHAPES = 1024
_MAX_BUILDS_FOR_A_RUN = 8
_SUSPICIOUS_BUILDS = 4
# The reference and the builder each hold the weights more than once, so for a larger model they take turns.
_LARGEST_MODEL_CHECKED_BESIDE_BUILD = 512 << 20


class EngineManager:
    """The executor's step for a partition on TensorRT.

    Any thread may call `run`, which never builds: it returns a request, and the program then calls `build` or `repair`
    on the build queue's thread.
    """

    def __init__(
        self,
        partitioning: Partitioning,
        partition: Partition,
        source: Source,
        compiler: Compiler,
        gpu: SessionResources,
        options: Options,
        user_profiles: Sequence[UserProfile],
        served_before: Sequence[InputRanges],
    ) -> None:
        """`served_before` has the ranges of the engines that an earlier partitioning had in this one's place."""
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        self.runner = EngineRunner(partition, gpu, options, source.variant)
        self.device_inputs = self.runner.device_inputs
        self.ranges = Ranges(partition, partitioning, user_profiles, wide=not gpu.cuda.device.edition.times_kernels)
        self.engine: Engine | None = None
        """The latest engine. It still tells its ranges after it has been freed to make room."""
        self.cache_hits = 0
        self.discarded_runs = 0  # The engine made these runs, but they overflowed and were answered again.
        self.fallback_reason: str | None = None  # Why the fallback last answered in the engine's place.

        self._model = source
        self._source = PartitionSource(source, partitioning, partition)
        self._compiler = compiler
        self._gpu = gpu
        self._options = options
        self._user_profiles = user_profiles
        self._served_before = served_before
        self._is_whole_model = len(partitioning.partitions) == 1
        self._has_present_rules = partitioning.rules == RULES

        self._unloaded_plan: StoredPlan | None = None  # A plan that did not load is kept, so it is not built again.
        self._is_for_compiled_file = options.output is not None
        self._plan_for_compiled_file: StoredPlan | None = None
        self._refusals = Refusals()
        self._builds = 0
        self._is_building = False
        self._hopeless: dict[Shapes, str] = {}  # Shapes for which no engine can be had, with the reason.
        self._fallback: FallbackStep | None = None
        self._fallback_lock = threading.Lock()

        self._verification = None
        if options.verify and options.has_source:
            self._verification = Verification(self._source, compiler.artifacts, options)
        self._repair_error: Exception | None = None
        self._checker = RunChecker(partition, self.runner, self._verification, gpu, options)

    @property
    def verification(self) -> VerificationResult | None:
        """What `verify` has found of the latest engine."""
        return self._verification.result_of(self.engine) if self._verification and self.engine else None

    @property
    def engine_runs(self) -> int:
        """How often the engine has run for a caller."""
        return self.runner.profile_manager.runs - self._checker.own_runs

    @property
    def fallback_runs(self) -> int:
        """How often the fallback has answered in the engine's place."""
        return self._fallback.runs if self._fallback else 0

    def run(self, values: Values, task: Task, run: Run) -> Request | None:
        """Adds the partition's outputs to `values`, or returns what must be done before it can."""
        verification = self._verification
        if verification and (
            self.engine is not verification.settled or verification.mismatch or run.warming is not None
        ):
            engine = self.runner.profile_manager.engine
            # This is the engine's first run, or one after it has been found wrong.
            if verification.mismatch or (engine and verification.is_due(engine, run, has_results=False)):
                return self._run_and_verify(verification, values, task, run)

        watch = self._checker.watch
        if watch and watch.unread and self.engine:
            self._checker.act_on_earlier_overflow(watch, self.engine)
        outcome = self.runner.run(values, watch.with_flag(task) if watch else task, run)
        if isinstance(outcome, Unserved):
            return self._on_unserved(outcome, values, task, run)
        if watch and self._checker.has_overflowed(watch, outcome, values) and verification:
            self.discarded_runs += 1
            return self._run_and_verify(verification, values, task, run, has_overflowed=True)
        if verification and outcome is not verification.settled:
            # The engine was replaced while the run waited for a slot, or its outputs have so far been empty.
            has_results = any(0 not in values[name].shape for name in self.outputs if values[name] is not None)
            if verification.is_due(outcome, run, has_results):
                self._checker.own_runs += 1  # The check runs the engine again, for the same caller.
                return self._run_and_verify(verification, values, task, run)
        return None

    def build(self, sample: Sample | None, partitioning: Partitioning) -> Partitioning | None:
        """Loads or builds an engine for the user's profiles and the sample, and publishes it.

        Returns a new partitioning instead if some of the nodes do not build. Raises if there is neither.
        """
        earlier = self.engine
        self._is_building = True
        try:
            return self._build(sample, partitioning)
        except (BuildError, CacheMiss) as error:
            is_permanent = isinstance(error, CacheMiss) or not error.transient
            if sample and is_permanent and self._may_fall_back(error):
                if len(self._hopeless) >= _MAX_HOPELESS_SHAPES:
                    self._hopeless.clear()
                self._hopeless[sample.shapes] = str(error)
            raise
        finally:
            self._is_building = False
            if self._verification and self.engine is earlier:
                self._verification.cancel_early()

    def repair(self, request: RepairRequest, partitioning: Partitioning) -> Partitioning:
        """Returns a partitioning in which the nodes that gave a wrong answer are in fp32, or on the fallback."""
        self.runner.profile_manager.drain()  # No run uses this engine again, and the trials may need its room.
        try:
            context = self._model, self._compiler, self._gpu, self._options
            with self._compiler.progress.during(f"repairing {self._title(partitioning)}"):
                return repair(*context, partitioning, self.partition, request.mismatch.result, request.mismatch.inputs)
        except Exception as error:
            self._repair_error = error
            raise

    def load_stored(self, shapes: Shapes | None) -> bool:
        """Loads a plan that is already built and holds the shapes. Returns False if there is none."""
        serves = partial(self._plan_serves, shapes)
        if self._unloaded_plan and serves(self._unloaded_plan.profiles, self._unloaded_plan.ties):
            self._load(self._unloaded_plan, is_from_cache=False)
            return True
        artifacts = self._compiler.artifacts
        while stored := artifacts.load_plan(self.partition, serves):
            try:
                self._load(stored, is_from_cache=True)
            except PlanRefused as error:
                if not self._options.build:
                    raise artifacts.refusal(stored, error) from None
                log.warning("The cached engine %s cannot be used, and is built again: %s", stored.key.id[:12], error)
                artifacts.pass_over(stored)
            else:
                self.cache_hits += 1
                log.info(
                    "Loaded an engine of %s for %s", self.partition.extent, summarize(self.inputs, stored.profiles)
                )
                return True
        return False

    def open_fallback(self) -> FallbackStep:
        """Returns the same nodes on ONNX Runtime, which are opened at the first call."""
        if self._fallback is None:
            with forks.blocked(), self._fallback_lock:
                if self._fallback is None:
                    subgraph = self._source.original()
                    self._fallback = FallbackStep(
                        self.partition, subgraph, self._gpu, self._options, self._is_whole_model
                    )
        return self._fallback

    def take_plan(self) -> StoredPlan | None:
        """Returns the engine's plan for the compiled file that the session is to write, and keeps none after it."""
        plan = self._plan_for_compiled_file
        self._plan_for_compiled_file = None
        self._is_for_compiled_file = False
        return plan

    def input_ranges(self, partitioning: Partitioning) -> list[InputRanges]:
        """Returns the ranges of the model's inputs that this engine, and those before it, have held."""
        own = (InputRanges.of_engine(partitioning, self.partition, profile) for profile in self._profiles())
        return [*self._served_before, *own]

    def retire(self) -> None:
        """Frees the engine once its runs have ended. The fallback stays, for the runs that are under way."""
        self.runner.profile_manager.publish(None)

    def close(self) -> None:
        """Frees everything. No run may be under way."""
        self.retire()
        self._unloaded_plan = None
        self._plan_for_compiled_file = None
        if self._verification:
            self._verification.close()
        if self._checker.watch:
            self._checker.watch.close()
        if self._fallback:
            self._fallback.close()

    # A run that the engine does not serve

    def _on_unserved(self, unserved: Unserved, values: Values, task: Task, run: Run) -> BuildRequest | None:
        """Has the fallback answer, or asks for a build, or does both. Raises if the options allow neither."""
        shapes = unserved.shapes
        asked = describe(self.inputs, exactly(shapes))
        error = unserved.refusal or run.build_errors.get(self)
        if error is None and run.builds.count(self) >= _MAX_BUILDS_FOR_A_RUN:
            # Other runs' builds may keep taking the place of this one's profile.
            error = BuildError(f"{_MAX_BUILDS_FOR_A_RUN} builds have left no engine for {asked}")

        request = None
        policy = self._policy_for(shapes, run)
        if error is not None:
            if not self._may_fall_back(error):
                raise copy.copy(error) from error  # The original's traceback is that of the thread which built.
            reason = str(error)
        elif shapes in self._hopeless:
            reason = self._hopeless[shapes]
        elif policy == "build":
            return BuildRequest(shapes, self._checker.inputs_to_check(values))
        elif policy == "background":
            reason = f"an engine for {asked} is being built"
            inputs = None if self._is_building else self._checker.inputs_to_check(values)
            request = BuildRequest(shapes, inputs, is_answered=True)
        elif policy == "fallback":
            reason = f'no profile holds {asked}, and on_new_shape is "fallback"'
        else:
            held = "; ".join(describe(self.inputs, profile) for profile in self._profiles())
            advice = f"The engine has {held}" if held else "Give `profiles`, or call warmup() with sample inputs"
            raise NewShapeError(f'No profile holds {asked}, and on_new_shape is "error". {advice}.')

        run.shape_entries.append(unserved.entry)
        self._answer_by_fallback(reason, values, task, run)  # If the shapes are wrong for the model, this says how.
        return request

    def _policy_for(self, shapes: Shapes, run: Run) -> str:
        """Returns the value of `on_new_shape` that applies to this miss."""
        options = self._options
        if run.warming is not None or self._holds(shapes):  # Shapes that were held miss only while it is unloaded.
            return "build"
        if options.on_new_shape in ("error", "fallback"):
            allowed = (*self._user_profiles, *self._served_before)
            is_within_profiles = any(each.holds(run.feeds, self._gpu.to_host) for each in allowed)
            # These two settings are about the model's inputs, not about a tie or an inner tensor's range.
            if is_within_profiles or self._breaks_only_ties(shapes):
                return "build" if options.strict or not options.build else "background"
        return options.on_new_shape

    def _may_fall_back(self, error: BaseException) -> bool:
        options = self._options
        if isinstance(error, CacheMiss):
            return options.on_new_shape in ("background", "fallback")
        is_refusal = isinstance(error, BuildError | ShapesRefused | ContextRefused)
        return is_refusal and options.has_source and not options.strict

    def _answer_by_fallback(self, reason: str, values: Values, task: Task, run: Run, warns: bool = True) -> None:
        self.open_fallback().run(values, task, run)
        self.runner.write_back_caches(values, task)
        # This comes last, so that a request which the fallback refuses too leaves no warning and no note.
        is_first = self.fallback_reason is None
        self.fallback_reason = reason
        if warns and is_first:
            log.warning("The fallback answered in place of an engine of %s: %s", self.partition.extent, reason)

    # Building and loading

    def _profiles(self) -> Profiles:
        return self.engine.profiles if self.engine else ()

    def _holds(self, shapes: Shapes) -> bool:
        return nearest(self._profiles(), shapes) is not None and not self._breaks_only_ties(shapes)

    def _breaks_only_ties(self, shapes: Shapes) -> bool:
        engine = self.engine
        return bool(engine and nearest(engine.profiles, shapes) is not None and not keeps_ties(engine.ties, shapes))

    def _plan_serves(self, shapes: Shapes | None, profiles: Profiles, ties: Ties) -> bool:
        """Whether a stored plan will do. One that held less than the present engine could alternate with it."""
        if ties and self._is_for_compiled_file:
            return False
        engine = self.engine if self._options.build else None
        if engine and not all(any({*new} <= {*old} for old in engine.ties) for new in ties):
            return False
        return self.ranges.are_served_by(profiles, ties, shapes, engine.profiles if engine else ())

    def _build(self, sample: Sample | None, partitioning: Partitioning) -> Partitioning | None:
        shapes = sample.shapes if sample else None
        if shapes is not None:
            if self.runner.profile_manager.engine and self._holds(shapes):
                return None
            self.ranges.check_buildable(shapes)
        if self.load_stored(shapes):
            return None
        artifacts = self._compiler.artifacts
        if not self._options.build:
            if shapes is not None and self._breaks_only_ties(shapes):
                raise BuildError(
                    "axes that share a name in the model differ, and build=False forbids an engine for that"
                )
            asked = (exactly(shapes),) if shapes else self.ranges.whole or None
            raise artifacts.no_plan(self.partition, asked, self._profiles())
        if sample and self.engine:
            with suppress(NoKernel):  # The builder looks only at the usual shapes, so it would not see a bad request.
                self._model.run_reference(partitioning, sample.feeds, sample.outputs)

        title = self._title(partitioning)
        if log.isEnabledFor(logging.INFO):  # Finding the reason may read every header in the cache.
            log.info("Starting on %s, because %s", title, self._why_built(shapes))
        with self._compiler.progress.during(f"building {title}"):
            return self._build_and_load(sample, partitioning)

    def _title(self, partitioning: Partitioning) -> str:
        engines = [each.identity for each in partitioning.partitions if each.backend == "tensorrt"]
        return f"engine {engines.index(self.partition.identity) + 1} of {len(engines)}"

    def _why_built(self, shapes: Shapes | None) -> str:
        asked = (exactly(shapes),) if shapes else self.ranges.whole
        if self.engine is None or shapes is None:
            artifacts = self._compiler.artifacts
            return f"the cache misses: {artifacts.why_missing(artifacts.keys.plan(self.partition, asked or None))}"
        if self._holds(shapes):
            return "it was freed to make room, and is not in the cache"
        if self._breaks_only_ties(shapes):
            return f"axes that share a name in the model differ in {summarize(self.inputs, asked)}"
        return f"{summarize(self.inputs, asked)} is outside its ranges, {summarize(self.inputs, self._profiles())}"

    def _build_and_load(self, sample: Sample | None, partitioning: Partitioning) -> Partitioning | None:
        shapes = sample.shapes if sample else None
        artifacts = self._compiler.artifacts
        try:
            with artifacts.locked(artifacts.keys.plan(self.partition), self._compiler.check_open):
                if self.load_stored(shapes):  # Another process has just built it.
                    return None
                if self._verification and sample and sample.inputs is not None:
                    self._verification.start_early(sample.inputs)
                    if self._model.file.size > _LARGEST_MODEL_CHECKED_BESIDE_BUILD:
                        self._verification.wait_for_early(self._compiler.check_open)
                stored = self._build_plan(shapes)
        except BuildError as error:
            return self._split(error, sample, partitioning)
        if stored is None:
            return self._compiler.partitioning(stale=partitioning)
        self._unloaded_plan = stored
        if self._verification and (self.engine or self._options.on_new_shape == "background"):
            # Runs are being answered meanwhile, and would all wait for the check once the engine is published.
            self._verification.wait_for_early(self._compiler.check_open)
        self._compiler.progress.phase = "loading"
        self._load(stored, is_from_cache=False)
        return None

    def _build_plan(self, shapes: Shapes | None) -> StoredPlan | None:
        self._refusals = self._compiler.artifacts.load_refusals(self.partition) or self._refusals
        stored = building.build_plan(
            self._compiler,
            self._source,
            self.ranges,
            self._refusals,
            self.engine,
            shapes,
            self.runner.history(),
            self._is_for_compiled_file,
        )
        self._builds += 1
        if stored and self._builds == _SUSPICIOUS_BUILDS:
            log.warning(
                "An engine of %s keeps being rebuilt for new shapes, and now has %s. "
                "Give `profiles`: explain() shows the shapes so far.",
                self.partition.extent,
                describe(self.inputs, stored.profiles[-1]),
            )
        return stored

    def _split(self, error: BuildError, sample: Sample | None, partitioning: Partitioning) -> Partitioning | None:
        """Returns a partitioning without the nodes that do not build. Raises if the shapes are at fault instead."""
        context = self._compiler, self._source, self.ranges
        made_up = None
        if not self.engine and (sample is None or self.partition.network.is_dynamic):
            made_up = made_up_sample(self._model, partitioning, self.partition, self._user_profiles)
        if sample and (
            self.engine or building.are_shapes_at_fault(*context, sample.shapes, made_up and made_up.shapes)
        ):
            raise BuildError(f"TensorRT cannot build for these shapes: {error}", transient=error.transient)
        building.check_user_profiles(*context, sample.shapes if sample else None, error)

        if sample:
            return self._compiler.split(partitioning, self.partition, error, sample.feeds)
        if made_up is None:
            log.warning("An engine does not build, and waits for a run to show why: %s", error)
            return None
        with tolerating_unfit_samples():
            return self._compiler.split(partitioning, self.partition, error, made_up.feeds)
        return None

    def _load(self, stored: StoredPlan, is_from_cache: bool) -> None:
        artifacts = self._compiler.artifacts
        # Under rules that are gone, nothing can say which graph TensorRT got for a plan.
        record = stored.record if self._has_present_rules else None
        plan_info = PlanInfo(
            self.partition.network,
            stored.profiles * self._options.engine.profile_copies,
            record,
            self._source.as_built if record else self._source.original,
            stored.ties,
            stored.record.memory if stored.record else (),
        )
        kernels_key = artifacts.keys.kernels(stored.key)

        def load() -> Engine:
            kernels = artifacts.load_blob(kernels_key)
            engine = Engine(
                self._gpu, stored.plan, plan_info, self._options, kernels, partial(artifacts.save_blob, kernels_key)
            )
            if self._verification:  # This comes before any run can get the engine.
                self._verification.follow(engine, stored.key, is_from_cache)
            return engine

        retries_refusal = not (is_from_cache and self._options.build)  # A cached plan can be built again instead.
        with self._gpu.loading, self._gpu.cuda.current():
            engine = load_and_publish(load, self.runner.profile_manager, retries_refusal)
        if self.partition.not_in_fp16 and not self.engine:
            log.warning("An engine of %s is not in fp16: %s", self.partition.extent, self.partition.not_in_fp16)
        self.engine = engine
        self._unloaded_plan = None
        self._plan_for_compiled_file = stored if self._is_for_compiled_file else None

    # Verifying

    def _run_and_verify(
        self, verification: Verification, values: Values, task: Task, run: Run, has_overflowed: bool = False
    ) -> Request | None:
        """Runs the engine, and lets the run keep its outputs only if they are right."""
        outcome = None
        with verification.turn(run):
            self._checker.check_on_early_inputs(verification, values, run)
            engine = self.runner.profile_manager.engine
            # Another run may have checked the engine while this one waited for its turn.
            is_due = has_overflowed or engine is None or verification.is_due(engine, run, has_results=True)
            if is_due and not verification.mismatch:
                outcome = self._checker.check(verification, values, task, run)
        if verification.mismatch:
            return self._on_mismatch(RepairRequest(verification.mismatch), values, task, run)
        if isinstance(outcome, Unserved):
            return self._on_unserved(outcome, values, task, run)
        if isinstance(outcome, Doubt):
            self.discarded_runs += 1
            self._answer_by_fallback(outcome.reason, values, task, run)
        return None if is_due else self.run(values, task, run)

    def _on_mismatch(self, request: RepairRequest, values: Values, task: Task, run: Run) -> RepairRequest | None:
        """Asks for a repair, or has the fallback answer, or does both. Raises if the options allow neither."""
        options = self._options
        policy = "build" if run.warming is not None else options.on_new_shape
        # Under these options the repair only finds the nodes at fault, and raises an error that names them.
        is_an_error = options.strict or (not options.build and not options.verify_is_default)
        error = self._repair_error or run.build_errors.get(self)
        if error is None and (is_an_error or (policy == "build" and options.build)):
            return request
        if error and (is_an_error or error is not self._repair_error):
            raise copy.copy(error) from error

        will_be_repaired = error is None and options.build and policy != "fallback"
        reason = f"verify found it wrong: {request.mismatch.result.detail}"
        if error:
            reason += f", and its repair failed: {error}"
        elif not options.build:
            reason += ". build=False forbids a repair: run trt-ep build --verify on this GPU"
        self._answer_by_fallback(reason, values, task, run, warns=not will_be_repaired)
        return dataclasses.replace(request, is_answered=True) if will_be_repaired else None

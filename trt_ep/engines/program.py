"""Program: a model made runnable. It holds the present partitioning, and alone replaces it."""

from __future__ import annotations

import copy
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import PartitionSource, Source
from trt_ep.engines.build_queue import Build, BuildQueue
from trt_ep.engines.cache_lengths import Reloads
from trt_ep.engines.first_partitioning import first_partitioning
from trt_ep.engines.manager import EngineManager
from trt_ep.engines.requests import BuildRequest, Request
from trt_ep.engines.sample_runs import Sample, made_up_sample, sample_from, tolerating_unfit_samples
from trt_ep.errors import InvalidGraph, InvalidProtobuf, OptionError, StrictError, TrtEpError
from trt_ep.host import forks
from trt_ep.runtime.executor import Executor, Pause
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import Slot
from trt_ep.runtime.trace import Laps, Trace
from trt_ep.shapes.user_profiles import InputRanges, UserProfile, user_profiles
from trt_ep.spec.findings import is_consequence
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partitioning
from trt_ep.spec.wording import some
from trt_ep.store.artifacts import Artifacts

log = logging.getLogger("trt_ep")

_MAX_RUNS_TO_LEARN_FROM = 3  # ONNX Runtime may fail on a run's feeds, which then show nothing.
_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NBits|Bnb4")


class Program:
    """One variant of the model. It builds, loads and repartitions in `open`, and later only on the queue's thread."""

    executor: Executor[Request]

    def __init__(
        self,
        source: Source,
        options: Options,
        gpu: SessionResources | None,
        trace: Trace | None,
        builds: BuildQueue,
        cancelled: threading.Event,
        artifacts: Artifacts | None = None,
    ) -> None:
        """`artifacts` take the place of the cache, for a compiled file."""
        self.source = source
        self.options = options
        self.user_profiles: list[UserProfile] = []
        self.steps: list[EngineManager | FallbackStep] = []  # Those of earlier partitionings stay, to be counted.
        self.compiler = None
        if gpu and not options.without_tensorrt:
            artifacts = artifacts or Artifacts(source.file, source.variant, options, gpu.cuda.device)
            self.compiler = Compiler(source, artifacts, options, gpu.cuda.device, cancelled)
        self.is_thrashing = False  # This is set once its engines have had to be loaded again too often.
        self._reloads: defaultdict[EngineManager, Reloads] = defaultdict(Reloads)
        self._gpu = gpu
        self._trace = trace
        self._builds = builds
        self._runs_to_learn_from = 0

    @property
    def partitioning(self) -> Partitioning:
        """The partitioning that new runs get."""
        return self.executor.partitioning

    @property
    def managers(self) -> list[EngineManager]:
        """The managers of the present partitioning's engines, in run order."""
        return [step for step in self.executor.steps if isinstance(step, EngineManager)]

    def open(self) -> None:
        """Loads what the cache has, and builds every engine whose ranges are known without a run."""
        if self.compiler and self._gpu:
            self._gpu.cuda.device.load_plugins(self.options.engine.plugins)
        try:
            partitioning = first_partitioning(self.source, self.compiler, self.options)
            if partitioning.awaits_ranks and self.options.build:
                self._runs_to_learn_from = _MAX_RUNS_TO_LEARN_FROM
            self._install(partitioning)
        except TrtEpError as error:
            if not self._install_as_written(error):
                raise
        if not self.compiler:
            self.source.close()
        if self.options.output and self.partitioning.is_as_written:
            [why] = self.partitioning.partitions[0].reasons
            raise InvalidGraph(f"{self.source.file.label} cannot be compiled, since {why}")
        for manager in self._unbuilt():
            if not self.options.build or (manager.ranges.whole and not manager.ranges.partial):
                self._build(manager, None)
            elif manager.ranges.partial:
                self._build_with_sample(manager)

    def run(self, names: tuple[str, ...], run: Run) -> list[Any]:
        """Returns the named outputs, or all if there are no names. Builds whatever the run turns out to need."""
        if self._runs_to_learn_from:
            self._queue_learning(run)
        executor = self.executor
        result = executor.run(names, run)
        while isinstance(result, Pause):
            manager = result.step
            assert isinstance(manager, EngineManager)
            if manager in self.managers:
                self._queue(manager, result.request, run)
            if result.request.is_answered or manager in self.managers:
                result = executor.run(names, run, result)
            else:  # The partition is gone, so the run starts again on the new partitioning.
                executor = self.executor
                result = executor.run(names, run)
        return result

    def build_with_samples(self) -> None:
        """Builds every engine that made-up inputs reach and that has never been built, and waits for that."""

        def work() -> None:
            for manager in self._unbuilt():
                self._build_with_sample(manager)

        build = self._builds.request(self, Build(work, is_awaited=True))
        build.wait(Run())
        if build.error:
            raise build.error

    def build_for(self, feeds: Mapping[str, object]) -> None:
        """Builds, on this thread, every engine that these feeds reach and that has never been built."""
        for manager in self._unbuilt():
            sample = sample_from(self.source, self.partitioning, manager.partition, feeds)
            if sample:
                self._build(manager, sample)

    @forks.blocked()
    def dump(self, folder: Path) -> list[Path]:
        """Writes each engine's graph to a file that is named after its step, and returns the paths."""
        from trt_ep.graph.io.dump import dump

        file = self.source.file
        stem = file.path.stem if file.path else f"model_{file.digest[:8]}"
        partitioning = self.partitioning
        paths = []
        for number, partition in enumerate((each for each in partitioning.partitions if each.nodes), 1):
            if partition.backend == "tensorrt":
                folder.mkdir(parents=True, exist_ok=True)
                paths.append(folder / f"{stem}_engine_{number}.onnx")
                inputs, outputs = partition.boundary
                dump(PartitionSource(self.source, partitioning, partition).as_built(), [*inputs, *outputs], paths[-1])
        return paths

    def unload_if_unused(self) -> None:
        """Frees the engines unless one has run. A run that needs them loads them again."""
        holders = [manager.runner.profile_manager for manager in self.managers]
        if self._gpu and not any(holder.runs for holder in holders):
            with self._gpu.loading, self._gpu.cuda.current():
                for holder in holders:
                    holder.drain()

    def trim(self) -> None:
        """Gives back the memory that only an unusually large run has needed."""
        for manager in self.managers:
            manager.runner.profile_manager.for_each_slot(Slot.trim)

    def release_graph(self, even_if_unbuilt: bool) -> None:
        """Frees a large model's graph once the engines are built. A later build loads it again."""
        if self._builds.is_idle and (even_if_unbuilt or all(manager.engine for manager in self.managers)):
            self.source.release_if_large()

    def save_kernels(self) -> None:
        """Keeps the kernels that TensorRT-RTX may have compiled for new shapes."""
        for manager in self.managers:
            profile_manager = manager.runner.profile_manager
            engine = profile_manager.engine
            if engine and engine.kernel_checks_due:
                with engine.gpu.cuda.current():
                    if profile_manager.save_kernels():
                        engine.kernel_checks_due -= 1

    def close(self) -> None:
        """Frees everything. No run or build may be under way."""
        if self.compiler:
            self.compiler.close()
        for step in self.steps:
            step.close()
        if hasattr(self, "executor"):
            self.partitioning.fallbacks.clear()  # Their weights may keep a file mapped.
        self.source.close()

    def _queue_learning(self, run: Run) -> None:
        """Has a run's feeds show the ranks that keep nodes on the fallback, if the options allow builds."""
        policy = "build" if run.warming is not None else self.options.on_new_shape
        if policy not in ("build", "background"):
            return

        def work(feeds: Mapping[str, object]) -> None:
            left = self._runs_to_learn_from
            try:
                with tolerating_unfit_samples():
                    if left:
                        self._learn(feeds)
                    left = 0
            finally:  # Until now, other runs wait for this work.
                self._runs_to_learn_from = max(left - 1, 0)

        key = (self, "ranks")
        is_awaited = policy == "build"
        build = self._builds.pending(key)
        build = build or self._builds.request(key, Build(partial(work, self._host_feeds(run)), is_awaited))
        if is_awaited:
            build.wait(run)
            if build.error:
                raise build.error

    def _learn(self, feeds: Mapping[str, object]) -> None:
        """Partitions again if a real run's feeds show a new rank, or a wrong size."""
        assert self.compiler
        partitioning = self.compiler.learn(self.partitioning, feeds, is_real=True)
        if partitioning is not self.partitioning:
            self._install(partitioning)

    def _host_feeds(self, run: Run) -> dict[str, object]:
        """Returns copies of a run's feeds, since queued work may need them after the caller has changed them."""
        assert self._gpu
        names = run.feeds if self.options.build else ()
        return {name: copy.deepcopy(self._gpu.to_host(run.feeds[name])) for name in names}

    def _install_as_written(self, error: TrtEpError) -> bool:
        """Puts the user's own file on the fallback, if that avoids the error. Returns whether it does."""
        if not (self.options.has_source and self.options.may_run_as_written) or hasattr(self, "executor"):
            return False
        from trt_ep.compiler.as_written import as_written

        partitioning = as_written(self.source.file, self.source.variant, self.options, error)
        if partitioning is None:
            return False
        while self.steps:
            self.steps.pop().close()
        if self.compiler and isinstance(error, InvalidGraph | InvalidProtobuf):  # Another error may pass.
            self.compiler.artifacts.save_partitioning(partitioning, repaired=False)
        self._install(partitioning)
        return True

    def _queue(self, manager: EngineManager, request: Request, run: Run) -> None:
        """Queues the work that a manager asks for, unless some is pending, and waits if the run needs it."""
        build = self._builds.pending(manager)
        own = None
        if build is None:
            feeds = self._host_feeds(run)
            own = Build(partial(self._serve, manager, request, feeds, tuple(run.delivered)), not request.is_answered)
            build = self._builds.request(manager, own)
        if request.is_answered:
            return
        build.wait(run)
        # Another run's build may have failed for what that run fed, so only a run's own failure counts against it.
        if build is own:
            run.builds += (manager,)
            if build.error:
                run.build_errors = {**run.build_errors, manager: build.error}

    def _serve(
        self, manager: EngineManager, request: Request, feeds: Mapping[str, object], outputs: tuple[str, ...]
    ) -> None:
        if manager not in self.managers:
            return
        assert self.compiler
        self.compiler.progress.is_awaited = not request.is_answered
        try:
            if isinstance(request, BuildRequest):
                if self.options.build and manager.ranges.contradict_inference(request.shapes):
                    with tolerating_unfit_samples():
                        self._learn(feeds)
                if manager in self.managers:
                    self._build(manager, Sample(request.shapes, feeds, outputs, request.inputs))
            else:
                self._install(manager.repair(request, self.partitioning))
                self.build_for(feeds)
        finally:
            self.compiler.progress.is_awaited = True

    def _build(self, manager: EngineManager, sample: Sample | None) -> None:
        loaded = manager.runner.profile_manager
        if self.source.variant.in_place and manager.engine and not loaded.engine:
            self.is_thrashing |= self._reloads[manager].is_thrashing(loaded.runs)
        laps = Laps(self._trace) if self._trace else None
        try:
            partitioning = manager.build(sample, self.partitioning)
        finally:
            if laps:
                laps.finish("build", f"build an engine of {manager.partition.extent}")
        if partitioning:
            self._install(partitioning)

    def _build_with_sample(self, manager: EngineManager) -> None:
        sample = made_up_sample(self.source, self.partitioning, manager.partition, self.user_profiles)
        if sample:
            with tolerating_unfit_samples():
                self._build(manager, sample)

    def _unbuilt(self) -> Iterator[EngineManager]:
        """Yields each manager that has never had an engine, also those of a partitioning installed meanwhile."""
        seen: set[EngineManager] = set()
        while unseen := [manager for manager in self.managers if manager not in seen]:
            seen.add(unseen[0])
            if unseen[0].engine is None:
                yield unseen[0]

    def _install(self, partitioning: Partitioning) -> None:
        """Makes it the partitioning that new runs get. A partition that has not changed keeps its step."""
        _check_demands(partitioning, self.options)
        is_first = not hasattr(self, "executor")
        self.user_profiles = user_profiles(self.options, partitioning, warn=is_first)
        earlier = [] if is_first else self.managers
        kept = {
            step.partition.identity: step for step in self.steps if isinstance(step, FallbackStep) or step in earlier
        }
        identities = {partition.identity for partition in partitioning.partitions}
        replaced = [manager for manager in earlier if manager.partition.identity not in identities]
        served = [ranges for manager in replaced for ranges in manager.input_ranges(self.partitioning)]
        steps = [
            kept.get(partition.identity) or self._new_step(partitioning, index, served)
            for index, partition in enumerate(partitioning.partitions)
        ]
        self.executor = Executor(partitioning, steps, self._gpu)
        for manager in replaced:
            manager.retire()
        will_learn = partitioning.awaits_ranks and self._runs_to_learn_from and self.options.on_new_shape == "build"
        if self.compiler and not self.managers and not will_learn:
            _warn_of_no_engine(partitioning, self.source.file.label)
        if self.options.dump_subgraphs:
            self.dump(Path.cwd())

    def _new_step(
        self, partitioning: Partitioning, index: int, served: list[InputRanges]
    ) -> EngineManager | FallbackStep:
        partition = partitioning.partitions[index]
        if partition.backend == "fallback":
            is_whole_model = len(partitioning.partitions) == 1
            step = FallbackStep(partition, partitioning.fallbacks[index], self._gpu, self.options, is_whole_model)
            self.steps.append(step)
            return step
        assert self.compiler
        assert self._gpu
        manager = EngineManager(
            partitioning, partition, self.source, self.compiler, self._gpu, self.options, self.user_profiles, served
        )
        self.steps.append(manager)
        manager.load_stored(None)
        if self.options.on_new_shape in ("background", "fallback"):
            manager.open_fallback()  # It is opened now, so that no run waits for it.
        return manager


def _warn_of_no_engine(partitioning: Partitioning, model: str) -> None:
    reasons = [(why, nodes) for each in partitioning.partitions for why, nodes in each.reasons.items()]
    if reasons:
        why, nodes = min(reasons, key=lambda pair: (is_consequence(pair[0]), -len(pair[1])))
        log.warning("%s runs wholly on the fallback, with no engine. %s: %s. See explain().", model, nodes[0], why)


def _check_demands(partitioning: Partitioning, options: Options) -> None:
    """Raises if the partitioning falls short of what `strict` or `trt_int8_enable` demands."""
    partitions = partitioning.partitions
    reasons = [item for each in partitions if each.backend == "fallback" for item in each.reasons.items()]
    if options.strict and reasons:
        reasons.sort(key=lambda pair: is_consequence(pair[0]))
        lines = (f"  {some(nodes, 8)}: {why}" for why, nodes in reasons[:40])
        raise StrictError("strict=True, and these nodes cannot run on TensorRT:", *lines)
    if options.expects_int8 and not any(_QUANTIZED.search(op) for each in partitions for op in each.op_types):
        raise OptionError(
            "trt_int8_enable needs a quantized model, and this one has no quantized operator. "
            "Quantize it first, for example with onnxruntime.quantization in its QDQ format."
        )

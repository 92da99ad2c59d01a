"""A model made runnable: its present partitioning as an executor, with an owner for each engine."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import Source
from trt_ep.engines import failures
from trt_ep.engines.build_queue import Build, BuildQueue
from trt_ep.engines.owner import EngineOwner
from trt_ep.engines.supplier import Request
from trt_ep.errors import BuildError, DeviceError, OptionError, SessionClosed, StrictError, TrtEpError
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import forks
from trt_ep.runtime.executor import Executor, Step
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import Slot
from trt_ep.runtime.trace import Trace
from trt_ep.shapes.samples import sample_feeds
from trt_ep.shapes.user_profiles import UserProfile, user_profiles
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.store.artifacts import Artifacts

log = logging.getLogger("trt_ep")

_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NBits|Bnb4")


class Program:
    """Builds, loads and new partitionings happen in `open`, and from then on only on the build queue's thread."""

    executor: Executor

    def __init__(
        self,
        source: Source,
        options: Options,
        gpu: DeviceResources | None,
        trace: Trace | None,
        artifacts: Artifacts | None = None,
    ) -> None:
        """`artifacts` take the place of the cache."""
        self.source = source
        self.options = options
        self.trace = trace
        self.builds = BuildQueue()
        self.given: list[UserProfile] = []
        self.owners: list[EngineOwner] = []  # Of the present partitioning, in run order.
        self.cache_hits = 0
        self.keeps_plans = options.output is not None and source.variant == Variant()
        self.compiler = None
        if gpu and not options.without_tensorrt:
            artifacts = artifacts or Artifacts(source.file, source.variant, options, gpu.cuda.device)
            self.compiler = Compiler(source, artifacts, options, gpu.cuda.device, failures.should_retry)
        self.every_part: dict[object, EngineOwner | FallbackStep] = {}  # Of earlier partitionings too.
        self._gpu = gpu

    def open(self) -> None:
        """Loads what the cache has, and builds every engine whose ranges are known without a run."""
        if not (self.compiler and self._gpu):
            from trt_ep.compiler.partitioner import without_tensorrt

            self.install(without_tensorrt(self.source.prepared(analysed=False), str(self.options.without_tensorrt)))
            self.source.close()
            return
        self._gpu.cuda.device.load_plugins(self.options.engine.plugins)
        self.install(self.compiler.partitioning())
        for owner in self._unbuilt():
            supplier = owner.supplier
            if not self.options.build or (supplier.ranges.whole and not supplier.ranges.has_gaps):
                supplier.supply(None)
            elif supplier.ranges.has_gaps and (request := self.sample_for(owner.partition)):
                with self._unless_samples_are_unfit():
                    supplier.supply(request)

    def build_with_samples(self) -> None:
        """Builds every engine that sample inputs reach and that has never been built, and waits for that."""

        def work() -> None:
            for owner in self._unbuilt():
                if request := self.sample_for(owner.partition):
                    with self._unless_samples_are_unfit():
                        owner.supplier.supply(request)

        build = self.builds.request(self, Build(run := Run(), work))
        build.wait(run)
        if build.error:
            raise build.error

    def supply_all(self, feeds: Mapping[str, Any]) -> None:
        """Builds every engine that these feeds reach and that has never been built."""
        for owner in self._unbuilt():
            if request := self._request_for(owner.partition, feeds):
                owner.supplier.supply(request)

    def install(self, partitioning: Partitioning) -> None:
        """Makes it the one that new runs get. A partition that has not changed keeps its engine."""
        _check_demands(partitioning, self.options)
        self.given = user_profiles(self.options, partitioning, warn=not self.every_part)
        parts = [self._part(partitioning, index) for index in range(len(partitioning.partitions))]
        steps: list[Step] = [part.step if isinstance(part, EngineOwner) else part for part in parts]
        self.executor = Executor(partitioning, steps, self._gpu)
        if self.compiler and not any(isinstance(part, EngineOwner) for part in parts):
            _warn_of_no_engine(partitioning, self.source.file.label)
        if self.options.dump_subgraphs:
            self.dump(Path.cwd())
        earlier, self.owners = self.owners, [part for part in parts if isinstance(part, EngineOwner)]
        for owner in earlier:
            if owner not in self.owners:  # Its standby, like any fallback step, stays for the runs under way.
                owner.step.manager.publish(None)

    def split(self, partition: Partition, error: BuildError, feeds: Mapping[str, Any] | None) -> None:
        """Partitions anew, around the part of an engine that does not build. With no feeds it tries samples."""
        assert self.compiler
        partitioning = self.executor.partitioning
        if feeds is not None:
            inputs = self.source.inputs_of(partitioning, partition, feeds)
            self.install(self.compiler.split(partitioning, partition, error, inputs or {}))
        elif request := self.sample_for(partition):
            with self._unless_samples_are_unfit():
                self.split(partition, error, request.feeds)
        else:
            log.warning("An engine does not build, and waits for a run to show why: %s", error)

    @forks.blocked()
    def dump(self, folder: Path) -> list[Path]:
        """Writes each engine's graph to a file that is named after its step."""
        from trt_ep.graph.io.dump import dump

        partitioning, paths = self.executor.partitioning, []
        stem = self.source.file.path.stem if self.source.file.path else f"model_{self.source.file.digest[:8]}"
        for number, each in enumerate((each for each in partitioning.partitions if each.nodes), 1):
            if each.backend == "tensorrt":
                folder.mkdir(parents=True, exist_ok=True)
                paths.append(folder / f"{stem}_engine_{number}.onnx")
                dump(self.source.as_built(partitioning, each), [*each.boundary[0], *each.boundary[1]], paths[-1])
        return paths

    def upkeep(self, review: bool, timed: bool) -> None:
        """Gives back memory that an outlier took, and saves newly compiled kernels."""
        for owner in self.owners:
            if review:
                owner.step.manager.for_each_slot(Slot.review)
            if timed and (engine := owner.step.manager.engine) and engine.kernel_checks_due:
                with engine.gpu.cuda.current():
                    if owner.step.manager.save_kernels():
                        engine.kernel_checks_due -= 1

    def cancel(self) -> None:
        """Makes every build fail, from now on. Any thread may call this."""
        if self.compiler:
            self.compiler.cancel()

    def close(self) -> None:
        """No run may be under way."""
        self.cancel()
        self.builds.close()
        if self.compiler:
            self.compiler.close()
        for part in self.every_part.values():
            part.close()
        self.source.close()

    def _unbuilt(self) -> Iterator[EngineOwner]:
        """Each once, also those of a partitioning that is installed meanwhile."""
        seen: set[EngineOwner] = set()
        while owner := next((owner for owner in self.owners if owner not in seen), None):
            seen.add(owner)
            if not owner.supplier.profiles:
                yield owner

    def sample_for(self, partition: Partition) -> Request | None:
        """Samples at the first profile's usual shapes, if they reach the engine. They show what no formula can."""
        partitioning = self.executor.partitioning
        for first_step in (False, True)[: 1 + bool(partition.guard)]:
            with self._unless_samples_are_unfit():
                feeds = sample_feeds(partitioning.inputs, self.given, {}, {}, first_step)
                if request := self._request_for(partition, feeds):
                    return request
        return None

    def _request_for(self, partition: Partition, feeds: Mapping[str, Any]) -> Request | None:
        inputs = self.source.inputs_of(self.executor.partitioning, partition, feeds)
        return None if inputs is None else Request(partition.network.sizes_of(list(inputs.values())), feeds)

    @contextmanager
    def _unless_samples_are_unfit(self) -> Iterator[None]:
        try:
            yield
        except (SessionClosed, DeviceError, OptionError, StrictError):
            raise
        except TrtEpError as error:
            log.info("An engine waits for a run, since sample inputs gave: %s", error)

    def _part(self, partitioning: Partitioning, index: int) -> EngineOwner | FallbackStep:
        partition = partitioning.partitions[index]
        key = partition.identity
        if (part := self.every_part.get(key)) and (isinstance(part, FallbackStep) or part in self.owners):
            return part
        if part:  # A retired owner stays, to be counted and closed.
            self.every_part[part] = part
        if partition.backend == "fallback":
            alone = len(partitioning.partitions) == 1
            self.every_part[key] = FallbackStep(
                partition, partitioning.fallbacks[index], self._gpu, self.options, alone
            )
        else:
            assert self.compiler
            assert self._gpu
            self.every_part[key] = owner = EngineOwner(self, self.compiler, self._gpu, partitioning, partition)
            owner.supplier.load_stored(None)
            if self.options.on_new_shape in ("background", "fallback"):
                owner.standby()  # Now, so that no run waits for it.
        return self.every_part[key]


def _warn_of_no_engine(partitioning: Partitioning, model: str) -> None:
    reasons = [(why, nodes) for each in partitioning.partitions for why, nodes in each.reasons.items()]
    if reasons:
        why, nodes = min(reasons, key=lambda pair: ("min_engine_nodes" in pair[0], -len(pair[1])))
        log.warning("%s runs wholly on the fallback, with no engine. %s: %s. See explain().", model, nodes[0], why)


def _check_demands(partitioning: Partitioning, options: Options) -> None:
    partitions = partitioning.partitions
    reasons = [item for each in partitions if each.backend == "fallback" for item in each.reasons.items()]
    if options.strict and reasons:
        lines = (f"  {', '.join(nodes[:8])}{', ...' * (len(nodes) > 8)}: {why}" for why, nodes in reasons[:40])
        raise StrictError("strict=True, and these nodes cannot run on TensorRT:", *lines)
    if options.expects_int8 and not any(_QUANTIZED.search(op) for each in partitions for op in each.op_types):
        raise OptionError(
            "trt_int8_enable needs a quantized model, and this one has no quantized operator. "
            "Quantize it first, for example with onnxruntime.quantization in its QDQ format."
        )

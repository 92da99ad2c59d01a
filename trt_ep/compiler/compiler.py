"""Supplies a model's partitioning and plans, by way of the builder process."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from trt_ep.compiler.source import Source
from trt_ep.errors import BuildError, DeviceError, SessionClosed
from trt_ep.gpu.device import Device
from trt_ep.host import forks
from trt_ep.host.progress import Progress
from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import BuildRecord, Constraints, Partition, Partitioning, Subgraph
from trt_ep.spec.profiles import Profile, Profiles, Shapes, Ties, exactly, summarize
from trt_ep.spec.wording import counted
from trt_ep.store.artifacts import Artifacts, StoredPlan

if TYPE_CHECKING:
    from trt_ep.compiler.builder.messages import Outcome
    from trt_ep.compiler.builder.worker import Worker
    from trt_ep.compiler.partitioner import Parsed, Partitioner

log = logging.getLogger("trt_ep")

_MAX_TRIES = 3


class Compiler:
    """Partitions one model and builds its plans. Only `interrupt` is thread-safe."""

    def __init__(
        self, source: Source, artifacts: Artifacts, options: Options, device: Device, cancelled: threading.Event
    ) -> None:
        self.artifacts = artifacts
        self.builds = 0
        self.progress = Progress(source.file.label)
        self._plans_not_kept = 0
        self._refused = 0
        self._source = source
        self._options = options
        self._device = device
        self._worker: Worker | None = None
        self._cancelled = cancelled
        self._met_transient_fault = False

    @property
    def failed_builds(self) -> int:
        """The number of builds that gave no engine: those that failed, and trials."""
        return self._refused + self._plans_not_kept

    def partitioning(self, stale: Partitioning | None = None) -> Partitioning:
        """Returns the model's partitioning, from the cache if it has one other than `stale`."""
        cached = self.artifacts.load_partitioning() if stale is None else None
        if cached:
            return cached
        if not self._options.build:
            raise self.artifacts.miss(self.artifacts.keys.partitioning(), "this model")
        key = self.artifacts.keys.partitioning()
        if log.isEnabledFor(logging.INFO):  # Finding the reason reads every header in the cache.
            why = "the cached result is stale" if stale else f"the cache misses: {self.artifacts.why_missing(key)}"
            log.info("%s is partitioned, because %s", self._source.file.label, why)
        with self.progress.during("partitioning"):
            self._start_worker()  # It loads TensorRT while this process loads the graph.
            self._source.prepared()
            with self.artifacts.locked(self.artifacts.keys.partitioning(), self.check_open):
                cached = self.artifacts.load_partitioning()
                return cached if cached and cached != stale else self.finish(self.partitioner(None))

    def learn(self, partitioning: Partitioning, feeds: Mapping[str, object], is_real: bool) -> Partitioning:
        """Returns a partitioning with the ranks and sizes that these feeds show, or the same one if they show none.

        Raises ONNX Runtime's error if the feeds do not suit the model.
        """
        from trt_ep.compiler.learning import learned_from

        takes_varying = is_real and self._options.output is None
        return self._under(learned_from(self._source, partitioning.constraints, feeds, takes_varying), partitioning)

    def for_compiled_file(self, partitioning: Partitioning) -> Partitioning:
        """Returns a partitioning in which no engine depends on a rank that may vary."""
        from trt_ep.compiler.learning import without_varying_ranks

        return self._under(without_varying_ranks(self._source, partitioning.constraints), partitioning)

    def split(
        self, partitioning: Partitioning, partition: Partition, error: BuildError, feeds: Mapping[str, object]
    ) -> Partitioning:
        """Returns a partitioning without the nodes that do not build. Raises if the feeds are at fault instead."""
        from trt_ep.compiler.bisection import Failure
        from trt_ep.graph.partition.lowered import named_in
        from trt_ep.graph.partition.probe import probe

        def build_alone(part: Parsed) -> None:
            extent = counted(len(part.lowered.nodes), "node")
            log.info("Trying to build %s alone", extent)
            self.progress.step = f"looking for what does not build, in {extent}"
            self.trial(part.lowered.subgraph(), exactly(observed.at(part.lowered.input_names, part.network)))

        inputs = self._source.inputs_of(partitioning, partition, feeds) or {}
        with self.artifacts.locked(self.artifacts.keys.partitioning(), self.check_open):
            cached = self.artifacts.load_partitioning()
            if cached and len(cached.constraints) > len(partitioning.constraints):
                return cached  # Another process got there first.
            partitioner = self.partitioner(partitioning.constraints)
            nodes = self._source.nodes_of(partitioner.prepared, partition)
            original = partitioner.prepared.cut_out(nodes, partition.inputs, partition.boundary[1])
            observed = probe(original, inputs, self._options.session_options)
            log.info("An engine of %s does not build, and is split", partition.extent)
            self._check_builder_works()
            partitioner.blame(
                Failure(nodes, str(error), named_in(nodes, str(error))), "TensorRT fails to build", build_alone
            )
            return self.finish(partitioner)

    def build(self, partition: Partition, subgraph: Subgraph, profiles: Profiles, ties: Ties) -> StoredPlan:
        """Returns a plan, which is lost unless it is passed to `keep`. Raises BuildError."""
        log.info("Building an engine of %s for %s", partition.extent, summarize(partition.boundary[0], profiles))
        self.progress.step = ""
        plan, record = self._plan(subgraph, profiles, ties)
        return StoredPlan(self.artifacts.keys.plan(partition, profiles, ties), plan, profiles, record)

    def limits(self, subgraph: Subgraph, growth: Growth) -> Shapes | None:
        """Returns the largest input shapes that the growth allows, or None if TensorRT cannot tell."""
        self.progress.step = "working out its ranges"
        sizes = {name: len(data) for name, data in subgraph.weights.items()}
        try:
            return self._ask(lambda worker: worker.measure(subgraph.model, sizes, growth)).limits
        except BuildError as error:
            log.info("TensorRT cannot tell how large an engine's tensors get: %s", error)
            return None

    def keep(self, partition: Partition, stored: StoredPlan) -> None:
        """Caches and counts the plan that is to become the engine."""
        self._source.file.check_unchanged()
        self.artifacts.save_plan(partition, stored)
        self.builds += 1
        self._plans_not_kept -= 1

    def trial(self, subgraph: Subgraph, profile: Profile) -> tuple[Bytes, BuildRecord]:
        """Builds a plan that is not cached. Raises BuildError."""
        return self._plan(subgraph, (profile,), ())

    def check_open(self) -> None:
        """Raises once the session has cancelled its builds."""
        if self._cancelled.is_set():
            raise SessionClosed("The session was closed during a build")

    def interrupt(self) -> None:
        """Ends the builder's present job, after the session has cancelled its builds. Any thread may call it."""
        if self._worker:
            self._worker.interrupt()

    def close(self) -> None:
        """Ends the builder process, unless another session uses it, and lets go of stored plans."""
        if self._worker:
            self._worker.stop()
        self.artifacts.close()

    def _under(self, constraints: Constraints, partitioning: Partitioning) -> Partitioning:
        """Partitions again under these constraints, unless they are the partitioning's own."""
        if constraints == partitioning.constraints:
            return partitioning
        with self.artifacts.locked(self.artifacts.keys.partitioning(), self.check_open):
            return self.finish(self.partitioner(constraints))

    def _check_builder_works(self) -> None:
        """Builds a trivial network, so that a broken builder is not blamed on the model's nodes."""
        from trt_ep.graph.io.serialize import trivial_subgraph

        log.info("Building one node, to see that the builder works")
        self.progress.step = "checking that the builder works"
        try:
            self.trial(trivial_subgraph(), exactly(((1,),)))
        except BuildError as error:
            if error.transient:
                raise
            targets = ", ".join(self.artifacts.targets)
            message = f"{self._device.edition.label} cannot build for {targets}: {error}. Run trt-ep doctor."
            raise DeviceError(message) from None

    def _plan(self, subgraph: Subgraph, profiles: Profiles, ties: Ties) -> tuple[Bytes, BuildRecord]:
        key = self.artifacts.keys.timing()
        timings = self.artifacts.load_blob(key)

        def build(worker: Worker) -> Outcome:
            started = time.monotonic()
            try:
                outcome = worker.build(subgraph, profiles, self.artifacts.targets, timings, ties)
            except BuildError as error:
                self._refused += 1
                log.info("That build failed after %.1f s: %s", time.monotonic() - started, error)
                raise
            log.info("That build took %.1f s", time.monotonic() - started)
            return outcome

        outcome = self._ask(build)
        self._plans_not_kept += 1
        self.artifacts.save_blob(key, outcome.timing_cache)
        assert outcome.record
        return outcome.plan, outcome.record

    def _ask(self, job: Callable[[Worker], Outcome]) -> Outcome:
        failures = 0
        while True:
            try:
                worker = self._start_worker()
                with forks.allowed():
                    return job(worker)
            except BuildError as error:
                failures += 1
                # A transient fault is retried, so that it is not blamed on the nodes that it happened to meet.
                if not error.transient or failures == _MAX_TRIES:
                    self._met_transient_fault |= error.transient
                    raise

    def partitioner(self, earlier: Constraints | None) -> Partitioner:
        """Returns a partitioner that asks this compiler's builder, and goes on from any earlier constraints."""
        from trt_ep.compiler.partitioner import Partitioner

        target = self._device.edition.target(self.artifacts.targets)
        return Partitioner(
            self._source, self._options, target, lambda part: self._ask(lambda w: w.query(*part.outline())), earlier
        )

    def finish(self, partitioner: Partitioner, repaired: bool = False) -> Partitioning:
        """Partitions by the constraints so far, and caches the result."""
        self.progress.step = ""
        partitioning = partitioner.partition()
        backends = [partition.backend for partition in partitioning.partitions if partition.nodes]
        engines = counted(backends.count("tensorrt"), "engine")
        log.info("The model has %s and %s", engines, counted(backends.count("fallback"), "fallback step"))
        if not self._met_transient_fault:  # Later partitionings inherit constraints, so one such fault bars them all.
            self.artifacts.save_partitioning(partitioning, repaired)
        return partitioning

    def _start_worker(self) -> Worker:
        from trt_ep.compiler.builder.worker import Worker

        if self._worker is None:
            gpu = self._device.ordinal if self._device.is_hardware else None
            self._worker = Worker(self._device.edition.name, self._options, gpu, self._report, self._cancelled)
        self.check_open()
        self._worker.start()
        return self._worker

    def _report(self, phase: str) -> None:
        self.progress.phase = phase

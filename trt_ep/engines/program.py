"""A model made runnable: its present partitioning as an executor, with an owner for each engine."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import Source
from trt_ep.engines import failures
from trt_ep.engines.build_queue import BuildQueue
from trt_ep.engines.given import GivenProfile, given_profiles
from trt_ep.engines.owner import EngineOwner
from trt_ep.engines.samples import sample_feeds
from trt_ep.errors import BuildError, DeviceError, Fail, OptionError, SessionClosed, TrtEpError
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.executor import Executor, Step
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.trace import Trace
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition, Partitioning

log = logging.getLogger("trt_ep")


class Program:
    """Builds, loads and new partitionings happen in `open`, and from then on only on the build queue's thread."""

    executor: Executor

    def __init__(self, source: Source, options: Options, gpu: Gpu | None, trace: Trace | None) -> None:
        self.source = source
        self.options = options
        self.trace = trace
        self.builds = BuildQueue()
        self.given: list[GivenProfile] = []
        self.owners: list[EngineOwner] = []  # Of the present partitioning, in run order.
        self.cache_hits = 0
        self.compiler = None
        if gpu and not options.without_tensorrt:
            self.compiler = Compiler(source, options, gpu.cuda.device, failures.should_retry)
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
        tried: set[EngineOwner] = set()
        while owner := next((owner for owner in self.owners if owner not in tried), None):
            tried.add(owner)
            if not owner.profiles and (owner.ranges.are_known or not self.options.build):
                owner.supply(None, None)

    def install(self, partitioning: Partitioning) -> None:
        """Makes it the one that new runs get. A partition that has not changed keeps its engine."""
        _check_demands(partitioning, self.options)
        self.given = given_profiles(self.options, partitioning)
        parts = [self._part(partitioning, index) for index in range(len(partitioning.partitions))]
        steps: list[Step] = [part.step if isinstance(part, EngineOwner) else part for part in parts]
        self.executor = Executor(partitioning, steps, self._gpu)
        earlier, self.owners = self.owners, [part for part in parts if isinstance(part, EngineOwner)]
        for owner in earlier:
            if owner not in self.owners:  # Its standby, like any fallback step, stays for the runs under way.
                owner.step.manager.publish(None)

    def split(self, partition: Partition, error: BuildError, feeds: Mapping[str, Any] | None) -> None:
        """Partitions anew, around the part of an engine that does not build. With no feeds it tries samples."""
        assert self.compiler
        partitioning = self.executor.partitioning
        try:
            inputs = sample_feeds(partitioning.signature.inputs, self.given, {}, {}) if feeds is None else feeds
            partitioning = self.compiler.split(partitioning, partition, error, inputs)
        except TrtEpError as problem:
            if feeds is not None or isinstance(problem, SessionClosed | DeviceError):
                raise
            log.warning("An engine does not build (%s), and waits for a run: sample inputs gave: %s", error, problem)
        else:
            self.install(partitioning)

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

    def _part(self, partitioning: Partitioning, index: int) -> EngineOwner | FallbackStep:
        partition = partitioning.partitions[index]
        key = (partition.backend, partition.boundary, partition.digests)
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
            owner.load_stored(None)
            if self.options.on_new_shape in ("background", "fallback"):
                owner.standby()  # Now, so that no run waits for it.
        return self.every_part[key]


def _check_demands(partitioning: Partitioning, options: Options) -> None:
    partitions = partitioning.partitions
    reasons = [item for each in partitions if each.backend == "fallback" for item in each.reasons.items()]
    if options.strict and reasons:
        lines = (f"  {', '.join(nodes[:8])}{', ...' * (len(nodes) > 8)}: {why}" for why, nodes in reasons[:40])
        raise Fail("strict=True, and these nodes cannot run on TensorRT:\n" + "\n".join(lines))
    if options.expects_int8 and not any("DequantizeLinear" in each.op_types for each in partitions):
        raise OptionError(
            "trt_int8_enable needs a model with QuantizeLinear and DequantizeLinear nodes, and this one has none. "
            "Quantize it first, for example with onnxruntime.quantization in its QDQ format."
        )

"""Finds the least set of nodes that makes an engine's answers wrong, and partitions anew around them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from trt_ep.compiler.bisection import Failure
from trt_ep.compiler.partitioner import Parsed
from trt_ep.errors import BuildError, TrtEpError, WrongAnswer
from trt_ep.gpu.device import EngineOrigin
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.graph.io.dump import dump_with_data
from trt_ep.graph.nodes import label
from trt_ep.graph.partition.lowered import Lowered
from trt_ep.graph.partition.prepared import Nodes
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.engine_runner import EngineRunner
from trt_ep.runtime.run import HOST, Run, Task
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Constraints, Partition
from trt_ep.spec.profiles import exactly
from trt_ep.spec.records import VerificationResult
from trt_ep.spec.wording import some
from trt_ep.verify.compare import judge
from trt_ep.verify.reference import Reference

if TYPE_CHECKING:
    from trt_ep.engines.program import Program

log = logging.getLogger("trt_ep")

_HALF = np.finfo(np.float16)
_LARGEST = 0.9 * float(_HALF.max)  # Rounding on the way may add the rest.


def mend(
    program: Program,
    gpu: DeviceResources,
    partition: Partition,
    fault: VerificationResult,
    inputs: Mapping[str, Array],
    feeds: Mapping[str, Any],
) -> None:
    """`inputs` are the engine's, and `feeds` the model's. Raises WrongAnswer where the session may not be mended."""
    assert program.compiler
    options, partitioning = program.options, program.executor.partitioning
    search, before = _Search(program, gpu, partition, inputs), partitioning.constraints
    problem = f"An engine of {partition.extent} disagrees with ONNX Runtime: {fault.detail}"
    out_of_range = search.out_of_range()
    if not options.build:
        suspects = some(map(label, out_of_range or search.nodes), 8)
        where = "These leave fp16's range" if out_of_range else "The fault is among"
        raise WrongAnswer(f"{problem}. {where}: {suspects}. build=False forbids mending it: run trt-ep build --verify")
    partitioner = program.compiler.partitioner(before)
    partitioner.constraints.in_fp32 |= {node.name or "": why for node, why in out_of_range.items()}
    if not out_of_range:
        failure = Failure(search.nodes, fault.detail)
        for least in partitioner.blame(failure, "verify faults", search.test, may_rewrite=False):
            search.save(least.nodes)
    changes = _changes(search.nodes, before, partitioner.constraints)
    if options.strict:
        raise WrongAnswer(f"{problem}. strict=True forbids mending it, which would {changes}.")
    program.install(program.compiler.finish(partitioner, mended=True))
    log.warning("%s. To mend it, trt_ep will %s.", problem, changes)
    program.supply_all(feeds)


class _Search:
    """Tries parts of one engine, each on the reference's own values for its inputs."""

    def __init__(
        self, program: Program, gpu: DeviceResources, partition: Partition, inputs: Mapping[str, Array]
    ) -> None:
        self._program = program
        self._gpu = gpu
        self._options = program.options
        self._partition = partition
        self._inputs = inputs
        self._verdicts = program.executor.partitioning.constraints
        self._target = program.executor.partitioning.target
        self._prepared = program.source.prepared(refined=True).opening(self._verdicts.opened)
        self.nodes = program.source.nodes_of(self._prepared, partition)

    def out_of_range(self) -> dict[Any, str]:
        """The nodes in fp16 that read or give values which it cannot hold, each with the reason."""
        if not self._options.engine.precision:
            return {}
        converted, found = self._lowered(self.nodes).converted, {}
        magnitudes = self._reference(self.nodes, self._partition.boundary[1]).magnitudes(self._inputs)
        for node in (node for node in self.nodes if node in converted):
            sizes = [magnitudes.get(self._prepared.name_of(v), 0) for v in (*self._prepared.reads[node], *node.outputs)]
            if any(size > _LARGEST or 0 < size < _HALF.smallest_normal for size in sizes):
                found[node] = "verify saw values outside fp16's range"
        return found

    def test(self, part: Parsed) -> None:
        """Raises BuildError if the part, built and run alone, is off."""
        feeds, reference = self._feeds_and_reference(part.lowered.nodes)
        try:
            results = self._run(part, feeds)
        except BuildError:  # A part that does not build alone says nothing about answers.
            return
        finding = judge(reference, feeds, results, reference.run(feeds), self._options)
        if finding.status == "off":
            raise BuildError(finding.detail)

    def save(self, nodes: Nodes) -> None:
        """Writes a part that is off, with its inputs and right outputs, if the command line asked for that."""
        if folder := self._options.repro_folder:
            (feeds, reference), lowered = self._feeds_and_reference(nodes), self._lowered(nodes)
            names = map(self._prepared.name_of, self._prepared.boundary(nodes)[1])
            target = next(path for n in range(1, 10**6) if not (path := Path(folder, f"failure_{n}")).exists())
            dump_with_data(lowered.subgraph(), feeds, dict(zip(names, reference.run(feeds), strict=True)), target)
            log.warning("The smallest model that is off, with its inputs and right outputs, is in %s", target)

    def _lowered(self, nodes: Nodes) -> Lowered:
        return Lowered(self._prepared, nodes, self._verdicts, bool(self._options.engine.precision), self._target)

    def _reference(self, nodes: Nodes, outputs: Any, inputs: Any = None) -> Reference:
        model = self._prepared.cut_out(nodes, self._partition.inputs if inputs is None else inputs, outputs)
        return Reference(model, self._options.session_options)

    def _feeds_and_reference(self, nodes: Nodes) -> tuple[dict[str, Array], Reference]:
        inputs, outputs = (list(map(self._prepared.spec, side)) for side in self._prepared.boundary(nodes))
        known = dict(self._inputs)
        if inner := [spec.name for spec in inputs if spec.name not in known]:
            before = self._prepared.between(self._inputs, inner, self._partition.guard)
            known |= zip(inner, self._reference(before, inner).run(self._inputs), strict=True)
        return {spec.name: known[spec.name] for spec in inputs}, self._reference(
            nodes, [s.name for s in outputs], inputs
        )

    def _run(self, part: Parsed, feeds: dict[str, Array]) -> list[Array]:
        assert self._program.compiler
        nodes, subgraph = part.lowered.nodes, part.lowered.subgraph()
        inputs, outputs = (tuple(map(self._prepared.spec, side)) for side in self._prepared.boundary(nodes))
        profile = exactly(part.network.sizes_of(list(feeds.values())))
        plan, record = self._program.compiler.trial(subgraph, profile)
        partition = Partition("tensorrt", len(nodes), inputs, outputs, {}, 0.0, {}, network=part.network)
        step, values, run = EngineRunner(partition, self._gpu, self._options, _NoStandby()), dict(feeds), Run()
        run.usages = []
        with self._gpu.cuda.current():
            try:
                origin = EngineOrigin(part.network, record.profiles, record, lambda: subgraph, (), record.memory)
                step.manager.publish(Engine(self._gpu, plan, origin, self._options, b"", lambda kernels: None))
                step.run(values, Task((HOST,) * len(outputs)), run)
            finally:
                step.manager.publish(None)
                self._gpu.managers.remove(step.manager)
        return [values[spec.name] for spec in outputs]


class _NoStandby:
    """The owner of a trial engine."""

    def on_miss(self, shapes: object, run: Run) -> NoReturn:
        raise BuildError("the trial engine does not take its own shapes")

    def on_refusal(self, error: BaseException) -> NoReturn:
        raise BuildError(str(error))


def _changes(nodes: Nodes, before: Constraints, after: Constraints) -> str:
    def named(old: Mapping[str, str], new: Mapping[str, str]) -> str:
        return some((label(node) for node in nodes if node.name in new and node.name not in old), 8)

    kept, moved = named(before.in_fp32, after.in_fp32), named(before.rejected, after.rejected)
    cuts = some(second for _, second, _ in after.cuts[len(before.cuts) :])
    phrases = [
        kept and f"keep {kept} in fp32",
        moved and f"move {moved} to the fallback",
        cuts and f"split it at {cuts}",
    ]
    if not any(phrases):
        raise TrtEpError("An engine disagrees with ONNX Runtime, and no change to it was found")
    return " and ".join(filter(None, phrases))

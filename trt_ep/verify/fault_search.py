"""Tries parts of an engine that gave a wrong answer, each on the reference's own values for its inputs."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trt_ep.compiler.bisection import Failure
from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.partitioner import Parsed, Partitioner
from trt_ep.compiler.source import Source
from trt_ep.errors import BuildError
from trt_ep.gpu.device import PlanInfo
from trt_ep.graph.io.dump import dump_with_data
from trt_ep.graph.nodes import label
from trt_ep.graph.partition.lowered import Lowered
from trt_ep.graph.partition.prepared import Nodes
from trt_ep.graph.passes.widen import can_widen
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.engine_runner import run_once
from trt_ep.runtime.resources import SessionResources
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Constraints, Partition, Partitioning, TensorSpec
from trt_ep.spec.profiles import exactly
from trt_ep.spec.records import VerificationResult
from trt_ep.spec.wording import some
from trt_ep.verify.measure import compare
from trt_ep.verify.reference import Reference

log = logging.getLogger("trt_ep")

_FP16 = np.finfo(np.float16)
_LARGEST_IN_FP16 = 0.9 * float(_FP16.max)  # Rounding on the way may add the rest.


class FaultSearch:
    """The search for the nodes at fault in one partition, on the inputs that showed the fault."""

    def __init__(
        self,
        source: Source,
        compiler: Compiler,
        gpu: SessionResources,
        options: Options,
        partitioning: Partitioning,
        partition: Partition,
        inputs: Mapping[str, Array],
    ) -> None:
        self._compiler = compiler
        self._gpu = gpu
        self._options = options
        self._partitioning = partitioning
        self._partition = partition
        self._inputs = inputs
        self._prepared = source.prepared(refined_under=partitioning.constraints)
        self._nodes = source.nodes_of(self._prepared, partition)

    def suspects(self) -> str:
        """Returns a sentence on where the fault lies, as far as that can be told without a build."""
        if out_of_range := self._out_of_range():
            return f"These leave fp16's range: {some(map(label, out_of_range), 8)}"
        return f"The fault is among: {some(map(label, self._nodes), 8)}"

    def constrain(self, partitioner: Partitioner, mismatch: VerificationResult) -> None:
        """Adds to the partitioner's constraints what avoids the fault. An overflow needs no search."""
        out_of_range = self._out_of_range()
        for node in out_of_range:
            partitioner.constraints.in_fp32[node.name or ""] = "verify saw values outside fp16's range"
        if not out_of_range:
            failure = Failure(self._nodes, mismatch.detail)
            for least in partitioner.blame(failure, "verify faults", self._test, may_rewrite=False):
                self._save(least.nodes)

    def describe_changes(self, after: Constraints) -> str:
        """Returns what the new constraints change, as the end of a sentence, or nothing if they change nothing."""
        before = self._partitioning.constraints

        def added(old: Mapping[str, str], new: Mapping[str, str]) -> str:
            return some((label(node) for node in self._nodes if node.name in new and node.name not in old), 8)

        changes = []
        if kept := added(before.in_fp32, after.in_fp32):
            changes.append(f"keep {kept} in fp32")
        if moved := added(before.rejected, after.rejected):
            changes.append(f"move {moved} to the fallback")
        if cuts := some(second for _, second, _ in after.cuts[len(before.cuts) :]):
            changes.append(f"split it at {cuts}")
        return " and ".join(changes)

    def _out_of_range(self) -> list[ir.Node]:
        """Returns the nodes in fp16 that read or give values which fp16 cannot hold."""
        in_fp32 = self._partitioning.constraints.in_fp32
        in_fp16 = {node for node in self._nodes if can_widen(node) and node.name not in in_fp32}
        if self._options.engine.precision:
            in_fp16 |= self._lower(self._nodes).converted
        if not in_fp16:
            return []
        reference = self._reference(self._nodes, self._partition.inputs, self._partition.boundary[1])
        magnitudes = reference.magnitudes(self._inputs)

        def is_out_of_range(value: ir.Value) -> bool:
            size = magnitudes.get(self._prepared.name_of(value), 0)
            if value.dtype == ir.DataType.FLOAT16:  # Its author has chosen its small values, and masks of -65504.
                return size > float(_FP16.max)
            return bool(size > _LARGEST_IN_FP16 or 0 < size < _FP16.smallest_normal)

        reads = self._prepared.reads
        return [n for n in self._nodes if n in in_fp16 and any(map(is_out_of_range, (*reads[n], *n.outputs)))]

    def _test(self, part: Parsed) -> None:
        """Raises BuildError if the part, built and run alone, gives a wrong answer."""
        feeds, reference = self._feeds_and_reference(part.lowered.nodes)
        try:
            results = self._build_and_run(part, feeds)
        except BuildError:  # A part that does not build alone says nothing about answers.
            return
        result = compare(reference, feeds, results, reference.run(feeds), part.network, self._options)
        if result.status == "wrong":
            raise BuildError(result.detail)

    def _save(self, nodes: Nodes) -> None:
        """Writes a part that is wrong, with its inputs and right outputs, if the command line asked for that."""
        folder = self._options.repro_folder
        if folder is None:
            return
        feeds, reference = self._feeds_and_reference(nodes)
        names = map(self._prepared.name_of, self._prepared.boundary(nodes)[1])
        expected = dict(zip(names, reference.run(feeds), strict=True))
        paths = (Path(folder, f"failure_{number}") for number in itertools.count(1))
        target = next(path for path in paths if not path.exists())
        dump_with_data(self._lower(nodes).subgraph(), feeds, expected, target)
        log.warning("The smallest model that is wrong, with its inputs and right outputs, is in %s", target)

    def _lower(self, nodes: Nodes) -> Lowered:
        partitioning = self._partitioning
        in_fp16 = bool(self._options.engine.precision)
        return Lowered(self._prepared, nodes, partitioning.constraints, in_fp16, partitioning.target)

    def _boundary(self, nodes: Nodes) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
        inputs, outputs = self._prepared.boundary(nodes)
        return tuple(map(self._prepared.spec, inputs)), tuple(map(self._prepared.spec, outputs))

    def _reference(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Reference:
        return Reference(self._prepared.cut_out(nodes, inputs, outputs), self._options.session_options)

    def _feeds_and_reference(self, nodes: Nodes) -> tuple[dict[str, Array], Reference]:
        """Returns what ONNX Runtime gives these nodes as inputs, and the same nodes on ONNX Runtime."""
        inputs, outputs = self._boundary(nodes)
        known = dict(self._inputs)
        inner = [spec.name for spec in inputs if spec.name not in known]
        if inner:
            before = self._prepared.between(self._inputs, inner, self._partition.guard)
            results = self._reference(before, self._partition.inputs, inner).run(self._inputs)
            known.update(zip(inner, results, strict=True))
        feeds = {spec.name: known[spec.name] for spec in inputs}
        return feeds, self._reference(nodes, inputs, [spec.name for spec in outputs])

    def _build_and_run(self, part: Parsed, feeds: dict[str, Array]) -> list[Array]:
        nodes = part.lowered.nodes
        subgraph = part.lowered.subgraph()
        plan, record = self._compiler.trial(subgraph, exactly(part.network.sizes_of(list(feeds.values()))))
        partition = Partition("tensorrt", len(nodes), *self._boundary(nodes), {}, 0.0, {}, network=part.network)
        plan_info = PlanInfo(part.network, record.profiles, record, lambda: subgraph, (), record.memory)
        with self._gpu.cuda.current():
            engine = Engine(self._gpu, plan, plan_info, self._options, b"", lambda kernels: None)
            return run_once(self._gpu, engine, partition, self._options, feeds)

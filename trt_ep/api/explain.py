"""Collects the facts that `explain()` reports from a session's program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from trt_ep.api.explanation import ASSUMED_SIZE, NOT_RUN, Explanation, PartitionReport
from trt_ep.api.session_state import SessionState
from trt_ep.engines.manager import EngineManager
from trt_ep.engines.program import Program
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.shapes.history import seen_profile
from trt_ep.spec import dtypes
from trt_ep.spec.formulas import span_of, variables
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Dim, Partition, ProfileMemory, TensorSpec
from trt_ep.spec.profiles import Span, describe
from trt_ep.spec.wording import counted, some


def explain(state: SessionState) -> Explanation:
    """Returns the session's present partitioning, with the state of each engine."""
    program = _program_to_explain(state)
    executor = program.executor
    pairs = zip(executor.partitioning.partitions, executor.steps, strict=True)
    steps = [(partition, step) for partition, step in pairs if partition.nodes]
    partitions = [partition for partition, _ in steps]
    total_nodes = sum(partition.nodes for partition in partitions)
    total_flops = sum(partition.flops for partition in partitions)

    reports = []
    for partition, step in steps:
        manager = step if isinstance(step, EngineManager) else None
        share = partition.flops / total_flops if total_flops else partition.nodes / total_nodes
        reports.append(_report(program, partition, manager, share))
    on_fallback = [report for report in reports if report.backend == "fallback"]
    if len(on_fallback) == len(reports):
        return Explanation(reports, node_share=0.0, flop_share=0.0)

    runners = [manager.runner for manager in program.managers]
    fallback_steps = [step for step in executor.steps if isinstance(step, FallbackStep)]
    seen = seen_profile(executor.partitioning, [*runners, *fallback_steps])
    return Explanation(
        reports,
        node_share=1 - sum(report.nodes for report in on_fallback) / total_nodes,
        flop_share=max(1 - sum(report.flop_share for report in on_fallback), 0.0),
        crossing_bytes=_crossing_bytes(partitions),
        seen_profiles=[seen] if seen else [],
    )


def _program_to_explain(state: SessionState) -> Program:
    """Returns the first program whose engines have run, or else the plain model's."""
    programs = list(state.programs.values())
    for program in programs:
        if any(manager.runner.profile_manager.runs for manager in program.managers):
            return program
    return programs[0]


def _report(
    program: Program, partition: Partition, manager: EngineManager | None, flop_share: float
) -> PartitionReport:
    options = program.options
    as_declared = program.executor.partitioning.as_declared
    notes = []
    if partition.guard:
        conditions = (f"{name} is {str(value).lower()}" for name, value in partition.guard)
        notes.append(f"runs only if {' and '.join(conditions)}")
    if manager:
        notes += _engine_notes(manager, options)
    elif options.engine.precision:
        notes.append("not in fp16: only engines are converted")

    profiles = []
    memory: Sequence[ProfileMemory] = ()
    if manager and manager.engine:
        profiles = [describe(manager.inputs, profile) for profile in manager.engine.profiles]
        memory = manager.engine.memory
    return PartitionReport(
        backend=partition.backend,
        op_types=dict(partition.op_types),
        reason="; ".join(partition.reasons) or None,
        nodes_by_reason={reason: list(nodes) for reason, nodes in partition.reasons.items()},
        nodes=partition.nodes,
        flop_share=flop_share,
        inputs={tensor.name: _type_and_shape(as_declared(tensor)) for tensor in partition.inputs},
        outputs={tensor.name: _type_and_shape(as_declared(tensor)) for tensor in partition.outputs},
        profiles=profiles,
        notes=notes,
        verification=_verification(manager, options) if manager and options.verify else None,
        scratch_bytes=[each.scratch_bytes for each in memory],
        allocates_at_run_time=[each.allocates_at_run_time for each in memory],
    )


def _engine_notes(manager: EngineManager, options: Options) -> list[str]:
    engine = manager.runner.profile_manager.engine
    partition = manager.partition
    notes = [f"{some(nodes)}: {note}" for note, nodes in partition.notes.items()]
    if not manager.engine:
        notes.append("not built yet: a run will show its shapes, and it is split if it then fails to build")
    elif engine and options.cuda_graph:
        if engine.graph_problem:
            notes.append(f"no CUDA graph: {engine.graph_problem}")
        elif partition.op_types.keys() & {"If", "Loop", "Scan"}:
            notes.append("no CUDA graph: it has loops or branches")
        else:
            notes.append("CUDA graphs are on")
    if engine and options.engine.precision:
        notes.append(f"not in fp16: {partition.not_in_fp16}" if partition.not_in_fp16 else "in fp16")
    if manager.fallback_reason:
        runs = counted(manager.fallback_runs, "run")
        notes.append(f"the fallback has answered {runs} in its place: {manager.fallback_reason}")
    return notes


def _verification(manager: EngineManager, options: Options) -> str:
    if not options.has_source:
        return "not verified: a compiled file has no nodes to compare it with"
    result = manager.verification
    if not result:
        return NOT_RUN
    if result.status == "passed":
        return f"verified: its error is {result.error:.2g}, within {result.tolerance:.2g}"
    if result.status == "wrong":
        return f"wrong: {result.detail}"
    return f"not verified: {result.detail}"


def _crossing_bytes(partitions: Sequence[Partition]) -> int:
    """Estimates the bytes that pass between engines and fallback steps in one run."""
    made_on = {tensor.name: partition.backend for partition in partitions for tensor in partition.outputs}
    crossing = {}
    for partition in partitions:
        for tensor in partition.inputs:
            if tensor.name in made_on and made_on[tensor.name] != partition.backend:
                crossing[tensor.name] = _estimated_bytes(tensor)
    return sum(crossing.values())


def _estimated_bytes(tensor: TensorSpec) -> int:
    assumed: dict[str, Span] = defaultdict(lambda: Span(ASSUMED_SIZE, ASSUMED_SIZE, ASSUMED_SIZE))
    sizes = []
    for size in tensor.shape or ():
        span = span_of(str(size), assumed)
        sizes.append(max(span.opt, 0) if span else ASSUMED_SIZE)
    return dtypes.BY_NAME[tensor.type].dtype.itemsize * math.prod(sizes)


def _type_and_shape(tensor: TensorSpec) -> str:
    """Returns a text such as `float[N,8]`."""
    element = tensor.type
    if element.startswith("tensor("):
        element = element.removeprefix("tensor(").removesuffix(")")
    if tensor.shape is None:
        return element
    return f"{element}[{','.join(map(_size_text, tensor.shape))}]"


def _size_text(size: Dim) -> str:
    """Returns "?" for a size that only a run can tell, and shortens a long formula to a text such as `f(N,M)`."""
    text = str(size)
    if size is None or "UpTo" in text:
        return "?"
    if "(" in text:
        return f"f({','.join(variables(text))})"
    return text

"""Collects the facts that `explain()` reports from a session's program."""

from __future__ import annotations

import dataclasses
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from trt_ep.api.explanation import Explanation
from trt_ep.api.session_state import SessionState
from trt_ep.engines.manager import EngineManager
from trt_ep.engines.program import Program
from trt_ep.explaining.advice import advice_for_stand_in
from trt_ep.explaining.causes import cause_reports
from trt_ep.explaining.records import NOT_RUN, CauseReport, PartitionReport
from trt_ep.explaining.tensors import crossings, free_axes, has_unknown_size, type_and_shape
from trt_ep.runtime.engine_runner import EngineRunner
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.io_layout import usual_shapes
from trt_ep.shapes.history import seen_profile
from trt_ep.spec.findings import Cause, flops_at
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import Shape, describe
from trt_ep.spec.wording import counted, some

_Counted = TypeVar("_Counted", Partition, Cause)


def explain(state: SessionState) -> Explanation:
    """Returns the session's present partitioning, with the state of each engine and what has run where."""
    program = max(state.programs.values(), key=_how_busy)
    executor = program.executor
    every_step = [step for step in executor.steps if isinstance(step, EngineManager | FallbackStep)]
    observers = [step.runner if isinstance(step, EngineManager) else step for step in every_step]
    usual = _usual_shapes(observers)
    partitioning = _at_shapes(executor.partitioning, usual)
    pairs = zip(partitioning.partitions, every_step, strict=True)
    steps = [(each, step) for each, step in pairs if each.nodes]
    partitions = [partition for partition, _ in steps]
    crossing = crossings(partitions, usual)
    moved = Counter[int]()
    for tensor in crossing.values():
        moved[tensor.reader] += tensor.bytes

    total_nodes = sum(partition.nodes for partition in partitions)
    total_flops = sum(partition.flops for partition in partitions)
    reports = []
    stand_ins = []
    for position, (partition, step) in enumerate(steps):
        share = partition.flops / total_flops if total_flops else partition.nodes / total_nodes
        report = _step_report(partitioning, partition, step, program.options, share, moved[position])
        reports.append(report)
        if isinstance(step, EngineManager) and step.fallback_reason and report.fallback_runs:
            stand_ins.append(_stand_in(position + 1, report, step.fallback_reason))
    stand_ins.sort(key=attrgetter("flop_share"), reverse=True)
    causes = _advised_for(program.options, cause_reports(partitioning, crossing))

    has_engine = any(partition.backend == "tensorrt" for partition in partitions)
    seen = seen_profile(partitioning, observers) if has_engine else {}
    # Nothing is known of the arithmetic inside a plan that another provider compiled.
    is_uncounted = any(cause.uncounted for cause in causes) or any("EPContext" in each.op_types for each in partitions)
    return Explanation(
        reports,
        node_share=_share_on_tensorrt(partitions, reports, [report.nodes for report in reports]),
        flop_share=_share_on_tensorrt(partitions, reports, [report.flop_share for report in reports]),
        crossing_bytes=moved.total(),
        seen_profiles=[seen] if seen else [],
        causes=list(heapq.merge(stand_ins, causes, key=attrgetter("flop_share"), reverse=True)),
        is_flop_share_a_guess=has_engine and bool(causes) and is_uncounted,
        are_bytes_assumed=any(tensor.is_assumed for tensor in crossing.values()),
        model_name=state.file.label,
        emulated=state.gpu is not None and not state.gpu.cuda.device.is_hardware,
    )


def _how_busy(program: Program) -> tuple[int, bool]:
    """Ranks the variants of a model by their runs, so that the report is about the one that does the work."""
    runs = [_runs_of(step) for step in list(program.steps)]
    return max(map(sum, runs), default=0), any(on_engine for on_engine, _ in runs)


def _runs_of(step: EngineManager | FallbackStep) -> tuple[int, int]:
    """Returns how many of a step's runs its engine has answered, and how many the fallback."""
    if isinstance(step, FallbackStep):
        return 0, step.runs
    is_wrong = step.verification is not None and step.verification.status == "wrong"  # Its outputs were thrown away.
    return 0 if is_wrong else step.engine_runs - step.discarded_runs, step.fallback_runs


def _share_on_tensorrt(
    partitions: Sequence[Partition], reports: Sequence[PartitionReport], amounts: Sequence[float]
) -> float:
    """Returns how much of the steps' amounts TensorRT has computed, or before any run is to compute.

    An engine counts for the part of its runs that it has answered, and a branch for how often it has been taken.
    """
    runs = [report.engine_runs + report.fallback_runs for report in reports]
    branches_have_run = any(count for partition, count in zip(partitions, runs, strict=True) if partition.guard)
    most_runs = max(runs, default=0)
    on_tensorrt = 0.0
    total = 0.0
    for partition, report, count, amount in zip(partitions, reports, runs, amounts, strict=True):
        if partition.guard and branches_have_run:
            amount *= count / most_runs
        total += amount
        if partition.backend == "tensorrt":
            on_tensorrt += amount * (report.engine_runs / count if count else 1)
    if not total:  # What has run only rearranges tensors.
        return float(any(report.engine_runs for report in reports) and not any(each.fallback_runs for each in reports))
    return on_tensorrt / total


def _usual_shapes(observers: Sequence[EngineRunner | FallbackStep]) -> dict[str, Shape]:
    """Returns the shape that each input of a step has had in its usual run."""
    shapes = {}
    for step in observers:
        for (name, port), shape in zip(step.observed, usual_shapes(step.history()) or (), strict=False):
            if not port.is_shape_tensor:
                shapes[name] = shape
    return shapes


def _at_shapes(partitioning: Partitioning, shapes: Mapping[str, Shape]) -> Partitioning:
    """Returns the partitioning with the arithmetic that it has for inputs of these shapes."""
    axes = partitioning.symbols.items()
    sizes = {symbol: shapes[name][axis] for symbol, (name, axis) in axes if axis < len(shapes.get(name, ()))}

    def scaled(each: _Counted) -> _Counted:
        return dataclasses.replace(each, flops=flops_at(each.flop_terms, sizes)) if each.flop_terms else each

    partitions = tuple(scaled(partition) for partition in partitioning.partitions)
    return dataclasses.replace(
        partitioning, partitions=partitions, causes=tuple(scaled(cause) for cause in partitioning.causes)
    )


def _stand_in(number: int, report: PartitionReport, reason: str) -> CauseReport:
    """Returns, as a cause, that the fallback has answered in an engine's place."""
    runs = report.engine_runs + report.fallback_runs
    return CauseReport(
        nodes=[],
        steps=[number],
        reason=f"the fallback has answered {report.fallback_runs} of its {counted(runs, 'run')}: {reason}",
        advice=advice_for_stand_in(reason),
        flop_share=report.flop_share * report.fallback_runs / runs,
    )


def _advised_for(options: Options, causes: list[CauseReport]) -> list[CauseReport]:
    """Mends the advice for a session in which no change to the model or to its options could help."""
    if options.without_tensorrt and "providers" not in options.without_tensorrt:
        return [dataclasses.replace(cause, advice="run trt-ep doctor, which says what is missing") for cause in causes]
    if not options.has_source:
        again = ", and compile the source model again"
        is_settled = ("nothing", "compile")
        return [
            each if each.advice.startswith(is_settled) else dataclasses.replace(each, advice=each.advice + again)
            for each in causes
        ]
    return causes


def _step_report(
    partitioning: Partitioning,
    partition: Partition,
    step: EngineManager | FallbackStep,
    options: Options,
    flop_share: float,
    moved_bytes: int,
) -> PartitionReport:
    manager = step if isinstance(step, EngineManager) else None
    condition = " and ".join(f"{name} is {str(value).lower()}" for name, value in partition.guard)
    notes = [f"runs only if {condition}"] if condition else []
    if manager:
        notes += _engine_notes(manager, options)
    elif options.engine.precision:
        notes.append("not in fp16: only engines are converted")

    engine = manager.engine if manager else None
    profiles = engine.profiles if engine else ()
    memory = engine.memory if engine else ()
    engine_runs, fallback_runs = _runs_of(step)
    return PartitionReport(
        backend=partition.backend,
        op_types=dict(partition.op_types),
        reason="; ".join(partition.reasons) or None,
        nodes_by_reason={reason: list(nodes) for reason, nodes in partition.reasons.items()},
        nodes=partition.nodes,
        flop_share=flop_share,
        inputs={tensor.name: type_and_shape(partitioning.as_declared(tensor)) for tensor in partition.inputs},
        outputs={tensor.name: type_and_shape(partitioning.as_declared(tensor)) for tensor in partition.outputs},
        profiles=[describe(step.inputs, profile) for profile in profiles],
        notes=notes,
        verification=_verification(manager, options) if manager and options.verify else None,
        scratch_bytes=[each.scratch_bytes for each in memory],
        allocates_at_run_time=[each.allocates_at_run_time for each in memory],
        is_flop_share_a_guess=flop_share < 1 and any(map(has_unknown_size, partition.inputs)),
        condition=condition,
        engine_runs=engine_runs,
        fallback_runs=fallback_runs,
        moved_bytes=moved_bytes,
        modules=partition.modules,
        axes=free_axes(partitioning, partition, profiles, manager.runner.history()) if manager else [],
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

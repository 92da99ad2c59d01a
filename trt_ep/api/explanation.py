"""What runs where, and why."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_ep.engines.manager import EngineManager
from trt_ep.engines.program import Program
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.shapes.history import seen_profile
from trt_ep.spec import dtypes
from trt_ep.spec.formulas import span_of, variables
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Dim, TensorSpec
from trt_ep.spec.profiles import Span, describe
from trt_ep.spec.terminal import printable
from trt_ep.spec.wording import NOT_FUSED, counted, some
from trt_ep.store.cache.settings import format_size

_FREE_DIMENSION = 64
_MAX_NAMES = 4
_MAX_REASONS = 8
_MAX_STEPS = 6
_WIDTH = 100
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


@dataclass(frozen=True)
class Partition:
    """One step, as `explain()` shows it."""

    backend: str  # "tensorrt" or "fallback".
    op_types: Mapping[str, int]
    reason: str | None  # Why its nodes are on the fallback, or why an engine is split from the one before.
    nodes_by_reason: Mapping[str, list[str]]
    nodes: int
    flop_share: float
    inputs: Mapping[str, str]  # Type and shape by name.
    outputs: Mapping[str, str]
    profiles: list[str]  # Empty until the engine is built.
    notes: list[str]
    verification: str | None = None  # With `verify`, what the check of an engine found.
    # For each profile, by the builder's report. The scratch memory is that of the profile's largest shapes.
    scratch_bytes: list[int] = field(default_factory=list)
    allocates_at_run_time: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """What `explain()` returns. Printed, it gives a summary, and then the steps that matter most."""

    partitions: list[Partition]  # In run order.
    node_share: float  # On TensorRT, from 0 to 1.
    flop_share: float
    crossing_bytes: int = 0  # Between engines and fallback steps in one run, with free dimensions taken as 64.
    seen_profiles: list[dict[str, Any]] = field(default_factory=list)  # The shapes of the runs so far, for `profiles`.

    def __str__(self) -> str:
        lines = [headline(self)]
        if len(self.partitions) > 1:
            lines.append(
                f"{len(self.partitions)} steps. About {format_size(self.crossing_bytes)} cross between TensorRT and "
                f"the fallback in each run, if every free dimension is {_FREE_DIMENSION}."
            )
        lines += self._reasons()
        if checked := checks(self):
            lines += [
                "",
                "Checked against ONNX Runtime:",
                *(line for each in checked for line in _wrapped("   ", each)),
            ]
        by_weight = sorted(range(len(self.partitions)), key=lambda at: -self.partitions[at].flop_share)
        for at in sorted(by_weight[:_MAX_STEPS]):
            lines += ["", f"{at + 1}. {_title(self.partitions[at])}", *_details(self.partitions[at])]
        if hidden := by_weight[_MAX_STEPS:]:
            lines += ["", f"{counted(len(hidden), 'smaller step')} not shown: --json and `partitions` have them all."]
        if self.seen_profiles:
            lines += ["", "The shapes so far, as ranges to build for, which are faster on a GPU than wide ones:"]
            lines.append(f"profiles={self.seen_profiles!r}")
        return "\n".join(map(printable, lines))

    def _reasons(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for part in (part for part in self.partitions if part.backend == "fallback"):
            for why, nodes in part.nodes_by_reason.items():
                by_reason.setdefault(why, []).extend(nodes)
        ranked, lines = sorted(by_reason.items(), key=lambda pair: -len(pair[1])), ["", "On the fallback:"]
        for why, nodes in ranked[:_MAX_REASONS]:
            kinds = Counter(node.rpartition("(")[2][:-1] for node in nodes).most_common()
            lines += _wrapped("   ", f"{some(f'{count} {op}' for op, count in kinds)}: {why}")
        if rest := ranked[_MAX_REASONS:]:
            lines.append(
                f"   {counted(sum(len(nodes) for _, nodes in rest), 'node')}, for {counted(len(rest), 'other reason')}"
            )
        return lines if ranked else []

    def to_json(self) -> str:
        """Every field and every step, as JSON text."""
        return json.dumps(dataclasses.asdict(self), indent=2)

    def to_dot(self) -> str:
        """A Graphviz picture. Each edge is labelled with the tensors that it carries."""
        lines = ['digraph partitioning {\n  node [shape=box, style="rounded,filled", fontname=Helvetica];']
        lines.append("  edge [fontname=Helvetica, fontsize=10];")
        source: dict[str, str] = {}
        edges: dict[tuple[str, str], list[str]] = {}
        for number, part in enumerate(self.partitions, 1):
            text = [f"{number}. {_title(part)}", some(part.op_types), *textwrap.wrap(part.reason or "", 60)[:4]]
            colour = "#c7e9a8" if part.backend == "tensorrt" else "#fdd9a0"
            lines.append(f'  step{number} [label={_label(text)}, fillcolor="{colour}"];')
            for name, kind in part.inputs.items():
                edges.setdefault((source.get(name, "inputs"), f"step{number}"), []).append(f"{name} {kind}")
            source |= dict.fromkeys(part.outputs, f"step{number}")
        read = {name for part in self.partitions for name in part.inputs}
        for part in self.partitions:
            for name in part.outputs.keys() - read:
                edges.setdefault((source[name], "outputs"), []).append(f"{name} {part.outputs[name]}")
        lines.append("  inputs [shape=oval, fillcolor=white];\n  outputs [shape=oval, fillcolor=white];")
        for (start, end), tensors in edges.items():
            more = [f"and {len(tensors) - _MAX_NAMES} more"] * (len(tensors) > _MAX_NAMES)
            lines.append(f"  {start} -> {end} [label={_label(sorted(tensors)[:_MAX_NAMES] + more)}];")
        return "\n".join([*lines, "}"])


def headline(explanation: Explanation) -> str:
    """How many steps there are of each kind, and TensorRT's share."""
    engines = sum(part.backend == "tensorrt" for part in explanation.partitions)
    return (
        f"{counted(engines, 'TensorRT engine')}, {counted(len(explanation.partitions) - engines, 'fallback step')}. "
        f"On TensorRT: {_percent(explanation.node_share)} of nodes, {_percent(explanation.flop_share)} of arithmetic."
    )


def checks(explanation: Explanation) -> list[str]:
    """With `verify`: a line for each engine's error, and for each change that mended one."""
    lines: list[str] = []
    for number, part in enumerate(explanation.partitions, 1):
        reasons = (f"{some(nodes)}: {why}" for why, nodes in part.nodes_by_reason.items())
        changes = [line for line in (*part.notes, *reasons) if re.search(r": verify (saw|faults)", line)]
        lines += (f"Step {number}: {line}" for line in (part.verification, *changes) if line)
    return lines


def plan_reports(explanation: Explanation) -> list[str]:
    """A line for the memory of each engine's profiles, and one for each attention that is not fused."""
    lines: list[str] = []
    for number, part in enumerate(explanation.partitions, 1):
        unfused = (note for note in part.notes if NOT_FUSED in note)
        lines += (f"Step {number}: {line}" for line in (*_memory(part), *unfused))
    return lines


def explain(program: Program) -> Explanation:
    """The program's present partitioning, with the state of each engine."""
    executor, options = program.executor, program.options
    steps = [pair for pair in zip(executor.partitioning.partitions, executor.steps, strict=True) if pair[0].nodes]
    nodes, flops = sum(spec.nodes for spec, _ in steps), sum(spec.flops for spec, _ in steps)
    partitions, declared = [], executor.partitioning.as_declared
    for spec, step in steps:
        profiles, notes, memory = [], [], []
        manager = step if isinstance(step, EngineManager) else None
        if manager:
            notes = _engine_notes(manager, options)
            if manager.engine:
                profiles = [describe(manager.inputs, profile) for profile in manager.engine.profiles]
                memory = list(manager.engine.memory)
        elif options.engine.precision:
            notes = ["not in fp16: only engines are converted"]
        if spec.guard:
            notes.insert(
                0, "runs only if " + " and ".join(f"{name} is {str(value).lower()}" for name, value in spec.guard)
            )
        partitions.append(
            Partition(
                spec.backend,
                dict(spec.op_types),
                "; ".join(spec.reasons) or None,
                {why: list(names) for why, names in spec.reasons.items()},
                spec.nodes,
                spec.flops / flops if flops else spec.nodes / nodes,
                {tensor.name: _kind(declared(tensor)) for tensor in spec.inputs},
                {tensor.name: _kind(declared(tensor)) for tensor in spec.outputs},
                profiles,
                notes,
                _verification(manager) if manager and options.verify else None,
                [each.scratch_bytes for each in memory],
                [each.allocates_at_run_time for each in memory],
            )
        )
    left = [part for part in partitions if part.backend == "fallback"]
    if len(left) == len(partitions):
        return Explanation(partitions, 0.0, 0.0)
    shares = 1 - sum(part.nodes for part in left) / nodes, max(1 - sum(part.flop_share for part in left), 0.0)
    made_on = {tensor.name: spec.backend for spec, _ in steps for tensor in spec.outputs}
    crossing = {
        t.name: t for spec, _ in steps for t in spec.inputs if made_on.get(t.name, spec.backend) != spec.backend
    }
    seen = seen_profile(
        executor.partitioning,
        [
            *(each.runner for each in program.managers),
            *(each for each in executor.steps if isinstance(each, FallbackStep)),
        ],
    )
    return Explanation(partitions, *shares, sum(map(_bytes, crossing.values())), [seen] if seen else [])


def _bytes(tensor: TensorSpec) -> int:
    free = defaultdict[str, Span](lambda: Span(*(_FREE_DIMENSION,) * 3))
    spans = (span_of(str(size), free) for size in tensor.shape or ())
    return dtypes.BY_NAME[tensor.type].dtype.itemsize * math.prod(
        max(s.opt, 0) if s else _FREE_DIMENSION for s in spans
    )


def _details(part: Partition) -> list[str]:
    rows = [
        ("ops", some((f"{op} {count}" for op, count in part.op_types.items()), 2 * _MAX_NAMES)),
        ("in", some(f"{name} {kind}".rstrip() for name, kind in part.inputs.items())),
        ("out", some(f"{name} {kind}".rstrip() for name, kind in part.outputs.items())),
        *(("ranges", some(re.split(r"(?<=\]), ", profile))) for profile in part.profiles),
        *(("memory", line) for line in _memory(part)),
        *(("why", f"{some(nodes)}: {why}") for why, nodes in list(part.nodes_by_reason.items())[:_MAX_NAMES]),
        *(("note", note) for note in part.notes),
    ]
    return [line for label, text in rows for line in _wrapped(f"   {label:<7}", text)]


def _memory(part: Partition) -> list[str]:
    lines = []
    for scratch, allocates in zip(part.scratch_bytes, part.allocates_at_run_time, strict=True):
        how = "and more is allocated inside every run; narrower ranges avoid that" if allocates else "all static"
        lines.append(f"{format_size(scratch)} of scratch at the largest shapes, {how}")
    return lines


def _wrapped(start: str, text: str) -> list[str]:
    indent = " " * max(len(start), 5)
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False
    )


def _verification(manager: EngineManager) -> str:
    if not (finding := manager.verification):
        return "not verified: it has not run yet"
    if finding.status == "passed":
        return f"verified: its error is {finding.error:.2g}, within {finding.tolerance:.2g}"
    return f"{'wrong' if finding.status == 'off' else 'not verified'}: {finding.detail}"


def _engine_notes(manager: EngineManager, options: Options) -> list[str]:
    engine, partition = manager.runner.profile_manager.engine, manager.partition
    notes = [f"{some(nodes)}: {note}" for note, nodes in partition.notes.items()]
    if not manager.engine:
        notes.append("not built yet: a run will show its shapes, and it is split if it then fails to build")
    elif engine and options.cuda_graph:
        branches = not partition.op_types.keys().isdisjoint(("If", "Loop", "Scan"))
        problem = engine.graph_problem or ("it has loops or branches" if branches else None)
        notes.append(f"no CUDA graph: {problem}" if problem else "CUDA graphs are on")
    if engine and options.engine.precision:
        notes.append(f"not in fp16: {partition.not_in_fp16}" if partition.not_in_fp16 else "in fp16")
    if manager.fallback_reason:
        notes.append(
            f"the fallback has answered {counted(manager.fallback_runs, 'run')} in its place: {manager.fallback_reason}"
        )
    return notes


def _title(part: Partition) -> str:
    backend = "TensorRT" if part.backend == "tensorrt" else "Fallback"
    return f"{backend}: {counted(part.nodes, 'node')}, {_percent(part.flop_share)} of arithmetic"


def _kind(tensor: TensorSpec) -> str:
    element = tensor.type[len("tensor(") : -1] if tensor.type.startswith("tensor(") else tensor.type
    sizes = map(_size, tensor.shape or ())
    return element if tensor.shape is None else f"{element}[{','.join(sizes)}]"


def _size(size: Dim) -> str:
    text = "?" if size is None else str(size)
    return "?" if "UpTo" in text else f"f({','.join(variables(text))})" if "(" in text else text


def _percent(share: float) -> str:
    """Never rounds a part up to the whole."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def _label(lines: Iterable[str]) -> str:
    return '"' + "\\n".join(printable(line).translate(_DOT_ESCAPES) for line in lines) + '"'

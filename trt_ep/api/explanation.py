"""What runs where, and why."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trt_ep.engines.owner import EngineOwner
from trt_ep.engines.program import Program
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Dim, TensorSpec
from trt_ep.spec.profiles import describe
from trt_ep.spec.wording import counted

_MOST_NAMES = 4
_WIDTH = 100


@dataclass(frozen=True)
class Partition:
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


@dataclass(frozen=True)
class Explanation:
    partitions: list[Partition]  # In run order.
    node_share: float  # On TensorRT, from 0 to 1.
    flop_share: float

    def __str__(self) -> str:
        engines = sum(part.backend == "tensorrt" for part in self.partitions)
        lines = [
            f"{counted(engines, 'TensorRT engine')}, {counted(len(self.partitions) - engines, 'fallback step')}. "
            f"On TensorRT: {_percent(self.node_share)} of nodes, {_percent(self.flop_share)} of arithmetic."
        ]
        for number, part in enumerate(self.partitions, 1):
            lines += ["", f"{number}. {_title(part)}"]
            rows = [
                ("ops", _some((f"{op} {count}" for op, count in part.op_types.items()), 2 * _MOST_NAMES)),
                ("in", _some(f"{name} {kind}" for name, kind in part.inputs.items())),
                ("out", _some(f"{name} {kind}" for name, kind in part.outputs.items())),
                *(("ranges", profile) for profile in part.profiles),
                *(("why", f"{_some(nodes)}: {why}") for why, nodes in part.nodes_by_reason.items()),
                *(("note", note) for note in part.notes),
            ]
            for label, text in rows:
                lines += textwrap.wrap(
                    text, _WIDTH, initial_indent=f"   {label:<7}", subsequent_indent=" " * 10, break_long_words=False
                )
        return "\n".join(lines)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def to_dot(self) -> str:
        """A Graphviz picture. Each edge is labelled with the tensors that it carries."""
        lines = ['digraph partitioning {\n  node [shape=box, style="rounded,filled", fontname=Helvetica];']
        lines.append("  edge [fontname=Helvetica, fontsize=10];")
        source: dict[str, str] = {}
        edges: dict[tuple[str, str], list[str]] = {}
        for number, part in enumerate(self.partitions, 1):
            text = [f"{number}. {_title(part)}", _some(part.op_types), *textwrap.wrap(part.reason or "", 60)[:4]]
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
            more = [f"and {len(tensors) - _MOST_NAMES} more"] * (len(tensors) > _MOST_NAMES)
            lines.append(f"  {start} -> {end} [label={_label(sorted(tensors)[:_MOST_NAMES] + more)}];")
        return "\n".join([*lines, "}"])


def explain(program: Program) -> Explanation:
    """The program's present partitioning, with the state of each engine."""
    executor, options = program.executor, program.options
    owners = {owner.step: owner for owner in program.owners}
    steps = [pair for pair in zip(executor.partitioning.partitions, executor.steps, strict=True) if pair[0].nodes]
    nodes, flops = sum(spec.nodes for spec, _ in steps), sum(spec.flops for spec, _ in steps)
    partitions = []
    for spec, step in steps:
        profiles, notes = [], []
        if owner := owners.get(step):  # type: ignore[arg-type]
            profiles = [describe(step.inputs, profile) for profile in owner.profiles]
            notes = _engine_notes(owner, options)
        elif options.engine.precision:
            notes = ["not in fp16: only engines are converted"]
        partitions.append(
            Partition(
                spec.backend,
                dict(spec.op_types),
                "; ".join(spec.reasons) or None,
                {why: list(names) for why, names in spec.reasons.items()},
                spec.nodes,
                spec.flops / flops if flops else spec.nodes / nodes,
                {tensor.name: _kind(tensor) for tensor in spec.inputs},
                {tensor.name: _kind(tensor) for tensor in spec.outputs},
                profiles,
                notes,
            )
        )
    left = [part for part in partitions if part.backend == "fallback"]
    if len(left) == len(partitions):
        return Explanation(partitions, 0.0, 0.0)
    return Explanation(
        partitions, 1 - sum(p.nodes for p in left) / nodes, max(1 - sum(p.flop_share for p in left), 0.0)
    )


def _engine_notes(owner: EngineOwner, options: Options) -> list[str]:
    engine, partition = owner.step.manager.engine, owner.partition
    notes = [f"{_some(nodes)}: {note}" for note, nodes in partition.notes.items()]
    if not owner.profiles:
        notes.append("not built yet: a run will show its shapes, and it is split if it then fails to build")
    elif engine and options.cuda_graph:
        branches = not partition.op_types.keys().isdisjoint(("If", "Loop", "Scan"))
        problem = engine.graph_problem or ("it has loops or branches" if branches else None)
        notes.append(f"no CUDA graph: {problem}" if problem else "CUDA graphs are on")
    if engine and options.engine.precision:
        notes.append(f"not in fp16: {partition.not_in_fp16}" if partition.not_in_fp16 else "in fp16")
    if owner.standby_reason:
        notes.append(
            f"the fallback has answered {counted(owner.fallback_runs, 'run')} in its place: {owner.standby_reason}"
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
    variables = dict.fromkeys(re.findall(r"[A-Za-z_]\w*\b(?!\()", text))
    return f"f({','.join(variables)})" if "(" in text else text


def _percent(share: float) -> str:
    """Never rounds a part up to the whole."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def _some(items: Iterable[str], most: int = _MOST_NAMES) -> str:
    listed = list(items)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)


def _label(lines: Iterable[str]) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'

"""The report that `explain()` returns, and its forms as text, JSON and a Graphviz picture."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_ep.spec.terminal import printable
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import NOT_FUSED, counted, some

ASSUMED_SIZE = 64
"""The size that a free dimension is taken to have, in estimates of the bytes that cross between steps."""
NOT_RUN = "not verified: it has not run yet"
_MAX_NAMES = 4
_MAX_REASONS = 8
_MAX_STEPS = 6
_WIDTH = 100
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


@dataclass(frozen=True)
class PartitionReport:
    """One step, as `explain()` shows it."""

    backend: str  # It is "tensorrt" or "fallback".
    op_types: Mapping[str, int]
    reason: str | None  # Why its nodes are on the fallback, or why an engine is split from the one before.
    nodes_by_reason: Mapping[str, list[str]]
    nodes: int
    flop_share: float
    inputs: Mapping[str, str]  # Each tensor's type and shape, by its name.
    outputs: Mapping[str, str]
    profiles: list[str]  # The list is empty until the engine is built.
    notes: list[str]
    verification: str | None = None  # With `verify`, what the check of an engine found.
    # These two have an item for each profile, from the builder's report. Scratch memory is for the largest shapes.
    scratch_bytes: list[int] = field(default_factory=list)
    allocates_at_run_time: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """What `explain()` returns. Printed, it gives a summary, and then the steps that matter most."""

    partitions: list[PartitionReport]  # They are in run order.
    node_share: float  # The share of the nodes that is on TensorRT, from 0 to 1.
    flop_share: float
    crossing_bytes: int = 0  # An estimate of what passes between engines and fallback steps in one run.
    seen_profiles: list[dict[str, Any]] = field(default_factory=list)  # The shapes of the runs so far, for `profiles`.

    def __str__(self) -> str:
        lines = [headline(self)]
        if len(self.partitions) > 1:
            lines.append(
                f"{len(self.partitions)} steps. About {format_size(self.crossing_bytes)} cross between TensorRT and "
                f"the fallback in each run, if every free dimension is {ASSUMED_SIZE}."
            )
        lines += _fallback_section(self.partitions)
        verified = verification_lines(self)
        if verified:
            lines += ["", "Checked against ONNX Runtime:"]
            for line in verified:
                lines += _wrapped("   ", line)
        lines += _steps_section(self.partitions)
        if self.seen_profiles:
            lines += ["", "The shapes so far, as ranges to build for, which are faster on a GPU than wide ones:"]
            lines.append(f"profiles={self.seen_profiles!r}")
        return "\n".join(map(printable, lines))

    def to_json(self) -> str:
        """Returns every field and every step, as JSON text."""
        return json.dumps(dataclasses.asdict(self), indent=2)

    def to_dot(self) -> str:
        """Returns a Graphviz picture. Each edge is labelled with the tensors that it carries."""
        lines = [
            "digraph partitioning {",
            '  node [shape=box, style="rounded,filled", fontname=Helvetica];',
            "  edge [fontname=Helvetica, fontsize=10];",
        ]
        for number, part in enumerate(self.partitions, 1):
            reason = textwrap.wrap(part.reason or "", 60)[:4]
            label = _dot_label([f"{number}. {_title(part)}", some(part.op_types), *reason])
            colour = "#c7e9a8" if part.backend == "tensorrt" else "#fdd9a0"
            lines.append(f'  step{number} [label={label}, fillcolor="{colour}"];')
        lines.append("  inputs [shape=oval, fillcolor=white];")
        lines.append("  outputs [shape=oval, fillcolor=white];")
        for (start, end), tensors in _edges(self.partitions).items():
            shown = sorted(tensors)[:_MAX_NAMES]
            if len(tensors) > _MAX_NAMES:
                shown.append(f"and {len(tensors) - _MAX_NAMES} more")
            lines.append(f"  {start} -> {end} [label={_dot_label(shown)}];")
        lines.append("}")
        return "\n".join(lines)


def headline(explanation: Explanation) -> str:
    """Returns one line with the number of steps of each kind, and TensorRT's share of the model."""
    engines = sum(part.backend == "tensorrt" for part in explanation.partitions)
    return (
        f"{counted(engines, 'TensorRT engine')}, {counted(len(explanation.partitions) - engines, 'fallback step')}. "
        f"On TensorRT: {_percent(explanation.node_share)} of nodes, {_percent(explanation.flop_share)} of arithmetic."
    )


def unbuilt_engines(explanation: Explanation) -> list[PartitionReport]:
    """Returns the steps on TensorRT whose engines are not built yet, because nothing has given them ranges."""
    return [part for part in explanation.partitions if part.backend == "tensorrt" and not part.profiles]


def verification_lines(explanation: Explanation) -> list[str]:
    """Returns a line for what `verify` found of each engine, and one for each change that repaired an engine."""
    lines: list[str] = []
    # Of many engines, those that have passed or not yet run are only counted.
    is_long = sum(part.verification is not None for part in explanation.partitions) > _MAX_STEPS
    counts = Counter[str]()
    for number, part in enumerate(explanation.partitions, 1):
        reasons = (f"{some(nodes)}: {why}" for why, nodes in part.nodes_by_reason.items())
        found = [line for line in (*part.notes, *reasons) if re.search(r": verify (saw|faults)", line)]
        if part.verification and is_long and part.verification.startswith("verified"):
            counts["verified"] += 1
        elif part.verification and is_long and part.verification == NOT_RUN:
            counts[NOT_RUN] += 1
        elif part.verification:
            found.insert(0, part.verification)
        lines += (f"Step {number}: {line}" for line in found)
    return [*(f"{counted(count, 'engine')}: {what}" for what, count in counts.items()), *lines]


def memory_lines(explanation: Explanation) -> list[str]:
    """Returns a line for the memory of each engine's profiles, and one for each attention that is not fused."""
    lines: list[str] = []
    for number, part in enumerate(explanation.partitions, 1):
        unfused = [note for note in part.notes if NOT_FUSED in note]
        lines += [f"Step {number}: {line}" for line in (*_memory(part), *unfused)]
    return lines


def _fallback_section(partitions: list[PartitionReport]) -> list[str]:
    """Returns the lines that say why nodes are on the fallback, with the most common reason first."""
    nodes_by_reason: dict[str, list[str]] = {}
    for part in partitions:
        if part.backend == "fallback":
            for reason, nodes in part.nodes_by_reason.items():
                nodes_by_reason.setdefault(reason, []).extend(nodes)
    if not nodes_by_reason:
        return []
    ranked = sorted(nodes_by_reason, key=lambda reason: len(nodes_by_reason[reason]), reverse=True)
    lines = ["", "On the fallback:"]
    for reason in ranked[:_MAX_REASONS]:
        # A node is written as "name (Operator)".
        operators = Counter(node.rpartition("(")[2][:-1] for node in nodes_by_reason[reason])
        listed = some(f"{count} {operator}" for operator, count in operators.most_common())
        lines += _wrapped("   ", f"{listed}: {reason}")
    hidden = ranked[_MAX_REASONS:]
    if hidden:
        count = sum(len(nodes_by_reason[reason]) for reason in hidden)
        lines.append(f"   {counted(count, 'node')}, for {counted(len(hidden), 'other reason')}")
    return lines


def _steps_section(partitions: list[PartitionReport]) -> list[str]:
    """Returns the lines that describe the steps with the most arithmetic, in run order."""
    ranked = sorted(range(len(partitions)), key=lambda index: partitions[index].flop_share, reverse=True)
    lines = []
    for index in sorted(ranked[:_MAX_STEPS]):
        lines += ["", f"{index + 1}. {_title(partitions[index])}", *_details(partitions[index])]
    hidden = ranked[_MAX_STEPS:]
    if hidden:
        lines += ["", f"{counted(len(hidden), 'smaller step')} not shown: --json and `partitions` have them all."]
    return lines


def _edges(partitions: list[PartitionReport]) -> dict[tuple[str, str], list[str]]:
    """Returns the tensors that pass between each two boxes of the picture."""
    producers: dict[str, str] = {}
    edges: dict[tuple[str, str], list[str]] = defaultdict(list)
    for number, part in enumerate(partitions, 1):
        box = f"step{number}"
        for name, type_and_shape in part.inputs.items():
            edges[producers.get(name, "inputs"), box].append(f"{name} {type_and_shape}")
        producers |= dict.fromkeys(part.outputs, box)
    read = {name for part in partitions for name in part.inputs}
    for part in partitions:
        for name in part.outputs.keys() - read:
            edges[producers[name], "outputs"].append(f"{name} {part.outputs[name]}")
    return edges


def _details(part: PartitionReport) -> list[str]:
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


def _memory(part: PartitionReport) -> list[str]:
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


def _title(part: PartitionReport) -> str:
    backend = "TensorRT" if part.backend == "tensorrt" else "Fallback"
    return f"{backend}: {counted(part.nodes, 'node')}, {_percent(part.flop_share)} of arithmetic"


def _percent(share: float) -> str:
    """Formats a share, and never rounds one below 1 up to 100%."""
    if share < 1:
        share = min(share, 0.999)
    return f"{share:.1%}"


def _dot_label(lines: Iterable[str]) -> str:
    return '"' + "\\n".join(printable(line).translate(_DOT_ESCAPES) for line in lines) + '"'

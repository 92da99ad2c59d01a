"""A report as text: the causes first, then what followed from them, and then the steps that matter most."""

from __future__ import annotations

import re
import textwrap
from collections import Counter

from trt_ep.explaining.phrases import caveats, cost, crossing, headline, memory, place, subject, title
from trt_ep.explaining.records import NOT_RUN, CauseReport, PartitionReport, Report
from trt_ep.spec.terminal import printable
from trt_ep.spec.wording import NOT_FUSED, counted, some

_MAX_NAMES = 4
_MAX_CAUSES = 8
_MAX_STEPS = 6
_WIDTH = 100


def as_text(report: Report) -> str:
    """Returns the report for a terminal. Its length is bounded, however large the model."""
    lines = [headline(report)]
    for caveat in caveats(report):
        lines += textwrap.wrap(printable(caveat), _WIDTH)
    if len(report.partitions) > 1:
        lines.append(f"{len(report.partitions)} steps. {crossing(report)}")
    lines += _causes_section(report.causes)
    lines += _followers_section(report.causes)
    verified = verification_lines(report)
    if verified:
        lines += ["", "Checked against ONNX Runtime:"]
        for line in verified:
            lines += _wrapped("   ", line)
    lines += _steps_section(report.partitions)
    if report.seen_profiles:
        lines += ["", "The shapes so far, as ranges to build for, which are faster on a GPU than wide ones:"]
        lines.append(f"profiles={report.seen_profiles!r}")
    return "\n".join(map(printable, lines))


def verification_lines(report: Report) -> list[str]:
    """Returns a line for what `verify` found of each engine, and one for each change that repaired an engine."""
    lines: list[str] = []
    # Of many engines, those that have passed or not yet run are only counted.
    is_long = sum(part.verification is not None for part in report.partitions) > _MAX_STEPS
    counts = Counter[str]()
    for number, part in enumerate(report.partitions, 1):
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


def memory_lines(report: Report) -> list[str]:
    """Returns a line for the memory of each engine's profiles, and one for each attention that is not fused."""
    lines: list[str] = []
    for number, part in enumerate(report.partitions, 1):
        unfused = [note for note in part.notes if NOT_FUSED in note]
        lines += [f"Step {number}: {line}" for line in (*memory(part), *unfused)]
    return lines


def _causes_section(causes: list[CauseReport]) -> list[str]:
    lines = ["", "Causes, the costliest first:"] if causes else []
    for cause in causes[:_MAX_CAUSES]:
        lines += _wrapped("   ", f"{subject(cause)}: {cause.reason}")
        for label, text in (("where", place(cause)), ("cost", cost(cause)), ("to do", cause.advice)):
            lines += _wrapped(f"     {label:<7}", text)
    hidden = causes[_MAX_CAUSES:]
    if hidden:
        lines += _wrapped("   ", f"{counted(len(hidden), 'smaller cause')}: {some(map(subject, hidden))}")
    return lines


def _followers_section(causes: list[CauseReport]) -> list[str]:
    lines = []
    for cause in causes[:_MAX_CAUSES]:
        for reason, nodes in list(cause.followers.items())[:_MAX_NAMES]:
            lines += _wrapped("   ", f"{some(nodes, 3)}, because of {cause.nodes[0]}: {reason}")
    return ["", "Nodes that only followed them to the fallback:", *lines] if lines else []


def _steps_section(partitions: list[PartitionReport]) -> list[str]:
    """Returns the lines that describe the steps with the most arithmetic, in run order."""
    ranked = sorted(range(len(partitions)), key=lambda index: partitions[index].flop_share, reverse=True)
    lines = []
    for index in sorted(ranked[:_MAX_STEPS]):
        lines += ["", f"{index + 1}. {title(partitions[index])}", *_details(partitions[index])]
    hidden = ranked[_MAX_STEPS:]
    if hidden:
        lines += ["", f"{counted(len(hidden), 'smaller step')} not shown: --json and `partitions` have them all."]
    return lines


def _details(part: PartitionReport) -> list[str]:
    rows = [
        ("ops", some((f"{op} {count}" for op, count in part.op_types.items()), 2 * _MAX_NAMES)),
        ("in", some(f"{name} {kind}".rstrip() for name, kind in part.inputs.items())),
        ("out", some(f"{name} {kind}".rstrip() for name, kind in part.outputs.items())),
        *(("ranges", some(re.split(r"(?<=\]), ", profile))) for profile in part.profiles),
        *(("memory", line) for line in memory(part)),
        *(("note", note) for note in part.notes),
    ]
    return [line for label, text in rows for line in _wrapped(f"   {label:<7}", text)]


def _wrapped(start: str, text: str) -> list[str]:
    indent = " " * max(len(start), 5)
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=start, subsequent_indent=indent, break_long_words=False
    )

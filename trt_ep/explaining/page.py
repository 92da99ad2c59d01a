"""A report as one HTML page. This module chooses what a large model's page shows, and the template draws it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from trt_ep.explaining import phrases
from trt_ep.explaining.records import AxisReport, PartitionReport, Report
from trt_ep.explaining.text import verification_lines
from trt_ep.pages.render import render
from trt_ep.spec.profiles import Span

_MAX_DRAWN_STEPS = 9
_MAX_DETAILED_ENGINES = 12


class _Step(NamedTuple):
    number: int
    part: PartitionReport


class _Bar(NamedTuple):
    """A row of the diagram: one step, or several small ones in a row."""

    steps: list[_Step]
    on_tensorrt: float
    on_fallback: float


class _RangeRow(NamedTuple):
    """Axes that have the same name, ranges and sizes, as those of a key-value cache do."""

    inputs: list[str]
    axis: AxisReport
    largest: int  # The row's scale ends here.
    is_outside: bool


def as_html(report: Report) -> str:
    """Returns a page that needs no other file, no script and no network."""
    steps = list(itertools.starmap(_Step, enumerate(report.partitions, 1)))
    engines = [step for step in steps if step.part.backend == "tensorrt"]
    ranked = sorted(engines, key=lambda step: (step.part.fallback_runs > 0, step.part.flop_share), reverse=True)
    detailed = sorted(ranked[:_MAX_DETAILED_ENGINES], key=lambda step: step.number)
    bars = _bars(steps, report.crossing_bytes)
    return render(
        "explain.html",
        report=report,
        name="/".join(PurePath(report.model_name).parts[-2:]),  # A page gets shared, so it omits the user's folders.
        say=phrases,
        steps=steps,
        bars=bars,
        widest=max((bar.on_tensorrt + bar.on_fallback for bar in bars), default=0) or 1,
        engines=detailed,
        largest_engine=ranked[0].number if ranked else None,
        other_engines=len(engines) - len(detailed),
        ranges={step.number: rows for step in detailed if (rows := _range_rows(step.part.axes))},
        along=_along,
        checks=verification_lines(report),
    )


def _bars(steps: Sequence[_Step], crossing_bytes: int) -> list[_Bar]:
    """Gives a row to each of the steps that compute or move the most, and one to all that lie between two of them."""

    def weight(step: _Step) -> float:
        return step.part.flop_share + step.part.moved_bytes / max(crossing_bytes, 1)

    drawn = {step.number for step in sorted(steps, key=weight, reverse=True)[:_MAX_DRAWN_STEPS]}
    bars = []
    for _, group in itertools.groupby(steps, lambda step: step.number if step.number in drawn else None):
        members = list(group)
        on_tensorrt = sum(part.flop_share for _, part in members if part.backend == "tensorrt")
        on_fallback = sum(part.flop_share for _, part in members if part.backend == "fallback")
        bars.append(_Bar(members, on_tensorrt, on_fallback))
    return bars


def _range_rows(axes: Sequence[AxisReport]) -> list[_RangeRow]:
    rows: dict[tuple[str, tuple[Span, ...], Span | None], _RangeRow] = {}
    for axis in axes:
        seen = axis.seen or ()
        largest = max((*seen, *(span.max for span in axis.ranges), 1))
        is_outside = any(not any(span.min <= size <= span.max for span in axis.ranges) for size in seen)
        row = rows.setdefault((axis.name, tuple(axis.ranges), axis.seen), _RangeRow([], axis, largest, is_outside))
        row.inputs.append(f"{axis.input}[{axis.axis}]")
    return list(rows.values())


def _along(size: int, largest: int) -> float:
    """Returns where a size lies on a logarithmic scale from 0 to `largest`, in percent."""
    return round(100 * math.log1p(max(size, 0)) / math.log1p(largest), 1)

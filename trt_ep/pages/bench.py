"""The page of `trt-ep bench --html`: latency against throughput, with a line for each runner."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trt_ep.pages.render import render

_MOST_TICKS = 9


class Measurement(NamedTuple):
    """One point of the plot."""

    runner: str
    place: str
    threads: int | None  # It is None for decoding, which has one point for each runner.
    p50_ms: float
    p99_ms: float
    per_second: float


class _LogAxis:
    """Places values between two pixels. Runners can differ a hundredfold, so the scale is logarithmic."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        self.start = start
        self.end = end
        powers = range(math.floor(math.log10(min(values))) - 1, math.ceil(math.log10(max(values))) + 2)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            round_numbers = [step * 10.0**power for power in powers for step in steps]
            # The margins keep each point off the frame.
            least = max(each for each in round_numbers if each < min(values) / 1.05)
            most = min(each for each in round_numbers if each > max(values) * 1.05)
            self.ticks = [each for each in round_numbers if least <= each <= most]
            if len(self.ticks) <= _MOST_TICKS:
                break

    def pixel(self, value: float) -> float:
        share = math.log(value / self.ticks[0]) / math.log(self.ticks[-1] / self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def bench_page(
    model: str,
    inputs: str,
    measurements: Sequence[Measurement],
    table: tuple[Sequence[str], Iterable[Sequence[object]]],
    is_emulated: bool,
) -> str:
    """Returns the page. `table` is the header and the rows that the command prints."""
    series: dict[tuple[str, str], list[Measurement]] = {}
    for each in sorted(measurements, key=lambda each: each.threads or 0):
        series.setdefault((each.runner, each.place), []).append(each)
    return render(
        "bench.html",
        model=model,
        inputs=inputs,
        series=series,
        unit="run" if measurements[0].threads else "token",
        x=_LogAxis([each.per_second for each in measurements], 70, 970),
        y=_LogAxis([ms for each in measurements for ms in (each.p50_ms, each.p99_ms)], 420, 30),
        header=table[0],
        rows=table[1],
        is_emulated=is_emulated,
    )

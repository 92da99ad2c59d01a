"""Prints what ran where. It imports nothing of trt_ep's, so that a program which opened no session need not either."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Record = dict[str, Any]
"""One session. Its counts are `final`, or else the last that a process wrote before it was ended."""


def print_summary(plan: Mapping[str, Any], own: Sequence[Record]) -> None:
    """Prints the records to stderr, with those that other processes have left in the plan's file."""
    records = [*own, *_others(plan["file"])]
    with suppress(OSError, ValueError):  # The program may have closed the stream.
        sys.stdout.flush()
    with suppress(OSError):
        text = json.dumps(records, indent=2) if plan["as_json"] else "\n".join(_lines(records))
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            print(text, file=stderr)


def _others(path: str) -> list[Record]:
    latest = {}
    with suppress(FileNotFoundError), open(path) as file:
        for line in file:
            with suppress(ValueError):  # A process was ended as it wrote.
                record = json.loads(line)
                latest[record["id"]] = record
        os.unlink(path)
    return list(latest.values())


def _lines(records: Sequence[Record]) -> list[str]:
    if not records:
        return ["trt-ep: the program opened no ONNX Runtime session."]
    alike: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        alike.setdefault((record["model"], record["where"], *record["checks"]), []).append(record)
    lines = ["trt-ep: what ran where"]
    for (model, where, *checks), sessions in alike.items():
        counts: Counter[str] = Counter()
        for record in sessions:
            counts.update(record["counts"])
        details = [where, *checks]
        if counts:
            least = "" if all(record["final"] for record in sessions) else " or more"
            runs = "Runs: {runs}{least} (of engines: {engine_runs}; of fallback steps: {fallback_runs})."
            engines = "Engines built: {engine_builds}. From the cache: {cache_hits}."
            details.insert(1, f"{runs} {engines}".format(least=least, **counts))
        lines += [f"  {model}" + f" ({len(sessions)} sessions)" * (len(sessions) > 1), *(f"    {d}" for d in details)]
    return lines

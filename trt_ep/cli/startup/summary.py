"""Prints what ran where. It imports nothing of trt_ep's, so a program that opened no session never loads trt_ep."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict


class ExecRequest(TypedDict):
    """What `trt-ep exec` passes to the program's processes, through the environment."""

    keywords: dict[str, Any]
    provider_options: dict[str, str]
    source: str | None
    as_json: bool
    is_verbose: bool
    file: str  # The first process prints the summary, and the others append their records to this file.


class SessionRecord(TypedDict):
    """What the summary says of one session."""

    id: str
    model: str
    where: str
    checks: list[str]
    flop_share: float
    counts: dict[str, int]
    final: bool  # It is False for the last counts that a process wrote before it was killed.


def print_summary(request: ExecRequest, own: Sequence[SessionRecord]) -> None:
    """Prints the records to stderr, with those that other processes have left in the request's file."""
    records = [*own, *_read_records(request["file"])]
    with suppress(OSError, ValueError):  # The program may have closed the stream.
        sys.stdout.flush()
    with suppress(OSError):
        text = json.dumps(records, indent=2) if request["as_json"] else "\n".join(_lines(records))
        encoding = getattr(sys.__stderr__, "encoding", None)  # A Windows console has another than files do.
        with open(2, "w", encoding=encoding, errors="backslashreplace", closefd=False) as stderr:
            print(text, file=stderr)


def _read_records(path: str) -> list[SessionRecord]:
    """Returns each session's latest record in the file, and deletes the file."""
    latest = {}
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):  # A process that is killed as it writes leaves half a line.
                record = json.loads(line)
                latest[record["id"]] = record
    with suppress(OSError):  # Windows deletes no file that is still open here.
        os.unlink(path)
    return list(latest.values())


def _lines(records: Sequence[SessionRecord]) -> list[str]:
    if not records:
        return ["trt-ep: the program opened no ONNX Runtime session."]
    alike: dict[tuple[str, ...], list[SessionRecord]] = {}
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
        lines.append(f"  {model} ({len(sessions)} sessions)" if len(sessions) > 1 else f"  {model}")
        lines += [f"    {detail}" for detail in details]
    return lines

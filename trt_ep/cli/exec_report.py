"""Inside a process under `trt-ep exec`: puts the patch in force, and keeps a record of each session."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import trt_ep
from trt_ep.api.explanation import checks, headline
from trt_ep.api.session import InferenceSession
from trt_ep.api.session_state import SessionState
from trt_ep.api.stats import explanation_of, stats_of
from trt_ep.cli.startup.summary import Record, print_summary
from trt_ep.compat.patch.hooks import Patch
from trt_ep.compat.patch.session import Settings
from trt_ep.host import finalizers
from trt_ep.host.posix import after_fork, append_privately


def start(plan_text: str) -> Report:
    """Patches this process, and returns its report. `plan_text` is what the command left in the environment."""
    plan = json.loads(plan_text)
    keywords = plan["keywords"]
    if "repro_folder" in keywords:
        keywords["repro_folder"] = Path(keywords["repro_folder"])
    if plan["source"]:
        keywords["device"] = trt_ep.emulator.Emulator(source=plan["source"])
    report = Report(plan)
    Patch(Settings(keywords, plan["provider_options"], report))
    return report


class Report:
    """A record of each session. The program's first process prints them, and the others append theirs to a file."""

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self._plan = plan
        self._numbers = itertools.count()
        self._forget()
        after_fork(self._forget)

    def opened(self, session: InferenceSession, core: SessionState) -> None:
        self._open[core] = self._new_id()
        self._note(core, final=False)
        weakref.finalize(session, finalizers.defer, partial(self._end, core)).atexit = False

    def ran(self, core: SessionState) -> None:
        """Has a worker write its record at runs 1, 2, 4 and so on, since a pool ends its workers with a signal."""
        if core.runs.bit_count() == 1 and not self._is_first_process:
            self._note(core, final=False)

    def passed_on(self, model: str, reason: str) -> None:
        where = f"On ONNX Runtime, without TensorRT: {reason.partition(chr(10))[0]}"
        self._keep(
            {"id": self._new_id(), "model": model, "where": where}
            | {"checks": [], "flop_share": 0.0, "counts": {}, "final": True}
        )

    def finish(self) -> None:
        """At exit, completes the records, and in the first process prints them."""
        finalizers.flush()
        for core in list(self._open):
            self._end(core)
        if self._is_first_process:
            print_summary(self._plan, list(self._records.values()))

    def _forget(self) -> None:
        self._is_first_process = os.getpid() == self._plan["pid"]
        self._open: dict[SessionState, str] = {}
        self._records: dict[str, Record] = {}

    def _new_id(self) -> str:
        return f"{os.getpid()}.{next(self._numbers)}"

    def _end(self, core: SessionState) -> None:
        self._note(core, final=True)
        self._open.pop(core, None)

    def _note(self, core: SessionState, final: bool) -> None:
        if not (identity := self._open.get(core)):
            return
        explanation, gpu = explanation_of(core), core.gpu
        if gpu and not core.options.without_tensorrt:
            device = gpu.cuda.device
            name = f"the {device.name}" if device.is_hardware else "the emulator"
            where = f"On {name}: {headline(explanation)}"
        else:
            where = f"On ONNX Runtime, without TensorRT: {core.options.without_tensorrt}"
        counts = {"runs": core.runs, **dataclasses.asdict(stats_of(core))}
        del counts["contexts"]
        record = {"id": identity, "model": core.file.label, "where": where, "checks": checks(explanation)}
        self._keep(record | {"flop_share": explanation.flop_share, "counts": counts, "final": final})

    def _keep(self, record: Record) -> None:
        if self._is_first_process:
            self._records[record["id"]] = record
        else:
            with suppress(OSError):  # The summary is not worth failing the program for.
                append_privately(self._plan["file"], json.dumps(record).encode() + b"\n")

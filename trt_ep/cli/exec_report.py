"""Runs inside each process under `trt-ep exec`. It puts the patch in force, and keeps a record of each session."""

from __future__ import annotations

import dataclasses
import json
import os
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import trt_ep
from trt_ep.api.explain import explain
from trt_ep.api.session import InferenceSession
from trt_ep.api.session_state import SessionState
from trt_ep.api.stats import stats_of
from trt_ep.cli.startup.summary import ExecRequest, SessionRecord, print_summary
from trt_ep.cli.verbose import print_log
from trt_ep.explaining.phrases import headline
from trt_ep.explaining.text import verification_lines
from trt_ep.host import finalizers, system
from trt_ep.patching.hooks import Patch
from trt_ep.patching.session import PatchSettings


def start(request_json: str, first_pid: int) -> ExecReport:
    """Patches this process, and returns its report. `request_json` is what the command left in the environment."""
    request: ExecRequest = json.loads(request_json)
    keywords = request["keywords"]
    if "repro_folder" in keywords:
        keywords["repro_folder"] = Path(keywords["repro_folder"])
    if request["source"]:
        keywords["device"] = trt_ep.emulator.Emulator(source=request["source"])
    if request["is_verbose"]:
        print_log()
    report = ExecReport(request, first_pid)
    Patch(PatchSettings(keywords, request["provider_options"], report))
    return report


class ExecReport:
    """A record of each session. The program's first process prints them, and the others append theirs to a file."""

    def __init__(self, request: ExecRequest, first_pid: int) -> None:
        self._request = request
        self._first_pid = first_pid
        self._forget()
        system.after_fork(self._forget)

    def opened(self, session: InferenceSession, state: SessionState) -> None:
        self._open[state] = self._new_id()
        self._update(state, final=False)
        weakref.finalize(session, finalizers.defer, partial(self._end, state)).atexit = False

    def ran(self, state: SessionState) -> None:
        """In a child process, writes the record after runs 1, 2, 4 and so on, since a pool kills its workers."""
        if state.runs.bit_count() == 1 and not self._is_first_process:
            self._update(state, final=False)

    def passed_on(self, model: str, reason: str) -> None:
        first_line = reason.partition("\n")[0]
        where = f"On ONNX Runtime, without TensorRT: {first_line}"
        self._keep(
            SessionRecord(id=self._new_id(), model=model, where=where, checks=[], flop_share=0.0, counts={}, final=True)
        )

    def finish(self) -> None:
        """At exit, completes the records, and in the first process prints them."""
        finalizers.flush()
        for state in list(self._open):
            self._end(state)
        if self._is_first_process:
            print_summary(self._request, list(self._records.values()))

    def _forget(self) -> None:
        """Starts with no records. A forked child does too, since its parent reports the sessions so far."""
        self._is_first_process = os.getpid() == self._first_pid
        self._open: dict[SessionState, str] = {}
        self._records: dict[str, SessionRecord] = {}

    def _new_id(self) -> str:
        return f"{os.getpid()}.{os.urandom(4).hex()}"  # Windows soon gives an ended process's id to another.

    def _end(self, state: SessionState) -> None:
        self._update(state, final=True)
        self._open.pop(state, None)

    def _update(self, state: SessionState, final: bool) -> None:
        record_id = self._open.get(state)
        if not record_id:
            return
        explanation = explain(state)
        gpu = state.gpu
        if gpu and not state.options.without_tensorrt:
            device = gpu.cuda.device
            name = f"the {device.name}" if device.is_hardware else "the emulator"
            where = f"On {name}: {headline(explanation)}"
        else:
            where = f"On ONNX Runtime, without TensorRT: {state.options.without_tensorrt}"
        counts = {"runs": state.runs, **dataclasses.asdict(stats_of(state))}
        del counts["contexts"]
        record = SessionRecord(
            id=record_id,
            model=state.file.label,
            where=where,
            checks=verification_lines(explanation),
            flop_share=explanation.flop_share,
            counts=counts,
            final=final,
        )
        self._keep(record)

    def _keep(self, record: SessionRecord) -> None:
        if self._is_first_process:
            self._records[record["id"]] = record
        else:
            with suppress(OSError):  # The summary is not worth failing the program for.
                system.append_privately(self._request["file"], json.dumps(record).encode() + b"\n")

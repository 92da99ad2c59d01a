"""The session's side of the builder process."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from trt_ep.compiler.builder.messages import Job, Outcome, Progress, receive_blocks, send_blocks
from trt_ep.errors import BuildError, DeviceError, OptionError, SessionClosed
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Bytes, Subgraph
from trt_ep.spec.profiles import Profile

log = logging.getLogger("trt_ep.tensorrt")

_TICK_SECONDS = 0.2
_OWN_FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
_LACK_OF_RESOURCES = re.compile(
    r"out ?of ?memory|bad_alloc|MemoryError|cannot allocate|insufficient memory|no space left|too many open files", re.I
)

# Builds that share a GPU spoil each other's timings, and some versions crash.
_one_build_at_a_time = threading.Lock()


def _forget_builds() -> None:
    global _one_build_at_a_time
    _one_build_at_a_time = threading.Lock()


os.register_at_fork(after_in_child=_forget_builds)


class _Gone(Exception):
    """The process ended by itself when idle, or was killed from outside."""


class Worker:
    """Starts its process when first needed, and again after each crash. One caller at a time, but for `close`."""

    def __init__(self, edition: str, options: Options, gpu: int, on_progress: Callable[[str], None]) -> None:
        self._job = Job(b"", {}, options.engine, verbose=options.verbose_builds)
        self._command = [sys.executable, "-P", "-m", "trt_ep.compiler.builder.child", edition, str(gpu)]
        self._timeout = options.placement.build_timeout
        self._on_progress = on_progress
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection[Any, Any]
        self._stderr: Any
        self._last_words = b""
        self._closed = False

    def query(self, subgraph: Subgraph) -> Outcome:
        """What the parser makes of a model. Raises BuildError if it refuses."""
        return self._perform(self._job_for(subgraph), ())[0]

    def build(
        self, subgraph: Subgraph, profiles: tuple[Profile, ...], targets: tuple[str, ...], timing_cache: bytes = b""
    ) -> tuple[Outcome, Bytes]:
        job = self._job_for(subgraph, profiles=profiles, targets=targets, timing_cache=timing_cache)
        while not _one_build_at_a_time.acquire(timeout=_TICK_SECONDS):
            self.check_open()
        try:
            return self._perform(job, list(subgraph.weights.values()))
        finally:
            _one_build_at_a_time.release()

    def check_open(self) -> None:
        if self._closed:
            raise SessionClosed("The session was closed during a build")

    def cancel(self) -> None:
        """Makes the present call, and all later ones, raise. Any thread may call this."""
        self._closed = True
        if process := self._process:
            process.kill()

    def stop(self) -> int:
        """Ends the process, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        self._connection.close()
        self._stderr.close()
        return process.wait()

    def start(self) -> None:
        self.check_open()
        if self._process is not None:
            return
        ours, theirs = socket.socketpair()
        with theirs:
            self._connection = Connection(ours.detach())
            try:
                # Not multiprocessing, which would run the caller's script again.
                self._process = subprocess.Popen(
                    [*self._command, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # So that Ctrl-C passes it by.
                )
            except OSError as error:
                raise BuildError(f"the builder process could not be started: {error}", passing=True) from None
        self._stderr = self._process.stderr

    def _job_for(self, subgraph: Subgraph, **fields: Any) -> Job:
        sizes = {name: len(data) for name, data in subgraph.weights.items()}
        return dataclasses.replace(self._job, model=subgraph.model, weight_sizes=sizes, **fields)

    def _perform(self, job: Job, weights: Sequence[Bytes]) -> tuple[Outcome, Bytes]:
        try:
            outcome, plan = self._exchange(job, weights)
        except _Gone:
            try:
                outcome, plan = self._exchange(job, weights)
            except _Gone:
                raise BuildError("the builder process was killed, perhaps for lack of memory", passing=True) from None
        for level, message in outcome.log:
            # Refusals are routine here: what matters of them ends up in an error or in `explain()`.
            log.log(min(level, logging.INFO) if not job.verbose else logging.INFO, "%s", message)
        if outcome.bad_option:
            raise OptionError(outcome.error)
        if outcome.error:
            raise BuildError(outcome.error, passing=bool(_LACK_OF_RESOURCES.search(outcome.error)))
        return outcome, plan

    def _exchange(self, job: Job, weights: Sequence[Bytes]) -> tuple[Outcome, Bytes]:
        self.start()
        self._last_words = b""
        try:
            self._connection.send(job)
            if job.profiles:
                send_blocks(self._connection, weights)
            outcome = self._await_outcome(building=bool(job.profiles))
            return outcome, receive_blocks(self._connection, [outcome.plan_size])[0] if outcome.plan_size else b""
        except (EOFError, ConnectionError):
            raise self._explain_death() from None
        except OSError as error:
            self.stop()
            raise BuildError(f"the model could not be passed to the builder: {error}", passing=True) from None
        except BaseException:
            self.stop()
            raise

    def _await_outcome(self, building: bool) -> Outcome:
        deadline = time.monotonic() + self._timeout
        phase = "parsing"
        while not building or time.monotonic() < deadline:
            self.check_open()
            self._on_progress(phase)
            ready = wait([self._connection, self._stderr], _TICK_SECONDS)
            if self._stderr in ready:
                self._last_words = self._last_words[-2000:] + os.read(self._stderr.fileno(), 65536)
            if self._connection in ready:
                message: Outcome | Progress = self._connection.recv()
                if isinstance(message, Outcome):
                    return message
                phase = message.phase
        raise BuildError(f"the build took longer than build_timeout, {self._timeout:g} s")

    def _explain_death(self) -> Exception:
        try:
            self._last_words += self._stderr.read()
        finally:
            status = self.stop()
        self.check_open()
        last_words = self._last_words.decode(errors="replace").strip()[-500:]
        if _LACK_OF_RESOURCES.search(last_words):
            return BuildError(f"the builder ran out of resources: {last_words}", passing=True)
        if -status in _OWN_FAULTS:
            return BuildError(f"TensorRT crashed ({signal.Signals(-status).name})")
        if status > 0:
            return DeviceError(f"TensorRT's builder does not start: {last_words}")
        return _Gone()

"""A session's side of the builder process: it sends jobs, waits for them, and explains their failures."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

from trt_ep.compiler.builder import sharing
from trt_ep.compiler.builder.messages import Job, Outcome, PhaseStarted, receive_block, send_block
from trt_ep.compiler.builder.sharing import POLL_SECONDS, Launch
from trt_ep.errors import BuildError, DeviceError, OptionError, SessionClosed
from trt_ep.host import system
from trt_ep.host.child_process import ChildProcess
from trt_ep.host.locks import process_lock
from trt_ep.host.mapped_files import places_of
from trt_ep.host.threads import start_daemon
from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Subgraph
from trt_ep.spec.profiles import Profiles, Ties

log = logging.getLogger("trt_ep.tensorrt")

_LEAST_PARSER_SECONDS = 10
_EXIT_SECONDS = 1
_LACK_OF_RESOURCES = re.compile(
    r"out ?of ?memory|bad_alloc|MemoryError|cannot allocate|insufficient memory|no space left|too many open files"
    r"|can't start new thread|resource temporarily unavailable",
    re.I,
)
_CRASH_REPORT = "Fatal Python error: "
_TRACEBACK = "Traceback (most recent call last)"
_MAX_STDERR_BYTES = 1 << 14

_Replies = SimpleQueue[PhaseStarted | Outcome | Exception | None]  # None only wakes the thread that waits.

# Builds that share a GPU disturb each other's kernel timings, and some versions of TensorRT crash.
_one_build_at_a_time = process_lock()


class Worker:
    """One session's use of the builder process, which it shares with others. Only `interrupt` is thread-safe."""

    def __init__(
        self,
        edition: str,
        options: Options,
        gpu: int | None,
        on_progress: Callable[[str], None],
        cancelled: threading.Event | None = None,
    ) -> None:
        """Raises DeviceError if there is no Python to run. If `gpu` is None, the builder sees no GPU."""
        self._launch = Launch.of(edition, gpu, options.engine.plugins)
        self._empty_job = Job(b"", {}, options.engine, verbose=options.verbose_builds)
        self._timeout = options.placement.build_timeout
        self._on_progress = on_progress
        self._logged: set[str] = set()
        self._cancelled = cancelled or threading.Event()
        self._replies: _Replies | None = None  # The present job's replies arrive here.

    def query(self, model: bytes, weight_sizes: Mapping[str, int]) -> Outcome:
        """Parses a model, and returns an outcome with its network. Raises BuildError if the parser refuses it."""
        job = dataclasses.replace(self._empty_job, model=model, weight_sizes=weight_sizes)
        return self._perform(job, ())

    def measure(self, model: bytes, weight_sizes: Mapping[str, int], growth: Growth) -> Outcome:
        """Returns an outcome with the limits up to which a model's inputs can grow. Raises as `query` does."""
        job = dataclasses.replace(self._empty_job, model=model, weight_sizes=weight_sizes, growth=growth)
        return self._perform(job, ())

    def build(
        self, subgraph: Subgraph, profiles: Profiles, targets: tuple[str, ...], timing_cache: bytes, ties: Ties = ()
    ) -> Outcome:
        """Builds a subgraph, and returns an outcome with its plan. Raises BuildError if there is no plan."""
        job = dataclasses.replace(
            self._empty_job,
            model=subgraph.model,
            weight_sizes={name: len(data) for name, data in subgraph.weights.items()},
            profiles=profiles,
            targets=targets,
            timing_cache=timing_cache,
            ties=ties,
        )
        while not _one_build_at_a_time.acquire(timeout=POLL_SECONDS):
            self.check_open()
        try:
            places = places_of(subgraph.weights)
            others = [data for name, data in subgraph.weights.items() if name not in places]
            outcome = self._perform(dataclasses.replace(job, places=places), others)
            return self._perform(job, subgraph.weights.values()) if outcome.lacks_files else outcome
        finally:
            _one_build_at_a_time.release()

    def check_open(self) -> None:
        """Raises SessionClosed once the session has cancelled its builds."""
        if self._cancelled.is_set():
            raise SessionClosed("The session was closed during a build")

    def interrupt(self) -> None:
        """Has the present job notice at once that its session has cancelled it. Any thread may call this."""
        replies = self._replies
        if replies:
            replies.put(None)

    def start(self) -> None:
        """Starts the process ahead of the first job, unless it is running."""
        self.check_open()
        sharing.join(self._launch, self).start()

    def stop(self) -> None:
        """Ends the process, unless another session uses it."""
        sharing.leave(self._launch, self)

    def _perform(self, job: Job, weights: Iterable[Bytes]) -> Outcome:
        try:
            with sharing.join(self._launch, self).turn(self.check_open) as child:
                outcome = self._converse(child, job, weights)
        finally:
            self._on_progress("preparing")
        self._log(job, outcome)
        if outcome.bad_option:
            raise OptionError(outcome.error)
        if outcome.error:
            raise BuildError(outcome.error, transient=bool(_LACK_OF_RESOURCES.search(outcome.error)))
        return outcome

    def _log(self, job: Job, outcome: Outcome) -> None:
        """Logs TensorRT's lines. At level INFO each comes once, and only from builds that succeed.

        TensorRT's refusals are routine, and those that matter end up in an error or in `explain()`.
        """
        is_built = job.profiles and not outcome.error
        for _, message in outcome.log:
            is_news = is_built and message not in self._logged
            log.log(logging.INFO if job.verbose or is_news else logging.DEBUG, "%s", message)
            if is_news and not job.verbose:
                self._logged.add(message)

    def _converse(self, child: ChildProcess, job: Job, weights: Iterable[Bytes]) -> Outcome:
        """Sends a job, and returns its outcome. If this raises, the process must be ended.

        A connection has no time limit, and blocks while the process hangs. So another thread uses it.
        """
        replies: _Replies = SimpleQueue()
        try:
            exchange = start_daemon(partial(_exchange, child.connection, job, weights, replies), "trt_ep-builder")
        except RuntimeError as error:
            raise BuildError(f"no thread can be started for the builder: {error}", transient=True) from None
        try:
            self._replies = replies
            outcome = self._await_outcome(job, replies)
        except (EOFError, OSError) as error:
            raise self._explain_failure(child, error) from None
        except BaseException:
            child.process.kill()
            raise
        finally:
            self._replies = None
            exchange.join()  # The connection must not be closed or lent again under the thread. A kill wakes it.
        # Only what the process writes during a job can explain its death in that job.
        child.stderr.seek(0)
        child.stderr.truncate()
        return outcome

    def _await_outcome(self, job: Job, replies: _Replies) -> Outcome:
        seconds = self._timeout
        if not job.profiles:
            # A short build_timeout is meant to split builds. A parser with no time at all would refuse every node.
            seconds = max(seconds, _LEAST_PARSER_SECONDS)
        deadline = time.monotonic() + seconds
        phase = "parsing"
        while time.monotonic() < deadline:
            self.check_open()
            self._on_progress(phase)
            try:
                reply = replies.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if isinstance(reply, Exception):
                raise reply
            if isinstance(reply, Outcome):
                return reply
            if reply:
                phase = reply.phase
        slow_part = "build" if job.profiles else "parser"
        raise BuildError(f"the {slow_part} took longer than build_timeout, {self._timeout:g} s")

    def _explain_failure(self, child: ChildProcess, error: EOFError | OSError) -> Exception:
        """Kills the process after its connection has failed, and returns the error to raise."""
        with suppress(subprocess.TimeoutExpired):  # The connection may close before the process has written why.
            child.process.wait(_EXIT_SECONDS)
        child.process.kill()
        status = child.process.wait()
        size = child.stderr.seek(0, os.SEEK_END)
        child.stderr.seek(max(size - _MAX_STDERR_BYTES, 0))
        stderr = child.stderr.read().decode(errors="replace")
        self.check_open()
        # A connection that ends in the middle of a message raises an OSError with no number.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return BuildError(f"the model could not be passed to the builder: {error}", transient=True)
        return _explain_death(status, stderr)


def _exchange(connection: Connection, job: Job, weights: Iterable[Bytes], replies: _Replies) -> None:
    """Sends a job, and queues each reply. The last thing that it queues is the outcome, or else an error."""
    system.block_sigpipe()
    try:
        connection.send(job)
        for weight in weights:
            send_block(connection, weight)
        reply = connection.recv()
        while isinstance(reply, PhaseStarted):
            replies.put(reply)
            reply = connection.recv()
        if reply.plan_size:
            reply.plan = receive_block(connection, reply.plan_size)
        replies.put(reply)
    except Exception as error:
        replies.put(error)


def _explain_death(status: int, stderr: str) -> Exception:
    """Returns the error for a builder process that ended with this status, after writing this."""
    written, _, crash_report = stderr.replace("\r\n", "\n").partition(_CRASH_REPORT)
    has_traceback = _TRACEBACK in written
    if has_traceback:  # Only the exception's own line is kept, and the indented frames are dropped.
        written = re.sub(r"(?m)^(:| .*)$", "", written.rpartition(_TRACEBACK)[2])
    message = written.strip()[-500:]
    if _LACK_OF_RESOURCES.search(message):
        return BuildError(f"the builder ran out of resources: {message}", transient=True)
    crash = system.crash_name(status, crash_report)
    if crash:
        return BuildError(f"TensorRT crashed ({crash})")
    if has_traceback or not system.was_killed(status, message or crash_report):
        return DeviceError(f"TensorRT's builder does not start: {message or crash_report[:500] or 'it exits'}")
    return BuildError("the builder process was killed, perhaps for lack of memory", transient=True)

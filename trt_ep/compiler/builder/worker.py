"""The session's side of the builder process."""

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

from trt_ep.compiler.builder.messages import Job, Outcome, PhaseStarted, receive_block, send_block
from trt_ep.errors import BuildError, DeviceError, OptionError, SessionClosed
from trt_ep.host import finalizers, forks, posix
from trt_ep.host.interpreter import python_command, python_environment
from trt_ep.host.locks import process_lock
from trt_ep.host.threads import start_daemon
from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Subgraph
from trt_ep.spec.profiles import Profiles, Ties

log = logging.getLogger("trt_ep.tensorrt")

_POLL_SECONDS = 0.2  # A wait reports progress, and notices that the session has closed, this often.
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

_Replies = SimpleQueue[PhaseStarted | Outcome | Exception]

# Builds that share a GPU disturb each other's kernel timings, and some versions of TensorRT crash.
_one_build_at_a_time = process_lock()


class Worker:
    """The builder process, started when first needed and after each crash. Only `interrupt` is thread-safe."""

    def __init__(
        self,
        edition: str,
        options: Options,
        gpu: int | None,
        on_progress: Callable[[str], None],
        cancelled: threading.Event | None = None,
    ) -> None:
        """If `gpu` is None, the machine's GPUs are hidden from the builder, since TensorRT-RTX may refuse them."""
        self._variables = {"CUDA_VISIBLE_DEVICES": ""} if gpu is None else {}
        self._empty_job = Job(b"", {}, options.engine, verbose=options.verbose_builds)
        self._arguments = ["-m", "trt_ep.compiler.builder.child", edition, str(gpu or 0)]
        self._timeout = options.placement.build_timeout
        self._on_progress = on_progress
        self._cancelled = cancelled or threading.Event()
        self._child: posix.ChildProcess | None = None
        self._exchange: threading.Thread | None = None  # This thread sends the present job and receives its replies.

    @property
    def _process(self) -> subprocess.Popen[bytes] | None:
        child = self._child
        return child.process if child else None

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
        while not _one_build_at_a_time.acquire(timeout=_POLL_SECONDS):
            self.check_open()
        try:
            return self._perform(job, subgraph.weights.values())
        finally:
            _one_build_at_a_time.release()

    def check_open(self) -> None:
        """Raises SessionClosed once the session has cancelled its builds."""
        if self._cancelled.is_set():
            raise SessionClosed("The session was closed during a build")

    def interrupt(self) -> None:
        """Kills the process, which ends the present job. Any thread may call this."""
        process = self._process
        if process:
            process.kill()

    def stop(self) -> int:
        """Ends the process, and returns its exit status."""
        child = self._child
        if child is None:
            return 0
        self._child = None
        child.process.kill()
        if self._exchange:
            self._exchange.join()  # The connection must not be closed under the thread, which the kill has woken.
            self._exchange = None
        child.connection.close()
        child.stderr.close()
        return child.process.wait()

    def start(self) -> None:
        """Starts the process, unless it is running."""
        self.check_open()
        if self._child and self._child.process.poll() is None:
            return
        self.stop()
        try:
            command = [*python_command(), *self._arguments]
        except FileNotFoundError as error:
            raise DeviceError(
                f"TensorRT's builder needs a Python process of its own, but {error}. Unless it is frozen, set "
                "sys.executable to a Python with the same packages. Or build ahead with: trt-ep build"
            ) from None
        try:
            # `multiprocessing.Process` is no use here, because it would run the user's script again.
            # A fork at this moment would keep the child's pipes open, and Popen waits for one of them to close.
            with forks.blocked():
                self._child = posix.start_process(command, python_environment() | self._variables)
        except OSError as error:
            raise BuildError(f"the builder process could not be started: {error}", transient=True) from None
        _reap_when_ended(self._child.process)

    def _perform(self, job: Job, weights: Iterable[Bytes]) -> Outcome:
        self.start()
        child = self._child
        assert child
        try:
            outcome = self._await_outcome(job, self._send(child.connection, job, weights))
            # Only what the process writes during a job can explain its death in that job.
            child.stderr.seek(0)
            child.stderr.truncate()
        except (EOFError, OSError) as error:
            raise self._explain_failure(child, error) from None
        except BaseException:
            self.stop()
            raise
        finally:
            self._on_progress("" if job.profiles else "parsing")
        for level, message in outcome.log:
            # TensorRT's refusals are routine, and those that matter end up in an error or in `explain()`.
            log.log(logging.INFO if job.verbose else min(level, logging.INFO), "%s", message)
        if outcome.bad_option:
            raise OptionError(outcome.error)
        if outcome.error:
            raise BuildError(outcome.error, transient=bool(_LACK_OF_RESOURCES.search(outcome.error)))
        return outcome

    def _send(self, connection: Connection, job: Job, weights: Iterable[Bytes]) -> _Replies:
        """Starts to send a job, and returns the queue that will get the replies.

        A connection has no time limit, and blocks while the process hangs. So another thread uses it.
        """
        replies: _Replies = SimpleQueue()
        try:
            self._exchange = start_daemon(partial(_exchange, connection, job, weights, replies), "trt_ep-builder")
        except RuntimeError as error:
            raise BuildError(f"no thread can be started for the builder: {error}", transient=True) from None
        return replies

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
                reply = replies.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(reply, Exception):
                raise reply
            if isinstance(reply, Outcome):
                return reply
            phase = reply.phase
        slow_part = "build" if job.profiles else "parser"
        raise BuildError(f"the {slow_part} took longer than build_timeout, {self._timeout:g} s")

    def _explain_failure(self, child: posix.ChildProcess, error: EOFError | OSError) -> Exception:
        """Stops the process after its connection has failed, and returns the error to raise."""
        try:
            with suppress(subprocess.TimeoutExpired):  # The connection may close before the process has written why.
                child.process.wait(_EXIT_SECONDS)
            size = child.stderr.seek(0, os.SEEK_END)
            child.stderr.seek(max(size - _MAX_STDERR_BYTES, 0))
            stderr = child.stderr.read().decode(errors="replace")
        finally:
            status = self.stop()
        self.check_open()
        # A connection that ends in the middle of a message raises an OSError with no number.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return BuildError(f"the model could not be passed to the builder: {error}", transient=True)
        return _explain_death(status, stderr)


def _exchange(connection: Connection, job: Job, weights: Iterable[Bytes], replies: _Replies) -> None:
    """Sends a job, and queues each reply. The last thing that it queues is the outcome, or else an error."""
    posix.block_sigpipe()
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
    written, _, crash_report = stderr.partition(_CRASH_REPORT)
    has_traceback = _TRACEBACK in written
    if has_traceback:  # Only the exception's own line is kept, and the indented frames are dropped.
        written = re.sub(r"(?m)^(:| .*)$", "", written.rpartition(_TRACEBACK)[2])
    message = written.strip()[-500:]
    if _LACK_OF_RESOURCES.search(message):
        return BuildError(f"the builder ran out of resources: {message}", transient=True)
    crash = posix.crash_name(status, crash_report)
    if crash:
        return BuildError(f"TensorRT crashed ({crash})")
    if status > 0 or has_traceback:
        return DeviceError(f"TensorRT's builder does not start: {message or crash_report[:500] or 'it exits'}")
    return BuildError("the builder process was killed, perhaps for lack of memory", transient=True)


def _reap_when_ended(process: subprocess.Popen[bytes]) -> None:
    """Polls the process at each tick. An idle builder ends by itself, and would be a zombie until the next build."""
    if process.poll() is None:
        finalizers.postpone(partial(_reap_when_ended, process))

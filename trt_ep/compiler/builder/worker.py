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
from typing import IO

from trt_ep.compiler.builder.messages import Job, Outcome, Progress
from trt_ep.errors import BuildError, DeviceError, OptionError, SessionClosed
from trt_ep.host import finalizers, forks, posix
from trt_ep.host.interpreter import python_command, python_environment
from trt_ep.host.locks import process_lock
from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Subgraph
from trt_ep.spec.profiles import Profiles, Ties

log = logging.getLogger("trt_ep.tensorrt")

_TICK_SECONDS = 0.2
_LEAST_PARSER_SECONDS = 10
_LACK_OF_RESOURCES = re.compile(
    r"out ?of ?memory|bad_alloc|MemoryError|cannot allocate|insufficient memory|no space left|too many open files"
    r"|can't start new thread|resource temporarily unavailable",
    re.I,
)
_CRASH_REPORT, _TRACEBACK = "Fatal Python error: ", "Traceback (most recent call last)"
_MAX_LAST_BYTES = 1 << 14
_LAST_WORDS_SECONDS = 1

# Builds that share a GPU spoil each other's timings, and some versions crash.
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
        """With no `gpu`, the builder sees none: the machine's own may be one that TensorRT-RTX refuses."""
        self._visibility = {"CUDA_VISIBLE_DEVICES": ""} if gpu is None else {}
        self._job = Job(b"", {}, options.engine, verbose=options.verbose_builds)
        self._arguments = ["-m", "trt_ep.compiler.builder.child", edition, str(gpu or 0)]
        self._timeout = options.placement.build_timeout
        self._on_progress = on_progress
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: posix.Channel
        self._stderr: IO[bytes]
        self._stderr_start = 0  # Of what the present job has written.
        self._cancelled = cancelled or threading.Event()

    def query(self, model: bytes, weight_sizes: Mapping[str, int]) -> Outcome:
        """What the parser makes of a model. Raises BuildError if it refuses."""
        return self._perform(dataclasses.replace(self._job, model=model, weight_sizes=weight_sizes), ())

    def measure(self, model: bytes, weight_sizes: Mapping[str, int], growth: Growth) -> Outcome:
        """An outcome with the limits up to which the inputs can grow. Raises BuildError if the parser refuses."""
        return self._perform(dataclasses.replace(self._job, model=model, weight_sizes=weight_sizes, growth=growth), ())

    def build(
        self, subgraph: Subgraph, profiles: Profiles, targets: tuple[str, ...], timing_cache: bytes, ties: Ties = ()
    ) -> Outcome:
        """An outcome with a plan. Raises BuildError if there is none."""
        sizes = {name: len(data) for name, data in subgraph.weights.items()}
        job = Job(subgraph.model, sizes, self._job.options, profiles, targets, timing_cache, self._job.verbose, ties)
        while not _one_build_at_a_time.acquire(timeout=_TICK_SECONDS):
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
        if process := self._process:
            process.kill()

    def stop(self) -> int:
        """Ends the process, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        self._channel.close()
        self._stderr.close()
        return process.wait()

    def start(self) -> None:
        """Starts the process, unless it is running."""
        self.check_open()
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        try:
            command = [*python_command(), *self._arguments]
        except FileNotFoundError as error:
            raise DeviceError(
                f"TensorRT's builder needs a Python process of its own, but {error}. Unless it is frozen, set "
                "sys.executable to a Python with the same packages. Or build ahead with: trt-ep build"
            ) from None
        environment = python_environment() | self._visibility
        try:  # This avoids multiprocessing, which would run the caller's script again.
            with forks.blocked():  # A fork would keep the child's ends open, and Popen waits for one to close.
                process, self._channel, self._stderr = posix.start_process(command, environment)
        except OSError as error:
            raise BuildError(f"the builder process could not be started: {error}", transient=True) from None
        self._process, self._stderr_start = process, 0
        _reap_when_ended(process)

    def _perform(self, job: Job, weights: Iterable[Bytes]) -> Outcome:
        self.start()
        try:
            self._channel.send(job, weights)
            outcome = self._await_outcome("build" if job.profiles else "parser")
            self._stderr_start = os.fstat(self._stderr.fileno()).st_size
        except (EOFError, ConnectionError):
            raise self._explain_death() from None
        except OSError as error:
            self.stop()
            raise BuildError(f"the model could not be passed to the builder: {error}", transient=True) from None
        except BaseException:
            self.stop()
            raise
        finally:
            self._on_progress("" if job.profiles else "parsing")
        for level, message in outcome.log:
            # Refusals are routine here: what matters of them ends up in an error or in `explain()`.
            log.log(min(level, logging.INFO) if not job.verbose else logging.INFO, "%s", message)
        if outcome.bad_option:
            raise OptionError(outcome.error)
        if outcome.error and _LACK_OF_RESOURCES.search(outcome.error):
            raise BuildError(_naming_limit(outcome.error), transient=True)
        if outcome.error:
            raise BuildError(outcome.error)
        return outcome

    def _await_outcome(self, who: str) -> Outcome:
        # A short build_timeout is meant to split builds. A parser that gets no time at all would refuse every node.
        seconds = self._timeout if who == "build" else max(self._timeout, _LEAST_PARSER_SECONDS)
        deadline, phase = time.monotonic() + seconds, "parsing"
        while time.monotonic() < deadline:
            self.check_open()
            self._on_progress(phase)
            if self._channel.wait(_TICK_SECONDS):
                message: Outcome | Progress
                message, blocks = self._channel.receive()
                if isinstance(message, Outcome):
                    message.plan = blocks[0] if blocks else b""
                    return message
                phase = message.phase
        raise BuildError(f"the {who} took longer than build_timeout, {self._timeout:g} s")

    def _explain_death(self) -> Exception:
        try:
            with suppress(subprocess.TimeoutExpired):  # The channel may close before the process has said why.
                if self._process:
                    self._process.wait(_LAST_WORDS_SECONDS)
            self._stderr.seek(max(self._stderr_start, self._stderr.seek(0, os.SEEK_END) - _MAX_LAST_BYTES))
            written, _, report = self._stderr.read().decode(errors="replace").partition(_CRASH_REPORT)
        finally:
            status = self.stop()
        self.check_open()
        _, raised, frames = written.rpartition(_TRACEBACK)
        last_words = (re.sub(r"(?m)^(:| .*)$", "", frames) if raised else written).strip()[-500:]
        if _LACK_OF_RESOURCES.search(last_words):
            return BuildError(_naming_limit(f"the builder ran out of resources: {last_words}"), transient=True)
        if crash := posix.crash_name(status, report):
            return BuildError(f"TensorRT crashed ({crash})")
        if status > 0 or raised:
            return DeviceError(
                _naming_limit(f"TensorRT's builder does not start: {last_words or report[:500] or 'it exits'}")
            )
        return BuildError(_naming_limit("the builder process was killed, perhaps for lack of memory"), transient=True)


def _naming_limit(message: str) -> str:
    if (limit := posix.address_limit()) and "ulimit" not in message:
        return f"{message} (its address space is limited to {limit / 1e9:.1f} GB: raise ulimit -v)"
    return message


def _reap_when_ended(process: subprocess.Popen[bytes]) -> None:
    """A builder that has been idle ends by itself, and would stay as a zombie until the next build."""
    if process.poll() is None:
        finalizers.postpone(partial(_reap_when_ended, process))

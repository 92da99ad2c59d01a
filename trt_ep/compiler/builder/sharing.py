"""Shares one builder process among all the sessions that need the same kind."""

from __future__ import annotations

import os
import subprocess
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from trt_ep.errors import BuildError, DeviceError
from trt_ep.host import finalizers, forks, system
from trt_ep.host.child_process import ChildProcess
from trt_ep.host.interpreter import python_command, python_environment
from trt_ep.host.locks import process_lock

POLL_SECONDS = 0.2
"""A wait for the builder notices that its session has closed this often."""

_SESSION_VARIABLES = ("TRT_EP_", "ORT_")  # Only sessions read these, so they do not set two builders apart.


@dataclass(frozen=True)
class Launch:
    """How a builder process is started. Sessions whose launches are equal can share one."""

    command: tuple[str, ...]
    environment: Mapping[str, str] = field(compare=False)
    settings: frozenset[tuple[str, str]]  # These are the variables that the builder may read.
    plugins: tuple[object, ...]  # A library cannot be unloaded, and its layers would be offered to every later job.

    @classmethod
    def of(cls, edition: str, gpu: int | None, plugins: Sequence[str]) -> Launch:
        """Returns the launch in the present environment. Raises DeviceError if there is no Python to run.

        If `gpu` is None, the machine's GPUs are hidden from the builder, since TensorRT-RTX may refuse them.
        """
        try:
            # `multiprocessing.Process` is no use here, because it would run the user's script again.
            command = (*python_command(), "-m", "trt_ep.compiler.builder.child", edition, str(gpu or 0))
        except FileNotFoundError as error:
            raise DeviceError(
                f"TensorRT's builder needs a Python process of its own, but {error}. Unless it is frozen, set "
                "sys.executable to a Python with the same packages. Or build ahead with: trt-ep build"
            ) from None
        environment = python_environment()
        if gpu is None:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"  # On Windows an empty variable counts as unset.
        settings = frozenset(item for item in environment.items() if not item[0].startswith(_SESSION_VARIABLES))
        return cls(command, environment, settings, tuple(map(_identify_file, plugins)))


class SharedBuilder:
    """The process of one launch. It performs one job at a time, and is started again whenever it has ended."""

    def __init__(self, launch: Launch) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._launch = launch
        self._turn = process_lock()
        self._idle: ChildProcess | None = None

    def start(self) -> None:
        """Starts the process, unless it is running. This never waits for a job. Raises BuildError."""
        if self._turn.acquire(blocking=False):
            try:
                self._idle = self._take()
            finally:
                self._turn.release()

    @contextmanager
    def turn(self, check_open: Callable[[], None]) -> Iterator[ChildProcess]:
        """Waits until no other job is under way, and lends the process. Raises BuildError if it cannot be started.

        Only the borrower may kill the process, so that no session can end another's job.
        """
        while not self._turn.acquire(timeout=POLL_SECONDS):
            check_open()
        try:
            check_open()
            child = self._take()
            try:
                yield child
            except BaseException:
                _end(child)  # The connection may hold half a message.
                raise
            self.stop()  # A signal handler that built during this job has left a second process.
            self._idle = child
        finally:
            self._turn.release()

    def stop(self) -> None:
        """Ends the process. No job may be under way."""
        child = self._idle
        self._idle = None
        if child:
            _end(child)

    def _take(self) -> ChildProcess:
        child = self._idle
        if child and child.process.poll() is None:
            self._idle = None
            return child
        self.stop()
        try:
            # A fork at this moment would keep the child's pipes open, and Popen waits for one of them to close.
            with forks.blocked():
                child = system.start_process(self._launch.command, self._launch.environment)
        except OSError as error:
            raise BuildError(f"the builder process could not be started: {error}", transient=True) from None
        _reap_when_ended(child.process)
        return child


_builders: dict[Launch, SharedBuilder] = {}
_builders_lock = process_lock()
_inherited: list[SharedBuilder] = []  # A forked child keeps its parent's here, so that nothing finalizes them.


def join(launch: Launch, user: object) -> SharedBuilder:
    """Returns the launch's builder, and counts `user` among those that need it."""
    with _builders_lock:
        if launch not in _builders:
            _builders[launch] = SharedBuilder(launch)
        builder = _builders[launch]
        builder.users.add(user)
        return builder


def leave(launch: Launch, user: object) -> None:
    """Stops counting `user`, which must have no job under way. The last one to leave ends the process."""
    with _builders_lock:
        builder = _builders.get(launch)
        if builder is None:
            return
        builder.users.discard(user)
        if builder.users:
            return
        del _builders[launch]
    builder.stop()


def _identify_file(path: str) -> object:
    """Returns a value that differs once the path names another file, or the file has been written."""
    try:
        status = os.stat(path)
    except OSError:  # The builder will report that the library does not load.
        return path
    return os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns


def _end(child: ChildProcess) -> None:
    child.process.kill()
    child.connection.close()
    child.stderr.close()
    child.process.wait()


def _reap_when_ended(process: subprocess.Popen[bytes]) -> None:
    """Polls the process at each tick. An idle builder ends by itself, and would be a zombie until the next build."""
    if process.poll() is None:
        finalizers.postpone(partial(_reap_when_ended, process))


def _forget_parents_builders() -> None:
    _inherited.extend(_builders.values())
    _builders.clear()


system.after_fork(_forget_parents_builders)

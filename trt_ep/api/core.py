"""A session's resources, and their life from opening to closing."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trt_ep.api.feeds import FeedChecker
from trt_ep.compiler.source import Source
from trt_ep.engines.program import Program
from trt_ep.errors import SessionClosed
from trt_ep.gpu.device import Device
from trt_ep.gpu.tensors import Gpu
from trt_ep.host import janitor
from trt_ep.host.model_file import ModelFile
from trt_ep.host.ort_model import profile_prefix
from trt_ep.host.posix import after_fork
from trt_ep.runtime.dispatch import Dispatcher
from trt_ep.runtime.executor import Repartitioned
from trt_ep.runtime.run import Run
from trt_ep.runtime.trace import Laps, Trace
from trt_ep.spec.options import Options

Result = TypeVar("Result")

_MOST_DISPATCH_THREADS = 8
_CLOSED = "The session is closed"

_open_cores: weakref.WeakSet[Core] = weakref.WeakSet()


class Core:
    """Holds no reference to its session, so that a session nobody wants can be finalized."""

    def __init__(self, file: ModelFile, options: Options, device: Device | None) -> None:
        self.file = file
        self.options = options
        self.gpu = Gpu(device, options.user_stream) if device else None
        self.trace = Trace(prefix) if (prefix := profile_prefix(options.session_options)) is not None else None
        self.dispatcher = Dispatcher(
            min(options.contexts, _MOST_DISPATCH_THREADS) if options.per_thread else options.contexts
        )
        # An initializer is built into engines, so each set of overridden ones gets a program of its own.
        self.programs: dict[tuple[str, ...], Program] = {}
        self._aborted = False
        self._pid = os.getpid()
        self._opening = threading.Lock()
        self._being_opened: Program | None = None
        self._freeing = threading.Lock()
        self._closers: set[int] = set()
        self._unusable: str | None = None
        self._active: dict[Run, int] = {}  # With the thread of each.
        _open_cores.add(self)
        try:
            self.program = self._open_program(())
        except BaseException:
            self.close()
            raise
        self.signature = self.program.executor.partitioning.signature
        self.feeds = FeedChecker(self.signature, self.gpu)

    def perform(self, action: Callable[..., Result], run_options: Any, *arguments: Any) -> Result:
        """Calls `action(run, *arguments)` with the GPU current, and holds off `close` until it returns."""
        run, gpu, previous = Run(), self.gpu, None
        try:
            self._active[run] = threading.get_ident()
            if self._unusable:
                raise SessionClosed(self._unusable)
            if run_options is not None:
                run.options = run_options
            if self.trace:
                run.laps = Laps(self.trace)
            if gpu:
                previous = gpu.cuda.enter()
            return action(run, *arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Or whoever keeps the error keeps the run's device memory.
            raise
        finally:
            self._active.pop(run, None)  # First, so that a Ctrl-C in here cannot skip it.
            if gpu and previous is not None:
                gpu.cuda.leave(previous)
            if run.laps:
                run.laps.finish("run", "run")

    def run(self, run: Run, names: tuple[str, ...], feed: Mapping[str, Any]) -> list[Any]:
        return self.execute(run, names, self.feeds.check(feed))

    def execute(self, run: Run, names: tuple[str, ...], feeds: Mapping[str, Any]) -> list[Any]:
        """For feeds that are already checked."""
        run.feeds, program = feeds, self.program
        if len(feeds) > len(self.signature.inputs):
            overridden = tuple(sorted(self.feeds.overridable.intersection(feeds)))
            program = self.programs.get(overridden) or self._open_program(overridden)
        while True:
            try:
                return program.executor.run(names, run)
            except Repartitioned:
                continue

    def check_usable(self) -> None:
        if self._unusable:
            raise SessionClosed(self._unusable)

    def close(self, abort: bool = False, wait_for_callbacks: bool = True) -> None:
        """With `abort`, work that is queued or waiting for a build fails, rather than being finished."""
        thread = threading.get_ident()
        if self._pid != os.getpid() or thread in self._closers:  # The second: a signal handler, inside this method.
            return
        if thread in list(self._active.values()):  # A signal handler, inside a run that cannot end before it does.
            self._unusable = _CLOSED
            threading.Thread(target=self.close, name="trt_ep-close").start()
            return
        try:
            self._closers.add(thread)
            if abort:
                self._stop_builds()
            self.dispatcher.drain(cancel=abort)
            self._free()
        finally:
            self._closers.discard(thread)
        if wait_for_callbacks:
            self.dispatcher.join()
        janitor.flush()

    def close_unattended(self) -> None:
        self.close(abort=True, wait_for_callbacks=False)

    def _stop_builds(self) -> None:
        self._aborted = True
        for program in (*self.programs.values(), self._being_opened):
            if program:
                program.cancel()

    def _free(self) -> None:
        with self._freeing:
            self._unusable = _CLOSED
            while self._active:  # Polled, so that runs pay nothing to be waited for.
                time.sleep(0.001)
            for program in self.programs.values():
                program.close()
            if self.gpu:
                self.gpu.close()
            _open_cores.discard(self)

    def _open_program(self, overridden: tuple[str, ...]) -> Program:
        with self._opening:
            if overridden in self.programs:
                return self.programs[overridden]
            program = Program(Source(self.file, overridden, self.options), self.options, self.gpu, self.trace)
            try:
                self._being_opened = program
                if self._aborted:
                    raise SessionClosed(_CLOSED)
                program.open()
            except BaseException:
                program.close()
                raise
            else:
                self.programs = {**self.programs, overridden: program}
            finally:
                self._being_opened = None
            return program


@atexit.register
def _close_all() -> None:
    """While CUDA and TensorRT are still loaded, and in the order that they need."""
    for core in list(_open_cores):
        core.close_unattended()
    janitor.flush()


def _disown_all() -> None:
    for core in _open_cores:
        core._unusable = (
            "This session was opened before the process forked, and CUDA cannot be used across a fork. "
            "Open sessions after forking, or use multiprocessing's spawn method."
        )
        # Never destroyed, not even at exit: that would call into CUDA, and wait for threads that were left behind.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(core))
    _open_cores.clear()


after_fork(_disown_all)

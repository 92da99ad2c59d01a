"""A session's resources, and their life from opening to closing."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from trt_ep.api.feeds import FeedChecker
from trt_ep.compat.option_weights import check_run_options
from trt_ep.compiler.source import Source
from trt_ep.engines import compiled
from trt_ep.engines.build_queue import BuildQueue
from trt_ep.engines.program import Program
from trt_ep.errors import CacheMiss, SessionClosed
from trt_ep.fallback.ort_model import profile_prefix
from trt_ep.gpu.device import Device
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import finalizers, forks
from trt_ep.host.posix import after_fork
from trt_ep.host.threads import Thread, run_sheltered
from trt_ep.runtime.cuda_graph import capture_lock
from trt_ep.runtime.dispatch import Dispatcher
from trt_ep.runtime.run import Run
from trt_ep.runtime.trace import Laps, Trace
from trt_ep.spec.options import Options, Variant

log = logging.getLogger("trt_ep")

Result = TypeVar("Result")

_MAX_DISPATCH_THREADS = 8
_RUNS_BETWEEN_REVIEWS = 256
_TICKS_BETWEEN_REVIEWS = 5
_CLOSED = "The session is closed"

_open_cores: weakref.WeakSet[SessionState] = weakref.WeakSet()


class SessionState:
    """Holds no reference to its session, so that a session nobody wants can be finalized."""

    def __init__(self, file: ModelFile, options: Options, device: Device | None) -> None:
        self.file = file
        self.options = options
        with forks.blocked():
            self.gpu = DeviceResources(device, options.user_stream, capture_lock) if device else None
        self.trace = Trace(prefix) if (prefix := profile_prefix(options.session_options)) is not None else None
        self.dispatcher = Dispatcher(
            min(options.contexts, _MAX_DISPATCH_THREADS) if options.per_thread else options.contexts
        )
        self.programs: dict[Variant, Program] = {}
        self._substitutes: dict[Variant, Program] = {}
        self.runs = 0
        self.is_disowned = False  # Whether this is a copy that a fork made.
        self._builds_cancelled = threading.Event()
        self.builds = BuildQueue(self._builds_cancelled)
        self._pid = os.getpid()
        self._opening = threading.RLock()
        self._being_opened: Program | None = None
        self._freeing = threading.Lock()
        self._closers: set[int] = set()
        self._unusable: str | None = None
        self._active: dict[Run, int] = {}  # With the thread of each.
        _open_cores.add(self)
        try:
            self.program = self._open_program(Variant())
            self.signature = self.program.executor.partitioning.signature
            with forks.blocked():  # It may import ml_dtypes.
                self.feeds = FeedChecker(self.signature, self.gpu)
        except BaseException:
            self.close()
            raise
        if self.gpu:
            finalizers.postpone(partial(_tick, weakref.ref(self), 1))

    def perform(self, action: Callable[..., Result], run_options: Any, *arguments: Any) -> Result:
        """Calls `action(run, *arguments)` with the GPU current, and holds off `close` until it returns."""
        run, gpu, previous = Run(), self.gpu, None
        try:
            self._active[run] = threading.get_ident()
            if self._unusable:
                raise SessionClosed(self._unusable)
            if run_options is not None:
                check_run_options(run_options, bool(self.feeds.overridable))
                run.options = run_options
            if self.trace:
                run.laps = Laps(self.trace)
            if gpu:
                previous = gpu.cuda.enter()
            result = action(run, *arguments)
            del self._active[run]  # Not in `finally`, which a Ctrl-C could skip.
            return result
        except BaseException as error:
            self._active.pop(run, None)
            _clear_frames(error)
            raise
        finally:
            if gpu and previous is not None:
                gpu.cuda.leave(previous)
            if run.laps:
                run.laps.finish("run", "run")

    def run(self, run: Run, names: tuple[str, ...], feed: Mapping[str, Any]) -> list[Any]:
        """For `perform`."""
        return self.execute(run, names, self.feeds.check(feed))

    def program_for(self, feeds: Mapping[str, Any], in_place: tuple[tuple[str, tuple[int, ...]], ...] = ()) -> Program:
        """The one for these overridden initializers and caches, which is opened at first use."""
        variant = Variant(tuple(sorted(self.feeds.overridable.intersection(feeds))), in_place)
        return self.programs.get(variant) or self._substitutes.get(variant) or self._open_variant(variant)

    def execute(
        self, run: Run, names: tuple[str, ...], feeds: Mapping[str, Any], program: Program | None = None
    ) -> list[Any]:
        """For feeds that are already checked."""
        run.feeds = feeds
        if program is None:
            program = self.program if len(feeds) <= len(self.signature.inputs) else self.program_for(feeds)
        self.runs = runs = self.runs + 1
        if not runs % _RUNS_BETWEEN_REVIEWS:
            finalizers.revive()
            self.upkeep(review=True, timed=False)
        return program.run(names, run)

    def upkeep(self, review: bool, timed: bool) -> None:
        """Work that no run should wait long for. Like a run, it holds off `close`."""
        run = Run()
        try:
            self._active[run] = threading.get_ident()
            if self.gpu and not self._unusable:
                for program in list(self.programs.values()):
                    if review:
                        program.trim()
                    if timed:
                        program.save_kernels()
                if review:
                    self.gpu.review()
            del self._active[run]  # As in `perform`.
        except BaseException:
            self._active.pop(run, None)
            raise

    def check_usable(self) -> None:
        """Raises if the session is closed, or belongs to another process."""
        if self._unusable:
            raise SessionClosed(self._unusable)

    def close(self, abort: bool = False) -> None:
        """With `abort`, work that is queued or waiting for a build fails, rather than being finished.

        A Ctrl-C ends only the wait: the closing goes on.
        """
        thread = threading.get_ident()
        if self._pid != os.getpid() or thread in self._closers:  # The second: the callback of a cancelled run.
            return
        if thread in list(self._active.values()):  # A signal handler, inside a run that cannot end before it does.
            self._unusable = _CLOSED
            self._close_later()
            return
        run_sheltered(partial(self._close_here, abort), "trt_ep-close")
        self.dispatcher.join()
        finalizers.flush()

    def close_unattended(self) -> None:
        """For the janitor, and at exit. It waits for no callback."""
        if self._pid == os.getpid():
            self._close_here(abort=True)

    def _close_later(self) -> None:
        try:
            Thread(self.close, "trt_ep-close")
        except RuntimeError:
            finalizers.postpone(self._close_later)

    def _close_here(self, abort: bool) -> None:
        thread = threading.get_ident()
        try:
            self._closers.add(thread)
            if abort:
                self._stop_builds()
            self.dispatcher.drain(cancel=abort)
            self._free()
        finally:
            self._closers.discard(thread)

    def _stop_builds(self) -> None:
        self._builds_cancelled.set()
        for program in (*self.programs.values(), self._being_opened):
            if program and program.compiler:
                program.compiler.interrupt()

    def _free(self) -> None:
        with self._freeing:
            self._unusable = _CLOSED
            while self._active:  # Polled, so that runs pay nothing to be waited for.
                time.sleep(0.001)
            self._stop_builds()
            self.builds.join()
            for program in self.programs.values():
                program.close()
            if self.gpu:
                self.gpu.close()
            _open_cores.discard(self)

    def _open_variant(self, variant: Variant) -> Program:
        """Caches can always be copied instead, which is what happens where their own engine may not be built."""
        with suppress(CacheMiss) if variant.in_place else nullcontext():
            may_build = self.options.on_new_shape in ("build", "background") or self.options.profiles
            if self.options.has_source and (may_build or not variant.in_place or not self.options.build):
                return self._open_program(variant)
        log.warning("The key-value cache is copied at each run, since no engine for its length may be built.")
        plain = variant._replace(in_place=())
        self._substitutes[variant] = self.programs.get(plain) or self._open_program(plain)
        return self._substitutes[variant]

    def _open_program(self, variant: Variant) -> Program:
        with self._opening, forks.blocked():
            if variant in self.programs:
                return self.programs[variant]
            shared = self.trace, self.builds, self._builds_cancelled
            if self.gpu and not self.options.has_source:
                program = compiled.program_of(self.file, self.options, self.gpu, *shared)
            else:
                program = Program(Source(self.file, variant, self.options), self.options, self.gpu, *shared)
            try:
                self._being_opened = program
                if self._builds_cancelled.is_set():
                    raise SessionClosed(_CLOSED)
                program.open()
            except BaseException:
                program.close()
                raise
            else:
                self.programs = {**self.programs, variant: program}
            finally:
                self._being_opened = None
            return program


def _clear_frames(error: BaseException | None) -> None:
    """Or whoever keeps a run's error keeps its device memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _tick(reference: weakref.ref[SessionState], count: int) -> None:
    if (core := reference()) and not core._unusable:
        finalizers.postpone(partial(_tick, reference, count + 1))
        core.upkeep(review=count % _TICKS_BETWEEN_REVIEWS == 0, timed=True)


@atexit.register
def _close_all() -> None:
    """While CUDA and TensorRT are still loaded, and in the order that they need."""
    for core in list(_open_cores):
        core.close_unattended()
    finalizers.flush()


def _disown_all() -> None:
    for core in _open_cores:
        core.is_disowned = True
        core._unusable = (
            "This session was opened before the process forked, and CUDA cannot be used across a fork. "
            "Open sessions after forking, or use multiprocessing's spawn method."
        )
        # Never destroyed, not even at exit: that would call into CUDA, and wait for threads that were left behind.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(core))
    _open_cores.clear()


after_fork(_disown_all)

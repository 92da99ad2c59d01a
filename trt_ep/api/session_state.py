"""A session's resources, and their life from opening to closing."""

from __future__ import annotations

import atexit
import ctypes
import dataclasses
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from trt_ep.api.feeds import FeedChecker
from trt_ep.compat.option_weights import check_run_options
from trt_ep.compiler.source import Source
from trt_ep.engines import cache_lengths
from trt_ep.engines.build_queue import BuildQueue
from trt_ep.engines.compiled import CompiledModel
from trt_ep.engines.program import Program
from trt_ep.errors import CacheMiss, OutOfMemory, SessionClosed
from trt_ep.fallback.ort_model import profile_prefix
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import finalizers, forks, system
from trt_ep.host.threads import run_uninterrupted, start_daemon
from trt_ep.runtime.dispatch import Dispatcher
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import Run, RunOptions
from trt_ep.runtime.trace import Laps, Trace
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.profiles import Shape

log = logging.getLogger("trt_ep")

Result = TypeVar("Result")

_MAX_DISPATCH_THREADS = 8
_MAX_SUBSTITUTES = 64
_RUNS_BETWEEN_TRIMS = 256
_TICKS_BETWEEN_TRIMS = 5
_CLOSED = "The session is closed"
_FORKED = (
    "This session was opened before the process forked, and CUDA cannot be used across a fork. "
    "Open sessions after forking, or use multiprocessing's spawn method."
)
# These say why a KV cache that is bound in place is copied.
_NOT_BUILT = "no engine for its length may be built"
_NOT_COMPILED = (
    "the compiled file has no engine for its length. Build the file with a profile that fixes that length, "
    "such as --profile past_sequence_length=1024"
)
_TOO_MANY_LENGTHS = (
    f"{cache_lengths.MAX_LENGTHS} other lengths have engines of their own, each with a copy of the weights. "
    "Give all caches one length, or fix each length in a profile"
)
_CROWDED = "the GPU has no room for an engine for each of its lengths. Give all caches one length"

_open_states: weakref.WeakSet[SessionState] = weakref.WeakSet()


class SessionState:
    """All that a session owns. It has no reference to the session, so that a session nobody wants can be finalized.

    Closing has three stages, and each lets the work of the later ones go on. The dispatcher refuses new asynchronous
    runs and finishes those that it has. Then `_closed_because` refuses every new call, and those under way finish.
    Last, `_builds_cancelled` stops the builds that no run waits for. To abort is to take that last step first.
    """

    def __init__(self, file: ModelFile, options: Options, device: Device | None) -> None:
        self.file = file
        self.options = options
        self.gpu: SessionResources | None = None
        prefix = profile_prefix(options.session_options)
        self.trace = None if prefix is None else Trace(prefix)
        width = min(options.contexts, _MAX_DISPATCH_THREADS) if options.per_thread else options.contexts
        self.dispatcher = Dispatcher(width)
        self.programs: dict[Variant, Program] = {}
        self.runs = 0
        self._builds_cancelled = threading.Event()
        self.builds = BuildQueue(self._builds_cancelled)
        self._substitutes: dict[Variant, Program] = {}  # These serve the variants that may not be built.
        self._reasons_for_copying: set[str] = set()
        self._has_room_to_copy = True
        self._compiled: CompiledModel | None = None
        self._being_opened: Program | None = None
        self._opening = threading.RLock()
        self._freeing = threading.Lock()
        self._closed_because: str | None = None
        self._active: dict[Run, int] = {}  # Each call under way is here, with the id of its thread.
        try:
            with forks.blocked():
                _open_states.add(self)
                if device:
                    self.gpu = SessionResources(device, options.user_stream)
                    if not options.has_source:
                        self._compiled = CompiledModel(file, options, self.gpu)
                self.program = self.open_program(Variant(), for_output=True)
                self.signature = self.program.executor.partitioning.signature
                self.feeds = FeedChecker(self.signature, self.gpu)
        except BaseException:
            self.close()
            raise
        if self.gpu:
            finalizers.postpone(partial(_tick, weakref.ref(self), 1))

    @property
    def is_disowned(self) -> bool:
        """Whether this is a forked child's copy of its parent's session."""
        return self._closed_because == _FORKED

    def perform(self, action: Callable[..., Result], run_options: RunOptions | None, *arguments: object) -> Result:
        """Returns `action(run, *arguments)` for a new run. Meanwhile the GPU is current, and `close` waits."""
        run = Run()
        gpu = self.gpu
        previous_context = None
        self._active[run] = threading.get_ident()
        try:
            if self._closed_because:
                raise SessionClosed(self._closed_because)
            if run_options is not None:
                check_run_options(run_options, bool(self.feeds.overridable))
                run.options = run_options
            if self.trace:
                run.laps = Laps(self.trace)
            if gpu:
                previous_context = gpu.cuda.enter()
            return action(run, *arguments)
        except BaseException as error:
            _clear_tracebacks(error)
            raise
        finally:
            del self._active[run]
            if gpu and previous_context is not None:
                gpu.cuda.leave(previous_context)
            if run.laps:
                run.laps.finish("run", "run")

    def run(self, run: Run, names: tuple[str, ...], feed: Mapping[str, Any]) -> list[Any]:
        """Checks the feed, and returns the named outputs. Call this through `perform`."""
        return self.execute(run, names, self.feeds.check(feed))

    def execute(
        self, run: Run, names: tuple[str, ...], feeds: Mapping[str, Any], program: Program | None = None
    ) -> list[Any]:
        """Returns the named outputs for feeds that are already checked. Call this through `perform`."""
        run.feeds = feeds
        if program is None:
            overrides_initializers = len(feeds) > len(self.signature.inputs)
            program = self.program_for(feeds) if overrides_initializers else self.program
        self.runs += 1
        if self.runs % _RUNS_BETWEEN_TRIMS == 0:
            finalizers.start_threads()
            self._trim()
        if program.is_thrashing and self._has_room_to_copy:
            try:
                return self._copying(program.source.variant, _CROWDED).run(names, run)
            except OutOfMemory:
                self._has_room_to_copy = False
        return program.run(names, run)

    def program_for(self, feeds: Mapping[str, Any], in_place: tuple[tuple[str, Shape], ...] = ()) -> Program:
        """Returns the program for these overridden initializers and KV caches, which is opened at first use."""
        variant = Variant(tuple(sorted(self.feeds.overridable.intersection(feeds))), in_place)
        return self.programs.get(variant) or self._substitutes.get(variant) or self._open_variant(variant)

    def maintain(self, trim: bool) -> None:
        """Saves new kernels, frees graphs, and with `trim` frees unused GPU memory. `close` waits for this."""
        run = Run()
        self._active[run] = threading.get_ident()
        try:
            if self._closed_because:
                return
            if trim:
                self._trim()
            for program in list(self.programs.values()):
                program.save_kernels()
                program.release_graph(even_if_unbuilt=trim)
        finally:
            del self._active[run]

    def check_usable(self) -> None:
        """Raises SessionClosed if the session is closed, or belongs to another process."""
        if self._closed_because:
            raise SessionClosed(self._closed_because)

    def close(self, abort: bool = False) -> None:
        """Lets the work under way finish, and frees everything. Ctrl-C ends only the wait, and the closing goes on.

        With `abort`, runs that are queued or waiting for a build fail instead.
        """
        if self.is_disowned or sys.is_finalizing():  # In the second case, `_close_all` has already run.
            return
        is_inside_run = threading.get_ident() in list(self._active.values())
        if is_inside_run:
            self._closed_because = _CLOSED
        if is_inside_run or self.dispatcher.is_locked_by_this_thread:
            # The caller is a signal handler, and the call that it has interrupted cannot end before it returns.
            self._close_later()
            return
        run_uninterrupted(partial(self._close_here, abort), "trt_ep-close")
        self.dispatcher.join()
        finalizers.flush()

    def close_unattended(self) -> None:
        """Aborts and frees a session that was dropped, or is still open at exit. It waits for no callback."""
        if not self.is_disowned:
            self._close_here(abort=True)

    def _trim(self) -> None:
        if self.gpu:
            for program in list(self.programs.values()):
                program.trim()
            self.gpu.trim()

    def _close_later(self) -> None:
        try:
            start_daemon(self.close, "trt_ep-close")
        except RuntimeError:
            finalizers.postpone(self._close_later)

    def _close_here(self, abort: bool) -> None:
        if abort:
            self._stop_builds()
        # If the callback of a cancelled run closes the session too, that second call must also cancel.
        self.dispatcher.drain(cancel=self._builds_cancelled.is_set())
        with self._freeing:
            self._closed_because = _CLOSED
            while self._active:  # This is polled, so that runs need not signal their end.
                time.sleep(0.001)
            self._stop_builds()
            self.builds.join()
            for program in self.programs.values():
                program.close()
            self._compiled = None
            if self.gpu:
                self.gpu.close()
            _open_states.discard(self)
            if all(other.file is not self.file for other in list(_open_states)):  # `set_providers` hands it on.
                self.file.close()

    def _stop_builds(self) -> None:
        self._builds_cancelled.set()
        for program in (*self.programs.values(), self._being_opened):
            if program and program.compiler:
                program.compiler.interrupt()

    def _open_variant(self, variant: Variant) -> Program:
        """Opens a variant's program. If its in-place KV caches get no engine, returns one that copies them."""
        with self._opening:
            reason = self._obstacle_to(variant)
            if reason is None:
                if self._compiled:  # The file's engines for a growing cache would hold the same weights for nothing.
                    self.program.unload_if_unused()
                try:
                    return self.open_program(variant)
                except CacheMiss:
                    if not variant.in_place:
                        raise
                    reason = _NOT_BUILT
            if len(self._substitutes) >= _MAX_SUBSTITUTES:
                self._substitutes.clear()
            self._substitutes[variant] = self._copying(variant, reason)
            return self._substitutes[variant]

    def _obstacle_to(self, variant: Variant) -> str | None:
        """Returns why a variant's KV caches cannot be updated in place, or None if they may be."""
        options = self.options
        if self._compiled:
            return None if variant in self._compiled.variants else _NOT_COMPILED
        if not variant.in_place or not options.build or variant in self.programs:
            return None
        if options.on_new_shape not in ("build", "background") and not options.profiles:
            return _NOT_BUILT
        fixed = {each.in_place for each in self.fixed_cache_lengths()}
        others = {each.in_place for each in self.programs} - fixed - {()}
        is_welcome = variant.in_place in fixed | others or len(others) < cache_lengths.MAX_LENGTHS
        return None if is_welcome else _TOO_MANY_LENGTHS

    def _copying(self, variant: Variant, reason: str) -> Program:
        """Returns the program that serves a variant by copying its KV caches. It warns once for each reason."""
        if reason not in self._reasons_for_copying:
            self._reasons_for_copying.add(reason)
            log.warning("The key-value cache is copied at each run, since %s.", reason)
        plain = variant._replace(in_place=())
        return self.programs.get(plain) or self.open_program(plain)

    def fixed_cache_lengths(self) -> list[Variant]:
        """Returns the variant for each length of the KV caches that a profile fixes."""
        return cache_lengths.fixed_by_profiles(self.program.partitioning, self.program.user_profiles)

    def open_program(self, variant: Variant, for_output: bool = False) -> Program:
        """Returns a variant's own program. `for_output` puts it in the compiled file, if the session writes one."""
        with self._opening, forks.blocked():
            if variant in self.programs:
                return self.programs[variant]
            shared = (self.trace, self.builds, self._builds_cancelled)
            options = self.options if for_output else dataclasses.replace(self.options, output=None)
            if self._compiled:
                program = self._compiled.program(variant, *shared)
            else:
                program = Program(Source(self.file, variant, options), options, self.gpu, *shared)
            try:
                self._being_opened = program
                if self._builds_cancelled.is_set():
                    raise SessionClosed(_CLOSED)
                program.open()
            except BaseException:
                program.close()
                raise
            else:
                self.programs = {**self.programs, variant: program}  # Other threads may be reading the old dict.
            finally:
                self._being_opened = None
            return program


def _clear_tracebacks(error: BaseException | None) -> None:
    """Clears the variables in an error's tracebacks. Whoever keeps the error would otherwise keep device memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _tick(reference: weakref.ref[SessionState], count: int) -> None:
    """Maintains a session at each tick of the finalizer queue, until it is closed or gone."""
    state = reference()
    if state and not state._closed_because:
        finalizers.postpone(partial(_tick, reference, count + 1))
        state.maintain(trim=count % _TICKS_BETWEEN_TRIMS == 0)


@atexit.register
def _close_all() -> None:
    """Closes the open sessions at exit, while CUDA and TensorRT are still loaded."""
    for state in list(_open_states):
        state.close_unattended()
    finalizers.flush()


def _disown_all() -> None:
    """Makes the parent's sessions unusable in a forked child."""
    for state in _open_states:
        state._closed_because = _FORKED
        # The state must never be destroyed, not even at exit. That would call CUDA, and wait for the parent's threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))
    _open_states.clear()


system.after_fork(_disown_all)

"""Asynchronous runs: a bounded queue whose jobs start in order.

A ThreadPoolExecutor would not do. It refuses work once the main thread has returned, and Python joins its threads at
exit, before a build that they wait for can be stopped.
"""

from __future__ import annotations

import logging
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from trt_ep.errors import Fail, SessionClosed
from trt_ep.host import finalizers
from trt_ep.host.threads import CTRL_C_SECONDS, start_daemon

log = logging.getLogger("trt_ep")

Result = TypeVar("Result")

_QUEUED_AHEAD = 8  # This many queued runs keep the GPU busy while the caller prepares more.
_MAX_AWAITING_BUILDS = 32
_CALLBACK_SECONDS = 0.25  # In shared mode, a result waits this long for the callbacks of the one before it.


class _ThreadState(threading.local):
    dispatcher: Dispatcher | None = None  # The thread belongs to this dispatcher.
    is_computing = False  # This is false while the thread runs callbacks.


_this_thread = _ThreadState()


@dataclass
class _QueuedRun:
    future: Future[Any]
    work: Callable[[], object] | None
    delivered: threading.Event = field(default_factory=threading.Event)
    previous_delivered: threading.Event | None = None


class Dispatcher:
    """Computes up to `width` runs at once, on threads that it starts when they are needed.

    A run's callbacks are called on its thread, but no longer count against `width`, so they hold up no other run.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._lock = threading.RLock()
        self._work_available = threading.Condition(self._lock)  # The dispatcher's own threads wait for this.
        self._progress = threading.Condition(self._lock)  # Callers wait for this, in `submit`, `drain` and `join`.
        self._queue: OrderedDict[Future[Any], _QueuedRun] = OrderedDict()
        self._threads: list[threading.Thread] = []
        self._busy = 0  # This counts the runs that have started and whose callbacks have not ended.
        self._computing = 0  # This counts those of them that have no result yet.
        self._awaiting_builds = 0  # This counts those of the computing ones that let others pass.
        self._last_delivered: threading.Event | None = None
        self._is_closed = False

    @property
    def is_locked_by_this_thread(self) -> bool:
        """Whether the caller is a signal handler or a finalizer that has interrupted the dispatcher's bookkeeping."""
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def submit(
        self, work: Callable[[], Result], block: bool, callback: Callable[[Future[Result]], None] | None
    ) -> Future[Result]:
        """Queues `work`, and returns its future. Raises SessionClosed after `drain`.

        With `block` it waits while the queue is full, except in a callback, which would be waiting for itself.
        """
        future: Future[Result] = Future()
        future.add_done_callback(self._drop_if_cancelled)
        if callback:
            future.add_done_callback(callback)
        with self._lock:
            while block and not _this_thread.dispatcher and not self._has_room():
                self._progress.wait(CTRL_C_SECONDS)
            if self._is_closed:
                raise SessionClosed("The session is closed")
            self._queue[future] = _QueuedRun(future, work)
            error = self._wake_or_start_thread()
            if error and not self._threads:
                del self._queue[future]
                raise Fail(f"The run needs a thread, and none can be started: {error}")
        return future

    def drain(self, cancel: bool) -> None:
        """Refuses further work, and waits until every run has its result. `cancel` cancels those not yet started."""
        with self._lock:
            self._is_closed = True
            queued = list(self._queue)
            self._announce_change()
        if cancel:
            for future in queued:
                future.cancel()  # This runs the future's callbacks, so the lock must be free.
        with self._lock:
            self._progress.wait_for(lambda: not self._queue and not self._computing)

    def join(self) -> None:
        """Waits for the callbacks and the threads too, after `drain`. In a callback it returns at once."""
        if _this_thread.dispatcher:
            return
        with self._lock:
            # `Thread.join` is not enough. Once Ctrl-C has interrupted it, Python 3.11 takes the thread for ended.
            self._progress.wait_for(lambda: not self._busy)
        for thread in self._threads:
            thread.join()

    @contextmanager
    def letting_others_pass(self) -> Iterator[None]:
        """Keeps this thread's run from counting against `width` during the block, unless too many already do so."""
        with self._lock:
            may_be_passed = self._awaiting_builds < _MAX_AWAITING_BUILDS
            if may_be_passed:
                self._awaiting_builds += 1
                self._announce_change()
        try:
            yield
        finally:
            if may_be_passed:
                with self._lock:
                    self._awaiting_builds -= 1

    # These four need the lock.

    def _has_room(self) -> bool:
        in_flight = len(self._queue) + self._busy - self._awaiting_builds
        return self._is_closed or in_flight < self.width + _QUEUED_AHEAD

    def _can_start(self) -> bool:
        return bool(self._queue) and self._computing - self._awaiting_builds < self.width

    def _announce_change(self) -> None:
        self._progress.notify_all()
        if self._is_closed:
            self._work_available.notify_all()
        self._wake_or_start_thread()

    def _wake_or_start_thread(self) -> RuntimeError | None:
        """Finds a thread for the next run, if that may start. Returns the error if the system has none to give."""
        if not self._can_start():
            return None
        if len(self._threads) > self._busy:
            self._work_available.notify()
            return None
        try:
            self._threads.append(start_daemon(self._serve, "trt_ep-run"))
        except RuntimeError as error:
            # Waiting for a busy thread is not enough, since each may be in a callback that waits for the next run.
            finalizers.postpone(self._retry_thread)
            return error
        return None

    def _retry_thread(self) -> None:
        with self._lock:
            self._wake_or_start_thread()

    def _drop_if_cancelled(self, future: Future[Any]) -> None:
        if not future.cancelled():
            return
        with self._lock:
            # If a thread has already taken the run, that thread deals with the cancellation.
            dropped = self._queue.pop(future, None)
            self._announce_change()
        if dropped:
            future.set_running_or_notify_cancel()  # Only this call ends a `concurrent.futures.wait` for the future.

    def _serve(self) -> None:
        _this_thread.dispatcher = self
        while run := self._take():
            try:
                self._perform(run)
            except BaseException:  # A future logs an Exception from a callback by itself, but not a SystemExit.
                log.exception("A callback raised")
            run.delivered.set()
            del run  # Its future may hold an error, whose traceback would keep the session alive.
            with self._lock:
                self._busy -= 1
                self._announce_change()

    def _take(self) -> _QueuedRun | None:
        """Waits for a run that may start, and returns it. Returns None once the queue is closed and empty."""
        with self._lock:
            while not self._can_start():
                if self._is_closed and not self._queue:
                    return None
                self._work_available.wait()
            _, run = self._queue.popitem(last=False)
            self._busy += 1
            self._computing += 1
            if self.width == 1:
                run.previous_delivered = self._last_delivered
                self._last_delivered = run.delivered
            self._wake_or_start_thread()
            return run

    def _perform(self, run: _QueuedRun) -> None:
        _this_thread.is_computing = True
        deliver = _compute(run)
        _this_thread.is_computing = False
        with self._lock:
            self._computing -= 1
            self._announce_change()
        # Results are delivered in order. The wait has a limit, because an earlier callback may wait for this result.
        if run.previous_delivered:
            run.previous_delivered.wait(_CALLBACK_SECONDS)
        deliver()


def _compute(run: _QueuedRun) -> Callable[[], None]:
    """Does a run's work, unless it is cancelled. Returns a function that gives its future the result or the error."""
    work = run.work
    run.work = None
    if not work or not run.future.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(run.future.set_result, work())
    except BaseException as error:
        del work  # The traceback keeps this function's variables, and this one would keep the session alive.
        traceback.clear_frames(error.__traceback__)
        return partial(run.future.set_exception, error)


def letting_others_pass() -> AbstractContextManager[None]:
    """Lets later asynchronous runs pass this one while it waits for a build. Shared mode keeps its order instead."""
    dispatcher = _this_thread.dispatcher
    if dispatcher and dispatcher.width > 1 and _this_thread.is_computing:
        return dispatcher.letting_others_pass()
    return nullcontext()

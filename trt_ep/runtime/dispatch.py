"""Asynchronous runs: a bounded queue, started in order.

Not a ThreadPoolExecutor, which refuses work once the main thread has returned, and is joined at exit
before a build that it waits for can be stopped.
"""

from __future__ import annotations

import logging
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from trt_ep.errors import Fail, SessionClosed
from trt_ep.host import finalizers
from trt_ep.host.threads import Bell, Thread

log = logging.getLogger("trt_ep")

_QUEUED_AHEAD = 8  # Enough to keep the GPU fed while the caller prepares more.
_MAX_ASIDE = 32
_PATIENCE_SECONDS = 0.25

_this_thread = threading.local()


class _Job:
    def __init__(self, future: Future[Any], work: Callable[[], Any]) -> None:
        self.future = future
        self.work: Callable[[], Any] | None = work
        self.delivered = threading.Event()
        self.follows: threading.Event | None = None


class Dispatcher:
    """A job's callbacks run on its thread once it has given up its turn, so none can hold up a computation.

    Only its own threads take its lock and change its counts, so a Ctrl-C in a caller cannot leave them wrong.
    A job belongs to whoever takes it out of the queue.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._lock = threading.Lock()
        self._work_bell, self._room_bell = Bell(), Bell()
        self._queue: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()
        self._threads: list[Thread] = []
        self._busy = 0  # Threads that have a job, from its start to the end of its callbacks.
        self._computing = 0
        self._aside = 0  # Of those computing, how many are waiting for a build.
        self._last_started: threading.Event | None = None
        self._closed = False

    def submit(self, work: Callable[[], Any], block: bool, callback: Callable[[Any], None] | None) -> Future[Any]:
        """With `block`, waits while the queue is full. A callback never does: it would be waiting for itself."""
        future: Future[Any] = Future()
        future.add_done_callback(self._drop_if_cancelled)
        if callback:
            future.add_done_callback(callback)
        while block and not _current() and not self._has_room():
            self._room_bell.sleep()
        try:
            if self._closed:
                raise SessionClosed("The session is closed")
            self._queue[future] = work
            problem = self._wake()
            if self._closed and self._withdraw(future):  # The threads may have ended before it was queued.
                raise SessionClosed("The session is closed")
            if problem and not self._threads and self._withdraw(future):
                raise Fail(f"The run needs a thread, and none can be started: {problem}")
        except BaseException:
            self._withdraw(future)
            raise
        return future

    def drain(self, cancel: bool) -> None:
        """Takes no more work, and waits for what it has to be computed or, if not yet started, cancelled."""
        self._closed = True
        for future in list(self._queue) if cancel else ():
            future.cancel()
        self._wake()
        while self._queue or self._computing:
            time.sleep(0.001)

    def join(self) -> None:
        """After `drain`: waits for callbacks too, unless called from one."""
        for thread in () if _current() else self._threads:
            thread.join()

    def _has_room(self) -> bool:
        return self._closed or len(self._queue) + self._busy - self._aside < self.width + _QUEUED_AHEAD

    def _can_start(self) -> bool:
        return bool(self._queue) and self._computing - self._aside < self.width

    def _withdraw(self, future: Future[Any]) -> bool:
        if is_ours := self._queue.pop(future, None) is not None:
            self._wake()
        return is_ours

    def _drop_if_cancelled(self, future: Future[Any]) -> None:
        if self._withdraw(future) and future.cancelled():
            future.set_running_or_notify_cancel()  # Only this ends a `concurrent.futures.wait` for it.

    def _wake(self) -> RuntimeError | None:
        """After every change. Returns the error if a thread was needed and did not start."""
        if self._has_room():
            self._room_bell.ring()
        if self._closed or self._can_start():
            self._work_bell.ring()
        if self._can_start() and len(self._threads) <= self._busy:
            try:
                self._threads.append(Thread(self._serve, "trt_ep-run"))
            except RuntimeError as error:
                finalizers.postpone(self._wake)  # Each busy thread may be in a callback that waits for the next job.
                return error
        return None

    def _serve(self) -> None:
        _this_thread.dispatcher = self
        while job := self._take():
            try:
                self._perform(job)
            except BaseException:  # From a callback. Future logs an Exception by itself, but not a SystemExit.
                log.exception("A callback raised")
            job.delivered.set()
            del job  # Its future may hold an error, whose traceback holds the session.
            with self._lock:
                self._busy -= 1
            self._wake()

    def _take(self) -> _Job | None:
        while True:
            with self._lock:
                job = self._pop() if self._can_start() else None
            if job or (self._closed and not self._queue):
                self._wake()
                return job
            self._work_bell.sleep(None)

    def _pop(self) -> _Job | None:
        self._computing += 1  # First, so that `drain` finds the job in one place or the other.
        try:
            job = _Job(*self._queue.popitem(last=False))
        except KeyError:  # It has just been cancelled.
            self._computing -= 1
            return None
        self._busy += 1
        if self.width == 1:
            job.follows, self._last_started = self._last_started, job.delivered
        return job

    def _perform(self, job: _Job) -> None:
        _this_thread.computing = True
        deliver = _compute(job)
        _this_thread.computing = False
        with self._lock:
            self._computing -= 1
        self._wake()
        # Results come in order, unless an earlier callback lingers: it may be waiting for this one.
        if job.follows:
            job.follows.wait(_PATIENCE_SECONDS)
        deliver()


def _compute(job: _Job) -> Callable[[], None]:
    """Returns what will hand the outcome to the job's future."""
    work, job.work = job.work, None
    if not work or not job.future.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(job.future.set_result, work())
    except BaseException as error:
        del work  # The traceback keeps these frames, and their variables would keep the session.
        traceback.clear_frames(error.__traceback__)
        return partial(job.future.set_exception, error)


def _current() -> Dispatcher | None:
    return getattr(_this_thread, "dispatcher", None)


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Lets later jobs pass one that waits for a build, except in shared mode, which keeps its order."""
    dispatcher = _current()
    if not dispatcher or dispatcher.width == 1 or dispatcher._aside >= _MAX_ASIDE or not _this_thread.computing:
        yield
        return
    with dispatcher._lock:
        dispatcher._aside += 1
    dispatcher._wake()
    try:
        yield
    finally:
        with dispatcher._lock:
            dispatcher._aside -= 1

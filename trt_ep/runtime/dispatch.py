"""Asynchronous runs: a bounded queue, started in order.

Not a ThreadPoolExecutor, which refuses work once the main thread has returned, and is joined at exit
before a build that it waits for can be stopped.
"""

from __future__ import annotations

import logging
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from trt_ep.errors import SessionClosed

log = logging.getLogger("trt_ep")

_QUEUED_AHEAD = 8  # Enough to keep the GPU fed while the caller prepares more.
_MOST_ASIDE = 32
_PATIENCE_SECONDS = 0.25

_this_thread = threading.local()


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self.future: Future[Any] = Future()
        self.delivered = threading.Event()
        self.follows: threading.Event | None = None


class Dispatcher:
    """A job's callbacks run on its thread once it has given up its turn, so none can hold up a computation.

    Only its own threads change its counts, so a Ctrl-C in a caller cannot leave them wrong.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._threads: list[threading.Thread] = []
        self._busy = 0  # Threads that have a job, from its start to the end of its callbacks.
        self._computing = 0
        self._aside = 0  # Of those computing, how many are waiting for a build.
        self._last_started: threading.Event | None = None
        self._closed = False

    def submit(self, work: Callable[[], Any], block: bool, callback: Callable[[Any], None] | None) -> Future[Any]:
        """With `block`, waits while the queue is full. A callback never does: it would be waiting for itself."""
        job = _Job(work)
        if callback:
            job.future.add_done_callback(callback)
        with self._changed:
            if block and not _current():
                self._changed.wait_for(self._has_room)
            if self._closed:
                raise SessionClosed("The session is closed")
            self._queue.append(job)
            self._wake()
        return job.future

    def drain(self, cancel: bool) -> None:
        """Takes no more work, and waits for what it has to be computed or, if not yet started, cancelled."""
        with self._changed:
            self._closed = True
            unwanted = [job.future for job in self._queue] if cancel else []
        for future in unwanted:
            future.cancel()
        with self._changed:
            self._wake()
            self._changed.wait_for(lambda: not self._queue and not self._computing)

    def join(self) -> None:
        """After `drain`: waits for callbacks too, unless called from one."""
        for thread in () if _current() else self._threads:
            if thread.is_alive():
                thread.join()

    def _has_room(self) -> bool:
        return self._closed or len(self._queue) + self._busy - self._aside < self.width + _QUEUED_AHEAD

    def _can_start(self) -> bool:
        return bool(self._queue) and self._computing - self._aside < self.width

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._can_start():
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) <= self._busy:
                self._threads.append(threading.Thread(target=self._serve, name="trt_ep-run", daemon=True))
                try:
                    self._threads[-1].start()
                except RuntimeError:  # The interpreter is exiting, or has too many threads.
                    if not self._busy:
                        self._give_up()

    def _give_up(self) -> None:
        self._closed, jobs = True, list(self._queue)
        self._queue.clear()
        for job in jobs:
            job.future.cancel()

    def _serve(self) -> None:
        _this_thread.dispatcher = self
        while job := self._take():
            try:
                self._perform(job)
            except BaseException:  # From a callback. Future logs an Exception by itself, but not a SystemExit.
                log.exception("A callback raised")
            job.delivered.set()
            del job  # Its future may hold an error, whose traceback holds the session.
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def _take(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._can_start() or (self._closed and not self._queue))
            if not self._queue:
                return None
            job = self._queue.popleft()
            self._busy += 1
            self._computing += 1
            if self.width == 1:
                job.follows, self._last_started = self._last_started, job.delivered
            self._wake()
            return job

    def _perform(self, job: _Job) -> None:
        _this_thread.computing = True
        deliver = _compute(job)
        _this_thread.computing = False
        with self._changed:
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
    if not dispatcher or dispatcher.width == 1 or dispatcher._aside >= _MOST_ASIDE or not _this_thread.computing:
        yield
        return
    with dispatcher._changed:
        dispatcher._aside += 1
        dispatcher._wake()
    try:
        yield
    finally:
        with dispatcher._changed:
            dispatcher._aside -= 1

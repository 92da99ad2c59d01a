"""Asynchronous runs: a bounded queue, started in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trt_ep.errors import SessionClosed

_QUEUED_AHEAD = 8  # Enough to keep the GPU fed while the caller prepares more.
_MOST_THREADS = 1024  # Only callbacks that block make it pass a few.
_PATIENCE_SECONDS = 0.25

_this_thread = threading.local()


def on_dispatch_thread() -> bool:
    return hasattr(_this_thread, "dispatches")


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self.future: Future[Any] = Future()
        self.delivered = threading.Event()
        self.follows: threading.Event | None = None


class Dispatcher:
    """A job's callbacks run on its thread once it has given up its turn, so none can hold up a computation."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._computing = 0
        self._in_flight = 0
        self._last_started: threading.Event | None = None
        self._closed = False
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "trt_ep-run", setattr, (_this_thread, "dispatches", True))

    def submit(self, work: Callable[[], Any], block: bool, callback: Callable[[Any], None] | None) -> Future[Any]:
        """With `block`, waits while the queue is full. A callback never does: it would be waiting for itself."""
        job = _Job(work)
        if callback:
            job.future.add_done_callback(callback)
        with self._changed:
            if block and not on_dispatch_thread():
                self._changed.wait_for(lambda: self._closed or self._in_flight < self._width + _QUEUED_AHEAD)
            if self._closed:
                raise SessionClosed("The session is closed")
            self._in_flight += 1
            self._queue.append(job)
        self._start_more()
        return job.future

    def drain(self) -> None:
        """Takes no more work, and waits for what it has to be computed."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._queue and not self._computing)

    def stop(self, wait: bool) -> None:
        self._threads.shutdown(wait=wait and not on_dispatch_thread())

    def _start_more(self) -> None:
        while True:
            with self._changed:
                if not self._queue or self._computing >= self._width:
                    return
                job = self._queue.popleft()
                self._computing += 1
                if self._width == 1:
                    job.follows, self._last_started = self._last_started, job.delivered
            try:
                self._threads.submit(self._perform, job)
            except RuntimeError:  # The interpreter is exiting.
                job.future.cancel()
                self._count_down(computing=1, in_flight=1)

    def _perform(self, job: _Job) -> None:
        result, error = None, None
        wanted = job.future.set_running_or_notify_cancel()
        try:
            result = job.work() if wanted and job.work else None
        except BaseException as failure:
            error = failure
        self._count_down(computing=1)
        job.work = None  # This may hold the last reference to the session.
        self._start_more()
        try:
            # Results come in order, unless an earlier callback lingers: it may be waiting for this one.
            if job.follows:
                job.follows.wait(_PATIENCE_SECONDS)
            if error:
                job.future.set_exception(error)
            elif wanted:
                job.future.set_result(result)
        finally:
            job.delivered.set()
            self._count_down(in_flight=1)

    def _count_down(self, computing: int = 0, in_flight: int = 0) -> None:
        with self._changed:
            self._computing -= computing
            self._in_flight -= in_flight
            self._changed.notify_all()

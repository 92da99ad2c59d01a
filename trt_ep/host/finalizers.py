"""The finalizer queue: runs clean-up for finalizers, and periodic tasks, on threads of its own.

A finalizer can run on any thread at any moment, under any lock, so it may only queue work.
"""

from __future__ import annotations

import _thread
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from trt_ep.host import system
from trt_ep.host.threads import run_uninterrupted

log = logging.getLogger("trt_ep")

TICK_SECONDS = 2

_Task = Callable[[], object]


class _FinalizerQueue:
    """Runs tasks one at a time. Its two threads, for due tasks and for the clock, exist only while they have work."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets all tasks and threads, as a forked child must."""
        self._due: deque[_Task] = deque()
        self._postponed: deque[_Task] = deque()
        self._lock = threading.RLock()
        self._lock_holder: int | None = None
        self._started_loops: set[Callable[[], None]] = set()

    def defer(self, task: _Task) -> None:
        """Runs `task` soon, on another thread. This never waits, so a finalizer may call it."""
        self._due.append(task)
        self.start_threads()

    def postpone(self, task: _Task) -> None:
        """Runs `task` on another thread at the next tick, which is at most TICK_SECONDS away."""
        self._postponed.append(task)
        self.start_threads()

    def flush(self) -> None:
        """Waits until every deferred task is done. The caller must hold no lock."""
        if self._lock_holder == threading.get_ident():
            self._run_due_tasks()
        elif sys.is_finalizing():
            return  # Python has stopped the other threads, and one of them may hold the lock for ever.
        elif self._due or self._lock_holder:
            run_uninterrupted(self._run_due_tasks, "trt_ep-clean-up")

    def start_threads(self) -> None:
        """Starts each thread that has work, including one that the system refused earlier. This never waits."""
        if self._due:
            self._start(self._work_loop)
        if self._postponed:
            self._start(self._clock_loop)

    def _start(self, loop: Callable[[], None]) -> None:
        if loop in self._started_loops or sys.is_finalizing():
            return
        self._started_loops.add(loop)
        try:
            # `threading.Thread.start` takes a lock and waits, and a finalizer may do neither.
            _thread.start_new_thread(loop, ())
        except RuntimeError:
            self._started_loops.discard(loop)

    def _run_due_tasks(self) -> None:
        with self._lock:
            earlier_holder = self._lock_holder
            self._lock_holder = threading.get_ident()
            try:
                while self._due:
                    try:
                        self._due.popleft()()
                    except Exception as error:
                        log.warning("Clean-up failed: %s", error)
            finally:
                self._lock_holder = earlier_holder

    def _work_loop(self) -> None:
        try:
            self._run_due_tasks()
        finally:
            self._started_loops.discard(self._work_loop)
        self.start_threads()  # A task may have been queued while this thread still counted as started.

    def _clock_loop(self) -> None:
        while self._postponed:
            time.sleep(TICK_SECONDS)
            with suppress(IndexError):
                for _ in range(len(self._postponed)):
                    self._due.append(self._postponed.popleft())
            self._run_due_tasks()
        self._started_loops.discard(self._clock_loop)
        self.start_threads()


_queue = _FinalizerQueue()
defer = _queue.defer
postpone = _queue.postpone
flush = _queue.flush
start_threads = _queue.start_threads
system.after_fork(_queue.reset)

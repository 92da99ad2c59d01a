"""Clean-up on behalf of finalizers, and chores that come round by the clock.

A finalizer can run on any thread at any moment, under any lock, so it may only queue work.
"""

from __future__ import annotations

import _thread
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from trt_ep.host.posix import after_fork

log = logging.getLogger("trt_ep")

TICK_SECONDS = 2


class _Janitor:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._chores: deque[Callable[[], object]] = deque()
        self._working = threading.RLock()
        self._awake = threading.Lock()
        self._postponed: deque[Callable[[], object]] = deque()
        self._ticking = threading.Lock()

    def defer(self, chore: Callable[[], object]) -> None:
        """Runs `chore` soon, on another thread. Never waits."""
        self._chores.append(chore)
        self._wake()

    def postpone(self, chore: Callable[[], object]) -> None:
        """Runs `chore` on another thread at the next tick, which is at most TICK_SECONDS away."""
        self._postponed.append(chore)
        if self._ticking.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._tick, ())
            except RuntimeError:
                self._ticking.release()

    def flush(self) -> None:
        """Returns once all that was deferred is done. The caller must hold no lock."""
        with self._working:
            while self._chores:
                try:
                    self._chores.popleft()()
                except Exception as error:
                    log.warning("Clean-up failed: %s", error)

    def _wake(self) -> None:
        if self._awake.acquire(blocking=False):
            try:
                # threading.Thread.start waits, and takes locks that the interrupted code may hold.
                _thread.start_new_thread(self._work, ())
            except RuntimeError:  # The interpreter is exiting.
                self._awake.release()

    def _tick(self) -> None:
        time.sleep(TICK_SECONDS)
        self._ticking.release()
        with suppress(IndexError):
            while True:
                self._chores.append(self._postponed.popleft())
        self._wake()

    def _work(self) -> None:
        try:
            self.flush()
        finally:
            self._awake.release()
        if self._chores:
            self._wake()


_janitor = _Janitor()
defer = _janitor.defer
postpone = _janitor.postpone
flush = _janitor.flush
after_fork(_janitor.reset)

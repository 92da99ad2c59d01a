"""Clean-up on behalf of finalizers, and chores that come round by the clock.

A finalizer can run on any thread at any moment, under any lock, so it may only queue work.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from trt_ep.host.posix import after_fork
from trt_ep.host.threads import run_sheltered, start_bare

log = logging.getLogger("trt_ep")

TICK_SECONDS = 2


class _Janitor:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._chores: deque[Callable[[], object]] = deque()
        self._postponed: deque[Callable[[], object]] = deque()
        self._working = threading.RLock()
        self._worker: int | None = None  # The thread that holds that lock.
        self._started: set[Callable[[], None]] = set()  # Which of `_work` and `_tick` have a thread.

    def defer(self, chore: Callable[[], object]) -> None:
        """Runs `chore` soon, on another thread. Never waits."""
        self._chores.append(chore)
        self.revive()

    def postpone(self, chore: Callable[[], object]) -> None:
        """Runs `chore` on another thread at the next tick, which is at most TICK_SECONDS away."""
        self._postponed.append(chore)
        self.revive()

    def flush(self) -> None:
        """Returns once all that was deferred is done. The caller must hold no lock."""
        if self._worker == threading.get_ident():
            self._do_chores()
        elif (self._chores or self._worker) and not sys.is_finalizing():  # At exit a worker may never let go.
            run_sheltered(self._do_chores, "trt_ep-clean-up")

    def revive(self) -> None:
        """Starts the threads that are needed, also those that could not be started earlier. Never waits."""
        for needed, task in ((self._chores, self._work), (self._postponed, self._tick)):
            if needed and task not in self._started:
                try:
                    self._started.add(task)
                    start_bare(task)
                except BaseException as error:
                    self._started.discard(task)  # If it did start, a second one does no harm.
                    if not isinstance(error, RuntimeError):
                        raise

    def _do_chores(self) -> None:
        with self._working:
            outer, self._worker = self._worker, threading.get_ident()
            try:
                while self._chores:
                    try:
                        self._chores.popleft()()
                    except Exception as error:
                        log.warning("Clean-up failed: %s", error)
            finally:
                self._worker = outer

    def _tick(self) -> None:
        while self._postponed:
            time.sleep(TICK_SECONDS)
            with suppress(IndexError):
                for _ in range(len(self._postponed)):
                    self._chores.append(self._postponed.popleft())
            self._do_chores()
        self._started.discard(self._tick)
        self.revive()

    def _work(self) -> None:
        try:
            self._do_chores()
        finally:
            self._started.discard(self._work)
        self.revive()


_janitor = _Janitor()
defer = _janitor.defer
postpone = _janitor.postpone
flush = _janitor.flush
revive = _janitor.revive
after_fork(_janitor.reset)

"""Clean-up on behalf of finalizers.

A finalizer can run on any thread at any moment, under any lock, so it may only queue work.
"""

from __future__ import annotations

import _thread
import logging
import threading
from collections import deque
from collections.abc import Callable

from trt_ep.host.posix import after_fork

log = logging.getLogger("trt_ep")


class _Janitor:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._chores: deque[Callable[[], object]] = deque()
        self._working = threading.RLock()
        self._awake = threading.Lock()

    def defer(self, chore: Callable[[], object]) -> None:
        """Runs `chore` soon, on another thread. Never waits."""
        self._chores.append(chore)
        self._wake()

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

    def _work(self) -> None:
        try:
            self.flush()
        finally:
            self._awake.release()
        if self._chores:
            self._wake()


_janitor = _Janitor()
defer = _janitor.defer
flush = _janitor.flush
after_fork(_janitor.reset)

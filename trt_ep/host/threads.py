"""Threads that a Ctrl-C in their caller cannot spoil.

The start of a `threading.Thread`, and a wait for an Event or a Condition, take a lock in Python code. A
KeyboardInterrupt there leaves it held. So callers use only what is one call into C.
"""

from __future__ import annotations

import _thread
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

POLL_SECONDS = 0.05
"""The longest that anyone sleeps on a bell, since an interrupted sleeper may have swallowed its ring."""


class Bell:
    """Wakes one sleeper. A ring with no sleeper is kept for the next."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        """Wakes a sleeper, or the next one to come. Never waits."""
        if self._rings.empty():
            self._rings.put(None)

    def sleep(self, seconds: float | None = POLL_SECONDS) -> None:
        """Waits for a ring, or for this long."""
        with suppress(Empty):
            self._rings.get(timeout=seconds)


class Latch:
    """Something that happens once, and that any number of threads may wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._bell = Bell()

    def set(self) -> None:
        """Releases all who wait, now or later. Never waits."""
        self.is_set = True
        self._bell.ring()

    def wait(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Waits for `set`. `meanwhile` is called now and then, and can end the wait by raising."""
        while not self.is_set:
            meanwhile()
            self._bell.sleep()
        self._bell.ring()  # Each sleeper wakes the next.


def start_bare(work: Callable[[], object]) -> None:
    """Starts a thread that `threading` does not know. Takes no lock. Raises RuntimeError if there is none to be had."""
    if sys.is_finalizing():  # Python 3.11 would start a thread that never runs.
        raise RuntimeError("the interpreter is exiting")
    _thread.start_new_thread(work, ())


class Thread:
    """A daemon thread, started at once. Raises RuntimeError if there is none to be had."""

    def __init__(self, work: Callable[[], object], name: str) -> None:
        self._ended = Latch()
        self._named: threading.Thread | None = None

        def run() -> None:
            try:
                work()
            finally:
                self._ended.set()

        def launch() -> None:
            """A bare thread has no name for logs and debuggers, so it hands the work on if it can."""
            try:
                self._named = threading.Thread(target=run, name=name, daemon=True)
                self._named.start()
            except RuntimeError:
                run()

        start_bare(launch)

    def join(self) -> None:
        """Waits until it has ended."""
        if sys.is_finalizing():  # Python has then stopped every daemon thread, wherever it was.
            return
        self._ended.wait()
        while self._named and self._named.is_alive():
            time.sleep(0)


def run_sheltered(work: Callable[[], object], name: str) -> None:
    """Waits for `work` on another thread, which no signal handler can interrupt. With no thread, does it here."""
    errors: list[BaseException] = []

    def keep_error() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    try:
        thread = Thread(keep_error, name)
    except RuntimeError:
        keep_error()
    else:
        thread.join()
    if errors:
        raise errors.pop()

"""Locks that neither a fork nor a Ctrl-C leaves held by a thread that will never release them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress

from trt_ep.host import forks, posix

_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()


def new_lock() -> threading.RLock:
    """A lock for callers' threads, or for sessions to share. It is re-entrant, so as to know its holder."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def release_after_interrupt(error: BaseException) -> None:
    """Releases this thread's locks after an interrupt, from the outermost frame of a call.

    An interrupt can come between the end of a `with` block and its exit.
    """
    if not isinstance(error, Exception):
        forks.forget_thread()
        for lock in _living():
            with suppress(RuntimeError):  # This thread does not hold it, or no longer.
                while True:
                    lock.release()


def _living() -> Iterator[threading.RLock]:
    return filter(None, (reference() for reference in _locks.valuerefs()))


def _free_those_of_other_threads() -> None:
    for lock in _living():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            posix.reset_lock(lock)


posix.after_fork(_free_those_of_other_threads)

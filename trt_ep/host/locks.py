"""Locks that the whole process shares, and that a forked child can therefore still need."""

from __future__ import annotations

import threading
import weakref

from trt_ep.host import system

_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()


def process_lock() -> threading.RLock:
    """Returns a re-entrant lock that a forked child finds free, even if another thread held it at the fork."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _free_locks_of_other_threads() -> None:
    for lock in list(_locks.values()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            system.reset_lock(lock)


system.after_fork(_free_locks_of_other_threads)

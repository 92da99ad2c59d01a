"""Starts and waits for daemon threads, also while the interpreter exits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

CTRL_C_SECONDS = 0.1
"""On Windows, Ctrl-C wakes no wait for a lock. So a long wait is made of waits of this length."""


def start_daemon(work: Callable[[], object], name: str) -> threading.Thread:
    """Starts a daemon thread and returns it. Raises RuntimeError if the system has no thread to give."""
    if sys.is_finalizing():  # Python 3.11 would wait for ever for a thread that never runs.
        raise RuntimeError("the interpreter is exiting")
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def run_uninterrupted(work: Callable[[], object], name: str) -> None:
    """Runs `work` on another thread and waits for it, so that Ctrl-C ends the wait but not the work.

    Raises what `work` raises. If no thread can be started, the calling thread does the work.
    """
    errors: list[BaseException] = []

    def work_and_keep_error() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    try:
        thread = start_daemon(work_and_keep_error, name)
    except RuntimeError:
        work_and_keep_error()
    else:
        while thread.is_alive():
            thread.join(CTRL_C_SECONDS)
    if errors:
        raise errors.pop()

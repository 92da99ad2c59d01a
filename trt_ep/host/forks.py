"""Makes a fork wait while another thread loads code or a model.

Such a thread holds locks that no one can reset: those of imports, of `cached_property` and of native libraries.
A child that was forked then would wait for them for ever.
"""

from __future__ import annotations

import logging  # noqa: F401  Its hook takes a lock that loading needs. Hooks run in reverse, so it must register first.
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from trt_ep.host import posix

PATIENCE_SECONDS = 10
"""Then the fork goes ahead, and its child can load nothing."""

_blocks: dict[object, tuple[int, bool]] = {}  # The thread in each, and whether it holds off forks. Innermost last.
_forking: set[int] = set()
_overdue: set[int] = set()  # Of those, the threads that have given up waiting.
_is_spoilt = False


@contextmanager
def blocked() -> Iterator[None]:
    """A block in which no other thread forks."""
    if _is_spoilt:
        kind = getattr(sys.modules.get("trt_ep.errors"), "TrtEpError", RuntimeError)  # An import could hang.
        raise kind(
            "This process was forked while another thread was loading a model, and so cannot load one. "
            "Fork before or after that, or use multiprocessing's spawn method."
        )
    block, is_outermost = object(), get_ident() not in _holders()
    try:
        _blocks[block] = get_ident(), True
        if is_outermost:
            _let_forks_pass()
        yield
    finally:
        _blocks.pop(block, None)


@contextmanager
def allowed() -> Iterator[None]:
    """Inside `blocked`, a block that only waits, and perhaps for long."""
    block = object()
    try:
        _blocks[block] = get_ident(), False
        yield
    finally:
        _blocks.pop(block, None)
        if get_ident() in _holders():
            _let_forks_pass()


def _holders() -> set[int]:
    return {thread for thread, holds in dict(_blocks.copy().values()).items() if holds}


def _let_forks_pass() -> None:
    if _forking - {get_ident()}:
        with allowed():
            while _forking - {get_ident()}:
                time.sleep(0.001)


def _before_fork() -> None:
    _forking.add(get_ident())
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _holders() - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)
    if _holders() - {get_ident()}:
        _overdue.add(get_ident())


def _in_parent() -> None:
    _overdue.discard(get_ident())
    _forking.discard(get_ident())


def _in_child() -> None:
    global _is_spoilt
    _is_spoilt |= get_ident() in _overdue
    _forking.clear()
    _overdue.clear()
    for block, (thread, _) in _blocks.copy().items():
        if thread != get_ident():
            del _blocks[block]


posix.around_fork(_before_fork, _in_parent)
posix.after_fork(_in_child)

"""Makes a fork wait while another thread loads code or a model.

Such a thread holds locks that no one can reset: those of imports, of `cached_property` and of native libraries.
A child that was forked then would wait for them for ever.
"""

from __future__ import annotations

# `logging` takes a lock before each fork, and a loading thread needs that lock to finish. Fork hooks run in reverse
# order, so `logging` must register its hook before this module does.
import logging  # noqa: F401
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import NamedTuple

from trt_ep.host import system

PATIENCE_SECONDS = 10
"""How long a fork waits. After that it goes ahead, and its child can load nothing."""


class _Section(NamedTuple):
    """A `blocked` or `allowed` block that a thread is inside."""

    thread: int
    blocks_forks: bool


_sections: dict[object, _Section] = {}  # They are in the order entered, so a thread's innermost is its last.
_forking_threads: set[int] = set()
_timed_out_threads: set[int] = set()  # These threads fork without waiting any longer.
_is_poisoned = False  # This is set in a child that was forked while another thread was loading.


@contextmanager
def blocked() -> Iterator[None]:
    """Keeps other threads from forking during the block. Raises in a child whose fork did not wait for such a block."""
    if _is_poisoned:
        # An import could hang in this process, so the package's own error is used only if it is already loaded.
        error_type = getattr(sys.modules.get("trt_ep.errors"), "TrtEpError", RuntimeError)
        raise error_type(
            "This process was forked while another thread was loading a model, and so cannot load one. "
            "Fork before or after that, or use multiprocessing's spawn method."
        )
    key = object()
    is_outermost = get_ident() not in _blocking_threads()
    try:
        _sections[key] = _Section(get_ident(), blocks_forks=True)
        if is_outermost:
            _wait_for_pending_forks()
        yield
    finally:
        _sections.pop(key, None)


@contextmanager
def allowed() -> Iterator[None]:
    """Allows forks again inside `blocked`, for a block that only waits and may do so for long."""
    key = object()
    try:
        _sections[key] = _Section(get_ident(), blocks_forks=False)
        yield
    finally:
        _sections.pop(key, None)
        if get_ident() in _blocking_threads():
            _wait_for_pending_forks()


def _blocking_threads() -> set[int]:
    """Returns the threads whose innermost section blocks forks."""
    innermost = {section.thread: section for section in _sections.copy().values()}
    return {thread for thread, section in innermost.items() if section.blocks_forks}


def _wait_for_pending_forks() -> None:
    """Lets a fork that has already begun go first, since it may have seen no reason to wait."""
    if _forking_threads - {get_ident()}:
        with allowed():
            while _forking_threads - {get_ident()}:
                time.sleep(0.001)


def _before_fork() -> None:
    _forking_threads.add(get_ident())
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _blocking_threads() - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)
    if _blocking_threads() - {get_ident()}:
        _timed_out_threads.add(get_ident())


def _in_parent() -> None:
    _timed_out_threads.discard(get_ident())
    _forking_threads.discard(get_ident())


def _in_child() -> None:
    global _is_poisoned
    if get_ident() in _timed_out_threads:
        _is_poisoned = True
    _forking_threads.clear()
    _timed_out_threads.clear()
    for key, section in _sections.copy().items():
        if section.thread != get_ident():
            del _sections[key]


system.around_fork(_before_fork, _in_parent)
system.after_fork(_in_child)

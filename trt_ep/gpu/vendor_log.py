"""TensorRT's messages, on their way to `logging`.

TensorRT may log from its own threads while it holds its own locks, so the logger only appends.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

log = logging.getLogger("trt_ep.tensorrt")

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_pending: deque[tuple[int, str]] = deque(maxlen=10_000)
_this_thread = threading.local()  # TensorRT logs an error on the thread whose call fails.


def make_logger(trt: Any) -> Any:
    """An ILogger that records what is at least as severe as its `least_level`. Its `watch` sees every message."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.least_level = logging.WARNING
            self.watch: Callable[[str], None] | None = None

        def log(self, severity: Any, message: str) -> None:
            if self.watch:
                self.watch(message)
            if (level := _LEVELS[int(severity)]) >= self.least_level:
                record(level, message)

    return Logger()


def record(level: int, message: str) -> None:
    """Keeps a message of TensorRT's, with its `logging` level."""
    _pending.append((level, message))
    if level >= logging.ERROR:
        _this_thread.error = f": {message}"


def take() -> list[tuple[int, str]]:
    """The messages of all threads since the last call."""
    taken = []
    try:
        while True:
            taken.append(_pending.popleft())
    except IndexError:
        return taken


def report() -> str:
    """Logs pending messages, and returns this thread's last error as the end of a sentence."""
    for level, message in take():
        log.log(level, "%s", message)
    return str(vars(_this_thread).pop("error", ""))

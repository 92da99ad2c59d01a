"""TensorRT's messages, on their way to `logging`.

TensorRT may log from its own threads while it holds its own locks, so the logger only appends.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Protocol

from trt_ep.gpu.vendor_types import Enumerator, ILogger

log = logging.getLogger("trt_ep.tensorrt")

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_pending: deque[tuple[int, str]] = deque(maxlen=10_000)
_this_thread = threading.local()  # TensorRT logs an error on the thread whose call fails.


class RecordingLogger(ILogger, Protocol):
    """A logger that records each message at least as severe as `least_level`, and shows every message to `watch`."""

    least_level: int
    watch: Callable[[str], None] | None


def make_logger(trt: ModuleType) -> RecordingLogger:
    """Returns a logger for this edition of TensorRT."""

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.least_level = logging.WARNING
            self.watch: Callable[[str], None] | None = None

        def log(self, severity: Enumerator, message: str) -> None:
            if self.watch:
                self.watch(message)
            level = _LEVELS[int(severity)]
            if level >= self.least_level:
                record(level, message)

    return Logger()


def record(level: int, message: str) -> None:
    """Keeps a message of TensorRT's, with its `logging` level."""
    _pending.append((level, message))
    if level >= logging.ERROR:
        _this_thread.error = f": {message}"


def take() -> list[tuple[int, str]]:
    """Returns the messages of all threads since the last call."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(_pending.popleft())
    return taken


def report() -> str:
    """Logs each distinct pending message, and returns this thread's last error as the end of a sentence."""
    for level, message in dict.fromkeys(take()):
        log.log(level, "%s", message)
    return str(vars(_this_thread).pop("error", ""))

"""TensorRT's messages, on their way to `logging`.

TensorRT may log from its own threads while it holds its own locks, so the logger only appends.
"""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

log = logging.getLogger("trt_ep.tensorrt")

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_pending: deque[tuple[int, str]] = deque(maxlen=10_000)


def make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.least_level = logging.WARNING

        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS[int(severity)]
            if level >= self.least_level:
                _pending.append((level, message))

    return Logger()


def take() -> list[tuple[int, str]]:
    """The messages since the last call, each with its `logging` level."""
    taken = []
    try:
        while True:
            taken.append(_pending.popleft())
    except IndexError:
        return taken


def report() -> str:
    """Logs pending messages, and returns the last error among them as the end of a sentence."""
    messages = take()
    for level, message in messages:
        log.log(level, "%s", message)
    return next((f": {message}" for level, message in reversed(messages) if level >= logging.ERROR), "")

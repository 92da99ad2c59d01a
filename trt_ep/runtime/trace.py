"""A Chrome trace of where each thread's time goes, as the host sees it."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from typing import NamedTuple

_MAX_EVENTS = 1_000_000


class _TimedSpan(NamedTuple):
    category: str
    name: str
    thread: int
    thread_name: str
    start: int
    end: int


class Trace:
    """A session's timed spans, from all its threads."""

    def __init__(self, prefix: str) -> None:
        self.started_ns = time.time_ns()
        self._prefix = prefix
        self._origin = time.perf_counter_ns()
        self._spans: deque[_TimedSpan] = deque(maxlen=_MAX_EVENTS)

    def add(self, category: str, name: str, start: int) -> int:
        """Records a span that ends now, and returns its end."""
        end = time.perf_counter_ns()
        thread_name = threading.current_thread().name
        self._spans.append(_TimedSpan(category, name, threading.get_native_id(), thread_name, start, end))
        return end

    def write(self) -> str:
        """Saves the spans in Chrome's format, and returns the file's path."""
        spans = list(self._spans)
        pid = os.getpid()
        events: list[dict[str, object]] = [
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread}
            | {"ts": (start - self._origin) / 1000, "dur": (end - start) / 1000}
            for category, name, thread, _, start, end in spans
        ]
        events += [
            {"ph": "M", "cat": "thread", "name": "thread_name", "pid": pid, "tid": thread, "args": {"name": name}}
            for thread, name in {span.thread: span.thread_name for span in spans}.items()
        ]
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self.started_ns // 10**9))
        path = f"{self._prefix}_{stamp}_{self.started_ns % 10**9:09d}.json"
        with open(path, "w") as file:
            json.dump(events, file)
        return path


class Laps:
    """A stopwatch that records back-to-back spans on one thread."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._first = time.perf_counter_ns()
        self._last = self._first

    def lap(self, category: str, name: str) -> None:
        """Records a span from the last lap until now."""
        self._last = self._trace.add(category, name, self._last)

    def finish(self, category: str, name: str) -> None:
        """Records a span over the whole of this timer's life."""
        self._trace.add(category, name, self._first)

"""Builds, on a thread of their own, so that a run can wait for one or walk away."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from trt_ep.errors import SessionClosed
from trt_ep.spec.profiles import Shapes


@dataclass
class Build:
    shapes: Shapes
    work: Callable[[], None]
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None


class BuildQueue:
    """At most one build for each engine is pending, and all who need that engine share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[object, Build] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    def pending(self, engine: object) -> Build | None:
        return self._pending.get(engine)

    def request(self, engine: object, build: Build) -> Build:
        """Returns `build`, or the one that was already pending for the engine."""
        with self._lock:
            if self._closed:
                raise SessionClosed("The session is closed")
            if not self._pending:
                self._thread = threading.Thread(target=self._work, name="trt_ep-build", daemon=True)
                self._thread.start()
            return self._pending.setdefault(engine, build)

    def close(self) -> None:
        """Waits for the pending builds, which the caller should first make fail."""
        with self._lock:
            self._closed = True
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        with self._lock:
            entry = next(iter(self._pending.items()), None)
        while entry:
            engine, build = entry
            try:
                build.work()
            except BaseException as error:
                build.error = error
            with self._lock:
                del self._pending[engine]
                entry = next(iter(self._pending.items()), None)
            build.done.set()

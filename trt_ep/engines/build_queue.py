"""Builds, on a thread of their own, so that a run can wait for one or walk away."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from trt_ep.errors import SessionClosed
from trt_ep.runtime.dispatch import stepping_aside
from trt_ep.runtime.run import Run

log = logging.getLogger("trt_ep")

_POLL_SECONDS = 0.05


@dataclass
class Build:
    """Work that should give an engine."""

    run: Run | None  # The one that asked for it, unless that has gone on without it.
    work: Callable[[], None]
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None

    def wait(self, run: Run) -> None:
        """Returns when the work is done, and raises if the run is terminated first."""
        with stepping_aside():
            while not self.done.wait(_POLL_SECONDS):
                run.check_terminate()
        if run.laps:
            run.laps.lap("wait", "wait for a build")


class BuildQueue:
    """At most one build for each engine is pending, and all who need that engine share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[object, Build] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    def pending(self, engine: object) -> Build | None:
        """The build that is queued or under way for an engine."""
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
                if build.run is None and not isinstance(error, SessionClosed):
                    log.warning("A background build failed: %s", error)
            with self._lock:
                del self._pending[engine]
                entry = next(iter(self._pending.items()), None)
            build.done.set()

"""Builds, on a thread of their own, so that a run can wait for one or walk away."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from trt_ep.errors import BuildError, SessionClosed
from trt_ep.host import forks
from trt_ep.host.threads import Latch, Thread
from trt_ep.runtime.dispatch import stepping_aside
from trt_ep.runtime.run import Run

log = logging.getLogger("trt_ep")


@dataclass
class Build:
    """Work that should give an engine."""

    run: Run | None  # The one that asked for it, unless that has gone on without it.
    work: Callable[[], None]
    done: Latch = field(default_factory=Latch)
    error: BaseException | None = None

    def wait(self, run: Run) -> None:
        """Returns when the work is done, and raises if the run is terminated first."""
        with stepping_aside(), forks.allowed():
            self.done.wait(run.check_terminate)
        if run.laps:
            run.laps.lap("wait", "wait for a build")


class BuildQueue:
    """At most one build for each engine is pending, and all who need that engine share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[object, Build] = {}
        self._closed = False

    def pending(self, engine: object) -> Build | None:
        """The build that is queued or under way for an engine."""
        return self._pending.get(engine)

    def request(self, engine: object, build: Build) -> Build:
        """Returns `build`, or the one that was already pending for the engine."""
        queued: SimpleQueue[Build | None] = SimpleQueue()
        try:  # The thread does the queueing too, so that no build is ever queued without one.
            Thread(lambda: self._queue(engine, build, queued), "trt_ep-build")
        except RuntimeError as error:
            build.error = BuildError(f"the build needs a thread, and none can be started: {error}", transient=True)
            build.done.set()
            return build
        if (pending := queued.get()) is None:
            raise SessionClosed("The session is closed")
        return pending

    def close(self) -> None:
        """Waits for the pending builds, which the caller should first make fail."""
        with self._lock:
            self._closed, builds = True, list(self._pending.values())
        for build in builds:
            build.done.wait()

    def _queue(self, engine: object, build: Build, queued: SimpleQueue[Build | None]) -> None:
        with self._lock:
            is_first = not self._pending and not self._closed
            queued.put(None if self._closed else self._pending.setdefault(engine, build))
        if is_first:
            self._work((engine, build))

    def _work(self, entry: tuple[object, Build] | None) -> None:
        while entry:
            engine, build = entry
            try:
                with forks.blocked():
                    build.work()
            except BaseException as error:
                build.error = error
                if build.run is None and not isinstance(error, SessionClosed):
                    log.warning("A background build failed: %s", error)
            with self._lock:
                del self._pending[engine]
                entry = next(iter(self._pending.items()), None)
            build.done.set()

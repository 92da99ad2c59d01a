"""Runs a session's builds on a thread of their own, so that a run can wait for one or go on without it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from trt_ep.errors import BuildError, SessionClosed
from trt_ep.host import forks
from trt_ep.runtime.dispatch import letting_others_pass
from trt_ep.runtime.run import Run

log = logging.getLogger("trt_ep")

_POLL_SECONDS = 0.05  # How soon a waiting run notices `RunOptions.terminate`.


@dataclass
class Build:
    """One job in the queue. If it fails and no run waits for it, the error is logged."""

    work: Callable[[], None]
    is_awaited: bool
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None

    def wait(self, run: Run) -> None:
        """Returns when the work is done. Raises if the run is terminated first."""
        with letting_others_pass(), forks.allowed():
            while not self.done.wait(_POLL_SECONDS):
                run.check_terminate()
        if run.laps:
            run.laps.lap("wait", "wait for a build")


class BuildQueue:
    """Runs builds one at a time, in order. Each owner has at most one pending, which all runs that need it share."""

    def __init__(self, cancelled: threading.Event) -> None:
        """Once `cancelled` is set, the queue takes no more builds."""
        self._cancelled = cancelled
        self._lock = threading.Lock()
        self._pending: dict[object, Build] = {}

    @property
    def is_idle(self) -> bool:
        """Whether no build is queued or under way."""
        return not self._pending

    def pending(self, owner: object) -> Build | None:
        """Returns the build that is queued or under way for a manager or a program."""
        return self._pending.get(owner)

    def request(self, owner: object, build: Build) -> Build:
        """Queues `build` and returns it, or returns the one that was already pending for its owner."""
        with self._lock:
            if self._cancelled.is_set():
                raise SessionClosed("The session is closed")
            if not self._pending:
                try:  # The thread needs the lock first, and so finds the build queued.
                    threading.Thread(target=self._work, name="trt_ep-build", daemon=True).start()
                except RuntimeError as error:
                    build.error = BuildError(f"no thread can be started for the build: {error}", transient=True)
                    build.done.set()
                    return build
            return self._pending.setdefault(owner, build)

    def join(self) -> None:
        """Waits for the pending builds. Set `cancelled` first, which makes them fail soon."""
        with self._lock:
            builds = list(self._pending.values())
        for build in builds:
            build.done.wait()

    def _work(self) -> None:
        with self._lock:
            entry = next(iter(self._pending.items()), None)
        while entry:
            owner, build = entry
            try:
                with forks.blocked():
                    build.work()
            except BaseException as error:
                build.error = error
                if not build.is_awaited and not isinstance(error, SessionClosed):
                    log.warning("A background build failed: %s", error)
            with self._lock:
                del self._pending[owner]
                entry = next(iter(self._pending.items()), None)
            build.done.set()

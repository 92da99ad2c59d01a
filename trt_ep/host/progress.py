"""Tells the user about slow builds: by a status line on a terminal, and otherwise by one line in the log."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from trt_ep.host import forks
from trt_ep.host.threads import start_daemon
from trt_ep.spec import terminal

log = logging.getLogger("trt_ep.progress")
log.setLevel(logging.INFO)  # Its line is no warning, and yet a program that logs only warnings should not seem to hang.

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_PAUSE_SECONDS = 5.0  # Work that follows other work within this time is one wait to the user.


class Progress:
    """What the builder is doing for one model. One thread at a time sets the attributes, and another shows them."""

    def __init__(self, model: str) -> None:
        self.step = ""  # What the builder has been asked to do.
        self.phase = ""  # How far it is with that.
        self.is_awaited = True  # While it is False the program is running, and the terminal is the program's.
        self._model = model
        self._activity = ""
        self._spent = 0.0
        self._ended = 0.0
        self._has_logged = False

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        """Shows the activity once the wait has lasted two seconds, unless TRT_EP_PROGRESS is 0. Blocks may nest."""
        outer = self._activity
        self._activity = activity
        self.step = ""
        self.phase = "preparing"
        try:
            with ExitStack() as stack:
                if not outer and os.environ.get("TRT_EP_PROGRESS") != "0":
                    self._start_watching(stack)
                yield
        finally:
            self._activity = outer

    def _start_watching(self, stack: ExitStack) -> None:
        if time.monotonic() - self._ended > _PAUSE_SECONDS:
            self._spent = 0.0
            self._has_logged = False
        started = time.monotonic() - self._spent
        done = threading.Event()
        with suppress(RuntimeError):  # A build goes on even if there is no thread to show it.
            stack.callback(done.set)  # This ends the thread if Ctrl-C comes while it starts.
            watcher = start_daemon(partial(self._watch, started, done), "trt_ep-progress")
            stack.callback(self._stop_watching, watcher, started, done)

    def _stop_watching(self, watcher: threading.Thread, started: float, done: threading.Event) -> None:
        done.set()
        with forks.allowed():  # The watcher may be letting a fork go first.
            watcher.join()
        self._ended = time.monotonic()
        self._spent = self._ended - started

    def _watch(self, started: float, done: threading.Event) -> None:
        if done.wait(max(started + _QUIET_SECONDS - time.monotonic(), 0)):
            return
        # Forks wait for each write, since a child would find the stream's lock held for ever.
        with suppress(OSError, ValueError, AttributeError):  # The program may have closed stderr, or have none.
            if self.is_awaited and sys.stderr.isatty():
                self._draw_until(done, started)
            elif not self._has_logged:
                self._has_logged = True
                with forks.blocked():
                    self._log()

    def _draw_until(self, done: threading.Event, started: float) -> None:
        while not done.is_set():
            minutes, seconds = divmod(int(time.monotonic() - started), 60)
            doing = ": ".join(filter(None, (self._activity, self.step, self.phase)))
            with forks.blocked():
                terminal.show_status(f"trt_ep [{minutes}:{seconds:02}] {os.path.basename(self._model)}: {doing}")
            done.wait(_REDRAW_SECONDS)
        with forks.blocked():
            terminal.clear_status()

    def _log(self) -> None:
        line = terminal.printable(f"{self._model} needs new engines, which can take minutes: {self._activity}")
        if log.hasHandlers():
            log.info("%s", line)
        else:  # Without a handler, `logging` prints only warnings.
            print(f"trt_ep: {line}", file=sys.stderr, flush=True)

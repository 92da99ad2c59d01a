"""Hands one real builder process from session to session, since starting one takes longer than most tests."""

import pytest

from trt_ep.compiler.builder.worker import Worker

_FIELDS = ("_process", "_channel", "_stderr", "_stderr_start")
_idle = []  # What each process was started with, and its fields.


def _stop_idle():
    while _idle:
        process, channel, stderr, _ = _idle.pop()[1]
        process.kill(), process.wait(), channel.close(), stderr.close()


@pytest.fixture(autouse=True)
def shared_builder(request, monkeypatch):
    """A module that looks at the builder's processes gets them as they ship."""
    if hasattr(request.module, "builder_processes"):
        _stop_idle()
        return
    start, perform = Worker.start, Worker._perform

    def start_or_adopt(worker):
        worker.check_open()
        if worker._process is None and _idle and _idle[-1][0] == (worker._arguments, worker._visibility):
            vars(worker).update(zip(_FIELDS, _idle.pop()[1], strict=True))
        start(worker)

    def perform_and_hand_on(worker, job, weights):
        try:
            return perform(worker, job, weights)
        finally:
            if worker._process and not worker._cancelled.is_set() and not _idle and not job.options.plugins:
                _idle.append(((worker._arguments, worker._visibility), [getattr(worker, name) for name in _FIELDS]))
                worker._process = None

    monkeypatch.setattr(Worker, "start", start_or_adopt)
    monkeypatch.setattr(Worker, "_perform", perform_and_hand_on)


def pytest_sessionfinish():
    _stop_idle()

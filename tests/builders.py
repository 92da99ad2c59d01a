"""Hands one real builder process from session to session, since starting one takes longer than most tests."""

import pytest

from trt_ep.compiler.builder.worker import Worker

_idle = []  # This has at most one process, with the arguments and variables that it was started with.


def _stop_idle():
    while _idle:
        _, child = _idle.pop()
        child.process.kill()
        child.process.wait()
        child.connection.close()
        child.stderr.close()


def _settings(worker):
    return worker._arguments, worker._variables


@pytest.fixture(autouse=True)
def shared_builder(request, monkeypatch):
    """Shares the process, except in a module that looks at the builder's processes, which gets them as they ship."""
    if hasattr(request.module, "builder_processes"):
        _stop_idle()
        return
    start = Worker.start
    perform = Worker._perform

    def start_or_take_over(worker):
        worker.check_open()
        if worker._child is None and _idle and _idle[-1][0] == _settings(worker):
            _, worker._child = _idle.pop()
        start(worker)

    def perform_and_hand_on(worker, job, weights):
        try:
            return perform(worker, job, weights)
        finally:
            if worker._child and not worker._cancelled.is_set() and not _idle and not job.options.plugins:
                _idle.append((_settings(worker), worker._child))
                worker._child = None

    monkeypatch.setattr(Worker, "start", start_or_take_over)
    monkeypatch.setattr(Worker, "_perform", perform_and_hand_on)


def pytest_sessionfinish():
    _stop_idle()

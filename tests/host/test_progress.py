"""What a slow build shows, on a terminal and elsewhere."""

import logging
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from support import ONE_ENGINE, PATIENCE, ROOT, TWO_ENGINES, Gate, finish, python_path, rows, start_python

from trt_ep.compiler.builder.worker import Worker
from trt_ep.host import progress
from trt_ep.spec import terminal


class Terminal:
    def __init__(self):
        self.screen, device = pytest.importorskip("pty").openpty()
        self.stream = os.fdopen(device, "w")
        self.shown = ""

    def read_until(self, pattern):
        while not re.search(pattern, self.shown):
            self.shown += os.read(self.screen, 4096).decode()

    def read_all(self):
        print("<end>", file=self.stream, flush=True)
        self.read_until("<end>")
        return self.shown.partition("<end>")[0]


@pytest.fixture
def screen():
    opened = Terminal()
    yield opened
    opened.stream.close()
    os.close(opened.screen)


@pytest.fixture
def slow(monkeypatch):
    """Every build counts as slow."""
    monkeypatch.delenv("TRT_EP_PROGRESS")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)


@pytest.mark.small_engines
def test_a_terminal_shows_the_engine_the_phase_and_the_time_and_is_left_clean(slow, screen, open_emulated, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen.stream)
    build = Worker.build

    def build_and_wait(worker, *arguments):
        number = next(numbers)
        worker._on_progress("a phase")
        screen.read_until(rf"\rtrt_ep \[\d+:\d\d\] The model in memory: building engine {number} of 2: a phase")
        return build(worker, *arguments)

    numbers = iter((1, 2))
    monkeypatch.setattr(Worker, "build", build_and_wait)
    open_emulated(TWO_ENGINES).run(None, rows(2))
    shown = screen.read_all()
    assert list(numbers) == []
    assert re.search(r"\r +\r$", shown)
    assert "\n" not in shown


def test_the_status_line_is_harmless_fits_and_gives_way_to_a_warning(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen.stream)
    terminal.show_status("\x1b[2J\u6a21" + "x" * 200)
    logging.getLogger("trt_ep").warning("A warning")
    assert screen.read_all() == "\r\\x1b[2J?" + "x" * 71 + "\r" + " " * 79 + "\r"


@pytest.mark.small_engines
def test_without_a_terminal_one_line_is_logged(slow, open_emulated, caplog, capfd, monkeypatch):
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", PATIENCE)
    open_emulated(TWO_ENGINES).run(None, rows(2))
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "The model in memory needs new engines, which can take minutes: partitioning")
    ]
    assert capfd.readouterr() == ("", "")


def test_that_line_is_seen_in_a_program_that_sets_up_no_logging(slow):
    code = """
        import trt_ep, trt_ep.host.progress
        from support import STATIC
        trt_ep.host.progress._QUIET_SECONDS = 0
        trt_ep.InferenceSession(STATIC, device="emulator")
    """
    line = "trt_ep: The model in memory needs new engines, which can take minutes: partitioning\n"
    assert finish(start_python(code)) == ("", line)


@pytest.mark.parametrize("why", ["quick", "turned off", "warm"])
def test_nothing_is_shown(why, slow, screen, open_emulated, monkeypatch, caplog):
    if why == "quick":
        monkeypatch.setattr(progress, "_QUIET_SECONDS", PATIENCE)
    elif why == "turned off":
        monkeypatch.setenv("TRT_EP_PROGRESS", "0")
    else:
        open_emulated(ONE_ENGINE).run(None, rows(2))
        caplog.clear()
    monkeypatch.setattr(sys, "stderr", screen.stream)
    open_emulated(ONE_ENGINE).run(None, rows(2))
    assert (screen.read_all(), caplog.records) == ("", [])
    assert "trt_ep-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_background_build_leaves_the_terminal_to_the_program(slow, screen, open_emulated, monkeypatch):
    session = open_emulated(ONE_ENGINE, on_new_shape="background")
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen.stream)
    logged = threading.Event()
    monkeypatch.setattr(progress.log, "info", lambda *arguments: logged.set())
    with Gate(monkeypatch, Worker, "build"):
        session.run(None, rows(2))
        assert logged.wait(PATIENCE)
    assert screen.read_all() == ""


def test_exec_shows_it_too(slow, screen, tmp_path):
    onnx.save(ONE_ENGINE, tmp_path / "one.onnx")
    (tmp_path / "app.py").write_text(
        "import numpy, onnxruntime, trt_ep.host.progress\n"
        "trt_ep.host.progress._QUIET_SECONDS = 0\n"
        "onnxruntime.InferenceSession('one.onnx').run(None, {'x': numpy.ones((2, 8), 'f')})\n"
    )
    command = [sys.executable, "-m", "trt_ep", "exec", "-v", "--device", "emulator", "app.py"]
    environment = os.environ | {"PYTHONPATH": python_path(ROOT)}
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(screen.read_until, "<end>")
        status = subprocess.call(command, cwd=tmp_path, env=environment, stderr=screen.stream)
        print("<end>", file=screen.stream, flush=True)
    reading.result()
    assert status == 0, screen.shown
    assert re.search(r"\rtrt_ep \[\d+:\d\d\] one.onnx: partitioning", screen.shown)
    assert screen.shown.count("trt-ep: Starting on engine 1 of 1, because the cache misses") == 1

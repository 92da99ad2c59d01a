"""Consoles, dialogs, exit statuses and shells, as only Windows has them."""

import subprocess
import sys

import pytest
from support import PATIENCE, finish, start_python
from systems import press_ctrl_c, windows_only

from trt_ep.compiler.builder.worker import _explain_death
from trt_ep.errors import BuildError, DeviceError
from trt_ep.host import system
from trt_ep.host.interpreter import python_command, python_environment

pytestmark = windows_only("these")

CHILD = """
import ctypes, faulthandler, os, sys
from trt_ep.host import system
system.prepare_child()
faulthandler.enable()
kernel = ctypes.windll.kernel32
connection = system.connect_to_parent(int(sys.argv[1]))
connection.send(eval(connection.recv()))
"""


def ask_child(expression):
    child = system.start_process([*python_command(), "-c", CHILD], python_environment())
    child.connection.send(expression)
    return child


def test_a_child_is_in_this_environment_with_no_launcher_no_window_and_no_dialogs():
    child = ask_child("os.getpid(), sys.prefix, kernel.GetConsoleWindow(), kernel.GetErrorMode() & 3")
    with child.process, child.connection, child.stderr:
        assert child.connection.recv() == (child.process.pid, sys.prefix, 0, 3)


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        ("faulthandler._read_null()", BuildError, "TensorRT crashed (access violation)"),
        ("faulthandler._sigsegv()", BuildError, "TensorRT crashed (access violation)"),
        ("os.abort()", BuildError, "TensorRT crashed (abort)"),
        ("kernel.TerminateProcess(ctypes.c_void_p(-1), 1)", BuildError, "was killed"),
        ("kernel.ExitProcess(0xC0000135)", DeviceError, "does not start"),
        ("1 / 0", DeviceError, "does not start: ZeroDivisionError"),
    ],
)
def test_a_crash_is_told_from_a_kill_and_from_a_failure_to_start(ending, kind, words):
    child = ask_child(ending)
    with child.connection, child.stderr:
        status = child.process.wait(PATIENCE)
        child.stderr.seek(0)
        error = _explain_death(status, child.stderr.read().decode())
    assert type(error) is kind
    assert words in str(error)


def test_a_ctrl_c_that_the_program_handles_spares_the_builder():
    code = """
    import signal, time, trt_ep
    from support import ONE_ENGINE, builder_processes, rows
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    pressed = []
    session = trt_ep.InferenceSession(ONE_ENGINE, device="emulator", min_engine_nodes=1)
    before = builder_processes()
    print(flush=True)
    while not pressed:
        time.sleep(0.01)
    session.run(None, rows(2))
    print(len(before), builder_processes() == before, session.stats().engine_builds)
    """
    process = start_python(code)
    process.stdout.readline()
    press_ctrl_c(process)
    assert finish(process)[0] == "1 True 1\n"


@pytest.mark.parametrize(
    ("python", "start"),
    [
        (r"C:\env\python.exe", r"C:\env\python.exe -m pip"),
        (r"C:\Program Files\python.exe", r'python -m pip --python "C:\Program Files\python.exe"'),
    ],
)
def test_advice_neither_chains_commands_nor_starts_with_a_quote(monkeypatch, python, start):
    """Windows PowerShell has no `&&`, and takes a quoted path for a string to print."""
    monkeypatch.setattr(sys, "executable", python)
    advice = system.pip_commands(["uninstall", "-y", "a"], ["install", "a[b,c]>=1,<2"])
    assert advice == f'{start} uninstall -y a and then: {start} install "a[b,c]>=1,<2"'


def test_cmd_passes_the_advised_words_to_pip(tmp_path):
    (tmp_path / "pip.py").write_text("import sys; print(sys.argv[-2:])")
    printed = subprocess.check_output(system.pip_commands(["install", "a[b,c]>=1,<2"]), shell=True, cwd=tmp_path)
    assert printed.strip() == b"['install', 'a[b,c]>=1,<2']"

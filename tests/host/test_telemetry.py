"""ONNX Runtime's telemetry. A stand-in takes its place here, so that the real one never runs with telemetry on."""

import os
import subprocess
import sys

import pytest
from support import PATIENCE, ROOT, python_path

STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
def disable_telemetry_events():
    print("events disabled", flush=True)
"""
CHILD = "import subprocess, sys, trt_ep; subprocess.run([sys.executable, '-c', 'import onnxruntime'])"


@pytest.fixture
def said(tmp_path):
    """Runs Python with these arguments, and returns what the stand-in printed."""
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)

    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
        environment |= {"PYTHONPATH": python_path(tmp_path, ROOT), **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE).stdout

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "from trt_ep import InferenceSession"],
        ["-c", "from trt_ep import RunOptions"],
        ["-c", "import trt_ep.emulator"],
        ["-c", CHILD],
        ["-m", "trt_ep", "run", "model.onnx"],
        ["-m", "trt_ep", "exec", "program.py"],
    ],
)
def test_telemetry_is_off_before_onnxruntime_is_imported(said, arguments):
    assert set(said(*arguments).splitlines()) == {"imported with 1"}


@pytest.mark.parametrize("program", ["import trt_ep, onnxruntime", "import onnxruntime, trt_ep"])
@pytest.mark.parametrize("value", ["0", ""])
def test_the_users_own_choice_stands(said, program, value):
    assert said("-c", program, ORT_DISABLE_TELEMETRY=value) == f"imported with {value}\n"


def test_later_events_are_stopped_if_the_program_imported_onnxruntime_first(said):
    assert said("-c", "import onnxruntime, trt_ep") == "imported with None\nevents disabled\n"

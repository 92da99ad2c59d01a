"""The package as users get it, away from the checkout."""

import os
import subprocess
import sys

import onnx
import pytest
from support import ROOT, TWO_ENGINES

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*words):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(words, cwd=tmp_path, env=environment, text=True)

    onnx.save(TWO_ENGINES, tmp_path / "model.onnx")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "wheel", "--no-deps", ROOT)
    for source in (*tmp_path.glob("trt_ep-*.whl"), f"git+file://{ROOT}"):
        run("env/bin/pip", "install", source)
        out = run("env/bin/trt-ep", "run", "model.onnx", "--check", "--min-engine-nodes", "1")
        assert "2 TensorRT engines" in out
        assert "Matches ONNX Runtime" in out
        assert "Successfully uninstalled" in run("env/bin/pip", "uninstall", "--yes", "trt-ep")

"""Popular libraries run unedited, on engines, with ONNX Runtime's results. `make test-libraries` installs them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = Path(__file__).parent / "programs"
UNDER_PATCH = """
import runpy, sys, trt_ep
from trt_ep.emulator import Emulator
_, device, *sys.argv = sys.argv
emulator = Emulator()
trt_ep.patch(device=emulator if device == "emulator" else device, build=False)
runpy.run_path(sys.argv[0], run_name="__main__")
assert device != "emulator" or (emulator.calls["execute_async_v3"] and not emulator.violations)
"""


def python(*words):
    """Its stderr. No session may have gone to ONNX Runtime."""
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "without TensorRT" not in done.stderr
    return done.stderr


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("name", "models", "tolerance"),
    [
        ("speak", 1, 2e-3),
        ("find_speech", 1, 1e-4),
        ("embed", 1, 1e-4),
        ("read_text", 3, 1e-3),
        ("extract_features", 1, 1e-4),
    ],
    ids=["Piper", "faster-whisper", "fastembed", "RapidOCR", "Optimum"],
)
def test_a_library_runs_on_engines_by_both_routes(name, models, tolerance, on_gpu, tmp_path):
    program, device = PROGRAMS / f"{name}.py", "cuda:0" if on_gpu else "emulator"
    python(program, tmp_path / "plain.npz")
    said = python("-m", "trt_ep", "exec", "--json", "--device", device, program, tmp_path / "exec.npz")
    python("-c", UNDER_PATCH, device, program, tmp_path / "patch.npz")  # From the cache that exec has filled.

    records = json.loads(said[said.rindex("[\n  {\n") :])
    assert len(records) == models
    for record in records:
        assert record["counts"]["engine_runs"] >= record["counts"]["runs"] > 0
        assert record["flop_share"] > 0.99
    expected = np.load(tmp_path / "plain.npz")
    for route in ("exec", "patch"):
        results = np.load(tmp_path / f"{route}.npz")
        assert list(results) == list(expected) != []
        for key, value in expected.items():
            np.testing.assert_allclose(results[key], value, rtol=tolerance, atol=tolerance, err_msg=f"{route}: {key}")

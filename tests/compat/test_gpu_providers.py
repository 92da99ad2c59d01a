"""ONNX Runtime's CUDA provider is named only where it works, and is silent where it does not."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
from support import ONE_ENGINE, STATIC, TWO_ENGINES, assert_runs_right, finish, rows, start_python
from systems import without_wines_noise

from trt_ep.compat import gpu_providers
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.host import system

TENSORRT = "TensorrtExecutionProvider"

pytestmark = [
    pytest.mark.skipif(CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"),
    pytest.mark.usefixtures("no_gpu"),
]


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Sessions try the CUDA provider only on real hardware."""
    monkeypatch.setattr(EmulatedDevice, "is_hardware", True)
    monkeypatch.setattr(EmulatedDevice, "architecture", "sm89")


@pytest.mark.small_engines
def test_by_default_a_broken_cuda_provider_is_left_out_in_silence(like_a_gpu, open_emulated, capfd, caplog, recwarn):
    with caplog.at_level(logging.INFO, "trt_ep"):
        session = open_emulated(TWO_ENGINES)
    assert_runs_right(session, TWO_ENGINES, rows(2))
    assert session.get_providers() == list(session.get_provider_options()) == [TENSORRT, CPU]
    assert f"{CUDA} does not load" in caplog.text
    assert (capfd.readouterr(), recwarn.list) == (("", ""), [])


@pytest.mark.parametrize("library", ["libmissing.so", "onnxruntime_pybind11_state.*"], ids=["load", "start"])
def test_a_session_that_lists_a_broken_cuda_provider_is_told_the_cause(like_a_gpu, open_emulated, monkeypatch, library):
    """In the second case another library loads in its place, so that only the trial can find the fault."""
    folder = Path(onnxruntime.__file__).parent / "capi"
    found = next(folder.glob(library), None)
    monkeypatch.setitem(gpu_providers._LIBRARIES, CUDA, found or library)
    monkeypatch.setattr(system, "CUDNN", str(found))
    cause = "ONNX Runtime does not start it|CUDA failure 35" if found else "libmissing.so(: cannot open|, or a DLL)"
    with pytest.warns(UserWarning, match=f"{CUDA} does not load, and is left out: .*({cause})") as caught:
        session = open_emulated(ONE_ENGINE, providers=[TENSORRT, CUDA])
    assert [warning.filename.endswith("conftest.py") for warning in caught] == [True]
    assert session.get_providers() == [TENSORRT, CPU]


def test_the_cuda_provider_is_reported_once_it_has_run_a_node(like_a_gpu, open_emulated, monkeypatch):
    """The trial runs on the CPU provider here."""
    monkeypatch.setattr(gpu_providers, "CUDA", CPU)
    monkeypatch.setattr(gpu_providers, "_try_driver", lambda: None)
    assert open_emulated(ONE_ENGINE).get_providers() == [TENSORRT, CUDA, CPU]


def test_the_cuda_provider_is_available_only_if_it_loads_and_asking_prints_nothing():
    code = f"""
        import psutil, trt_ep
        listed = {CUDA!r} in trt_ep.get_available_providers()
        mapped = " ".join(each.path for each in psutil.Process().memory_maps())
        assert listed == ("onnxruntime_providers_cuda" in mapped and "cudnn" in mapped)
    """
    assert finish(start_python(code)) == ("", "")


def test_bench_and_doctor_say_why_the_cuda_provider_is_left_out(tmp_path):
    def command(*words):
        line = [sys.executable, "-m", "trt_ep", *words, "--json"]
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), without_wines_noise(done.stderr)

    onnx.save(STATIC, tmp_path / "model.onnx")
    measured, said = command("bench", tmp_path / "model.onnx", "--threads", "1", "--seconds", "0")
    assert [row["runner"] for row in measured if row["runner"].startswith("onnxruntime")] == ["onnxruntime CPU"]
    assert f"{CUDA} is left out: CUDA finds no GPU" in said
    assert ":onnxruntime:" not in said
    findings, said = command("doctor")
    assert (findings["fallback"]["status"].split()[-1], said) == (CPU, "")
    assert "The CUDA provider does not" in findings["fallback"]["advice"]

"""What trt-ep doctor says of a damaged installation. tests/test_install.py runs its repairs."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from cuda.bindings import runtime as cudart
from support import ROOT
from systems import IS_WINDOWS

from trt_ep.cli import doctor, main, packages
from trt_ep.gpu.edition import RTX, load_edition
from trt_ep.host import system

FAULT = "access violation" if IS_WINDOWS else "Segmentation fault"
DAMAGE = {
    "raises": ("raise ImportError('undefined symbol: Ort')", "ImportError: undefined symbol: Ort"),
    "is empty": ("", "No module named 'onnxruntime.datasets'"),
    "crashes": (
        "import faulthandler; faulthandler._read_null()",
        f"it crashes ({FAULT})",
    ),
}
THEN = " and then: " if IS_WINDOWS else " && "


def install(site, name, version, module=None, code=""):
    """Leaves what pip would."""
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    if module:
        (record / "top_level.txt").write_text(module)
        (site / module).mkdir(exist_ok=True)
        (site / module / "__init__.py").write_text(code)


def trt_ep(site, line, status):
    path = os.pathsep.join([str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "trt_ep", *line.split()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done


@pytest.mark.parametrize(("code", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_with_onnxruntime_broken_it_gives_the_cause_the_repair_and_the_rest(tmp_path, code, cause):
    install(tmp_path, "onnxruntime-gpu", "1.24.4", "onnxruntime", code)
    findings = json.loads(trt_ep(tmp_path, "doctor --json", 1).stdout)
    assert findings["onnxruntime"]["status"].startswith("onnxruntime-gpu 1.24.4 is broken: ")
    assert cause in findings["onnxruntime"]["status"]
    pip = system.pip_commands([])
    repair = f"Run: {pip} uninstall -y onnxruntime-gpu{THEN}{pip} install onnxruntime-gpu==1.24.4"
    assert findings["onnxruntime"]["advice"].replace('"', "") == repair.replace('"', "")
    assert "tensorrt_rtx 1." in findings["edition"]["status"]
    assert findings["cache"]["advice"] is None
    assert "doctor" in trt_ep(tmp_path, "--help", 0).stdout


def test_other_commands_point_to_doctor(tmp_path):
    install(tmp_path, "onnxruntime", "1.24.4", "onnxruntime", DAMAGE["raises"][0])
    assert "undefined symbol: Ort). Run: trt-ep doctor" in trt_ep(tmp_path, "run model.onnx", 1).stderr


def test_another_broken_package_costs_only_its_own_line(tmp_path):
    install(tmp_path, "onnx", "1.19.0", "onnx", "raise RuntimeError('the wrong protobuf')")
    findings = json.loads(trt_ep(tmp_path, "doctor --json", 1).stdout)
    assert findings["self-test"]["status"] == "RuntimeError: the wrong protobuf"
    assert findings["fallback"]["status"].startswith("onnxruntime 1.")


def test_it_names_all_who_share_a_folder_and_none_that_are_hidden(tmp_path):
    for name in ("onnxruntime", "onnxruntime-openvino"):
        install(tmp_path / "first", name, "1.24.1", "onnxruntime")
    install(tmp_path / "first", "onnxruntime-extensions", "0.15", "onnxruntime_extensions")
    for name in ("tensorrt-rtx-cu12", "tensorrt-rtx-cu13"):
        install(tmp_path / "first", name, "1.7", "tensorrt_rtx", "__version__ = '1.7'")
    findings = json.loads(trt_ep(tmp_path / "first", "doctor --json", 1).stdout)
    assert "twice: onnxruntime 1.24.1 and onnxruntime-openvino 1.24.1 share" in findings["onnxruntime"]["status"]
    assert f"uninstall -y onnxruntime onnxruntime-openvino{THEN}" in findings["onnxruntime"]["advice"]
    assert "tensorrt-rtx-cu12 and tensorrt-rtx-cu13 overwrite" in findings["edition"]["advice"]


@pytest.mark.parametrize(
    ("installed", "releases"),
    [
        ({"onnxruntime-gpu": "1.26.0", "cuda-bindings": "13.0.3"}, ">=1.23.2,<1.27"),
        ({"onnxruntime-gpu": "1.27.0", "cuda-bindings": "13.0.3"}, ">=1.28"),
        ({"onnxruntime-gpu": "1.32.0", "nvidia-cudnn-cu12": "9.10.2"}, ">=1.23.2,<1.27"),
        ({"onnxruntime-gpu": "1.23.0", "nvidia-cudnn-cu13": "9.15.1"}, ">=1.28"),
    ],
)
def test_the_libraries_that_it_advises_never_replace_pytorchs(tmp_path, monkeypatch, installed, releases):
    for name, version in installed.items():
        install(tmp_path, name, version)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        command = packages.cuda_libraries_install()
    assert shlex.split(command)[-1] == f"onnxruntime-gpu[cuda,cudnn]{releases}"


@pytest.mark.parametrize(("version", "wanted"), [("1.23.0", ">=1.23.2,<1.27"), ("1.23.2", "==1.23.2")])
def test_a_repair_keeps_the_version_unless_that_is_too_old(tmp_path, monkeypatch, version, wanted):
    install(tmp_path, "onnxruntime-gpu", version)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        command = packages.onnxruntime_repair()
    assert shlex.split(command)[-1] == f"onnxruntime-gpu{wanted}"


@pytest.mark.parametrize(("driver", "too_old"), [(12080, True), (13000, False)])
def test_one_cuda_13_package_is_too_many_for_a_cuda_12_driver(tmp_path, monkeypatch, no_gpu, driver, too_old):
    install(tmp_path, "cuda-bindings", "12.9.4")
    install(tmp_path, "tensorrt-rtx-cu13", "1.7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cudart, "cudaDriverGetVersion", lambda: (0, driver))
    advice = json.loads(CliRunner().invoke(main, "doctor --json").stdout)["driver"]["advice"]
    assert ("tensorrt-rtx-cu13" in advice and "CUDA 12 install" in advice) if too_old else advice is None


@pytest.mark.parametrize(("version", "is_newer"), [("1.7.1.999", False), ("1.7.2.1", True), ("1.10.0.3", True)])
def test_it_says_when_tensorrt_is_newer_than_the_tested_version(monkeypatch, version, is_newer):
    monkeypatch.setattr(load_edition(RTX).trt, "__version__", version)
    advice = doctor._edition().advice or ""
    assert ("newer than the tested version, 1.7.1. To try it, run: trt-ep doctor --self-test" in advice) == is_newer

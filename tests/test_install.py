"""The package as users get it, away from the checkout. Installing is slow, so each test takes one user all the way."""

import json
import os
import re
import subprocess
import sys

import onnx
import pytest
from support import ROOT, TWO_ENGINES

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

CUDA = "CUDAExecutionProvider"


class Environment:
    """A new virtual environment, and a shell in which it is active."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        onnx.save(TWO_ENGINES, folder / "model.onnx")
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"PATH": f"{folder / 'env/bin'}:{os.environ['PATH']}", "PIP_COMPILE": "0"}

    def run(self, script, status=0, cwd=None):
        command = ["bash", "-ec", script]
        done = subprocess.run(command, cwd=cwd or self.folder, env=self.variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def packages(self):
        listed = json.loads(self.run("pip list --format json").stdout)
        return {package["name"].lower().replace("_", "-"): package["version"] for package in listed}

    def doctor(self, status=0):
        done = self.run("trt-ep doctor --json", status)
        assert done.stderr == ""
        return json.loads(done.stdout)

    def follow(self, finding):
        self.run(finding["advice"].split("Run: ")[1])

    def assert_works(self, model="model.onnx --min-engine-nodes 1", engines="2 TensorRT engines"):
        assert CUDA in self.run("python -c 'import onnxruntime as o; print(o.get_available_providers())'").stdout
        self.run("pip check")
        out = self.run(f"trt-ep run {model} --check").stdout
        assert engines in out
        assert "Matches ONNX Runtime" in out

    def assert_sound(self):
        assert "onnxruntime" not in self.packages()
        findings = self.doctor()
        assert [findings[name]["advice"] for name in ("onnxruntime", "edition", "self-test")] == [None] * 3
        self.assert_works()


def documented(heading):
    """The commands under a heading of the manual."""
    section = (ROOT / "docs/install.md").read_text().split(f"## {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def test_a_user_of_onnxruntime_gpu_keeps_it_and_can_repair_it(tmp_path):
    from real_models import MINILM

    env = Environment(tmp_path)
    env.run("pip install onnxruntime-gpu==1.23.2 cuda-bindings==12.9.4 numpy==1.26.4 ml_dtypes==0.5.4")
    before = env.packages()
    env.run(f"pip wheel --no-deps '{ROOT}'")
    for source in ("trt_ep-*.whl", f"'git+file://{ROOT}'"):
        env.run(f"pip uninstall --yes trt-ep && pip install {source}")
        assert before.items() <= env.packages().items()
        assert "onnxruntime" not in env.packages()
        env.assert_works(f"'{MINILM.download()}'", "1 TensorRT engine")

    env.run("pip install onnxruntime")
    assert "installed twice" in env.doctor()["onnxruntime"]["status"]
    env.run("pip uninstall --yes onnxruntime")
    assert "Run: trt-ep doctor" in env.run("trt-ep run model.onnx", status=1).stderr
    broken = env.doctor(status=1)["onnxruntime"]
    assert "onnxruntime-gpu 1.23.2 is broken" in broken["status"]
    env.follow(broken)
    assert before.items() <= env.packages().items()
    env.assert_sound()

    env.run("pip uninstall --yes onnxruntime-gpu")
    missing = env.doctor(status=1)["onnxruntime"]
    assert "not installed" in missing["status"]
    env.follow(missing)
    assert env.packages()["onnxruntime-gpu"].startswith("1.26."), "the last build for this environment's CUDA"
    env.assert_sound()


def test_a_user_of_the_cpu_build_installs_repairs_and_changes_to_cuda_12(tmp_path, no_gpu):
    env = Environment(tmp_path)
    env.run("pip install onnxruntime && pip install .", cwd=ROOT)
    env.assert_works()
    twice = env.doctor()["onnxruntime"]
    assert "installed twice" in twice["status"]
    env.follow(twice)
    env.assert_sound()
    assert "for CUDA 13" in env.doctor()["driver"]["advice"]

    env.run(documented("CUDA 12"), cwd=ROOT)
    assert not [name for name in env.packages() if "cu13" in name]
    assert env.run("python -c 'from onnxruntime import cuda_version as v; print(v)'").stdout.startswith("12.")
    env.assert_sound()
    findings = env.doctor()
    assert "for CUDA 12" in findings["driver"]["advice"]

    # The CUDA 12 provider loads with no driver, so all but a successful run on the GPU can be seen here.
    env.follow(findings["fallback"])
    env.run("pip check")
    fallback = env.doctor()["fallback"]
    assert (CUDA in fallback["status"], "CUDA finds no GPU" in fallback["advice"]) == (False, True)
    (tmp_path / "probe.py").write_text(
        "import trt_ep\n"
        "from trt_ep.compat.gpu_providers import why_no_cuda_fallback\n"
        "from trt_ep.emulator.facade import EmulatedDevice, Emulator\n"
        f"assert {CUDA!r} in trt_ep.get_available_providers()\n"
        "print(why_no_cuda_fallback(EmulatedDevice(Emulator(), 0)))\n"
    )
    done = env.run("python probe.py")
    assert (done.stdout, done.stderr) == ("CUDA driver version is insufficient for CUDA runtime version\n", "")
    env.run("rm -r env")  # Gigabytes, which pytest would keep.

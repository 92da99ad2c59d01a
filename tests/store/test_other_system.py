"""What Linux stored opens on Windows, and the reverse. These run on Linux, and start Windows Python under Wine."""

import os
import subprocess
import sys

import onnx
import pytest
from support import ROOT, TWO_ENGINES, WIDE, python_path, save_with_external_data
from test_releases import CASES, LAST_RELEASE, WRITE, check_out

pytestmark = pytest.mark.wine

LINUX = sys.executable
WINDOWS = ROOT / ".ci/wine-python"
PRECISIONS = {path: precision for path, (_, precision) in CASES.items()}
READ = """
import numpy, onnxruntime, trt_ep
from trt_ep.cli import main
main(["cache", "import", "bundle.zip", "--cache-dir", "imported"], standalone_mode=False)
feed = dict(x=numpy.linspace(-1, 1, 16, dtype="float32").reshape(2, 8))
for path, precision in {cases}.items():
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)
    keywords = dict(device="emulator", min_engine_nodes=1, precision=precision, profiles=[dict(N=(1, 2, 4))])
    sessions = [trt_ep.InferenceSession(path, cache_dir="imported", build=False, **keywords)]
    for form in ("embedded", "beside"):
        device = trt_ep.emulator.Emulator(source=path)
        sessions.append(trt_ep.InferenceSession(path.replace("model", form), device=device, cache=False))
    for session in sessions:
        for got, want in zip(session.run(None, feed), expected, strict=True):
            numpy.testing.assert_allclose(got, want, atol=0.02)
        print("engines", session.stats().engine_runs, session.stats().engine_builds)
"""


def run(python, code, folder):
    """A release that has been checked out in the folder is imported in place of today's code."""
    environment = os.environ | {"PYTHONPATH": python_path(ROOT), "CUDA_VISIBLE_DEVICES": "-1"}
    del environment["TRT_EP_CACHE_DIR"]
    return subprocess.check_output([python, "-c", code], cwd=folder, env=environment, text=True)


@pytest.mark.parametrize(
    ("writer", "release", "reader"),
    [(LINUX, None, WINDOWS), (WINDOWS, None, LINUX), (LINUX, LAST_RELEASE, WINDOWS)],
    ids=["to Windows", "to Linux", "released"],
)
def test_bundles_and_compiled_files_open_on_the_other_system(tmp_path, writer, release, reader):
    if release:
        check_out(release, tmp_path)
    (tmp_path / "two").mkdir()
    onnx.save(TWO_ENGINES, tmp_path / "two/model.onnx")
    save_with_external_data(WIDE, tmp_path / "wide")
    run(writer, WRITE.format(cases=PRECISIONS, compiles=True), tmp_path)
    if release:
        (tmp_path / "trt_ep").rename(tmp_path / "released")
    lines = run(reader, READ.format(cases=PRECISIONS), tmp_path).splitlines()
    assert [line for line in lines if line.startswith("engines")] == ["engines 2 0"] * 3 + ["engines 1 0"] * 3

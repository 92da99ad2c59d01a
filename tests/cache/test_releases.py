"""What the first release stored, and the programs that it shipped, against today's code."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

import onnx
import pytest
from click.testing import CliRunner
from support import (
    ROOT,
    TWO_ENGINES,
    WIDE,
    assert_runs_right,
    builder_processes,
    python_path,
    rows,
    save_with_external_data,
)

import trt_ep
from trt_ep.cli import main
from trt_ep.spec.partitioning import RULES

RELEASE, RELEASED_RULES = "4ab260b", 1
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # The machine's own may be one that TensorRT-RTX refuses.
CASES = {"two/model.onnx": (TWO_ENGINES, None), "wide/model.onnx": (WIDE, "fp16")}
WRITE = """
import trt_ep
from trt_ep.cli import main
for path, precision in {cases}.items():
    keywords = dict(device="emulator", cache_dir="cache", min_engine_nodes=1, precision=precision)
    trt_ep.InferenceSession(path, profiles=[dict(N=(1, 2, 4))], **keywords).close()
main(["cache", "export", "bundle.zip", "--cache-dir", "cache"])
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with that commit's tree, and a cache and a bundle that its code wrote."""
    folder = tmp_path_factory.mktemp("released")
    archive = (
        subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True) if shutil.which("git") else None
    )
    if not archive or archive.returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")
    (folder / "two").mkdir()
    onnx.save(TWO_ENGINES, folder / "two/model.onnx")
    save_with_external_data(WIDE, folder / "wide")
    code = WRITE.format(cases={path: precision for path, (_, precision) in CASES.items()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        patch.setenv("PYTHONPATH", python_path(folder))
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=os.environ | NO_GPU, check=True)
    assert list(folder.glob("cache/v1/*.layout"))
    return folder


@pytest.mark.parametrize("path", CASES)
@pytest.mark.parametrize("form", ["cache", "bundle"])
def test_it_runs_with_build_off_and_is_made_anew_with_build_on(open_emulated, released, tmp_path, caplog, form, path):
    if form == "cache":
        shutil.copytree(released / "cache", tmp_path / "cache")
    else:
        assert CliRunner().invoke(main, ["cache", "import", str(released / "bundle.zip")]).exit_code == 0
    model, precision = CASES[path]
    session = open_emulated(released / path, build=False, precision=precision)
    assert_runs_right(session, model, rows(1), rows(4))
    engines = session.stats().cache_hits
    assert (session.stats().engine_runs, builder_processes()) == (2 * engines, [])
    assert engines >= 1
    assert "older version of trt_ep's rules" in caplog.text
    with pytest.raises(trt_ep.NewShapeError, match="differs in: profiles"):
        session.run(None, rows(5))
    assert_runs_right(
        open_emulated(released / path, build=False, precision=precision, on_new_shape="fallback"), model, rows(5)
    )

    renewed = open_emulated(released / path, precision=precision, profiles=[{"N": (1, 2, 4)}])
    assert (renewed.stats().engine_builds, renewed.stats().cache_hits) == (engines, 0)
    caplog.clear()
    open_emulated(released / path, build=False, precision=precision)
    assert caplog.text == ""
    assert re.search(r"layout .* steps on TensorRT", CliRunner().invoke(main, ["cache", "list"]).stdout)


@pytest.mark.large
@pytest.mark.parametrize("name", ["demo", "threads", "asyncio_server", "io_binding", "build_ahead"])
def test_its_examples_run_as_they_are(released, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT))
    subprocess.run(
        [sys.executable, released / "examples" / f"{name}.py"], cwd=tmp_path, env=os.environ | NO_GPU, check=True
    )


def test_the_rules_get_a_new_version_once_the_graph_layer_changes(released):
    """Otherwise a fix to screening or to a pass would never reach a warm cache."""
    then, now = (
        {path.name: path.read_text() for path in (root / "trt_ep/graph").rglob("*.py")} for root in (released, ROOT)
    )
    assert RELEASED_RULES + (then != now) == RULES

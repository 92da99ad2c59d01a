"""What each release stored, and what it gave TensorRT, against today's code."""

import dataclasses
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from decoders import ATTENTION, decoder
from support import (
    ROOT,
    TWO_ENGINES,
    WIDE,
    assert_runs_right,
    builder_processes,
    floats,
    make_model,
    python_path,
    rows,
    save_with_external_data,
)
from systems import IS_WINDOWS

import trt_ep
from trt_ep.cli import main
from trt_ep.emulator import Emulator
from trt_ep.spec.partitioning import RULES
from trt_ep.store import schemas
from trt_ep.store.cache.folder import Store
from trt_ep.store.codecs import Record
from trt_ep.store.compiled import manifest

RELEASES = {"4ab260b": 1, "4400115": 2}  # Each commit's version of the rules, oldest first. A release adds itself here.
LAST_RELEASE = list(RELEASES)[-1]
WITH_COMPILED_FILES = list(RELEASES)[1:]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # The machine's own may be one that TensorRT-RTX refuses.
CASES = {"two/model.onnx": (TWO_ENGINES, None), "wide/model.onnx": (WIDE, "fp16")}
WRITE = """
import trt_ep
from trt_ep.cli import main
for path, precision in {cases}.items():
    keywords = dict(device="emulator", cache_dir="cache", min_engine_nodes=1, precision=precision)
    keywords["profiles"] = [dict(N=(1, 2, 4))]
    trt_ep.InferenceSession(path, **keywords).close()
    if {compiles}:
        for form, embed in (("embedded", True), ("beside", False)):
            trt_ep.ModelCompiler(None, path, embed, **keywords).compile_to_file(path.replace("model", form))
main(["cache", "export", "bundle.zip", "--cache-dir", "cache"])
"""
BUILD_ALL = """
import glob, sys, numpy, onnx, trt_ep
for path in glob.glob(sys.argv[1] + "/*.onnx"):
    feed = {}
    for value in onnx.load(path).graph.input:
        kind = value.type.tensor_type
        shape = [0 if "past" in dim.dim_param else dim.dim_value or 8 for dim in kind.shape.dim]
        feed[value.name] = numpy.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    for precision in (None, "fp16"):
        keywords = dict(device="emulator", cache_dir=sys.argv[2], min_engine_nodes=1, precision=precision)
        with trt_ep.InferenceSession(path, **keywords) as session:
            session.run(None, feed)
"""
# Between them these meet the partitioner, the fp16 pass, the default ranges and the main families of lowerings.
RULE_MODELS = {
    "cut": TWO_ENGINES,
    "decoder": decoder(ATTENTION, 1),
    "attention": make_model(
        """(float[B,2,S,16] q, float[B,2,16,S] k, float[B,2,S,16] v, float[B,1,1,S] mask) => (float[B,2,S,16] y) {
        s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  a = MatMul(p, v)  y = LayerNormalization(a, gain) }""",
        gain=floats(16),
    ),
    "quantized": make_model(
        """(float[N,64] x) => (float[N,64] y) { q, scale, zero = DynamicQuantizeLinear(x)  n = MatMulInteger(q, w, zero)
        f = Cast<to=1>(n)  g = Mul(f, scale)  y = com.microsoft.MatMulNBits<K=64, N=64, block_size=32>(g, u, s) }""",
        domains=', "com.microsoft": 1',
        w=(floats(64, 64) * 20).astype(np.int8),
        u=np.abs(floats(64, 2, 16) * 40).astype(np.uint8),
        s=floats(128),
    ),
    "image": make_model(
        """(uint8[N,H,W,3] x) => (float[N,4,?,?] y) { t = Transpose<perm=[0,3,1,2]>(x)  f = Cast<to=1>(t)
        c = Conv(f, w)  y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(c) }""",
        w=floats(4, 3, 3, 3),
    ),
}


@pytest.fixture(autouse=True)
def usual_tf32(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)


def run_in(tree, code, *arguments, folder):
    variables = NO_GPU | {"PYTHONPATH": python_path(tree)}
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=folder, env=os.environ | variables, check=True)


def check_out(commit, folder):
    if IS_WINDOWS:
        pytest.skip("no release has run on Windows. test_other_system.py opens there what the last one wrote")
    if not shutil.which("git"):
        pytest.skip("needs git")
    archive = subprocess.run(["git", "archive", commit, "trt_ep"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")


@pytest.fixture(scope="module")
def stored_by(tmp_path_factory):
    """Gives a folder with the cache, the bundle and the compiled files that a release's own code wrote."""
    folders = {}

    def write(commit):
        if commit not in folders:
            folder = tmp_path_factory.mktemp("released")
            check_out(commit, folder)
            (folder / "two").mkdir()
            onnx.save(TWO_ENGINES, folder / "two/model.onnx")
            save_with_external_data(WIDE, folder / "wide")
            cases = {path: precision for path, (_, precision) in CASES.items()}
            run_in(folder, WRITE.format(cases=cases, compiles=commit in WITH_COMPILED_FILES), folder=folder)
            folders[commit] = folder
        return folders[commit]

    return write


@pytest.mark.parametrize("path", CASES)
@pytest.mark.parametrize("form", ["cache", "bundle"])
@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.small_engines
def test_it_runs_with_build_off_and_is_made_anew_with_build_on(
    open_emulated, stored_by, tmp_path, caplog, commit, form, path
):
    released, is_older = stored_by(commit), RELEASES[commit] < RULES
    if form == "cache":
        shutil.copytree(released / "cache", tmp_path / "cache")
    else:
        assert CliRunner().invoke(main, ["cache", "import", str(released / "bundle.zip")]).exit_code == 0
    assert re.search(r"(layout|partitioning) .* on TensorRT", CliRunner().invoke(main, ["cache", "list"]).stdout)
    model, precision = CASES[path]
    session = open_emulated(released / path, build=False, precision=precision)
    assert_runs_right(session, model, rows(1), rows(4), tolerance=1e-2 if precision else 1e-4)
    engines = session.stats().cache_hits
    assert (session.stats().engine_runs, builder_processes()) == (2 * engines, [])
    assert engines >= 1
    assert ("older version of trt_ep's rules" in caplog.text) == is_older
    assert "ranges" in str(session.explain())
    with pytest.raises(trt_ep.NewShapeError, match="differs in: profiles"):
        session.run(None, rows(5))
    assert_runs_right(
        open_emulated(released / path, build=False, precision=precision, on_new_shape="fallback"), model, rows(5)
    )

    renewed = open_emulated(released / path, precision=precision, profiles=[{"N": (1, 2, 4)}])
    assert renewed.stats().engine_builds == (engines if is_older else 0)
    caplog.clear()
    open_emulated(released / path, build=False, precision=precision)
    assert caplog.text == ""


@pytest.mark.parametrize("path", CASES)
@pytest.mark.parametrize("form", ["embedded", "beside"])
@pytest.mark.parametrize("commit", WITH_COMPILED_FILES)
def test_its_compiled_files_run(open_emulated, stored_by, commit, form, path):
    source, (model, precision) = stored_by(commit) / path, CASES[path]
    device = Emulator(source=source)
    assert list(source.parent.glob("beside.*.engine"))
    session = open_emulated(source.with_stem(form), device=device)
    assert_runs_right(session, model, rows(1), rows(4), tolerance=1e-2 if precision else 1e-4)
    assert session.stats().engine_runs == 2 * session.stats().cache_hits > 0
    assert (builder_processes(), device.violations) == ([], [])


@pytest.mark.large
def test_the_rules_get_a_new_version_exactly_when_tensorrt_is_given_something_else(tmp_path):
    """Without a new version a fix would never reach a warm cache, and a needless one rebuilds every user's engines."""
    check_out(LAST_RELEASE, tmp_path / "release")
    for name, model in RULE_MODELS.items():
        onnx.save(model, tmp_path / f"{name}.onnx")

    def given_by(tree, cache):
        run_in(tree, BUILD_ALL, str(tmp_path), cache, folder=tmp_path)
        plans = [key.parts for key in Store(tmp_path / cache, 1 << 40).keys() if key.kind == "engine"]  # noqa: SIM118
        assert len(plans) > len(RULE_MODELS)
        return {(plan["graph"], plan["weights"], plan["profiles"], plan.get("ties")) for plan in plans}

    now = given_by(ROOT, "now")
    assert given_by(ROOT, "again") == now
    assert RELEASES[LAST_RELEASE] + (given_by(tmp_path / "release", "then") != now) == RULES


def test_each_schema_stores_every_field_of_its_record():
    found = [each for module in (schemas, manifest) for each in vars(module).values() if isinstance(each, Record)]
    assert len(found) > 10
    for schema in found:
        fields = {field.name for field in dataclasses.fields(schema.kind)} - {"fallbacks"}
        assert {attribute for attribute, _ in schema.fields.values()} == fields

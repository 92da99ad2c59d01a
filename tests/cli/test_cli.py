"""The trt-ep command, and the examples."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import (
    ONE_ENGINE,
    ROOT,
    STATIC,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    floats,
    make_model,
    reference,
    rows,
    run_python,
)

from trt_ep import get_device
from trt_ep.cli import main
from trt_ep.spec import units
from trt_ep.verify.measure import error_of


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {"one": ONE_ENGINE, "two": TWO_ENGINES, "static": STATIC}.items():
        onnx.save(model, f"{name}.onnx")


def cli(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(line, status=0):
    return json.loads(cli(f"{line} --json", status).stdout)


def test_run_with_files_checks_and_saves():
    np.save("x.npy", rows(3)["x"])
    out = cli("run two.onnx --input x=x.npy --threads 4 --check --output out.npz --min-engine-nodes 1").stdout
    assert "2 TensorRT engines, 1 fallback step" in out
    assert "Matches ONNX Runtime" in out
    assert_same([np.load("out.npz")[name] for name in ("y", "early")], reference(TWO_ENGINES).run(None, rows(3)))


def test_run_without_a_gpu_says_so_first(no_gpu):
    result = cli("run one.onnx")
    assert result.stdout.startswith("Using the emulator, not a GPU. CUDA finds no GPU")
    assert "no GPU" in cli("run one.onnx --device cuda:0", 1).stderr


@pytest.mark.parametrize("given", ["--shape N=5", "--shape x=5x8", "--profile N=1:5:9", "--profile x=1x8:5x8:9x8"])
def test_sample_inputs_take_their_shape_from_the_options(given):
    assert cli_json(f"run one.onnx {given}")["outputs"] == {"y": "float32[5, 8]"}


def test_a_failed_check_sets_the_exit_code():
    assert cli_json("run static.onnx --check --fp16")["matches"]
    assert "differ from ONNX Runtime's: y" in cli("run static.onnx --check --fp16 --tolerance 1e-6", 1).stderr


def test_check_reports_the_error_that_verify_does():
    np.save("x.npy", rows(2)["x"])
    report = cli_json("run static.onnx --input x=x.npy --check --verify --fp16 --min-engine-nodes 1 --output y.npz")
    (expected,) = reference(STATIC).run(None, rows(2))
    assert report["errors"]["y"] == pytest.approx(error_of(np.load("y.npz")["y"], expected, False), rel=0.01)
    assert f"its error is {report['errors']['y']:.2g}," in report["partitions"][0]["verification"]


def test_check_looks_inside_a_sequence():
    graph = "(float[2,8] x) => (seq(float[2,8]) y) { p = MatMul(x, w) y = SequenceConstruct(x, p) }"
    onnx.save(make_model(graph, w=floats(8, 8)), "sequence.onnx")
    line = "run sequence.onnx --check --fp16 --min-engine-nodes 1"
    assert 1e-5 < cli_json(line)["errors"]["y"] < 1e-2
    cli(f"{line} --tolerance 1e-6", 1)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("run absent.onnx", 1, "absent.onnx"),
        ("explain wrong.npy", 1, "wrong.npy is not a whole ONNX model"),
        ("run one.onnx --input x=wrong.npy", 1, "'x' must have shape [N, 8], but has [3]"),
        ("run one.onnx --input x=one.onnx", 1, "one.onnx is not a whole .npy file"),
        ("run one.onnx --input z=wrong.npy", 1, "no input 'z'"),
        ("run one.onnx --shape M=2", 1, "'M'"),
        ("run one.onnx --shape N=99999999999999", 1, "too large"),
        ("run one.onnx --output nowhere/out.npz", 1, os.path.join("nowhere", "out.npz")),
        ("run one.onnx --input x", 2, "NAME=FILE.npy"),
        ("run one.onnx --threads 0", 2, "--threads"),
        ("build one.onnx --profile N=1:2", 2, "min:opt:max"),
        ("build one.onnx --profile N=5:2:9", 2, "in that order"),
        ("build one.onnx --target sm90", 2, "sm89"),
        ("build one.onnx", 1, "Give --profile"),
        ("build static.onnx --cache-dir one.onnx/under", 1, "built, but not kept"),
        ("bench one.onnx --threads 1,x", 2, "1,4,8"),
        ("cache show ffff", 1, "No entries"),
        ("cache prune --max-size lots", 2, "2GB"),
    ],
)
def test_bad_input_gets_one_message(line, status, cause):
    np.save("wrong.npy", floats(3))
    assert cause in cli(line, status).stderr


def test_nothing_native_reaches_the_terminal():
    model = make_model("(float[1,4,8,16] x) => (float[1,4,8,16] y) { y = Attention(x, x, x) }", opset=23)
    onnx.save(model, "crash.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "trt_ep", "run", "crash.onnx", "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["outputs"] == {"y": "float32[1, 4, 8, 16]"}
    assert b"[TRT]" not in done.stderr


def test_explain_in_each_form():
    plan = cli_json("explain two.onnx --min-engine-nodes 1")
    assert [part["backend"] for part in plan["partitions"]] == ["tensorrt", "fallback", "tensorrt"]
    assert (plan["node_share"], plan["partitions"][1]["inputs"]) == (pytest.approx(6 / 7), {"m": "float[N,2,2]"})
    assert "d (Det): TensorRT refuses it: the operator is not implemented" in cli("explain two.onnx").stdout
    picture = cli("explain two.onnx --min-engine-nodes 1 --dot").stdout
    assert 'step1 -> step3 [label="early float[N,8]"]' in picture
    if shutil.which("dot"):
        assert "<svg" in subprocess.check_output(["dot", "-Tsvg"], input=picture, text=True)


def test_doctor_says_what_to_do(no_gpu):
    findings = cli_json("doctor")
    assert findings["edition"]["status"].startswith("tensorrt_rtx 1.")
    assert findings["driver"]["status"] != "none" or "driver" in findings["driver"]["advice"]
    assert "CUDA finds no GPU" in findings["gpu"]["status"]
    assert [findings[name]["advice"] for name in ("self-test", "cache")] == [None, None]
    assert "cannot be written" in cli("doctor --cache-dir static.onnx/absent").stdout


def test_bench_labels_every_emulated_line():
    lines = cli("bench static.onnx --threads 1,2 --seconds 0 --device emulator").stdout.splitlines()[2:]
    runners = ["trt_ep shared", "trt_ep per_thread", "bare TensorRT loop", "onnxruntime CPU"]
    assert [sum(line.startswith(runner) for line in lines) for runner in runners] == [2] * 4
    assert all("emulator" in line for line in lines)


@pytest.mark.small_engines
def test_built_exported_and_imported_engines_run_with_build_off(open_emulated):
    reports = cli_json("build one.onnx two.onnx --profile N=1:2:9 --target sm89 --min-engine-nodes 1 --cache-dir ci")
    assert [report["engine_builds"] for report in reports] == [1, 2]
    assert {entry["parts"]["target"] for entry in cli_json("cache list --cache-dir ci")} == {"sm89"}
    cli("cache export all.zip --cache-dir ci")
    cli("cache import all.zip --dry-run")
    assert cli_json("cache list") == []
    cli("cache import all.zip")
    assert_runs_right(open_emulated("two.onnx", build=False), TWO_ENGINES, rows(9))


def test_list_show_verify_prune_and_clear(tmp_path):
    cli("build static.onnx")
    assert cli("cache dir").stdout.strip() == str(tmp_path / "cache")
    (engine,) = (entry["key"] for entry in cli_json("cache list") if entry["kind"] == "engine")
    assert engine[:12] in cli("cache list").stdout
    assert "key: weights" in cli(f"cache show {engine[:8]}").stdout
    assert cli_json("cache prune --older-than 30d --max-size '1.5 GiB'")["keys"] == []
    assert engine in cli_json("cache prune --max-size 5kB --dry-run")["keys"]
    cli("cache verify")
    path = tmp_path / f"cache/v1/{engine}.engine"
    path.write_bytes(path.read_bytes()[:-1])
    assert list(cli_json("cache verify", 1)["damaged"]) == [engine]
    assert cli_json("cache prune")["keys"] == [engine]
    path.with_name("notes.txt").touch()
    cli("cache clear")
    assert cli_json("cache list") == []
    assert path.with_name("notes.txt").exists()


@pytest.mark.parametrize("fault", ["escaping name", "flipped bit", "truncated", "compressed", "oversize", "incomplete"])
def test_a_bad_bundle_is_refused_whole(tmp_path, monkeypatch, fault):
    cli("build static.onnx --cache-dir ci")
    cli("cache export good.zip --cache-dir ci")
    compression = zipfile.ZIP_DEFLATED if fault == "compressed" else zipfile.ZIP_STORED
    with zipfile.ZipFile("good.zip") as good, zipfile.ZipFile("bad.zip", "w", compression) as bad:
        bad.comment = good.comment
        *first, last = good.namelist()
        for name in first:
            bad.writestr(name, good.read(name))
        data = bytearray(good.read(last))
        data[-1] ^= fault == "flipped bit"
        if fault != "incomplete":
            bad.writestr("../" * (fault == "escaping name") + last, data)
    if fault == "truncated":
        (tmp_path / "bad.zip").write_bytes((tmp_path / "good.zip").read_bytes()[:-200])
    if fault == "oversize":
        monkeypatch.setenv("TRT_EP_CACHE_SIZE", "1kB")
    assert "Cannot import bad.zip" in cli("cache import bad.zip", 1).stderr
    assert not (tmp_path / "cache").exists()


def test_sizes_and_ages_as_people_type_them():
    assert list(map(units.parse_size, ["2GB", "1.5 GiB", "500m", " 10 "])) == [2 * 10**9, 3 << 29, 5 * 10**8, 10]
    assert list(map(units.parse_age, ["30d", "2 weeks", "1.5h"])) == [30 * 86400, 14 * 86400, 5400]
    for text in ("-1GB", "GB", "1e9", "nan"):
        with pytest.raises(ValueError, match="not a size"):
            units.parse_size(text)


def test_cache_commands_import_nothing_heavy():
    code = """
    import sys; from trt_ep.cli import main
    main(["cache", "list"], standalone_mode=False)
    print([name for name in ("numpy", "onnx", "onnxruntime", "tensorrt_rtx", "cuda.bindings") if name in sys.modules])
    """
    assert run_python(code).endswith("[]")


EXAMPLES = {
    "demo": "Reopened: 0 engines built, 2 cache hits",
    "threads": "Boxes in each image",
    "asyncio_server": "Class of each best box",
    "io_binding": "On cuda throughout: [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]",
    "build_ahead": "Found 20 boxes with 0 builds",
    "rank_sentences": "faster?\n 0.",
    "ray_serve": "all match ONNX Runtime",
}
MARKS = {"rank_sentences": pytest.mark.models, "ray_serve": pytest.mark.ray}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in EXAMPLES])
def test_example(name, on_gpu, monkeypatch):
    if on_gpu or get_device() == "GPU":  # With no GPU, an example must find the emulator by itself.
        monkeypatch.setenv("TRT_EP_DEVICE", "cuda:0" if on_gpu else "emulator")
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {
        *EXAMPLES,
        "detector",
        "machine",
        "chat",
        "transcribe",
    }
    out = subprocess.check_output([sys.executable, ROOT / "examples" / f"{name}.py"], text=True)
    assert EXAMPLES[name] in out
    assert name != "rank_sentences" or "latency" in out.splitlines()[-3]


def test_samples_suit_a_decoder_or_the_error_says_which_shapes_to_give():
    graph = """(float[B,new] x, float[B,past_length] kept, float[B,{}] mask) => (float[B,?] y) {{
        a = Concat<axis=1>(kept, x) y = Mul(a, mask) }}"""
    for name, mask in (("total", "total_length"), ("odd", "span")):
        onnx.save(make_model(graph.format(mask)), f"{name}.onnx")
    assert cli_json("run total.onnx --shape new=3")["outputs"] == {"y": "float32[1, 35]"}
    assert "--shape 'B=1,past_length=32,span=32'" in cli("run odd.onnx --shape new=3", 1).stderr


@pytest.mark.parametrize(
    "command",
    ["run", "build --verify", "build --output out.onnx", "build --profile B=1,T=1:32:999", "bench", "explain --verify"],
)
def test_a_sample_that_is_too_short_is_explained(command):
    onnx.save(make_model("(float[B,1,T] x) => (float[B,4,U] y) { y = Conv(x, w) }", w=floats(4, 1, 400)), "long.onnx")
    error = cli(f"{command} long.onnx --min-engine-nodes 1", 1).stderr
    assert "Invalid input shape: {32}. Sample inputs were made as if by --shape 'B=1,T=32'" in error

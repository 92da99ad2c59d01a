"""verify: wrong engines are found and repaired, and right ones are left alone."""

import math
import sys

import numpy as np
import onnx
import onnx_ir
import pytest
from click.testing import CliRunner
from internals import pending_build
from support import (
    ONE_ENGINE,
    ROOT,
    Gate,
    assert_runs_right,
    assert_same,
    builder_processes,
    engines,
    floats,
    make_model,
    ops_on,
    reference,
    rows,
)
from tampering import tampered, tf32, wrong

import trt_ep
from trt_ep.cli import main
from trt_ep.compiler.builder.worker import Worker

sys.path.append(str(ROOT / "examples"))
from detector import make_detector, make_image

pytestmark = pytest.mark.mismatch

# As in T5, the feed-forward's results pass 65,504, and a norm brings them back.
BLOCK = make_model(
    """(float[N,8] x) => (float[N,8] y) { q = MatMul(x, wq) h = MatMul(q, wi) r = Relu(h) f = MatMul(r, wo)
    s = Add(f, q) p = Mul(s, s) m = ReduceMean<axes=[-1]>(p) d = Sqrt(m) n = Div(s, d) y = MatMul(n, wq) }""",
    wq=floats(8, 8) / 3,
    wi=floats(8, 32) * 30,
    wo=floats(32, 8) * 600,
)
THREE = make_model("(float[N,8] x) => (float[N,8] y) { a = Sin(x) b = Atan(a) y = Neg(b) }")


def builds(session):
    return session.stats().engine_builds + session.stats().failed_builds


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_an_overflow_in_fp16_is_repaired_by_keeping_just_those_nodes_in_fp32(open_session, caplog, references):
    assert not np.isfinite(open_session(BLOCK, precision="fp16", cache=False, verify=False).run(None, rows(4))[0]).all()
    session = open_session(BLOCK, precision="fp16", verify=True)
    assert_runs_right(session, BLOCK, rows(4), rows(9), tolerance=2e-2)
    (engine,), (warning,) = engines(session), warnings_in(caplog)
    assert (engine.nodes, engine.notes[-1], builds(session), session.stats().fallback_runs) == (10, "in fp16", 2, 0)
    assert engine.notes[0] == "f (MatMul), s (Add): kept in fp32: verify saw values outside fp16's range"
    assert engine.verification.startswith("verified: its error is")
    assert "keep f (MatMul), s (Add) in fp32" in warning
    session.close()

    references.clear()
    for verify in (True, False):
        warm = open_session(BLOCK, precision="fp16", verify=verify, build=False)
        assert_runs_right(warm, BLOCK, rows(5), tolerance=2e-2)
        assert engines(warm)[0].verification == (engine.verification if verify else None)
    assert references == []


def test_a_later_nan_is_checked_again_on_that_input(open_session, references):
    session, tame = open_session(BLOCK, precision="fp16", verify=True), {"x": rows(4)["x"] / 50}
    assert_runs_right(session, BLOCK, tame, tame, tame, tolerance=2e-2)
    assert (builds(session), len(references)) == (1, 1)
    session.run(None, {"x": tame["x"] * np.nan})
    assert len(references) == 1
    assert_runs_right(session, BLOCK, rows(4), tolerance=2e-2)
    assert builds(session) == 2


def test_every_warmup_feed_counts_once(open_session, references):
    feeds = [{"x": rows(4)["x"] / 50}, {"x": rows(4)["x"] / 60}, rows(4)]
    session = open_session(BLOCK, precision="fp16", verify=True, on_new_shape="error")
    session.warmup(*feeds)
    assert "kept in fp32" in engines(session)[0].notes[0]
    session.warmup(*feeds)
    references.clear()
    open_session(BLOCK, precision="fp16", verify=True).warmup(*feeds)
    assert references == []


@pytest.mark.parametrize("size", [32, pytest.param(500, marks=pytest.mark.large)])
@pytest.mark.small_engines
def test_a_wrong_kernel_moves_only_its_node_in_a_logarithmic_number_of_builds(open_session, caplog, size):
    ops = [("Neg", "Identity")[at % 2] if at != size // 3 else "Atan" for at in range(size)]
    lines = " ".join(f"t{at + 1} = {op}(t{at})" for at, op in enumerate(ops))
    model = make_model(f"(float[2,8] t0) => (float[2,8] t{size}) {{ {lines} }}")
    session = open_session(model, device=tampered(wrong("Atan")), verify=True)
    assert_runs_right(session, model, {"t0": floats(2, 8)}, {"t0": floats(2, 8, seed=1)})
    assert [part.op_types for part in session.explain().partitions if part.backend == "fallback"] == [{"Atan": 1}]
    assert builds(session) <= 2 * math.ceil(math.log2(size)) + 3
    assert len(warnings_in(caplog)) == 1
    assert "(Atan): verify faults it: its error is" in str(session.explain())


@pytest.mark.small_engines
def test_in_the_background_the_fallback_answers_while_it_is_repaired(open_session, monkeypatch):
    session = open_session(
        THREE, device=tampered(wrong("Atan")), verify=True, on_new_shape="background", profiles=[{"N": (1, 2, 4)}]
    )
    with Gate(monkeypatch, Worker, "build") as gate:
        assert_runs_right(session, THREE, rows(2))
        gate.await_arrivals()
        assert_runs_right(session, THREE, rows(3))
        assert engines(session)[0].verification.startswith("wrong: ")
        repairing = pending_build(session)
    repairing.done.wait()
    assert_runs_right(session, THREE, rows(2))
    assert [part.verification[:8] for part in engines(session)] == ["verified"] * 2


def test_with_on_new_shape_fallback_nothing_is_built(open_session):
    session = open_session(
        THREE, device=tampered(wrong("Atan")), verify=True, on_new_shape="fallback", profiles=[{"N": (1, 2, 4)}]
    )
    assert_runs_right(session, THREE, rows(2), rows(3))
    assert (builds(session), session.stats().fallback_runs) == (1, 2)


def test_strict_and_build_off_make_it_an_error_that_names_the_nodes(open_session, open_emulated):
    session = open_session(THREE, device=tampered(wrong("Atan")), verify=True, strict=True)
    for _ in range(2):
        with pytest.raises(trt_ep.TrtEpError, match=r"would move b \(Atan\) to the fallback"):
            session.run(None, rows(2))
    session.close()
    open_emulated(BLOCK, precision="fp16", profiles=[{"N": (1, 4, 8)}]).close()
    with pytest.raises(trt_ep.TrtEpError, match=r"leave fp16's range: f \(MatMul\), s \(Add\)\. build=False"):
        open_emulated(BLOCK, precision="fp16", verify=True, build=False).run(None, rows(4))
    assert builder_processes() == []


def test_a_tolerance_is_held_to_and_its_repairs_are_its_own(open_emulated):
    session = open_emulated(ONE_ENGINE, precision="fp16", verify=1e-5)
    assert_runs_right(session, ONE_ENGINE, rows(4), tolerance=1e-5)
    assert ops_on(session, "fallback") == set()
    assert open_emulated(ONE_ENGINE, precision="fp16").explain().partitions[0].notes == ["in fp16"]


def test_each_new_generation_is_checked(open_session, references):
    session = open_session(ONE_ENGINE, verify=True, profiles=[{"N": (1, 2, 4)}])
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(3), rows(50), rows(60))
    assert (len(references), session.stats().engine_runs) == (2, 4)


NEAR_TIE = np.repeat(floats(8, 1), 8, axis=1) * (1 + floats(8, 8) * 1e-5)
UNJUDGEABLE = {
    "a tie": ("p = MatMul(x, tied) i = ArgMax<axis=1>(p) y = Cast<to=1>(i)", 64),
    "a tie ": ("p = MatMul(x, tied) v, i = TopK(p, three) y = GatherElements<axis=1>(x, i)", 64),
    "quantization step": (
        "p = MatMul(x, w) q = QuantizeLinear(p, half, zero) y = DequantizeLinear(q, half, zero)",
        900,
    ),
    "random numbers": ("r = RandomNormalLike(x) p = MatMul(x, w) y = Add(p, r)", 4),
    "magnifies rounding": ("p = MatMul(x, w) big = Mul(p, many) y = Sin(big)", 4),
    "outputs were empty": ("y = MatMul(x, w)", 0),
}


@pytest.mark.parametrize("why", UNJUDGEABLE)
def test_what_cannot_be_judged_is_reported_as_not_verified_and_left_alone(open_session, monkeypatch, caplog, why):
    def gpu(node):
        tf32(node)
        if node.op_type == "RandomNormalLike":
            node.attributes["seed"] = onnx_ir.AttrFloat32("seed", 7.0)

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    lines, count = UNJUDGEABLE[why]
    constants = {
        "w": floats(8, 8),
        "tied": NEAR_TIE,
        "three": [3],
        "half": np.float32(0.5),
        "zero": np.int8(0),
        "many": np.float32(3000),
    }
    session = open_session(
        make_model(f"(float[N,8] x) => (float[N,?] y) {{ {lines} }}", **constants), device=tampered(gpu), verify=True
    )
    session.run(None, rows(count))
    (engine,) = engines(session)
    assert engine.verification.startswith("not verified: ")
    assert (why.strip() in engine.verification, builds(session)) == (True, 1)
    could_be_checked = why not in ("random numbers", "outputs were empty")
    assert [why.strip() in warning for warning in warnings_in(caplog)] == [True] * could_be_checked


def test_the_detector_under_tf32_is_left_as_it_is(open_session, monkeypatch, caplog):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    session = open_session(make_detector(), device=tampered(tf32), verify=True)
    session.warmup(*(make_image(64, seed) for seed in range(4)))
    assert ([part.verification[:8] for part in engines(session)], warnings_in(caplog)) == (["verified"] * 2, [])


def test_the_command_prints_errors_and_changes_and_saves_the_smallest_failing_model(tmp_path, monkeypatch):
    def cli(line):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return " ".join(result.stdout.split())

    monkeypatch.chdir(tmp_path)
    onnx.save(BLOCK, "block.onnx")
    np.save("x.npy", rows(4)["x"])
    out = cli("build block.onnx --fp16 --verify --input x=x.npy --device emulator")
    assert all(words in out for words in ("Step 1: verified: its error", "(Add): kept in fp32", "only the conversion"))

    onnx.save(THREE, "three.onnx")
    monkeypatch.setattr("trt_ep.api.device_choice._process_emulator", lambda: tampered(wrong("Atan")))
    assert "Step 2: b (Atan): verify faults it" in cli(
        "run three.onnx --verify --save-failures bug --min-engine-nodes 1 --device emulator"
    )
    assert [node.op_type for node in onnx.load("bug/failure_1/model.onnx").graph.node] == ["Atan"]
    given, right = (
        onnx.numpy_helper.to_array(onnx.load_tensor(f"bug/failure_1/test_data_set_0/{side}_0.pb"))
        for side in ("input", "output")
    )
    assert_same(reference("bug/failure_1/model.onnx").run(None, {"a": given}), [right])


@pytest.mark.parametrize("value", [0, -1.0, math.nan, math.inf, "yes"])
def test_a_bad_tolerance_is_named(open_emulated, value):
    with pytest.raises(trt_ep.TrtEpError, match="verify must be"):
        open_emulated(THREE, verify=value)

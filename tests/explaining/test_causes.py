"""A report leads with the nodes that cut the model, and gives advice that works."""

import dataclasses
import re
import runpy

import numpy as np
import pytest
from click.testing import CliRunner
from support import ROOT, TWO_ENGINES, floats, make_model
from systems import crashes_under_wine

import trt_ep
from trt_ep.cli import main
from trt_ep.compiler import partitioner
from trt_ep.compiler.refusals import why_refused

WEIGHT = floats(256, 256)
# The many small nodes after Det do not pay for an engine, and outnumber it.
SMALL_TAIL = make_model(
    """(float[256,256] x) => (y) { p = MatMul(x, w)  d = Det(p)  a = Abs(d)  n = Neg(a)  e = Exp(n)  y = Tanh(e) }""",
    w=WEIGHT,
)


def test_the_cause_comes_first_with_its_cost_and_its_followers_after(open_emulated):
    explanation = open_emulated(SMALL_TAIL, min_engine_nodes=None).explain()
    (cause,) = explanation.causes
    assert (cause.nodes, cause.steps, cause.moved_bytes) == (["d (Det)"], [2], 256 * 256 * 4)
    assert cause.flop_share == pytest.approx((256**2 + 4) / (2 * 256**3 + 256**2 + 4))
    assert cause.followers == {
        "its engine would save less than its transfers cost": ["a (Abs)", "n (Neg)", "e (Exp)", "y (Tanh)"]
    }
    text = str(explanation)
    assert text.index("d (Det)") < text.index("262.1 kB moved") < text.index(cause.advice) < text.index("a (Abs)")


def test_each_cause_has_its_own_cost_and_the_costliest_is_first(open_emulated):
    model = make_model(
        """(float[4,4] s, float[256,256] x) => (y, z) { t = Tanh(s)  y = Det(t)  p = MatMul(x, w)  z = Hardmax(p) }""",
        w=WEIGHT,
    )
    explanation = open_emulated(model, exclude_ops=["Hardmax"]).explain()
    costs = [(cause.nodes, cause.moved_bytes) for cause in explanation.causes]
    assert costs == [(["z (Hardmax)"], 256 * 256 * 4), (["y (Det)"], 4 * 4 * 4)]
    assert explanation.causes[0].advice == "take Hardmax out of exclude_ops"


def test_an_engine_that_is_too_small_is_its_own_cause(open_emulated):
    (cause,) = open_emulated(make_model("(float[2] x) => (y) { y = Neg(x) }"), min_engine_nodes=5).explain().causes
    assert (cause.nodes, cause.advice) == (["y (Neg)"], "lower min_engine_nodes")


def test_a_record_from_an_older_release_still_leads_with_the_cause(open_emulated, monkeypatch):
    monkeypatch.setattr(partitioner, "find_causes", lambda *arguments: ())
    (older,) = open_emulated(SMALL_TAIL, min_engine_nodes=None, cache=False).explain().causes
    monkeypatch.undo()
    (present,) = open_emulated(SMALL_TAIL, min_engine_nodes=None, cache=False).explain().causes
    assert dataclasses.asdict(older) == dataclasses.asdict(present)


def test_a_shape_that_is_declared_is_not_asked_for(open_emulated):
    model = make_model(
        "(float[4,8] x, int64[R] to) => (float[4,8] y) <float[4,8] r> { r = Reshape(x, to)  y = Tanh(r) }"
    )
    explanation = open_emulated(model).explain()
    assert [cause.nodes for cause in explanation.causes] == [["r (Reshape)"]]
    assert "declare" not in str(explanation) + explanation.to_html()


def test_an_input_with_no_shape_is_named(open_emulated):
    model = make_model("(float[] x) => (y) { t = Tanh(x)  y = Neg(t) }")
    (cause,) = open_emulated(model).explain().causes
    assert (cause.nodes, cause.advice) == (["t (Tanh)"], "declare the shape of the input x in the model")


SUPPRESSION = "(float[1,N,4] boxes, float[1,1,N] scores) => (y) {{ {} }}"
BEST = (
    "best, at = TopK(scores, k)  i = Reshape(at, flat)  b = Gather<axis=1>(boxes, i)  y = NonMaxSuppression(b, best, k)"
)
RESIZE = "(float[1,1,4,4] x{}) => (y) {{ y = Resize(x, , scales) }}"
LIMITS = {"k": [100], "flat": [100]}


@pytest.mark.parametrize(
    ("before", "advice", "after"),
    [
        (
            make_model(SUPPRESSION.format("y = NonMaxSuppression(boxes, scores, k)"), **LIMITS),
            "TopK of a fixed count",
            make_model(SUPPRESSION.format(BEST), **LIMITS),
        ),
        pytest.param(
            make_model(RESIZE.format(", float[4] scales")),
            "make it a constant",
            make_model(RESIZE.format(""), scales=np.float32([1, 1, 2, 2])),
            marks=crashes_under_wine,
        ),
        (
            make_model("(uint16[4] x) => (y) { y = Mul(x, x) }"),
            "int32",
            make_model("(int32[4] x) => (y) { y = Mul(x, x) }"),
        ),
    ],
)
def test_following_the_advice_removes_the_cut(open_emulated, before, advice, after):
    assert advice in open_emulated(before).explain().causes[0].advice
    assert open_emulated(after).explain().causes == []


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('node_0_0: (antialias == 0) && "Antialiasing is not supported."', "Antialiasing is not supported."),
        (
            "node_0_0: Assertion failed: input.is_weights(): step must be an initializer!",
            "step must be an initializer!",
        ),
        ("node_0_0: Assertion failed: plugin != nullptr: X plugin was not found!", "the operator is not implemented"),
    ],
)
def test_an_assertions_condition_is_dropped_where_it_has_words(message, reason):
    assert why_refused((), message) == reason


@pytest.mark.small_engines
def test_a_compiled_file_is_advised_to_be_compiled_again(open_emulated, tmp_path):
    keywords = {"device": "emulator", "min_engine_nodes": 1, "profiles": [{"N": (1, 2, 4)}]}
    trt_ep.ModelCompiler(None, TWO_ENGINES.SerializeToString(), **keywords).compile_to_file(tmp_path / "ctx.onnx")
    source = open_emulated(TWO_ENGINES).explain()
    compiled = open_emulated(tmp_path / "ctx.onnx").explain()
    assert compiled.causes == [
        dataclasses.replace(cause, advice=f"{cause.advice}, and compile the source model again")
        for cause in source.causes
    ]
    assert compiled.partitions[0].modules == source.partitions[0].modules != ()


def test_the_manual_shows_real_output(tmp_path, monkeypatch):
    make_detector = runpy.run_path(str(ROOT / "examples/detector.py"))["make_detector"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "detector.onnx").write_bytes(make_detector())
    page = (ROOT / "docs/partitioning.md").read_text("utf-8")
    command = re.search(r"^trt-ep (explain .*)", page, re.M)[1]
    shown = re.search(r"^```text\n(.*?)^\.\.\.\n```", page, re.M | re.S)[1]
    printed = CliRunner().invoke(main, f"{command} --device emulator", catch_exceptions=False).stdout
    assert printed[: len(shown)] == shown


def test_operators_that_tensorrt_refuses_in_the_same_words_get_their_own_advice(open_emulated):
    causes = open_emulated(make_model("(float[4,4] x) => (y, z) { y = Det(x)  z = NonZero(x) }")).explain().causes
    assert causes[0].reason == causes[1].reason
    assert {cause.nodes[0]: "mask" in cause.advice for cause in causes} == {"y (Det)": False, "z (NonZero)": True}

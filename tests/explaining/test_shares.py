"""The shares in a report are those of what really runs."""

import numpy as np
import pytest
from support import ONE_ENGINE, floats, make_model, rows
from tampering import tampered, wrong

SQUARE = floats(64, 64) / 8


def first_line(explanation):
    return str(explanation).splitlines()[0]


def test_runs_that_the_fallback_answers_are_not_counted_for_tensorrt(open_emulated):
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}], on_new_shape="fallback")
    assert session.explain().flop_share == 1
    for _ in range(3):
        session.run(None, rows(9))
    explanation = session.explain()
    assert (explanation.node_share, explanation.flop_share) == (0, 0)
    assert first_line(explanation).endswith("0.0% of arithmetic. The fallback has answered 3 of the engines' 3 runs.")
    (cause,) = explanation.causes
    assert "no profile holds x[9,8]" in cause.reason
    assert "`profiles`" in cause.advice

    session.run(None, rows(2))
    assert (session.explain().flop_share, session.explain().causes[0].flop_share) == (0.25, 0.75)


@pytest.mark.mismatch
def test_an_engine_whose_outputs_were_wrong_has_answered_nothing(open_session):
    keywords = {"device": tampered(wrong("Tanh")), "profiles": [{"N": (1, 2, 4)}], "on_new_shape": "fallback"}
    session = open_session(ONE_ENGINE, verify=True, **keywords)
    session.run(None, rows(2))
    assert session.explain().flop_share == 0
    assert "verify found it wrong" in session.explain().causes[0].reason


@pytest.mark.small_engines
def test_only_the_branches_that_are_taken_count(open_emulated):
    model = make_model(
        """(bool c, float[64,64] x, float[64,64] z) => (float[64,64] y) { y = If(c) <
        then_branch = a () => (float[64,64] p) { p = MatMul(x, w) },
        else_branch = b () => (float[64,64] h) { d = Det(z)  h = Mul(z, d) }> }""",
        w=SQUARE,
    )
    session = open_emulated(model)
    assert session.explain().flop_share > 0.9
    session.run(None, {"c": np.array(False), "x": SQUARE, "z": SQUARE})
    explanation = session.explain()
    assert explanation.flop_share == 0.5  # Of that branch's two nodes, Det is on the fallback.
    assert ["y (If)"] in [cause.nodes for cause in explanation.causes]


def test_the_variant_that_does_the_work_is_the_one_explained(open_emulated):
    model = make_model("(float[N,8] x, float[8] k) => (float[N,8] y) { y = Sub(x, k) }", k=floats(8))
    session = open_emulated(model, profiles=[{"N": (1, 2, 4)}], on_new_shape="fallback")
    session.run(None, rows(2))
    for _ in range(5):
        session.run(None, rows(9) | {"k": floats(8, seed=1)})
    assert session.explain().flop_share == 0


@pytest.mark.small_engines
def test_arithmetic_and_bytes_are_for_the_shapes_seen(open_emulated):
    model = make_model(
        "(float[64,64] fixed, float[N,8] x) => (y, z) { y = MatMul(fixed, w)  t = Tanh(x)  z = Hardmax(t) }", w=SQUARE
    )
    session = open_emulated(model, exclude_ops=["Hardmax"])
    product = 2 * 64**3
    assert session.explain().causes[0].flop_share == pytest.approx(64 * 8 / (product + 2 * 64 * 8))
    assert (session.explain().crossing_bytes, session.explain().are_bytes_assumed) == (64 * 8 * 4, True)
    session.run(None, {"fixed": SQUARE, **rows(50_000)})
    assert session.explain().flop_share == pytest.approx(1 - 400_000 / (product + 2 * 400_000))
    assert (session.explain().crossing_bytes, session.explain().are_bytes_assumed) == (400_000 * 4, False)


@pytest.mark.small_engines
def test_a_loop_on_the_fallback_counts_once_for_each_turn(open_emulated):
    graph = """({}float[64,64] x) => (y) {{ p = MatMul(x, w)  y = Loop(turns, "", p) <
        body = b (int64 i, bool go, float[64,64] a) => (bool on, float[64,64] c) {{
        on = Identity(go)  c = MatMul(a, w) }}> }}"""
    fixed = make_model(graph.format(""), w=SQUARE, turns=np.int64(99))
    explanation = open_emulated(fixed, exclude_ops=["Loop"]).explain()
    assert (explanation.flop_share, explanation.is_flop_share_a_guess) == (pytest.approx(0.01), False)

    explanation = open_emulated(make_model(graph.format("int64 turns, "), w=SQUARE), exclude_ops=["Loop"]).explain()
    assert first_line(explanation).endswith("an unknown share of arithmetic.")
    assert "The arithmetic of y (Loop) cannot be counted" in str(explanation)
    assert explanation.flop_share < 0.1


def test_convolutions_after_a_lost_rank_are_not_taken_as_free(open_emulated):
    model = make_model(
        """(float[1,8,96,96] x, int64[R] to) => (y) { a = Conv<pads=[1,1,1,1]>(x, w)  r = Reshape(a, to)
        b = ConvTranspose<pads=[1,1,1,1]>(r, w)  y = ConvTranspose<pads=[1,1,1,1]>(b, w) }""",
        w=floats(8, 8, 3, 3),
    )
    explanation = open_emulated(model, exclude_ops=["Reshape", "ConvTranspose"]).explain()
    assert (explanation.flop_share, explanation.is_flop_share_a_guess) == (pytest.approx(1 / 3), True)


@pytest.mark.small_engines
def test_an_operator_that_nothing_knows_is_said_to_be_uncounted(open_emulated):
    model = make_model(
        """(float[N,2] x) => (y) { t = Tanh(x)
        y = ai.onnx.ml.SVMRegressor<n_supports=1, support_vectors=[1.0, 2.0], coefficients=[1.0], rho=[0.0],
        kernel_type="RBF", kernel_params=[1.0, 0.0, 3.0]>(t) }""",
        domains=', "ai.onnx.ml": 1',
    )
    explanation = open_emulated(model).explain()
    assert explanation.causes[0].uncounted == ["y (SVMRegressor)"]
    assert "an unknown share of arithmetic" in first_line(explanation)


def test_an_engine_that_is_not_built_is_said_to_be_unproven(open_emulated):
    session = open_emulated(ONE_ENGINE)
    assert str(session.explain()).splitlines()[1].startswith("Not built yet: 1 engine.")
    session.run(None, rows(2))
    assert "Not built" not in str(session.explain())


@pytest.mark.small_engines
def test_a_step_whose_sizes_the_data_decides_has_a_guess_for_its_share(open_emulated):
    model = make_model(
        "(float[4,64] x, int64[2] to) => (y) { t = Tanh(x)  r = Reshape(t, to)  y = MatMul(r, w) }", w=SQUARE
    )
    explanation = open_emulated(model, exclude_ops=["Reshape"]).explain()
    assert [part.is_flop_share_a_guess for part in explanation.partitions] == [False, False, True]
    assert "3. TensorRT: 1 node, perhaps 99." in str(explanation)
    assert "A question mark means" in explanation.to_html()

"""Standard operators that TensorRT refuses, through ONNX's own function bodies."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_one_engine, examples, is_older, side_by_side, widest
from support import assert_runs_right, floats, lower, make_model

import trt_ep
from trt_ep.spec.partitioning import Constraints

LOSSES = st.tuples(st.sampled_from(["none", "sum", "mean"]), st.sampled_from(["", ", ignore_index=1"]), st.booleans())


@examples(2)
@given(st.lists(LOSSES, min_size=3, max_size=3))
def test_a_body_inside_a_body(drawn):
    lines = [
        f'y@ = SoftmaxCrossEntropyLoss<reduction="{reduction}"{ignored}>(x, labels{", weights" * weighted})'
        for reduction, ignored, weighted in drawn
    ]
    model = side_by_side("float[N,3,2] x, int64[N,2] labels", lines, 13, weights=np.float32([1, 2, 5]))
    explanation = assert_one_engine(model, {"x": floats(4, 3, 2), "labels": np.arange(8).reshape(4, 2) % 3})
    assert "function body" in str(explanation)


@pytest.mark.skipif(is_older(onnx, 1, 24), reason="this ONNX's body of Attention is not used")
@pytest.mark.parametrize(("name", "precision"), [("float", None), ("float", "fp16"), ("float16", None)])
def test_attention_with_a_past_and_free_lengths(name, precision):
    model = make_model(
        f"""({name}[B,4,S,8] q, {name}[B,2,S,8] k, {name}[B,2,S,8] v, {name}[B,2,P,8] pk, {name}[B,2,P,8] pv) =>
        (y, keys, values) {{ y, keys, values = Attention<is_causal=1, softcap=9.0>(q, k, v, , pk, pv) }}""",
        23,
    )
    shapes = {"q": (2, 4, 3, 8), "k": (2, 2, 3, 8), "v": (2, 2, 3, 8), "pk": (2, 2, 5, 8), "pv": (2, 2, 5, 8)}
    dtype = np.float16 if name == "float16" else np.float32
    feed = {key: floats(*shape, seed=seed).astype(dtype) for seed, (key, shape) in enumerate(shapes.items())}
    profiles = widest(**{key: (None, shape[1], None, 8) for key, shape in shapes.items()})
    tolerance = 1e-4 if (name, precision) == ("float", None) else 1e-2
    assert_one_engine(model, feed, precision=precision, tolerance=tolerance, profiles=profiles)


def test_attention_is_right_with_any_release_of_onnx(open_session):
    graph = "(float[1,4,3,8] q, float[1,2,3,8] k) => (y) { y = Attention<is_causal=1, softcap=2.0>(q, k, k) }"
    model = make_model(graph, 23)
    assert_runs_right(open_session(model), model, {"q": floats(1, 4, 3, 8), "k": floats(1, 2, 3, 8)})


def test_axes_that_a_body_computes_from_a_rank_become_constants():
    model = make_model(
        "(float[N,T,4] x) => (y, mean, spread) { y, mean, spread = LayerNormalization<axis=1>(x, gain) }",
        gain=floats(3, 4),
    )
    assert_one_engine(model, {"x": floats(2, 3, 4)})


@pytest.mark.parametrize("corners", [0, 1])
def test_a_branch_on_a_rank_is_chosen_ahead(corners):
    lines = [f"s = Shape(x) y@ = AffineGrid<align_corners={corners}>(theta, s)"]
    model = side_by_side("float[N,2,3] theta, float[N,1,4,5] x", lines, 20)
    assert_one_engine(model, {"theta": floats(2, 2, 3), "x": floats(2, 1, 4, 5)})


@pytest.mark.skipif(not onnx.defs.has("LinearAttention"), reason="this ONNX has no body with a Scan")
def test_a_body_with_control_flow():
    model = make_model(
        """(float[B,T,8] q, float[B,T,8] k, float[B,T,8] v) => (y, state) {
        y, state = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(q, k, v) }""",
        27,
    )
    assert_one_engine(model, {key: floats(2, 3, 8, seed=seed) for seed, key in enumerate("qkv")})


BRANCH = make_model(
    """(float[2,3] x, int64[2] labels, bool c) => (float y) { y = If(c) <then_branch = a () => (float p) {
    l = LogSoftmax(x) p = NegativeLogLikelihoodLoss(l, labels) },
    else_branch = b () => (float q) { q = ReduceMax<keepdims=0>(x) }> }"""
)


def test_a_refused_node_in_a_branch():
    assert_one_engine(
        BRANCH, *({"x": floats(2, 3), "labels": np.array([2, 0]), "c": np.array(c)} for c in (True, False))
    )


def test_only_what_was_refused_is_written_out():
    assert "NegativeLogLikelihoodLoss" in {node.op_type for node in lower(BRANCH).model.graph.all_nodes()}
    lowered = lower(BRANCH, constraints=Constraints(expanded={"y": 3}))
    assert {"LogSoftmax", "GatherElements"} <= {node.op_type for node in lowered.model.graph.all_nodes()}
    assert lowered.expansion_depth == 1


def test_a_body_that_is_refused_too_leaves_the_operators_own_reason(open_session):
    model = make_model("(float[2,3] x, int64[1] axes) => (y) { y = ReduceL1(x, axes) }", 18)
    with pytest.raises(trt_ep.TrtEpError, match=r"\(ReduceL1\): TensorRT refuses it: Axis"):
        open_session(model, strict=True)


@pytest.mark.skipif(is_older(onnx, 1, 24), reason="its body for Attention is not used")
def test_attention_never_reaches_tensorrt_with_an_input_that_it_ignores():
    inputs = "float[2,2,3,16] q, float[2,2,6,16] k, float[2,2,6,16] v, int64[2] lengths"
    model = make_model(f"({inputs}) => (y) {{ y = Attention(q, k, v, , , , lengths) }}", 24)
    assert "Attention" not in {node.op_type for node in lower(model).model.graph}
    feed = {"q": floats(2, 2, 3, 16), "k": floats(2, 2, 6, 16), "v": floats(2, 2, 6, 16, seed=1)}
    assert_one_engine(model, feed | {"lengths": np.array([4, 6])})

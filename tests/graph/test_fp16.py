"""precision="fp16"."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import assert_runs_right, engines, fail_builds, floats, lower, make_model, rows
from tampering import tampered, tf32

from trt_ep.errors import BuildError

MASKED = make_model(
    """(float[N,8] x, float[N,8] hidden) => (float[N,8] y) { p = MatMul(x, w) r = Relu(p) bias = Mul(hidden, lowest)
    s = Add(r, bias) a = Softmax(s) n = LayerNormalization(a, gain) y = MatMul(n, w) }""",
    w=floats(8, 8) / 3,
    lowest=np.finfo(np.float32).min,
    gain=np.ones(8, np.float32),
)


def in_half(model):
    """The operators that compute in fp16, casts aside."""
    graph = lower(model, half=True).model.graph
    assert all(value.dtype == ir.DataType.FLOAT for value in graph.outputs)
    return [n.op_type for n in graph.all_nodes() if n.outputs[0].dtype == ir.DataType.FLOAT16 and n.op_type != "Cast"]


def test_products_go_to_fp16_and_masks_norms_and_the_boundary_do_not():
    assert in_half(MASKED) == ["MatMul", "Relu", "MatMul"]


@pytest.mark.parametrize("square", ["Mul(h, h)", "Mul(h, twin)", "Pow(h, two)"])
def test_an_rms_norm_of_large_values_keeps_its_range(open_session, square):
    model = make_model(
        f"""(float[N,8] x) => (float[N,8] y) {{ h = MatMul(x, w) twin = Identity(h) s = {square}
        m = ReduceMean<axes=[-1]>(s) r = Sqrt(m) y = Div(h, r) }}""",
        w=floats(8, 8) * 300,
        two=np.float32(2),
    )
    assert_runs_right(open_session(model, precision="fp16"), model, rows(2), tolerance=1e-2)


@pytest.mark.parametrize("guard", ["Clip(n, epsilon)", "Max(n, epsilon)", "Add(epsilon, n)"])
def test_an_epsilon_stays_in_fp32_and_keeps_no_later_product_there(open_session, guard):
    model = make_model(
        f"""(float[N,8] x) => (float[N,8] y) {{ h = MatMul(x, w) n = ReduceL2<axes=[-1]>(h) d = {guard}
        u = Div(h, d) y = MatMul(u, w) }}""",
        w=floats(8, 8),
        epsilon=np.float32(1e-12),
    )
    assert in_half(model) == ["MatMul", "MatMul"]
    with_zero_row = {"x": floats(2, 8) * np.float32([[1], [0]])}
    assert_runs_right(open_session(model, precision="fp16"), model, with_zero_row, tolerance=1e-2)


@pytest.mark.parametrize("lines", ["u = Mul(h, epsilon)", "t = Mul(h, epsilon) u = Add(t, epsilon)"])
def test_a_product_of_values_too_small_for_fp16_stays_in_fp32(lines):
    model = make_model(
        f"(float[N,8] x) => (float[N,8] y) {{ h = MatMul(x, w) {lines} y = MatMul(u, w) }}",
        w=floats(8, 8),
        epsilon=np.float32(1e-12),
    )
    assert in_half(model) == ["MatMul"]


def test_bodies_are_converted_too(open_session):
    model = make_model(
        """(float[2,8] x, bool c) => (float[2,8] y) { p = MatMul(x, w) y = If(c) <
        then_branch = a () => (float[2,8] t) { t = MatMul(p, w) },
        else_branch = b () => (float[2,8] e) { e = Exp(p) }> }""",
        w=floats(8, 8) / 3,
    )
    assert in_half(model) == ["MatMul", "MatMul"]
    feeds = [rows(2) | {"c": np.array(c)} for c in (True, False)]
    assert_runs_right(open_session(model, precision="fp16"), model, *feeds, tolerance=1e-2)


def test_only_a_node_that_fails_in_fp16_stays_in_fp32(open_session, monkeypatch):
    def has_half_tanh(model, profiles):
        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
        halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == 10}
        return any(node.op_type == "Tanh" and node.output[0] in halves for node in graph.node)

    fail_builds(monkeypatch, has_half_tanh, BuildError("no such kernel"))
    model = make_model(
        "(float[2,8] x) => (float[2,8] y) { p = MatMul(x, w) t = Tanh(p) e = Exp(t) y = MatMul(e, w) }", w=floats(8, 8)
    )
    session = open_session(model, precision="fp16")
    assert_runs_right(session, model, rows(2), tolerance=1e-2)
    (engine,) = engines(session)
    assert (engine.nodes, engine.notes[-1]) == (4, "in fp16")
    assert "t (Tanh): kept in fp32: TensorRT fails to build it in fp16: no such kernel" in engine.notes[0]


def test_a_row_that_is_masked_whole_stays_finite(open_session):
    hidden = np.float32([[0] * 4 + [1] * 4, [1] * 8])
    assert_runs_right(open_session(MASKED, precision="fp16"), MASKED, rows(2) | {"hidden": hidden}, tolerance=2e-2)


def test_precision_that_is_not_delivered_is_not_silent(open_session, caplog):
    session = open_session(make_model("(float[2,8] x) => (float[2,8] y) { y = Softmax(x) }"), precision="fp16")
    assert engines(session)[0].notes[0].startswith("not in fp16")
    assert "not in fp16" in caplog.text


def test_a_model_in_fp16_goes_through_as_it_is(open_session, caplog):
    model = make_model("(float16[2,8] x) => (float16[2,8] y) { y = MatMul(x, w) }", w=floats(8, 8).astype(np.float16))
    session = open_session(model, precision="fp16")
    assert_runs_right(session, model, {"x": rows(2)["x"].astype(np.float16)}, tolerance=1e-2)
    assert (engines(session)[0].notes, caplog.text) == (["in fp16"], "")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "lines",
    [
        "u = Unsqueeze(p, zero) a = MatMul(column, u) y = Cos(a)",
        'a = Einsum<equation="i,j->ij">(p, rates) y = Sin(a)',
        "u = Unsqueeze(p, one) xy = Concat<axis=1>(u, u) a = MatMul(xy, plane) y = Sin(a)",
        "a = Gather(table, i) y = Cast<to=7>(a)",
        "u = Unsqueeze(p, one) row = Unsqueeze(rates, zero) a = MatMul(u, row) y = Softmax<axis=0>(a)",
        "a = Gather(halves, i) u = Unsqueeze(a, one) earlier = Less(a, u) y = Cast<to=1>(earlier)",
        "a = Gather(table, i) u = Unsqueeze(a, one) y = Sub(a, u)",
    ],
    ids=["rotary angles", "Einsum", "Fourier features", "a table of indices", "ALiBi", "order", "distances"],
)
def test_angles_and_indices_are_never_rounded(open_session, lines, precision):
    """A GPU's float32 products are TF32, which rounds a position as fp16 does."""
    rates = 0.5 ** np.arange(8, dtype=np.float32)
    constants = {"rates": rates, "column": rates[:, None], "plane": np.stack([rates, rates]), "zero": [0], "one": [1]}
    table = np.arange(5000, dtype=np.float32)
    model = make_model(
        f"(int64[N] i) => (y) {{ p = Cast<to=1>(i) {lines} }}", table=table, halves=table / 2, **constants
    )
    session = open_session(model, precision=precision, device=tampered(tf32), strict=True)
    assert_runs_right(session, model, {"i": np.array([1, 2049, 4099, 4100])}, tolerance=1e-3)


def test_learned_layers_before_a_sine_are_still_converted():
    model = make_model(
        "(float[N,8] x) => (y) { a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) y = Sin(b) }", w=floats(8, 8)
    )
    assert {node.outputs[0].dtype.name for node in lower(model, True).model.graph if node.op_type == "MatMul"} == {
        "FLOAT16"
    }


def test_a_small_offset_is_added_to_a_large_position_in_fp32(open_session):
    model = make_model(
        "(float[N,8] x) => (y) { offset = MatMul(x, w) box = Add(offset, anchors) y = Sub(box, anchors) }",
        w=floats(8, 8) / 10,
        anchors=np.arange(3001, 3009, dtype=np.float32),
    )
    assert_runs_right(open_session(model, precision="fp16"), model, rows(2), tolerance=1e-2)


@pytest.mark.parametrize(
    ("lines", "converted"),
    [
        ("e = Gather(table, i) f = Cast<to=1>(i) u = Unsqueeze(f, one) m = Mul(e, u) y = MatMul(m, w)", "MatMul"),
        ("e = Gather(table, i) h = MatMul(e, w) r = Relu(h) is_on = Greater(r, e) y = Where(is_on, r, h)", "Relu"),
        ("e = Gather(codes, i) h = MatMulInteger(e, k) f = Cast<to=1>(h) y = MatMul(f, w)", "MatMul"),
        (
            "e = Gather(table, i) n = Shape<end=1>(e) f = Cast<to=1>(n) root = Sqrt(f) y = Div(e, root)",
            "Div",
        ),
    ],
    ids=["masked embeddings", "compared features", "a quantized layer's sums", "a scale from a size"],
)
def test_features_are_not_taken_for_positions(lines, converted):
    codes = np.ones((200, 8), np.int8)
    constants = {"table": floats(200, 8), "w": floats(8, 8), "codes": codes, "k": codes[:8], "one": [1]}
    assert converted in in_half(make_model(f"(int64[N] i) => (y) {{ {lines} }}", **constants))

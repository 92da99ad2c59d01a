"""Models that TensorRT refuses, fails on or would change: each must match ONNX Runtime, with nodes where expected."""

import itertools
import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TWO_ENGINES, assert_runs_right, assert_same, engines, floats, make_model, ops_on, reference, rows
from systems import crashes_under_wine

import trt_ep
from trt_ep.emulator import Emulator


def case(name, model, feeds, tensorrt="", fallback=""):
    return pytest.param(model, feeds, set(tensorrt.split()), set(fallback.split()), id=name)


def backwards(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.node.reverse()
    return copy


def loop(body, condition="go"):
    return make_model(
        f"""(float[2] x, bool go) => (float[2] last, float[K,2] seen) {{ start = Abs(x)
        last, seen = Loop(most, {condition}, start) <body = step (int64 i, bool on, float[2] v) =>
            (bool more, float[2] next, float[2] shown) {{ next = Add(v, start) shown = Neg(next) {body} }}> }}""",
        most=np.int64(6),
        always=np.bool_(True),
        limit=np.float32(3),
    )


def with_sparse_weight():
    model = make_model("(float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([2, 5]), "w")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array([1, 5])), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    return model


def with_wrong_inner_shape():
    model = make_model("(float[N,3,3] x) => (float[N] y) { a = Tanh(x) d = Det(a) y = Exp(d) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("d", 1, [1]))
    return model


LOOP_FEED = [{"x": np.ones(2, np.float32), "go": np.array(True)}]
POOL = "MaxPool<kernel_shape=[2,2], strides=[3,3], ceil_mode=1>(x)"

CASES = [
    case("unsupported between two engines", TWO_ENGINES, [rows(3), rows(1), rows(50)], "MatMul Add", "Det"),
    case("unsorted", backwards(TWO_ENGINES), [rows(3)], "MatMul Add", "Det"),
    case("empty first, then not", TWO_ENGINES, [rows(0), rows(2), rows(0)], "MatMul"),
    case(
        "names that TensorRT or our own would trip on",
        make_model(
            '(float[N,2,2] "output_0") => (float[N] "é, x:1") { input_0 = Cos(output_0) "é, x:1" = Det(input_0) }'
        ),
        [{"output_0": floats(3, 2, 2)}],
        "Cos",
    ),
    case(
        "float64 in the middle",
        make_model(
            "(float[3] x) => (float[3] y) { s = Sin(x) d = Cast<to=11>(s) m = Mul(d, huge) q = Div(m, huge)"
            " y = Cast<to=1>(q) }",
            huge=np.float64(1e200),
        ),
        [{"x": floats(3)}],
        "Sin",
        "Mul Div",
    ),
    case(
        "float64 inside a branch",
        make_model(
            """(float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p)
            { d = Cast<to=11>(x) e = Exp(d) p = Cast<to=1>(e) }, else_branch = b () => (float[2] q) { q = Neg(x) }> }"""
        ),
        [{"x": floats(2), "c": np.array(True)}],
        fallback="If",
    ),
    case(
        "outputs that are inputs, constants or repeats",
        make_model("(float[3] x) => (float[3] y, float[3] k, float[3] x, float[3] y) { y = Mul(x, k) }", k=floats(3)),
        [{"x": floats(3, seed=1)}],
        "Mul",
    ),
    case("nothing but constants", make_model("() => (float[3] y) { y = Neg(k) }", k=floats(3)), [{}]),
    case(
        "input of unknown rank",
        make_model("(float[] x) => (float[] y, float s) { y = Exp(x) t = ReduceSum<keepdims=0>(y) s = Neg(t) }"),
        [{"x": floats(3)}, {"x": floats(2, 2)}],
        "Exp",
    ),
    case(
        "data-dependent size at a cut",
        make_model(
            "(float[N] x) => (float[K] y) { c = Greater(x, zero) k = Compress(x, c) y = Log(k) }", zero=np.float32(0)
        ),
        [{"x": floats(6)}, {"x": floats(200)}, {"x": -np.ones(3, np.float32)}],
        "Greater Log",
    ),
    case(
        "data-dependent output",
        make_model(
            "(float[N] x) => (float[K] y) { a = Abs(x) s = ReduceSum<keepdims=0>(a) n = Cast<to=7>(s)"
            " r = Range(zero, n, one) y = Cast<to=1>(r) }",
            zero=np.int64(0),
            one=np.int64(1),
        ),
        [{"x": np.float32(values)} for values in ([1, 2], [0, 0], [400, 3])],
        "Range",
    ),
    case(
        "TopK that parses and does not build",
        make_model("(float[5000] x) => (float[4000] y) { a = Sin(x) v, i = TopK(a, k) y = Neg(v) }", k=[4000]),
        [{"x": floats(5000)}],
        "Sin Neg",
        "TopK",
    ),
    case(
        "shape tensor as an input",
        make_model("(float[1,3] x, int64[2] s) => (float[A,B] y) { e = Expand(x, s) y = Sigmoid(e) }"),
        [{"x": floats(1, 3), "s": np.array(shape)} for shape in ([2, 3], [90, 1], [2, 3])],
        "Expand",
    ),
    case(
        "shape tensor as an output",
        make_model(
            "(float[N,8] x) => (int64[2] s, float[N,8] y) { s = Shape(x) z = ConstantOfShape(s) y = Sub(z, x) }"
        ),
        [rows(2), rows(5)],
        "Shape Sub",
    ),
    case(
        "one dimension name with two sizes",
        make_model("(float[N] a, float[N] b) => (float[M] y) { y = Concat<axis=0>(a, b) }"),
        [{"a": floats(1), "b": floats(9)}],
        "Concat",
    ),
    case("loop that runs to its end", loop("more = Identity(on)", "always"), LOOP_FEED, "Loop"),
    case(
        "loop that stops early", loop("m = ReduceMax<keepdims=0>(next) more = Less(m, limit)"), LOOP_FEED, "Abs", "Loop"
    ),
    case(
        "scan with a capture",
        make_model(
            """(float[2] s, float[4,2] x) => (float[2] last, float[4,2] all) { k = Tanh(s)
            last, all = Scan<num_scan_inputs=1, body = b (float[2] acc, float[2] row) => (float[2] next, float[2] shown)
                { next = Add(acc, row) shown = Mul(next, k) }>(s, x) }"""
        ),
        [{"s": floats(2), "x": floats(4, 2)}],
        "Tanh",
    ),
    case(
        "local function with a standard name",
        make_model(
            '(float[3] x) => (float[3] y) { y = ours.Tanh(x) } <domain: "ours", opset_import: ["": 17]>'
            " Tanh (a) => (b) { b = Cos(a) }",
            domains=', "ours": 1',
        ),
        [{"x": floats(3)}],
        "Cos",
    ),
    case(
        "contrib operator, whose type only ONNX Runtime knows",
        make_model(
            "(float[N,8] x) => (float[N,8] y) { a = Neg(x) g = com.microsoft.Trilu(a) y = Abs(g) }",
            domains=', "com.microsoft": 1',
        ),
        [rows(3)],
        "Neg Abs",
        "Trilu",
    ),
    case(
        "pooling whose last window may start in the padding",
        make_model(f"(float[1,1,H,W] x) => (float[1,1,1,1] y) {{ p = {POOL} y = GlobalAveragePool(p) }}", opset=22),
        [{"x": floats(1, 1, 3, 3)}, {"x": floats(1, 1, 5, 5)}],
        "GlobalAveragePool",
        "MaxPool",
    ),
    case(
        "a crash of the builder",
        make_model("(float[1,4,8,16] x) => (float[1,4,8,16] y) { k = Sin(x) y = Attention(k, k, x) }", opset=23),
        [{"x": floats(1, 4, 8, 16)}],
        "Sin",
    ),
    case(
        "zeros added after a convolution",
        make_model(
            """(float[1,4,L] x) => (float[1,4,M] y) {
            c = Conv(x, w, b) s = Shape(c) z = ConstantOfShape(s) y = Add(z, c) }""",
            w=floats(4, 4, 3),
            b=floats(4),
        ),
        [{"x": floats(1, 4, 9)}],
        "Conv Add",
    ),
    case(
        "sequences, strings and optionals between fallback steps",
        make_model(
            """(float[2,2] x, string[2] text) => (float[N,2] y, string[2] echo) { q = SplitToSequence(x)
            echo = Identity(text) o = Optional(x) first = SequenceAt(q, zero) t = Tanh(first) r = SequenceInsert(q, t)
            c = ConcatFromSequence<axis=0>(r) g = OptionalGetElement(o) y = Concat<axis=0>(c, g) }""",
            zero=np.int64(0),
        ),
        [{"x": floats(2, 2), "text": np.array(["a", "é"], object)}],
        "Tanh Concat",
    ),
    case(
        "maps out",
        make_model(
            """(float[N,2] x) => (seq(map(int64, float)) y) {
            p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(p) }""",
            domains=', "ai.onnx.ml": 3',
        ),
        [{"x": np.zeros((2, 2), np.float32)}],
        "Softmax",
    ),
    case("sparse initializer", with_sparse_weight(), [{"x": floats(2, 3)}], "Mul"),
    case("wrong shape in the file", with_wrong_inner_shape(), [{"x": floats(1, 3, 3)}], "Tanh Exp"),
    case(
        "quantized weights keep their nodes",
        make_model(
            "(float[N,8] x) => (float[N,8] y) { q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)"
            " b = DequantizeLinear(w, s, z) y = MatMul(a, b) }",
            w=(floats(8, 8) * 30).astype(np.int8),
            s=np.float32(0.0625),
            z=np.int8(0),
        ),
        [rows(2)],
        "QuantizeLinear DequantizeLinear MatMul",
    ),
]


@pytest.mark.parametrize(("model", "feeds", "tensorrt", "fallback"), CASES)
@pytest.mark.small_engines
def test_matches_onnxruntime(open_session, model, feeds, tensorrt, fallback):
    session = open_session(model)
    assert_runs_right(session, model, *feeds)
    assert tensorrt <= ops_on(session, "tensorrt")
    assert fallback <= ops_on(session, "fallback")
    for part in session.explain().partitions:
        assert (
            part.reason
            if part.backend == "fallback"
            else all(re.search("function body|not fused", n) for n in part.notes)
        )


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "y = Conv(x, x)",
            "it cannot handle Conv on a variable float of rank 6, a variable float of rank 6 "
            "(Parameter check failed, condition: (kernelSize).nbDims == 2 || (kernelSize).nbDims == 3.)",
        ),
        (
            "y = OneHot(x, depth, values)",
            "it cannot handle OneHot on a variable float of rank 6, a variable float of rank 0, "
            "a constant float of rank 1 (one of its own assertions fails)",
        ),
    ],
)
@crashes_under_wine
def test_a_reason_is_free_of_tensorrts_noise(open_emulated, body, reason):
    session = open_emulated(
        make_model(f"(float[1,1,2,2,2,2] x, float depth) => (y) {{ {body} }}", values=np.float32([0, 1]))
    )
    assert session.explain().partitions[-1].reason == f"TensorRT refuses it: {reason}"


@pytest.mark.small_engines
def test_a_wrong_inner_shape_in_the_file_does_not_bind_the_engine(open_session):
    session, x = open_session(with_wrong_inner_shape()), floats(5, 3, 3)
    assert_same(session.run(None, {"x": x})[0], np.exp(np.linalg.det(np.tanh(x))))
    assert session.stats().engine_runs == 2


def test_an_initializer_can_be_overridden(open_session):
    model = make_model("(float[3] x, float[3] k) => (float[3] y) { y = Sub(x, k) }", k=floats(3))
    session, x = open_session(model), floats(3, seed=1)
    assert_runs_right(session, model, {"x": x}, {"x": x, "k": floats(3, seed=2)}, {"x": x})
    assert (session.stats().engine_runs, session.stats().fallback_runs) == (3, 0)


def test_an_engine_that_does_not_pay_is_dropped_unless_it_is_the_whole_model(open_session):
    dropped = open_session(TWO_ENGINES, min_engine_nodes=None)
    assert engines(dropped) == []
    assert "min_engine_nodes=1" in dropped.explain().partitions[0].reason
    whole = open_session(make_model("(float[2] x) => (float[2] y) { y = Neg(x) }"), min_engine_nodes=None)
    assert whole.explain().node_share == 1
    heavy = make_model("(float[N,256] x) => (float y) { p = MatMul(x, w) y = Det(p) }", w=floats(256, 256))
    assert ops_on(open_session(heavy, min_engine_nodes=None), "tensorrt") == {"MatMul"}


@pytest.mark.small_engines
def test_exclude_ops_and_min_engine_nodes(open_session):
    assert (
        "exclude_ops lists MatMul" in open_session(TWO_ENGINES, exclude_ops=["MatMul"]).explain().partitions[0].reason
    )
    assert [part.nodes for part in engines(open_session(TWO_ENGINES, min_engine_nodes=3))] == [4]


def test_strict_lists_nodes_and_reasons(open_session):
    with pytest.raises(trt_ep.TrtEpError, match=r"d \(Det\): TensorRT refuses it"):
        open_session(TWO_ENGINES, strict=True)


@st.composite
def graphs(draw):
    names, lines = ["x"], []
    for index in range(draw(st.integers(2, 14))):
        a, b = (draw(st.sampled_from(names[-4:])) for _ in range(2))
        forms = (f"Tanh({a})", f"Add({a}, {b})", f"Mul({a}, {b})", f"Sin({a})", f"Hardmax({a})", "det", "double")
        form = draw(st.sampled_from(forms))
        if form == "det":
            lines.append(f"d{index} = Det({a}) v{index} = Sub({b}, d{index})")
        elif form == "double":
            lines.append(f"d{index} = Cast<to=11>({a}) v{index} = Cast<to=1>(d{index})")
        else:
            lines.append(f"v{index} = {form}")
        names.append(f"v{index}")
    outputs = {names[-1], *draw(st.lists(st.sampled_from(names[1:]), max_size=2))}
    declared = ", ".join(f"float[2,2] {name}" for name in sorted(outputs))
    return make_model(f"(float[2,2] x) => ({declared}) {{ {' '.join(lines)} }}")


@settings(max_examples=25)
@given(graphs())
def test_random_graphs_give_plans_that_are_acyclic_complete_and_right(model):
    live = {output.name for output in model.graph.output}
    for node in reversed(model.graph.node):
        if node.output[0] in live:
            live.update(node.input)
    device, feed = Emulator(), {"x": floats(2, 2)}
    with trt_ep.InferenceSession(model, device=device, cache=False, min_engine_nodes=1) as session:
        assert_same(session.run(None, feed), reference(model).run(None, feed))
        parts = session.explain().partitions
    available = {"x"}
    for part in parts:
        assert available >= set(part.inputs)
        available.update(part.outputs)
    assert sum(part.nodes for part in parts) == len(live - {"x"})
    assert all(part.backend != after.backend for part, after in itertools.pairwise(parts))
    assert device.violations == []

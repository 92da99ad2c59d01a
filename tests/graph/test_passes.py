"""Folding, raising the opset, and what every rewrite can count on."""

import numpy as np
import onnx_ir as ir
import pytest
from support import assert_same, floats, lower, make_model, reference, run_python

from trt_ep.emulator.arithmetic import Arithmetic
from trt_ep.graph import pipeline
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.rewrite import Rules, Unsupported
from trt_ep.spec.options import Variant


def ops_left(model):
    return [node.op_type for node in Prepared.load(ModelFile(model), Variant(), None, True).model.graph.all_nodes()]


def test_folding_and_inference_take_little_memory_however_large_the_results():
    code = """
    import numpy as np, onnx_shape_inference
    from systems import peak_memory
    from support import lower, make_model
    mask = "r = Range(zero, n, one) c = Unsqueeze(r, axis) m = Less(c, r) f = Cast<to=1>(m) y = Add(x, f)"
    chain = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(34)) + " y = Add(x, c34)"
    many = " ".join(f"w{i} = Add(w, k{i}) t{i + 1} = Add(t{i}, w{i})" for i in range(400))
    models = [
        make_model(f"(float[1] x) => (float[?,?] y) {{ {mask} }}", zero=0, n=30_000, one=1, axis=[1]),
        make_model(f"(float[N] x) => (float[?] y) {{ {chain} }}", c0=np.ones(4, np.float32)),
        make_model(f"(int64[N] x) => (int64[?] y) {{ {chain} }}", c0=np.ones(4, np.int64)),
        make_model(f"(float[1] t0) => (float[?,?] t400) {{ {many} }}", w=np.ones((1024, 1024), "f4"),
                   **{f"k{i}": np.float32(i) for i in range(400)}),
    ]
    before = peak_memory()
    for model in models:
        lower(model)
        print((peak_memory() - before) >> 20)
    """
    *small, many_results = map(int, run_python(code).split())
    assert max(small) < 100
    assert many_results < 900  # All of them would take 1,600 MB.


def test_a_node_that_fails_to_fold_spares_the_others():
    graph = (
        "(float[2] x) => (float[2] y) { good = Neg(k) bad = Gather(k, outside) also = Abs(good) y = Sum(x, bad, also) }"
    )
    assert ops_left(make_model(graph, k=floats(2), outside=[0, 9])) == ["Gather", "Sum"]


def test_folding_descends_into_bodies():
    model = make_model(
        """(float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p)
        { n = Neg(k) p = Add(x, n) }, else_branch = b () => (float[2] q) { q = Abs(k) }> }""",
        k=floats(2),
    )
    assert sorted(ops_left(model)) == ["Abs", "Add", "If"]


@pytest.fixture
def rules(monkeypatch):
    """Run before all other passes."""
    extra = Rules()
    monkeypatch.setattr(pipeline, "PASSES", (pipeline.Pass("extra", extra), *pipeline.PASSES))
    return extra


OLD_FORMS = [
    (9, "Slice<starts=[1], ends=[3], axes=[2]>(n)"),
    (9, "Upsample<mode='linear'>(n, scales)"),
    (7, "Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(n)"),
    (10, "Resize(n, scales)"),
    (10, "Clip<min=-0.5>(n)"),
    (10, "Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(n)"),
    (10, "Dropout<ratio=0.3>(n)"),
    (10, "Scatter<axis=3>(n, where, n)"),
    (11, "Softmax<axis=2>(n)"),
    (11, "LogSoftmax<axis=3>(n)"),
    (11, "Hardmax(n)"),
    (11, "Squeeze<axes=[0]>(n)"),
    (11, "Unsqueeze<axes=[1,3]>(n)"),
    (11, "ReduceSum<axes=[1], keepdims=0>(n)"),
    (17, "ReduceMax(n)"),
    (17, "ReduceL2<axes=[-1]>(n)"),
    (7, "BatchNormalization<spatial=1>(n, two, two, two, two)"),
    (16, "GridSample<mode='bicubic'>(n, grid)"),
    (17, "DFT<axis=2>(pairs)"),
    (10, "RoiAlign<output_height=2, output_width=2>(n, box, first)"),
    (9, ", unused = TopK<k=2>(n)"),
    (11, ", unused = Split<axis=3, split=[1,3]>(n)"),
    (13, ", unused = Split<axis=3>(n)"),
]


@pytest.mark.parametrize(("opset", "form"), OLD_FORMS)
def test_older_nodes_keep_their_meaning_when_a_rule_raises_the_opset(rules, opset, form):
    rules.on("Neg")(lambda op, node: op.Mul(node.inputs[0], -1))
    line = f"y {'' if form[0] == ',' else '='} {form}".replace("'", '"')
    model = make_model(
        f"(float[1,2,4,4] x, float[1,4,3,2] grid) => (float[] y) {{ n = Neg(x) pairs = Neg(grid) {line} }}",
        opset,
        scales=np.float32([1, 1, 2, 1.5]),
        where=np.tile([2, 0, 3, 1], (1, 2, 4, 1)),
        two=np.float32([1, 2]),
        box=np.float32([[0.5, 0.5, 2.5, 3]]),
        first=[0],
    )
    feed, result = {"x": floats(1, 2, 4, 4), "grid": floats(1, 4, 3, 2)}, lower(model)
    assert (result.model.opset_imports[""], result.unsupported_reasons) == (23, {})
    assert_same(
        Arithmetic(result.model, None).run([feed[name] for name in result.input_names]),
        reference(model).run(None, feed),
    )


def test_a_rule_sees_types_and_reaches_into_bodies(rules):
    seen = []
    rules.on("Neg")(
        lambda op, node: seen.append((node.inputs[0].dtype, node.inputs[0].shape)) or op.Sub(0, *node.inputs)
    )
    model = make_model(
        """(int32[2] x, bool c) => (int32[2] y) { y = If(c) <then_branch = a () => (int32[2] p)
        { s = Abs(x) p = Neg(s) }, else_branch = b () => (int32[2] q) { q = Identity(x) }> }"""
    )
    assert "Sub" in [node.op_type for node in lower(model).model.graph.all_nodes()]
    assert seen == [(ir.DataType.INT32, [2])]


@pytest.mark.parametrize("fault", ["declines", "is refused", "breaks"])
@pytest.mark.small_engines
def test_a_rule_is_an_offer_and_the_original_node_goes_to_the_fallback(open_emulated, rules, rule_errors, fault):
    @rules.on("Neg")
    def rule(op, node):
        if fault == "declines":
            raise Unsupported("not today")
        return op.Mul(node.inputs[0], op.Det(*node.inputs)) if fault == "is refused" else node.inputs[5]

    session = open_emulated(make_model("(float[2,2] x) => (float[2,2] y) { a = Abs(x) y = Neg(a) }"))
    assert_same(session.run(None, {"x": floats(2, 2)}), [-np.abs(floats(2, 2))])
    assert [list(part.op_types) for part in session.explain().partitions] == [["Abs"], ["Neg"]]
    assert fault != "declines" or session.explain().partitions[1].reason == "not today"
    assert set(map(type, rule_errors)) == ({IndexError} if fault == "breaks" else set())
    rule_errors.clear()

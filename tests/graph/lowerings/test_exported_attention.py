"""Attention as exporters write it: fused by the real builder's own report, and with ONNX Runtime's answers."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from internals import engine_of
from lowering_checks import assert_near, is_older, unoptimized
from support import engines, floats, lower, make_model

from trt_ep.graph.lowerings.attention import quantized
from trt_ep.graph.lowerings.attention.exported import lacks_shapes
from trt_ep.spec.partitioning import Constraints, Target
from trt_ep.spec.wording import NOT_FUSED

LOWEST = np.finfo(np.float32).min
LARGE = [{"B": (1, 2, 4), "S": (1, 8, 2048), "P": (0, 8, 64)}]
SCORES_BYTES = 4 * 4 * 2048**2 * 2
INPUTS = "float[B,S,64] x, int64[B,S] mask, float[B,4,P,16] past"
SPLIT = "q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm=[0,2,1,3]>(q1) "
KEYS = "".join(
    f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, split) {n} = Transpose<perm=[0,2,1,3]>({n}1) " for n in "kv"
)
GROUPED = "".join(
    f"""{n}0 = MatMul(x, half_w{n}) {n}1 = Reshape({n}0, split) {n}2 = Transpose<perm=[0,2,1,3]>({n}1)
    {n}3 = Unsqueeze({n}2, two) {n}4 = Expand({n}3, repeats) {n} = Reshape({n}4, merged) """
    for n in "kv"
)
SIZES = """b = Shape<end=1>(x) n = Shape<start=1, end=2>(x) count = Squeeze(n) steps = Range(zero_i, count, one_i)
    column = Unsqueeze(steps, one) causal = LessOrEqual(steps, column) kept = Cast<to=9>(mask)
    padding = Unsqueeze(kept, one_two) both = And(causal, padding)
    repeats = Concat<axis=0>(b, two, two, n, sixteen)
    merged = Concat<axis=0>(b, four, n, sixteen) """
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) raw = MatMul(q, t) s = Div(raw, root) "
DYNAMO_SCORES = """ks = Shape(k) lead = Slice(ks, zero, two) rows = Slice(ks, two, three)
    columns = Slice(ks, three, four)
    flat = Concat<axis=0>(minus_one, rows, columns) k5 = Reshape(k, flat) k6 = Transpose<perm=[0,2,1]>(k5)
    back = Concat<axis=0>(lead, columns, rows) t = Reshape(k6, back)
    a = Mul(q, half) c = Mul(t, half) s = MatMul(a, c) """
PLAIN = "p = Softmax(m) y = MatMul(p, v)"
GUARDED = "p = Softmax(m) lost = IsNaN(p) safe = Where(lost, nothing, p) y = MatMul(safe, v)"
FLOAT_MASK = "f = Cast<to=1>(padding) hidden = Sub(whole, f) "
FORMS = {
    "dynamo, causal and padded": KEYS + DYNAMO_SCORES + "u = Where(both, nothing, lowest) m = Add(s, u) " + GUARDED,
    "dynamo, grouped heads": GROUPED + DYNAMO_SCORES + "u = Where(padding, nothing, lowest) m = Add(s, u) " + GUARDED,
    "traced, -inf and zeros": KEYS + SCORES + "u = Where(both, nothing, endless) m = Add(s, u) " + GUARDED,
    "padding of -inf and zeros": KEYS + SCORES + "u = Where(padding, nothing, endless) m = Add(s, u) " + GUARDED,
    "padding of -inf and NaN": KEYS + SCORES + "u = Where(padding, nothing, endless) m = Add(s, u) " + PLAIN,
    "BERT, -3.4e38": KEYS + SCORES + FLOAT_MASK + "u = Mul(hidden, lowest) m = Add(u, s) " + PLAIN,
    "BERT, -10000": KEYS + SCORES + FLOAT_MASK + "u = Mul(hidden, small) m = Add(s, u) " + PLAIN,
    "scores that are replaced": KEYS + SCORES + "off = Not(padding) m = Where(off, small, s) " + PLAIN,
    "GPT-2": KEYS + SCORES + FLOAT_MASK + "r = Where(causal, s, lowest) u = Mul(hidden, lowest) m = Add(r, u) " + PLAIN,
    "a bias for each head": KEYS + SCORES + "f = Cast<to=1>(padding) u = Mul(f, slopes) m = Add(s, u) " + PLAIN,
    "a past": KEYS + "k7 = Concat<axis=2>(past, k) v7 = Concat<axis=2>(past, v) t = Transpose<perm=[0,1,3,2]>(k7) "
    "m = MatMul(q, t) p = Softmax(m) y = MatMul(p, v7)",
    "one tensor for all three": "t = Transpose<perm=[0,1,3,2]>(q) m = MatMul(q, t) p = Softmax(m) y = MatMul(p, q)",
    "keys that two attentions share": KEYS + SCORES + "p = Softmax(s) o = MatMul(p, v) m = MatMul(o, t) "
    "e = Softmax(m) y = MatMul(e, v)",
    "small heads and larger values": KEYS + "q8 = Slice(q, zero, four, three) k8 = Slice(k, zero, four, three) "
    "t = Transpose<perm=[0,1,3,2]>(k8) m = MatMul(q8, t) " + PLAIN,
    "Einsum": KEYS + 'm = Einsum<equation="bhid,bhjd->bhij">(q, k) p = Softmax(m) '
    'y = Einsum<equation="bhij,bhjd->bhid">(p, v)',
    "cosines, as in SwinV2": KEYS + """qn = ReduceL2(q, three) qc = Clip(qn, epsilon) qu = Div(q, qc)
    kn = ReduceL2(k, three) kc = Clip(kn, epsilon) ku = Div(k, kc) t = Transpose<perm=[0,1,3,2]>(ku)
    m = MatMul(qu, t) """ + PLAIN,
    "values that come from float32": KEYS + SCORES + "p = Softmax(s) v5 = Mul(v, epsilon) v6 = Div(v5, epsilon) "
    "y = MatMul(p, v6)",
    "dequantized values": KEYS + SCORES + "p = Softmax(s) v5 = QuantizeLinear(v, step, middle) "
    "v6 = DequantizeLinear(v5, step, middle) y = MatMul(p, v6)",
    "heads along the batch": KEYS + FLOAT_MASK + """folded = Concat<axis=0>(minus_one, n, sixteen)
    q9 = Reshape(q, folded) k9 = Reshape(k, folded) v9 = Reshape(v, folded) t = Transpose<perm=[0,2,1]>(k9)
    s = MatMul(q9, t) square = Concat<axis=0>(b, four, n, n) r = Reshape(s, square) u = Mul(hidden, lowest)
    e = Add(r, u) again = Concat<axis=0>(minus_one, n, n) m = Reshape(e, again) p = Softmax(m) o = MatMul(p, v9)
    y = Reshape(o, merged)""",
    "BLOOM": KEYS + """folded = Concat<axis=0>(minus_one, n, sixteen) q9 = Reshape(q, folded) k9 = Reshape(k, folded)
    v9 = Reshape(v, folded) t = Transpose<perm=[0,2,1]>(k9) s = MatMul(q9, t) f = Cast<to=1>(padding)
    distance = CumSum(f, three) alibi = Mul(distance, gentle) row = Concat<axis=0>(minus_one, one, n)
    flat = Reshape(alibi, row) a = Add(s, flat) square = Concat<axis=0>(b, four, n, n) r = Reshape(a, square)
    u = Where(padding, nothing, lowest) m = Add(r, u) p = Softmax(m) again = Concat<axis=0>(minus_one, n, n)
    e = Reshape(p, again) o = MatMul(e, v9) y = Reshape(o, merged)""",
    "T5": KEYS + SCORES + FLOAT_MASK + """apart = Sub(column, steps) far = Abs(apart) bucket = Min(far, seven_i)
    entries = Gather(buckets, bucket) learned = Transpose<perm=[2,0,1]>(entries) u = Mul(hidden, lowest)
    e = Add(learned, u) m = Add(s, e) """ + PLAIN,
}  # fmt: skip
CONSTANTS = {
    **{f"w{name}": floats(64, 64, seed=seed) / 8 for seed, name in enumerate("qkv")},
    **{f"half_w{name}": floats(64, 32, seed=seed) / 8 for seed, name in enumerate("kv")},
    **dict(zip(("zero", "one", "two", "three", "four"), np.arange(5)[:, None], strict=True)),
    "split": [0, 0, -1, 16],
    "one_two": [1, 2],
    "sixteen": [16],
    "minus_one": [-1],
    "zero_i": 0,
    "one_i": 1,
    "seven_i": 7,
    "gentle": floats(4, 1, 1),
    "buckets": floats(8, 4),
    "root": np.float32(4),
    "epsilon": np.float32(1e-12),
    "step": np.float32(1 / 64),
    "middle": np.int8(0),
    "low": np.int8(-20),
    "half": np.float32(0.5),
    "nothing": np.float32(0),
    "whole": np.float32(1),
    "lowest": LOWEST,
    "endless": np.float32(-np.inf),
    "small": np.float32(-10000),
    "slopes": floats(4, 1, 1) * 1e5,
}


def exported(body):
    return make_model(f"({INPUTS}) => (float[B,4,S,16] y) {{ {SIZES} {SPLIT} {body} }}", 20, **CONSTANTS)


def feed():
    """One row is padded on the left, so its first queries see no key under a causal mask. One is all padding."""
    mask = np.array([[1] * 6, [0, 0, 1, 1, 1, 1], [0] * 6])
    return {"x": floats(3, 6, 64), "mask": mask, "past": floats(3, 4, 2, 16)}


@pytest.mark.parametrize("form", FORMS)
def test_it_fuses_in_fp16_and_keeps_its_answers(open_session, form):
    model = exported(FORMS[form])
    session = open_session(model, precision="fp16", profiles=LARGE, strict=True)
    (engine,) = session.explain().partitions
    assert engine.scratch_bytes[0] < SCORES_BYTES / 2
    assert not any(NOT_FUSED in note for note in engine.notes)
    assert_near(session.run(None, feed()), unoptimized(model).run(None, feed()), 1e-2)
    assert session.stats().failed_builds == 0


def test_grouped_heads_are_not_repeated():
    graph = lower(exported(FORMS["dynamo, grouped heads"]), half=True).model.graph
    (attention,) = (node for node in graph if node.op_type == "Attention")
    assert [value.shape[1] for value in attention.inputs[:3]] == [4, 2, 2]


def test_a_compiled_file_fuses_without_ties(tmp_path, open_emulated):
    providers = [
        (
            "TensorrtExecutionProvider",
            {"trt_dump_ep_context_model": True, "trt_ep_context_file_path": tmp_path / "ctx.onnx"},
        )
    ]
    session = open_emulated(
        exported(FORMS["dynamo, causal and padded"]), None, providers, precision="fp16", profiles=LARGE
    )
    assert engine_of(session).ties == ()
    assert engines(session)[0].scratch_bytes[0] < SCORES_BYTES / 2


@pytest.mark.parametrize(
    ("body", "precision", "reason"),
    [
        (KEYS + SCORES + "m = Identity(s) " + PLAIN, "fp32", 'precision="fp16"'),
        (KEYS + SCORES + "m = Tanh(s) " + PLAIN, "fp16", "a Tanh between its products"),
        (KEYS + SCORES + "p = Softmax(s) w = Where(both, p, nothing) y = MatMul(w, v)", "fp16", "a Where after"),
        (
            KEYS + SCORES + "p = Softmax(s) o = MatMul(p, v) r = ReduceMax(p, three) y = Add(o, r)",
            "fp16",
            "used elsewhere",
        ),
    ],
    ids=["fp32", "softcap", "weights that are masked", "weights that are read"],
)
def test_explain_says_why_it_did_not_fuse(open_session, body, precision, reason):
    session = open_session(exported(body), precision=precision, profiles=LARGE)
    (engine,) = engines(session)
    assert any(NOT_FUSED in note and reason in note for note in engine.notes)
    assert engine.scratch_bytes[0] > SCORES_BYTES or precision == "fp16"
    assert_near(session.run(None, feed()), unoptimized(exported(body)).run(None, feed()), 1e-2)


def standard(inputs, attributes="", opset=23, outputs="y"):
    declared = "float[B,4,S,16] q, float[B,2,T,16] k, float[B,2,T,16] v, bool[B,1,S,T] m, float[B,1,S,T] bias, "
    declared += "float[B,2,P,16] past, int64[B] n"
    return make_model(f"({declared}) => (y) {{ {outputs} = Attention{attributes}(q, k, v{inputs}) }}", opset)


@pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="its Attention has other rules for rows with no key")
@pytest.mark.parametrize(
    "model",
    [
        standard("", "<is_causal=1>"),
        standard(", m"),
        standard(", bias", "<is_causal=1, scale=0.5>"),
        standard(", , past, past", "<is_causal=1>", outputs="y, pk, pv"),
        standard(", , , , n", opset=24),
        standard(", , , , n", "<is_causal=1>", opset=24),
    ],
    ids=["causal", "bool mask", "bias", "past", "lengths", "causal lengths"],
)
def test_onnxs_own_attention_fuses_and_keeps_its_answers(open_session, model):
    shown = floats(2, 1, 3, 5) > 0
    shown[1, 0, 1] = False
    inputs = {"q": floats(2, 4, 3, 16), "k": floats(2, 2, 5, 16), "v": floats(2, 2, 5, 16, seed=1), "m": shown}
    inputs |= {
        "bias": np.where(shown, floats(2, 1, 3, 5) - 1e5, LOWEST),
        "past": floats(2, 2, 2, 16),
        "n": np.array([5, 3]),
    }
    session = open_session(model, precision="fp16", strict=True)
    assert_near(session.run(None, inputs), unoptimized(model).run(None, inputs), 1e-2)
    assert engines(session)[0].notes == ["in fp16"]


@pytest.mark.parametrize("is_trusted", [False, True])
def test_the_causal_flag_is_set_only_where_tensorrt_gets_it_right(is_trusted):
    graph = lower(standard("", "<is_causal=1>"), half=True, target=Target(trusts_causal_flag=is_trusted)).model.graph
    (attention,) = (node for node in graph if node.op_type == "Attention")
    assert ("is_causal" in attention.attributes, len(attention.inputs)) == (is_trusted, 3 if is_trusted else 4)


def test_onnxs_own_attention_fuses_where_a_reshape_leaves_its_head_count_open(open_session):
    """The dynamo exporter splits heads with a -1, and takes the batch size from another input."""
    model = make_model(
        """(float[B,S,64] x, float[B,2,S,16] k, float[B,2,S,16] v) => (y) { b = Shape<end=1>(k)
        n = Shape<start=1, end=2>(x) split = Concat<axis=0>(b, n, rest) r = Reshape(x, split)
        q = Transpose<perm=[0,2,1,3]>(r) y = Attention(q, k, v) }""",
        23,
        rest=[-1, 16],
    )
    session = open_session(model, precision="fp16", profiles=[{"B": (1, 2, 4), "S": (1, 8, 2048)}], strict=True)
    (engine,) = engines(session)
    assert (engine.notes, engine.scratch_bytes[0] < SCORES_BYTES / 2) == (["in fp16"], True)
    inputs = {"x": floats(2, 3, 64), "k": floats(2, 2, 3, 16), "v": floats(2, 2, 3, 16, seed=1)}
    assert_near(session.run(None, inputs), unoptimized(model).run(None, inputs), 1e-2)


def test_explain_says_when_onnxs_own_attention_is_written_out():
    model = standard(", m")
    model.graph.node[0].name = "attention"
    notes = lower(model, half=True, constraints=Constraints(expanded={"attention": 1})).notes
    assert [note for note in notes if NOT_FUSED in note] == [
        f"{NOT_FUSED}: TensorRT refuses its Attention operator in this form"
    ]


def on_grid(name, result, zero):
    return f"{name}_i = QuantizeLinear({name}, step, {zero}) {result} = DequantizeLinear({name}_i, step, {zero}) "


def test_quantized_attention_is_noted_and_one_symmetric_operand_does_not_keep_it_in_fp32(open_session):
    operands = on_grid("q", "a", "middle") + "t = Transpose<perm=[0,1,3,2]>(k) " + on_grid("t", "c", "low")
    scores = "s = MatMul(a, c) " + on_grid("s", "m", "low")
    model = exported(KEYS + operands + scores + "p = Softmax(m) " + on_grid("p", "w", "low") + "y = MatMul(w, v)")
    products = [node for node in lower(model, half=True).model.graph if node.op_type == "MatMul"]
    assert {node.outputs[0].dtype.name for node in products} == {"FLOAT16"}
    session = open_session(model, precision="fp16", strict=True)
    assert f"y (MatMul): {quantized.NOTE}" in engines(session)[0].notes
    assert_near(session.run(None, feed()), unoptimized(model).run(None, feed()), 5e-2)


def test_attention_on_quantized_values_alone_is_not_noted():
    assert quantized.NOTE not in lower(exported(FORMS["dequantized values"]), half=True).notes


UNFUSED_AND_GUARDED = {
    "softcap": KEYS + SCORES + "c = Tanh(s) u = Where(both, nothing, endless) m = Add(c, u) " + GUARDED,
    "five axes": KEYS + SCORES + """r = Unsqueeze(s, one) u = Where(causal, nothing, endless) e = Add(r, u)
    shape = Shape(s) m = Reshape(e, shape) """ + GUARDED,
    "another tensor's scores": KEYS + SCORES + "f = Cast<to=1>(padding) m = Where(causal, s, f) " + GUARDED,
}  # fmt: skip


@pytest.mark.parametrize("form", UNFUSED_AND_GUARDED)
def test_guarded_attention_that_stays_as_written_needs_no_failed_build(open_session, form):
    model = exported(UNFUSED_AND_GUARDED[form])
    session = open_session(model, precision="fp16", strict=True)
    assert_near(session.run(None, feed()), unoptimized(model).run(None, feed()), 1e-2)
    assert session.stats().failed_builds == 0


@pytest.mark.parametrize(("head_size", "is_lacking"), [("D", True), (16, False)])
def test_attention_that_starts_with_a_fused_product_asks_for_the_sizes_that_it_lacks(head_size, is_lacking):
    model = make_model(
        f"""(float[B,4,S,{head_size}] q) => (float[B,4,S,{head_size}] y) <float[B,4,S,S] m, float[B,4,S,S] p>
        {{ m = com.microsoft.FusedMatMul<transB=1>(q, q) p = Softmax(m) y = MatMul(p, q) }}""",
        domains=', "com.microsoft": 1',
    )
    assert lacks_shapes(ir.from_proto(model).graph[-1], half=True) == is_lacking

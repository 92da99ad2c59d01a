"""Input that ONNX Runtime rejects is refused before the enqueue, where TensorRT would give an answer."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest
from decoders import HEAD
from lowering_checks import assert_near, is_older, unoptimized
from support import assert_runs_right, assert_same, floats, lower, make_model, run_bound

import trt_ep
from trt_ep.runtime import input_checks
from trt_ep.runtime.host_steps import MAX_ELEMENTS
from trt_ep.runtime.input_checks import InputChecks

MICROSOFT = ', "com.microsoft": 1'
LOOKUP = make_model("(int64[N] x) => (float[N,4] y) { y = Gather(table, x) }", table=floats(10, 4))
GROUPED = """({0}[B,S,64] q, {0}[B,S,32] k, {0}[B,S,32] v, {0}[B,2,P,16] pk, {0}[B,2,P,16] pv, int32[B] n, int32 t)
    => ({0}[B,S,64] y, {0}[B,2,L,16] ok, {0}[B,2,L,16] ov)
    {{ y, ok, ov = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, pk, pv, n, t) }}"""
EMBEDDING = """(int32[B,S] i, int32[B,S] s) => (y) {
    y, m = com.microsoft.EmbedLayerNormalization(i, s, words, places, kinds, gain, gain) }"""
HEADS = """(float[B,S,32] q, float[B,T,32] k, int32[B,T] m) => (y) {
    y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k, , m) }"""
CONSTANTS = {"words": floats(10, 8), "places": floats(6, 8), "kinds": floats(2, 8), "gain": floats(8)}
CONSTANTS |= {"zero": 0, "one": 1, "two": 2, "last": -1, "axes": [1], "halves": [-1, 4]}


def ints(*values):
    return np.array(values, np.int32)


def tokens(count, last, total, dtype=np.float32):
    new = {name: floats(1, count, width).astype(dtype) for name, width in (("q", 64), ("k", 32), ("v", 32))}
    return new | {"n": ints(last), "t": np.array(total, np.int32)}


PASTS = {"pk": floats(1, 2, 8, 16), "pv": floats(1, 2, 8, 16)}
IDS = {"i": ints([1, 9]), "s": ints([0, 1])}
QKV = {"q": floats(2, 3, 32), "k": floats(2, 4, 32), "m": np.ones((2, 4), np.int32)}
# Each has a graph, the last feed that is right, what makes it wrong, and the input that the error must name.
CASES = {
    "an id past the table": (
        "(int64[N] i) => (y) { y = Gather(words, i) }",
        {"i": np.array([9, -10])},
        {"i": np.array([0, 10])},
        "'i' holds 10",
    ),
    "an id before it": (
        "(int32[N] i) => (y) { c = Cast<to=7>(i) u = Unsqueeze(c, axes) s = Add(u, two) y = Gather(words, s) }",
        {"i": ints(-12, 7)},
        {"i": ints(-13)},
        "'i' leads to -11",
    ),
    "one row's mask for a batch, as the tracing exporter reads it": (
        """(int64[B,S] i, int64[B,S] m) => (y) { e = Gather(words, i) shape = Shape(i) n = Gather(shape, one)
        is_free = Equal(shape, last) target = Where(is_free, one, shape) types = Expand(zero, target)
        p = Gather(kinds, types) a = Add(e, p) x = LayerNormalization(a, gain) sizes = Shape(x)
        b = Gather(sizes, zero) rows = Range(zero, b, one) columns = Range(zero, n, one) starts = Mul(rows, n)
        column = Unsqueeze(starts, axes) at = Add(column, columns) flat = Flatten<axis=2>(m) g = Gather(flat, at)
        f = Cast<to=1>(g) y = Mul(x, f) }""",
        {"i": np.ones((2, 3), np.int64), "m": np.ones((2, 3), np.int64)},
        {"m": np.ones((1, 3), np.int64)},
        "'m' has shape",
    ),
    "an index past a reshaped table": (
        "(float[B,S,8] x, int64[N] i) => (y) { t = Reshape(x, halves) y = Gather(t, i) }",
        {"x": floats(2, 3, 8), "i": np.array([11, -12])},
        {"i": np.array([12])},
        "'i' holds 12",
    ),
    "an index past two joined tables": (
        "(float[A,8] a, float[B,8] b, int64[N] i) => (y) { t = Concat<axis=0>(a, b, words) y = Gather(t, i) }",
        {"a": floats(2, 8), "b": floats(3, 8), "i": np.array([14, -15])},
        {"i": np.array([15])},
        "'i' holds 15",
    ),
    "the last column of ids": (
        "(int64[B,S] i) => (y) { c = Gather<axis=1>(i, last) y = Gather(words, c) }",
        {"i": np.array([[50, 9]])},
        {"i": np.array([[9, 10]])},
        "'i' leads to 10",
    ),
    "ids after a first token": (
        "(int64[N] i) => (y) { c = Concat<axis=0>(axes, i) y = Gather(words, c) }",
        {"i": np.array([9])},
        {"i": np.array([10])},
        "'i' leads to 10",
    ),
    "ids that come as floats": (
        "(float[N] i) => (y) { c = Cast<to=7>(i) y = Gather(words, c) }",
        {"i": np.float32([9.9])},
        {"i": np.float32([10])},
        "'i' leads to 10",
    ),
    "ids that come as bytes": (
        "(uint8[N] i) => (y) { c = Cast<to=7>(i) y = Gather(words, c) }",
        {"i": np.uint8([9])},
        {"i": np.uint8([10])},
        "'i' leads to 10",
    ),
    "positions that are counted from a mask": (
        "(int64[B,S] m) => (y) { c = CumSum(m, one) p = Mul(c, m) q = Sub(p, one) y = Gather(places, q) }",
        {"m": np.array([[0, 0, 1, 1, 1, 1, 1, 1]])},
        {"m": np.array([[0, 1, 1, 1, 1, 1, 1, 1]])},
        "'m' leads to 6",
    ),
    "a pair past the shorter axis": (
        "(int64[N,2] i) => (y) { y = GatherND(words, i) }",
        {"i": np.array([[9, 7]])},
        {"i": np.array([[7, 8]])},
        "'i' leads to 8",
    ),
    "an id in the branch that is taken": (
        """(int64[N] i, bool c) => (float[N,8] y) { y = If(c) <
            then_branch = a () => (float[N,8] p) { p = Gather(words, i) },
            else_branch = b () => (float[N,8] q) { q = Gather(places, i) }> }""",
        {"i": np.array([9]), "c": np.array(True)},
        {"c": np.array(False)},
        "'i' holds 9",
    ),
    "a table of free size": (
        "(float[N,2] x, int64[M,2] i) => (y) { y = GatherElements(x, i) }",
        {"x": floats(3, 2), "i": np.array([[2, -3]])},
        {"x": floats(2, 2)},
        "'i' holds 2",
    ),
    "more tokens than positions": (
        "(float[B,S] x) => (y) { s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) y = Gather(places, r) }",
        {"x": floats(1, 6)},
        {"x": floats(1, 7)},
        r"'x' has shape \[1, 7\], which leads to 6",
    ),
    "a scatter": (
        "(float[4] x, int64[N,1] i, float[N] u) => (y) { y = ScatterND(x, i, u) }",
        {"x": floats(4), "i": np.array([[3]]), "u": floats(1)},
        {"i": np.array([[4]])},
        "'i' holds 4",
    ),
    "a token id of -1": (EMBEDDING, IDS, {"i": ints([1, -1])}, "'i' holds -1"),
    "one segment for two tokens": (EMBEDDING, IDS, {"s": ints([0])}, "'s' has shape"),
    "one row's mask": (HEADS, QKV, {"m": ints([1, 1, 0, 0])}, "'m' has shape"),
    "one key's mask": (HEADS, QKV, {"m": ints([1], [1])}, "'m' has shape"),
    "a token with no room": (GROUPED.format("float"), tokens(1, 7, 8) | PASTS, {"n": ints(8)}, "'n' holds 8"),
    "a row with no token": (GROUPED.format("float"), tokens(1, 0, 1) | PASTS, {"n": ints(-1)}, "'n' holds -1"),
    "an element past a sequence": (
        "(float[N,4] x, int64 i) => (y) { s = SplitToSequence(x, two) a = SequenceAt(s, i) y = Relu(a) }",
        {"x": floats(5, 4), "i": np.array(2)},
        {"i": np.array(3)},
        "'i' holds 3",
    ),
    "integer matrices that do not fit": (
        "(int32[A,K] a, int32[J,C] b) => (y) { y = MatMul(a, b) }",
        {"a": ints([1, 2]), "b": ints([3], [4])},
        {"b": ints([3])},
        "'b' has shape",
    ),
    "a position past the rotary tables": (
        "(float[1,S,16] x, int64[1,S] p) => (y) { y = com.microsoft.RotaryEmbedding(x, p, places, places) }",
        {"x": floats(1, 2, 16), "p": np.array([[0, 5]])},
        {"p": np.array([[0, 6]])},
        "'p' holds 6",
    ),
}


@pytest.mark.parametrize(("graph", "right", "change", "named"), CASES.values(), ids=CASES)
def test_the_last_right_input_runs_and_the_first_wrong_one_is_named(
    open_emulated, emulator, graph, right, change, named
):
    model = make_model(graph, 21, MICROSOFT, **CONSTANTS)
    session, expected = open_emulated(model, strict=True), unoptimized(model)
    with pytest.raises(trt_ep.InvalidArgument, match=named):
        session.run(None, right | change)
    assert session.stats().engine_builds == emulator.calls["execute_async_v3"] == 0
    assert_near(session.run(None, right), expected.run(None, right), 1e-4)
    if not is_older(onnxruntime, 1, 32):  # Older releases read out of bounds for some.
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            expected.run(None, right | change)


# Each has the inputs and the nodes that make the indices `j`, and a feed that only looks out of range.
VALID = {
    "tokens that are counted through a cast to bool": (
        "int64[B,S] i",
        "b = Cast<to=9>(i) c = Cast<to=7>(b) n = ReduceSum<keepdims=0>(c, axes) j = Sub(n, one)",
        {"i": np.array([[101, 2054, 0]])},
    ),
    "an empty range": ("int64 a, int64 b", "j = Range(a, b, one)", {"a": np.array(12), "b": np.array(12)}),
    "an empty expansion": (
        "int64[1] i, float[N] x",
        "s = Shape(x) j = Expand(i, s)",
        {"i": np.array([99]), "x": floats(0)},
    ),
    "a cast that wraps": ("int64[N] i", "j = Cast<to=6>(i)", {"i": np.array([2**32 + 1])}),
    "a label that is replaced": ("int64[N] i", "c = Less(i, zero) j = Where(c, zero, i)", {"i": np.array([-100, 9])}),
}


@pytest.mark.parametrize(("inputs", "nodes", "feed"), VALID.values(), ids=VALID)
def test_an_input_that_only_looks_out_of_range_runs(open_emulated, inputs, nodes, feed):
    model = make_model(f"({inputs}) => (y) {{ {nodes} y = Gather(words, j) }}", **CONSTANTS)
    assert_runs_right(open_emulated(model, strict=True), model, feed)


def checks_of(graph, **constants):
    lowered = lower(make_model(graph, **CONSTANTS | constants))
    return InputChecks(lowered.conditions, lowered.input_names)


def test_a_slice_that_stops_early_is_not_taken_for_its_full_length():
    graph = """(float[N] x, int64[1] i) => (y) {
        t = Tanh(x) h = Slice(t, start, stop) n = Shape(h) j = Add(n, i) y = Gather(words, j) }"""
    feed = {"x": floats(3), "i": np.array([1])}
    unoptimized(make_model(graph, start=[0], stop=[512], **CONSTANTS)).run(None, feed)
    checks_of(graph, start=[0], stop=[512]).check_values(feed)


def test_ids_within_the_table_need_no_host_steps(monkeypatch):
    checks = checks_of(
        """(int64[B,S] i) => (y) {
        s = Gather<axis=1>(i, last) d = Mul(s, two) c = Concat<axis=0>(axes, d) y = Gather(words, c) }"""
    )
    compute = mock.Mock(wraps=input_checks.compute)
    monkeypatch.setattr(input_checks, "compute", compute)
    checks.check_values({"i": np.array([[-5, 4]])})
    assert compute.call_count == 0
    checks.check_values({"i": np.array([[5, 4]])})
    assert compute.call_count == 1


def test_a_check_makes_no_huge_tensor():
    checks = checks_of("(int64 n) => (y) { j = Range(zero, n, one) y = Gather(words, j) }")
    with pytest.raises(trt_ep.InvalidArgument):
        checks.check_values({"n": np.array(MAX_ELEMENTS)})
    checks.check_values({"n": np.array(MAX_ELEMENTS + 1)})


@pytest.mark.small_engines
def test_a_warm_start_and_a_compiled_file_check_too(open_emulated):
    compiled = trt_ep.ModelCompiler(
        None, LOOKUP.SerializeToString(), device="emulator", min_engine_nodes=1
    ).compile_to_bytes()
    for model in (LOOKUP, compiled):
        with pytest.raises(trt_ep.InvalidArgument, match="needs indices from -10 to 9"):
            open_emulated(model, build=False).run(None, {"x": np.array([10])})


def test_an_index_on_the_gpu_is_not_copied_back_and_gathers_zeros(open_emulated, emulator):
    session = open_emulated(LOOKUP)
    indices = trt_ep.OrtValue.ortvalue_from_numpy(np.array([1, 10]), emulator)
    session.run(None, {"x": np.array([1, 2])})
    copies = emulator.calls["cudaMemcpyAsync"]
    result = run_bound(session, indices)
    assert emulator.calls["cudaMemcpyAsync"] == copies
    assert_same(result.numpy(), np.stack([floats(10, 4)[1], np.zeros(4, np.float32)]))


def bound_in_place(session, device, dtype, fill):
    binding = session.io_binding()
    binding.bind_output("y")
    caches = [trt_ep.OrtValue.ortvalue_from_numpy(np.full((1, 2, 8, HEAD), fill, dtype), device) for _ in "kv"]
    for side, cache in zip("kv", caches, strict=True):
        binding.bind_ortvalue_input(f"p{side}", cache)
        binding.bind_ortvalue_output(f"o{side}", cache)

    def step(feed):
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return step


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_cache_in_place_ignores_its_unused_part_and_refuses_a_token_too_many(open_session, device, name, dtype):
    model = make_model(GROUPED.format(name), 21, MICROSOFT)
    step = bound_in_place(open_session(model), "cuda" if isinstance(device, str) else device, dtype, np.nan)
    feed, clean = tokens(3, 2, 3, dtype), {name: np.zeros_like(past, dtype) for name, past in PASTS.items()}
    assert_near([step(feed)], unoptimized(model).run(["y"], feed | clean), 1e-2)
    with pytest.raises(trt_ep.InvalidArgument, match="room in its cache"):
        step(tokens(1, 8, 9, dtype))


def test_the_builder_gives_a_fused_cache_its_lengths(open_emulated, emulator, caplog):
    providers = [("TensorrtExecutionProvider", {"trt_detailed_build_log": True})]
    session = open_emulated(make_model(GROUPED.format("float16"), 21, MICROSOFT), providers=providers)
    with caplog.at_level("INFO", "trt_ep"):
        bound_in_place(session, emulator, np.float16, 0)(tokens(3, 2, 3, np.float16))
    layer = caplog.text.rpartition("ATTENTION_INPUT")[2].partition("ATTENTION_OUTPUT")[0]
    assert "Input 4" in layer  # It comes after the queries, keys, values and mask.


@pytest.mark.small_engines
def test_a_seeded_node_gives_onnx_runtimes_numbers(open_session):
    model = make_model("(float[4,8] x) => (y) { t = Tanh(x) r = RandomUniformLike<seed=7.0>(t) y = Add(t, r) }")
    session, expected = open_session(model), unoptimized(model)
    for _ in range(2):
        assert_near(session.run(None, {"x": floats(4, 8)}), expected.run(None, {"x": floats(4, 8)}), 1e-5)
    assert "TensorRT ignores its seed" in str(session.explain())

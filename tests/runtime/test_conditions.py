"""Input that ONNX Runtime rejects is refused before the enqueue, where TensorRT would give an answer."""

import numpy as np
import onnxruntime
import pytest
from decoders import HEAD
from lowering_checks import assert_near, is_older, unoptimized
from support import assert_same, floats, make_model, run_bound

import trt_ep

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
CONSTANTS |= {"zero": 0, "one": 1, "two": 2, "axes": [1]}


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
        "'i' holds -13",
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
        r"'x' has shape \[1, 7\]",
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


def test_a_seeded_node_gives_onnx_runtimes_numbers(open_session):
    model = make_model("(float[4,8] x) => (y) { t = Tanh(x) r = RandomUniformLike<seed=7.0>(t) y = Add(t, r) }")
    session, expected = open_session(model), unoptimized(model)
    for _ in range(2):
        assert_near(session.run(None, {"x": floats(4, 8)}), expected.run(None, {"x": floats(4, 8)}), 1e-5)
    assert "TensorRT ignores its seed" in str(session.explain())

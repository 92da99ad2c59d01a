"""Masks, biases and shapes that a fused kernel could get wrong, or that TensorRT's builder could fail on."""

import numpy as np
import onnxruntime
import pytest
from lowering_checks import assert_near, is_older, unoptimized
from support import engines, floats, make_model

from trt_ep.spec.wording import NOT_FUSED

LOWEST = np.finfo(np.float32).min
# The builder's failures need a usual length that is far below the longest.
PROFILE = {"B": (1, 2, 4), "S": (1, 12, 2048), "T": (1, 12, 2048)}
SCORES_BYTES = 4 * 4 * 2048**2 * 2
HEADS = "float[B,4,S,16] q, float[B,4,T,16] k, float[B,4,T,16] v"
MASKS = "bool[B,1,S,T] shown, bool[B,1,1,T] kept, float[B,1,1,T] padding, float[1,4,S,T] bias"
CONSTANTS = {
    "nothing": np.float32(0),
    "small": np.float32(-1e4),
    "middling": np.float32(-1e8),
    "billion": np.float32(-1e9),
    "endless": np.float32(-np.inf),
    "lowest": LOWEST,
    "sixteen": np.float32(16),
    "gains": floats(4, 1, 1),
}
PLAIN = "y = MatMul(p, v)"
GUARDED = "lost = IsNaN(p) safe = Where(lost, nothing, p) y = MatMul(safe, v)"


def attention(steps, end=PLAIN, inputs=f"{HEADS}, {MASKS}"):
    """`steps` lead from the scores, `s`, to the operand of the Softmax, `m`."""
    body = f"t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) {steps} p = Softmax(m) {end}"
    return make_model(f"({inputs}) => (y) {{ {body} }}", **CONSTANTS)


def whole_numbers(*shape, seed):
    """Scores that are made of these are exact in fp16, and so round in a large bias just as they do in fp32."""
    return np.round(floats(*shape, seed=seed))


def feed(hidden=-1e4):
    """The mask is causal, but one query sees no key. One row is padded on the left, and one is all padding."""
    shown = np.tile(np.tri(5, 7, dtype=bool), (3, 1, 1, 1))
    shown[0, 0, 2] = False
    kept = np.ones((3, 1, 1, 7), bool)
    kept[1, ..., :3] = False
    kept[2] = False
    return {
        "q": whole_numbers(3, 4, 5, 16, seed=0) / 2,
        "k": whole_numbers(3, 4, 7, 16, seed=1),
        "v": floats(3, 4, 7, 16),
        "shown": shown,
        "kept": kept,
        "padding": np.where(kept, 0, hidden).astype(np.float32),
        "bias": floats(1, 4, 5, 7),
    }


def assert_fused_and_right(open_session, model, *feeds, profile=PROFILE, most_scratch=SCORES_BYTES * 0.75):
    session = open_session(model, precision="fp16", profiles=[profile], strict=True)
    for each in feeds:
        assert_near(session.run(None, each), unoptimized(model).run(None, each), 1e-2)
    (engine,) = engines(session)
    assert not any(NOT_FUSED in note for note in engine.notes)
    assert engine.scratch_bytes[0] < most_scratch
    assert (session.stats().failed_builds, session.stats().fallback_runs) == (0, 0)


@pytest.mark.parametrize(
    "steps",
    [
        "u = Add(s, padding) m = Where(shown, u, small)",
        "u = Where(shown, s, small) m = Add(u, padding)",
        "u = Where(shown, s, billion) m = Div(u, sixteen)",
        "u = Where(shown, s, small) m = Div(u, sixteen)",
        "u = Where(shown, s, sixteen) m = Mul(u, gains)",
        "u = Add(s, bias) m = Where(shown, u, small)",
        "u = Add(s, bias) m = Add(u, padding)",
        "u = Add(s, padding) m = Max(u, small)",
        "u = Add(s, padding) m = Mul(u, bias)",
        "m = Div(s, bias)",
        "u = Where(kept, nothing, middling) m = Add(s, u)",
        "u = Where(shown, nothing, billion) m = Add(u, s)",
        "off = Not(kept) f = Cast<to=1>(off) u = Mul(f, middling) m = Add(s, u)",
        "u = Where(kept, nothing, lowest) w = Mul(u, gains) m = Add(s, w)",
    ],
)
def test_each_step_between_the_products_keeps_its_meaning(open_session, steps):
    inputs = feed()
    inputs["bias"] = np.abs(inputs["bias"]) + 0.5
    assert_fused_and_right(open_session, attention(steps), inputs)


@pytest.mark.parametrize("end", [PLAIN, GUARDED], ids=["plain", "NaN to zero"])
def test_a_row_that_is_all_padding_rounds_as_in_fp32(open_session, end):
    feeds = [feed(hidden) for hidden in (-1e4, -1e7, -1e8, -1e9, LOWEST, -np.inf)]
    assert_fused_and_right(open_session, attention("m = Add(s, padding)", end), *feeds)


def test_zeroing_nan_weights_does_not_hide_nan_values(open_session):
    inputs = feed(-np.inf)
    inputs["v"][:, :, 4, 3] = np.nan
    assert_fused_and_right(open_session, attention("m = Add(s, padding)", GUARDED), inputs)


@pytest.mark.parametrize("fill", ["small", "lowest", "endless"])
def test_keys_under_a_where_have_no_effect(open_session, fill):
    feeds = []
    for hidden_key in (np.nan, 3000):
        inputs = feed()
        inputs["q"] = np.abs(inputs["q"]) * 4
        inputs["k"] = np.where(inputs["kept"].swapaxes(2, 3), inputs["k"], np.float32(hidden_key))
        feeds.append(inputs)
    assert_fused_and_right(open_session, attention(f"m = Where(kept, s, {fill})"), *feeds)


@pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="its Attention has other rules for rows with no key")
def test_onnxs_own_attention_adds_a_float32_bias_in_float32(open_session):
    model = make_model(
        """(float[B,4,S,16] q, float[B,2,T,16] k, float[B,2,T,16] v, float[B,1,S,T] bias) => (y) {
        y = Attention<scale=1.0>(q, k, v, bias) }""",
        23,
    )
    feeds = []
    for hidden in (-1e8, LOWEST, -np.inf):
        inputs = feed(hidden)
        bias = np.repeat(inputs["padding"], 5, axis=2)
        feeds.append({"q": inputs["q"], "k": inputs["k"][:, :2], "v": inputs["v"][:, :2], "bias": bias})
    assert_fused_and_right(open_session, model, *feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_multi_head_attention_builds_with_a_bias_for_each_head_and_a_mask(open_session, dtype):
    kind = "float" if dtype == np.float32 else "float16"
    model = make_model(
        f"""({kind}[B,S,64] q, {kind}[B,T,64] k, {kind}[B,T,64] v, int32[B,T] mask, {kind}[1,4,S,T] bias) => (y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=4, mask_filter_value=-3e38>(q, k, v, , mask, bias) }}""",
        domains=', "com.microsoft": 1',
    )
    inputs = {"q": floats(3, 5, 64), "k": floats(3, 7, 64), "v": floats(3, 7, 64, seed=1), "bias": floats(1, 4, 5, 7)}
    inputs = {name: each.astype(dtype) for name, each in inputs.items()}
    inputs["mask"] = feed()["kept"].reshape(3, 7).astype(np.int32)
    inputs["mask"][2, 0] = 1
    assert_fused_and_right(open_session, model, inputs)


@pytest.mark.parametrize("steps", ["m = Identity(s)", "m = Add(s, padding)"])
def test_a_free_batch_of_one_is_broadcast(open_session, steps):
    declared = "float[A,4,S,16] q, float[B,4,T,16] k, float[B,4,T,16] v, float[C,1,1,T] padding"
    whole = {name: feed()[name] for name in ("q", "k", "v", "padding")}
    feeds = [whole | {name: whole[name][:1] for name in shared} for shared in ("kv", "q", ["padding"])]
    profile = PROFILE | {"A": PROFILE["B"], "C": PROFILE["B"]}
    assert_fused_and_right(open_session, attention(steps, inputs=declared), *feeds, profile=profile)


def test_heads_along_the_batch_take_a_bias_and_then_a_scale(open_session):
    model = make_model(
        """(float[4,S,16] q, float[4,T,16] k, float[4,T,16] v, float[4,S,T] bias) => (y) {
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) u = Add(s, bias) m = Mul(u, gains) p = Softmax(m)
        y = MatMul(p, v) }""",
        gains=CONSTANTS["gains"],
    )
    inputs = {name: feed()[name][0] for name in ("q", "k", "v", "bias")}
    profile = {name: PROFILE[name] for name in "ST"}
    assert_fused_and_right(open_session, model, inputs, profile=profile, most_scratch=SCORES_BYTES / 8)


def test_steps_fuse_where_no_names_tie_the_axes(open_session):
    declared = "float[A,4,S,16] q, float[B,4,T,16] k, float[C,4,U,16] v, bool[D,1,V,W] shown, float[E,1,1,X] padding"
    model = attention("u = Add(s, padding) m = Where(shown, u, small)", inputs=declared)
    profile = dict.fromkeys("ABCDE", PROFILE["B"]) | dict.fromkeys("STUVWX", PROFILE["S"])
    whole = {name: feed()[name] for name in ("q", "k", "v", "shown", "padding")}
    larger_mask = whole | {name: whole[name][:1] for name in "qkv"}
    assert_fused_and_right(open_session, model, whole, larger_mask, profile=profile)

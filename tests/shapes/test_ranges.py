"""One build for real traffic: wide ranges, axes that cannot be wide, inner ranges, branches, and `opt`."""

import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import engine_of
from support import (
    ONE_ENGINE,
    ROOT,
    TWO_ENGINES,
    assert_runs_right,
    builder_processes,
    engines,
    fail_builds,
    floats,
    make_model,
    ops_on,
    rows,
)

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.errors import BuildError
from trt_ep.spec.formulas import span_of
from trt_ep.spec.profiles import Span

sys.path.append(str(ROOT / "examples"))
from detector import make_detector, make_image

PAIR = make_model("(float[B,T,8] x, float[B,T] mask) => (float[B,T,8] y, float[B,T] z) { y = Tanh(x) z = Neg(mask) }")
APPEND = make_model("(float[1,S,8] x, float[1,P,8] past) => (float[1,L,8] y) { y = Concat<axis=1>(past, x) }")
MERGED = make_model(
    """(float[1,new,8] x, float[1,past,8] kept, float[1,total,1] mask, bool[1] cached) => (float[1,total,8] y) {
    k = MatMul(x, w) y = If(cached) <
        then_branch = t () => (float[1,?,8] a) { all = Concat<axis=1>(kept, k) a = Mul(all, mask) },
        else_branch = e () => (float[1,?,8] b) { b = Mul(k, mask) }> }""",
    w=floats(8, 8),
)


def pair(batch, length):
    return {"x": floats(batch, length, 8), "mask": floats(batch, length)}


def step(new, past):
    return {
        "x": floats(1, new, 8),
        "kept": floats(1, past, 8),
        "mask": floats(1, new + past, 1),
        "cached": np.array([past > 0]),
    }


def builds(session):
    return session.stats().engine_builds, session.stats().failed_builds


def profile_of(session, engine=0):
    return engine_of(session, engine).profiles[-1]


def test_the_first_build_holds_generous_ranges_with_static_memory(open_session):
    session = open_session(PAIR)
    assert_runs_right(session, PAIR, pair(2, 3), pair(0, 3), pair(900, 1), pair(1, 30_000))
    assert (builds(session), session.stats().engine_runs) == ((1, 0), 4)
    assert 2**29 < math.prod(span.max for span in profile_of(session)[0]) <= 2**30
    assert engines(session)[0].allocates_at_run_time == [False]


def test_shape_values_may_be_negative(open_session):
    model = make_model(
        "(float[64] x, int64[1] start) => (float[K] y) { t = Slice(x, start, end) y = Tanh(t) }", end=[64]
    )
    session = open_session(model)
    assert_runs_right(session, model, *({"x": floats(64), "start": np.array([k])} for k in (3, -1, -60, 0, 10**6)))
    assert builds(session) == (1, 0)


def test_on_the_full_edition_only_the_axes_that_change_grow(open_session, growing):
    session = open_session(PAIR)
    assert_runs_right(session, PAIR, pair(2, 3), pair(2, 10))
    assert engines(session)[0].profiles == ["x[2,1:3:40,8], mask[2,1:3:40]"]


def test_only_the_axes_at_fault_are_pinned_and_no_refused_build_is_started_again(open_session, monkeypatch, caplog):
    started = []
    fail_builds(
        monkeypatch, lambda _, profiles: any(p[0][0].min != p[0][0].max for p in profiles), BuildError("Myelin")
    )
    failing = Worker.build
    monkeypatch.setattr(
        Worker, "build", lambda w, s, profiles, *rest: started.append(profiles) or failing(w, s, profiles, *rest)
    )
    session = open_session(PAIR)
    assert_runs_right(session, PAIR, pair(2, 3), pair(2, 4000))
    assert [(span.min, span.max > 10**4) for span in profile_of(session)[0]] == [(2, False), (0, True), (8, False)]
    first = builds(session)
    assert (first[0], sum(first), len(set(started))) == (1, len(started), len(started))

    assert_runs_right(session, PAIR, pair(3, 5), pair(2, 9), pair(3, 700))
    assert builds(session) == (2, first[1])
    later = open_session(PAIR)
    assert_runs_right(later, PAIR, *(pair(batch, 5) for batch in (3, 4, 5, 6)))
    assert (builds(later), "keeps being rebuilt" in caplog.text) == ((3, 0), False)
    assert_runs_right(later, PAIR, pair(7, 5))
    assert "keeps being rebuilt" in caplog.text


def test_an_lstm_behind_an_if_gets_a_fixed_batch_and_any_length(open_session):
    """TensorRT's own refusal."""
    model = make_model(
        """(float[B,T] x, bool halve, float[1,B,8] h) => (float[?,1,B,8] y) {
        wave = If(halve) <then_branch = t () => (float[?,?] a) { a = Slice(x, zero, end, one, two) },
                          else_branch = e () => (float[?,?] b) { b = Identity(x) }>
        s = Shape(wave) n = Gather(s, one) rest = Mod(n, four) more = Sub(four, rest)
        pads = Concat<axis=0>(zero, zero, zero, more) p = Pad<mode="reflect">(wave, pads) u = Unsqueeze(p, one)
        f = Conv<strides=[4]>(u, k) q = Transpose<perm=[2,0,1]>(f) y = LSTM<hidden_size=8>(q, W, R, , , h, h) }""",
        zero=[0],
        one=[1],
        two=[2],
        four=[4],
        end=[2**63 - 1],
        k=floats(8, 1, 4),
        W=floats(1, 32, 8),
        R=floats(1, 32, 8),
    )
    session = open_session(model)
    feeds = [{"x": floats(1, n), "halve": np.array(n > 99), "h": floats(1, 1, 8)} for n in (64, 80, 3000)]
    assert_runs_right(session, model, *feeds, tolerance=1e-3)
    assert (session.stats().engine_builds, session.stats().engine_runs) == (1, 3)
    assert session.stats().failed_builds


def test_opt_is_never_empty_nor_an_outlier(open_session):
    session = open_session(APPEND)
    assert_runs_right(session, APPEND, {"x": floats(1, 5, 8), "past": floats(1, 0, 8)})
    assert [spans[1].opt for spans in profile_of(session)] == [1, 5]
    session = open_session(ONE_ENGINE, profiles=[{"N": (0, 2, 8)}])
    assert_runs_right(session, ONE_ENGINE, rows(0), rows(0), rows(0), rows(6), rows(6), rows(1), rows(9000))
    assert profile_of(session)[0][0].opt == 6


def test_an_empty_past_grows_its_mask_in_opt(open_session):
    model = make_model(
        """(float[1,new] x, float[1,past] kept, float[1,total_length] mask) => (float[1,?] y) {
        all = Concat<axis=1>(kept, x) y = Mul(all, mask) }"""
    )
    session = open_session(model)
    assert_runs_right(session, model, {"x": floats(1, 5), "kept": floats(1, 0), "mask": floats(1, 5)})
    assert (sorted(spans[1].opt for spans in profile_of(session)), builds(session)) == ([1, 5, 6], (1, 0))


@pytest.mark.parametrize("fault", ["shapes", "values"])
@pytest.mark.small_engines
def test_a_request_that_fails_changes_no_engine(open_session, fault):
    graph = "(float[N] a, float[M] b, int64[1] i) => (float[1] y) { s = Add(a, b) y = Gather(s, i) }"
    session = open_session(make_model(graph), exclude_ops=["Gather"], profiles=[{"N": (1, 2, 4), "M": (1, 2, 4)}])
    before = session.explain()
    with pytest.raises(trt_ep.TrtEpError, match="broadcast" if fault == "shapes" else "out of data bounds"):
        session.run(None, {"a": floats(50), "b": floats(60 if fault == "shapes" else 50), "i": np.array([99])})
    assert (builds(session), session.explain()) == ((1, 0), before)


@pytest.mark.parametrize("excluded", [[], ["MatMul"]], ids=["read by an engine", "read by the fallback"])
@pytest.mark.small_engines
def test_explain_gives_the_shapes_so_far_as_profiles_to_paste(open_session, monkeypatch, excluded):
    monkeypatch.setattr("trt_ep.runtime.io_layout._MAX_REMEMBERED_SHAPES", 256)
    session = open_session(TWO_ENGINES, exclude_ops=excluded)
    for count in [40, *range(2, 300), *[7] * 400]:
        session.run(["early"], rows(count))
    assert str(session.explain()).endswith("profiles=[{'x': ((2, 8), (7, 8), (299, 8))}]")
    pasted = open_session(
        TWO_ENGINES, exclude_ops=excluded, profiles=session.explain().seen_profiles, on_new_shape="error"
    )
    assert "[2:7:299,8]" in engines(pasted)[0].profiles[0]


def test_axes_that_share_a_name_are_not_taken_to_be_equal(open_session):
    model = make_model(
        "(float[None,3,None,None] x) => (float[?,2,?,?] y) { c = Conv(x, w) h = Hardmax<axis=1>(c) y = Conv(h, v) }",
        w=floats(4, 3, 3, 3),
        v=floats(2, 4, 3, 3),
    )
    session = open_session(
        model, exclude_ops=["Hardmax"], profiles=[{"x": ((1, 3, 8, 8), (1, 3, 16, 16), (4, 3, 40, 30))}]
    )
    assert engines(session)[1].profiles == ["h[1:1:4,4,6:14:38,6:14:28]"]


@pytest.mark.parametrize(
    ("lines", "inner"),
    [
        ("i = NonZero(a) f = Cast<to=1>(i) u = Hardmax(f)", "u[1,0:2:9]"),
        ("c = Cast<to=9>(a) u = Compress(a, c)", "u[0:2:9]"),
        ("u = Unique(a)", "u[0:2:9]"),
        ("s = Add(a, b) u = Hardmax(s)", "u[0:4:32767]"),
    ],
    ids=["NonZero", "Compress", "Unique", "broadcast"],
)
@pytest.mark.small_engines
def test_inner_ranges_are_sound_with_no_sample(open_emulated, lines, inner):
    model = make_model(f"(float[N] a, float[M] b) => (float[] y) {{ {lines} y = Tanh(u) }}")
    keywords = {"exclude_ops": ["Hardmax", "Cast"], "profiles": [{"N": (1, 4, 9), "M": (1, 4, 50)}]}
    assert engines(open_emulated(model, **keywords))[-1].profiles[0] == inner
    session = open_emulated(model, build=False, **keywords)
    assert_runs_right(session, model, {"a": floats(9), "b": floats(9)}, {"a": 0 * floats(1), "b": floats(50)})


@given(
    st.sampled_from(["a - b", "Mod(a, b)", "floor(a/2 - 1/2)*b", "Max(a - b, 3)", "ceiling(a/b)", "a**2 - b"]),
    st.data(),
)
def test_a_formulas_range_holds_every_value(formula, data):
    spans = {name: Span(*sorted(data.draw(st.integers(1, 30)) for _ in range(3))) for name in "ab"}
    functions = {"Mod": lambda a, b: a % b, "Max": max, "floor": math.floor, "ceiling": math.ceil}
    values = [
        eval(formula, functions, {"a": a, "b": b})
        for a in range(spans["a"].min, spans["a"].max + 1)
        for b in range(spans["b"].min, spans["b"].max + 1)
    ]
    span = span_of(formula, spans)
    assert span.min <= min(values) <= max(values) <= span.max
    assert span.opt == eval(formula, functions, {name: each.opt for name, each in spans.items()})


def test_the_detector_built_from_a_profile_alone_answers_empty_and_crowded_images(open_emulated):
    open_emulated(
        make_detector(), min_engine_nodes=None, profiles=[{"height": (32, 64, 256), "width": (32, 64, 256)}]
    ).close()
    session = open_emulated(make_detector(), min_engine_nodes=None, build=False)
    assert_runs_right(session, make_detector(), {"image": 0 * make_image(32)["image"]}, make_image(256))
    assert (session.stats().engine_runs, builder_processes()) == (4, [])
    assert "kept[0:10:20,3]" in engines(session)[1].profiles[0]


def test_a_merged_decoder_runs_on_tensorrt_with_a_build_for_each_branch(open_session):
    session = open_session(MERGED, min_engine_nodes=None)
    assert_runs_right(session, MERGED, step(7, 0), *(step(1, past) for past in range(7, 12)), step(3, 0))
    assert (builds(session), ops_on(session, "fallback"), session.stats().fallback_runs) == ((3, 0), set(), 0)
    assert [part.notes for part in engines(session)] == [
        [],
        ["runs only if cached is true"],
        ["runs only if cached is false"],
    ]
    warm = open_session(MERGED, min_engine_nodes=None, build=False)
    assert_runs_right(warm, MERGED, step(2, 0), step(1, 90))


def test_both_branches_are_built_ahead_and_a_profile_need_not_cover_the_total(open_session):
    open_session(MERGED, profiles=[{"new": (1, 4, 8), "past": (0, 6, 50)}]).close()
    session = open_session(MERGED, build=False)
    assert_runs_right(session, MERGED, step(8, 0), step(8, 50))
    assert "mask[1,1:10:58,1]" in engines(session)[1].profiles[0]


@pytest.mark.small_engines
def test_nested_branches_with_a_node_on_the_fallback(open_session):
    model = make_model(
        """(float[N,2,2] x, float[M] z, int64 mode) => (float[?] y, float[?] twice) {
        on = Greater(mode, zero) y, twice = If(on) <
        then_branch = t () => (float[?] a, float[?] a) { high = Greater(mode, one) a = If(high) <
            then_branch = u () => (float[?] p) { s = Sin(x) p = Det(s) },
            else_branch = v () => (float[?] q) { q = Abs(z) }> },
        else_branch = e () => (float[?] b, float[?] k) { b = Neg(z) k = Constant<value = float[1] {5}>() }> }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    session = open_session(model)
    for mode in (2, 1, 0):
        feed = {"x": floats(3, 2, 2), "z": floats(4), "mode": np.array(mode)}
        y, twice = session.run(None, feed)
        np.testing.assert_allclose(y, [-feed["z"], abs(feed["z"]), np.linalg.det(np.sin(feed["x"]))][mode], atol=1e-6)
        assert (twice.tolist(), twice is y) == (y.tolist() if mode else [5], False)
    assert ops_on(session, "fallback") == {"Det"}


def test_a_dimension_that_is_a_formula_needs_no_range(open_session):
    model = make_model("(float[N] a, float[M] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "2 * N + 1"
    assert engines(open_session(model, profiles=[{"N": (1, 2, 4)}]))[0].profiles == ["a[1:2:4], b[3:5:9]"]


def test_a_profile_that_names_no_input_or_contradicts_a_fixed_axis_says_so(open_session, caplog):
    given = {
        f"trt_profile_{bound}_shapes": f"x:{size}x9,imgae:1x3" for bound, size in (("min", 1), ("opt", 2), ("max", 4))
    }
    open_session(ONE_ENGINE, providers=[("TensorrtExecutionProvider", given)])
    assert "names 'imgae', which is no input" in caplog.text
    assert "'x' has (9, 9, 9) on axis 1, which the model fixes at 8" in caplog.text


def test_traffic_that_repeats_stops_building_though_it_needs_more_profiles_than_are_kept(open_session):
    model = make_model("(float[N,4] x, int64[2] s) => (float[?,?] y) { a = Tanh(x) y = Reshape(a, s) }")
    cases = [(10, -1, 2), (10, 2, -1), (10, 5, 8), (20, 0, 4), (20, -1, 8), (100, 400, 1), (100, 1, 400), (100, 20, 20)]
    feeds = [{"x": floats(count, 4), "s": np.array(shape)} for count, *shape in cases]
    session = open_session(model)
    assert_runs_right(session, model, *feeds)
    after_one_round = builds(session)
    assert_runs_right(session, model, *feeds)
    assert (builds(session), session.stats().fallback_runs) == (after_one_round, 0)
    assert after_one_round[0] > len(engine_of(session).profiles)


@pytest.mark.small_engines
def test_an_inner_size_that_no_sample_shows_is_served_where_nothing_may_be_built(open_session):
    graph = """(float[N] x, float[1] count) => (float[?] y) { n = Cast<to=7>(count) r = Tile(x, n) t = Tanh(r)
        y = Neg(t) }"""
    model, keywords = make_model(graph), {"profiles": [{"N": (1, 2, 4)}], "exclude_ops": ["Tile", "Cast"]}
    open_session(model, **keywords).close()
    session = open_session(model, build=False, **keywords)
    assert_runs_right(session, model, {"x": floats(4), "count": np.array([50_000], np.float32)})
    assert (session.stats().engine_runs, engines(session)[0].allocates_at_run_time[0]) == (1, False)

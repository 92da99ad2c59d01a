"""Profiles: given, derived and grown, and what happens to a shape that none holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    ONE_ENGINE,
    STATIC,
    TWO_ENGINES,
    Gate,
    assert_runs_right,
    assert_same,
    engines,
    floats,
    in_threads,
    make_model,
    ops_on,
    reference,
    rows,
)

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.emulator.context import ExecutionContext


@pytest.mark.parametrize(("lengths", "most"), [(range(1, 257), 5), ((1444, 1182, 614, 874, 1743, 1841, 2033), 2)])
def test_on_the_full_edition_growing_lengths_cost_few_builds(open_session, growing, lengths, most):
    session = open_session(ONE_ENGINE)
    assert_runs_right(session, ONE_ENGINE, *map(rows, lengths))
    assert session.stats().engine_builds <= most
    assert session.stats().fallback_runs == 0


@pytest.mark.small_engines
def test_when_engines_are_built(open_session):
    assert open_session(STATIC).stats().engine_builds == 1
    assert open_session(ONE_ENGINE, cache=False).stats().engine_builds == 0
    assert open_session(TWO_ENGINES, profiles=[{"N": (1, 2, 9)}]).stats().engine_builds == 2


@pytest.mark.small_engines
def test_disjoint_profiles_alternate_with_no_rebuild(open_session):
    session = open_session(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}, {"x": ((100, 8), (120, 8), (150, 8))}])
    assert_runs_right(session, TWO_ENGINES, *[rows(3), rows(130)] * 3)
    assert (session.stats().engine_builds, session.stats().contexts) == (2, 4)


def test_the_profile_with_the_nearest_opt_is_chosen(open_emulated, monkeypatch):
    chosen, select = [], ExecutionContext.set_optimization_profile_async
    monkeypatch.setattr(ExecutionContext, select.__name__, lambda c, i, s: chosen.append(i) or select(c, i, s))
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 4, 64)}, {"N": (1, 60, 64)}])
    assert_runs_right(session, ONE_ENGINE, *[rows(50), rows(8), rows(33)] * 30)
    assert chosen == [1, 0]  # Each profile keeps its context.


@pytest.mark.small_engines
def test_ranges_at_a_cut_follow_from_formulas(open_session):
    model = make_model(
        "(float[N,2,2] x) => (float[M] y) { c = Concat<axis=0>(x, x, x) d = Det(c) y = Tanh(d) }",
    )
    session = open_session(model, profiles=[{"N": (1, 2, 10)}], on_new_shape="error")
    assert engines(session)[1].profiles == ["d[3:6:30]"]
    assert_runs_right(session, model, {"x": floats(10, 2, 2)})
    assert session.stats().engine_runs == 2


def test_profiles_give_the_values_of_a_shape_tensor(open_session):
    model = make_model("(float[1] x, int64[2] s) => (float[A,B] y) { y = Expand(x, s) }")
    session = open_session(model, profiles=[{"s": ((1, 1), (2, 2), (4, 9))}], on_new_shape="error")
    assert_runs_right(session, model, {"x": floats(1), "s": np.array([4, 9])})
    with pytest.raises(trt_ep.NewShapeError, match=r"s\[5,9\]"):
        session.run(None, {"x": floats(1), "s": np.array([5, 9])})


def test_sizes_in_proportion_grow_in_proportion_and_given_profiles_stay(open_session, growing):
    model = make_model("(float[N] a, float[M] b) => (float[K] y) { c = Concat<axis=0>(a, a, a) y = Add(c, b) }")
    session = open_session(model, profiles=[{"N": (1, 1, 2), "M": (3, 3, 6)}])
    assert_runs_right(session, model, {"a": floats(5), "b": floats(15)})
    assert engines(session)[0].profiles == ["a[1:1:2], b[3:3:6]", "a[1:1:20], b[1:3:60]"]


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({"n": (1, 2, 3)}, "'n', which is no input or dimension"),
        ({}, "no range for dimension 'N' of the input 'x'"),
        ({"N": (3, 2, 4)}, "min <= opt <= max"),
        ({"N": (1, 2)}, "must be integers"),
        ({"N": (1, 2.5, 3)}, "must be integers"),
        ({"x": ((1,), (2,), (3,))}, "rank 1"),
    ],
)
def test_a_bad_profile_is_named(open_session, profile, cause):
    with pytest.raises(trt_ep.TrtEpError, match=cause):
        open_session(ONE_ENGINE, profiles=[profile])


def test_on_new_shape_error_and_warmup(open_session, growing):
    session = open_session(ONE_ENGINE, on_new_shape="error", contexts=3)
    with pytest.raises(trt_ep.NewShapeError, match=r"x\[2,8\].*warmup"):
        session.run(None, rows(2))
    session.warmup(rows(2))
    assert (session.stats().engine_builds, session.stats().contexts) == (1, 3)
    session.warmup(rows(3))
    assert_runs_right(session, ONE_ENGINE, rows(7))
    with pytest.raises(trt_ep.NewShapeError, match=r"x\[1:2:12,8\]"):
        session.run(None, rows(13))


def test_on_new_shape_fallback_says_so(open_session, caplog):
    session = open_session(ONE_ENGINE, on_new_shape="fallback", profiles=[{"N": (1, 2, 4)}])
    assert_runs_right(session, ONE_ENGINE, rows(3), rows(50), rows(60))
    assert (session.stats().engine_builds, session.stats().engine_runs, session.stats().fallback_runs) == (1, 1, 2)
    assert caplog.text.count("The fallback answered") == 1


@pytest.mark.small_engines
def test_an_inner_tensor_is_no_error_while_the_inputs_are_within_the_profiles(open_session):
    model = make_model("(float[N] x) => (float[K] y) { u = Unique(x) y = Tanh(u) }")
    session = open_session(model, on_new_shape="error", profiles=[{"N": (1, 4, 8)}])
    assert_runs_right(session, model, {"x": floats(5)})


def test_in_the_background_no_request_waits_for_the_build(open_session, monkeypatch):
    session = open_session(ONE_ENGINE, on_new_shape="background")
    with Gate(monkeypatch, Worker, "build") as gate:
        assert_runs_right(session, ONE_ENGINE, rows(5))
        gate.await_arrivals()
        assert_runs_right(session, ONE_ENGINE, rows(5), rows(6))
        assert session.stats().fallback_runs == 3
    session.warmup(rows(5))
    assert_runs_right(session, ONE_ENGINE, rows(6))
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (1, 3)


def test_threads_share_a_build_and_those_that_fit_do_not_wait_for_it(open_session, monkeypatch):
    session = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}])
    with ThreadPoolExecutor(1) as pool, Gate(monkeypatch, Worker, "build") as gate:
        waiting = pool.submit(in_threads, 6, lambda _: session.run(None, rows(40)))
        gate.await_arrivals()
        assert_runs_right(session, ONE_ENGINE, rows(3))
        assert not waiting.done()
    assert_same(waiting.result(), [reference(ONE_ENGINE).run(None, rows(40))] * 6)
    assert session.stats().engine_builds == 2


def test_scratch_memory_follows_the_shapes_in_use(open_emulated, emulator):
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 2, 1_000_000)}])
    before = emulator.allocated_bytes
    session.run(None, rows(2))
    assert emulator.allocated_bytes - before < 20_000


def resized(declared):
    return make_model(
        f"""(float[1,2,4,4] x, int64[{declared}] size) => (float[1,2,H,W] y) {{
            a = Tanh(x)  all = Reshape(size, flat)  last = Slice(all, start, stop)  to = Concat<axis=0>(nc, last)
            y = Resize(a, , , to) }}""",
        flat=[-1],
        start=[-2],
        stop=[100],
        nc=[1, 2],
    )


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (2, 3), (1, 1, 2)])
def test_integers_of_any_rank_may_decide_shapes(open_session, shape):
    model = resized(",".join(map(str, shape)))
    sizes = [np.resize(values, shape) for values in ([8, 12], [16, 5], [9, 9])]
    feeds = [{"x": floats(1, 2, 4, 4), "size": size} for size in sizes]
    learning = open_session(model)
    assert_runs_right(learning, model, *feeds)
    profile = {"size": [np.full(shape, size).ravel().tolist() for size in (4, 8, 16)]}
    compiled = trt_ep.ModelCompiler(None, model, device="emulator", profiles=[profile]).compile_to_bytes()
    with trt_ep.InferenceSession(compiled, device=Emulator(source=model)) as session:
        assert_runs_right(session, model, *feeds)
        assert (session.stats().engine_runs, learning.stats().engine_runs) == (3, 3)


def test_a_grid_with_a_free_number_of_rows_leaves_the_arithmetic_on_tensorrt(open_session):
    model = make_model(
        """(float[P,8] x, int64[N,3] grid) => (float[H,W,8] y) {
            a = MatMul(x, w)  row = Gather(grid, zero)  hw = Slice(row, one, three)  to = Concat<axis=0>(hw, eight)
            b = Reshape(a, to)  y = MatMul(b, w) }""",
        w=floats(8, 8),
        zero=np.int64(0),
        one=[1],
        three=[3],
        eight=[8],
    )
    session = open_session(model)
    feeds = [
        {"x": floats(h * w, 8), "grid": np.array([[1, h, w]] * n)} for n, h, w in ((1, 4, 6), (2, 3, 5), (1, 8, 2))
    ]
    assert_runs_right(session, model, *feeds)
    assert "MatMul" not in ops_on(session, "fallback")
    assert session.stats().engine_runs == 3 * len(engines(session))


def test_a_request_that_the_fallback_refuses_too_is_not_reported_as_answered(open_session, caplog):
    model = make_model("(float[N,8] x) => (float[2,8] y) { t = Tanh(x) y = Reshape(t, fixed) }", fixed=[2, 8])
    session = open_session(model)
    session.run(None, rows(2))
    with pytest.raises(trt_ep.TrtEpError, match="Reshape"):
        session.run(None, rows(3))
    assert "fallback answered" not in caplog.text
    assert "fallback has answered" not in str(session.explain())

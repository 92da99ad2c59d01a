"""Ranks that inference cannot find, and sizes that it gets wrong."""

import numpy as np
import pytest
from support import assert_runs_right, floats, in_threads, make_model, ops_on

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.spec.formulas import span_of
from trt_ep.spec.options import Variant
from trt_ep.spec.profiles import Span

CROPPED = make_model(
    """(float[N,4,H,W] x) => (float[N,4,A,B] y) {
        a = Crop<border=[1,1,1,1]>(x)  b = Conv(a, w)  c = Crop<border=[0,1,0,1]>(b)  y = Conv(c, v) }""",
    opset=8,
    w=floats(4, 4, 3, 3),
    v=floats(4, 4, 1, 1),
)
IMAGES = [{"x": floats(*shape)} for shape in ((1, 4, 16, 16), (3, 4, 12, 20))]
SQUEEZED = make_model(
    """(float[N,1,8] x, int64[2] at) => (float[] y) {
        s = Squeeze(x)  p = MatMul(s, w)  g = Gather<axis=-1>(p, at)  y = Tanh(g) }""",
    w=floats(8, 8),
)


def batch(size):
    return {"x": floats(size, 1, 8), "at": np.array([7, 0])}


def compiled(model, profile):
    file = trt_ep.ModelCompiler(None, model, device="emulator", profiles=[profile], min_engine_nodes=1)
    return trt_ep.InferenceSession(file.compile_to_bytes(), device=Emulator(source=model))


@pytest.mark.small_engines
def test_made_up_inputs_show_a_rank_as_the_session_opens(open_session, caplog):
    for builds in (2, 0):
        session = open_session(CROPPED)
        assert ops_on(session, "fallback") == {"Crop"}
        assert_runs_right(session, CROPPED, *IMAGES)
        stats = session.stats()
        assert (stats.engine_runs, stats.engine_builds, stats.failed_builds) == (4, builds, 0)
    assert caplog.messages == []


def test_a_compiled_file_has_the_engines_after_a_lost_rank():
    with compiled(CROPPED, {"N": (1, 2, 4), "H": (12, 16, 32), "W": (12, 16, 32)}) as session:
        assert_runs_right(session, CROPPED, *IMAGES)
        assert session.stats().engine_runs == 4


@pytest.mark.parametrize("first", [1, 3])
@pytest.mark.small_engines
def test_runs_show_a_rank_that_varies_and_the_highest_is_kept(open_session, first):
    session = open_session(SQUEEZED)
    assert_runs_right(session, SQUEEZED, batch(first))
    assert session.stats().engine_runs == 1
    assert_runs_right(session, SQUEEZED, batch(2), batch(1), batch(5))
    assert session.stats().engine_runs == 3
    warm = open_session(SQUEEZED, build=False)
    assert_runs_right(warm, SQUEEZED, batch(1), batch(4))
    assert warm.stats().engine_runs == 1


@pytest.mark.small_engines
def test_a_compiled_file_takes_every_rank_whatever_the_cache_has_learned(open_emulated):
    assert_runs_right(open_emulated(SQUEEZED), SQUEEZED, batch(3))
    with compiled(SQUEEZED, {"N": (1, 2, 4)}) as session:
        assert_runs_right(session, SQUEEZED, batch(1), batch(3))


def test_the_first_good_run_shows_the_rank_of_an_input(open_session, caplog):
    model = make_model("(float[] x) => (float[] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 8))
    session = open_session(model)
    with pytest.raises(trt_ep.TrtEpError):
        session.run(None, {"x": floats(2, 7)})
    in_threads(4, lambda thread: assert_runs_right(session, model, {"x": floats(thread + 1, 8)}))
    assert (ops_on(session, "fallback"), session.stats().fallback_runs, caplog.messages) == (set(), 0, [])
    assert_runs_right(session, model, {"x": floats(8)})


def test_a_session_that_may_not_build_at_a_run_learns_nothing_there(open_session):
    session = open_session(SQUEEZED, on_new_shape="error")
    assert_runs_right(session, SQUEEZED, batch(3))
    assert session.stats().engine_builds == 0


def sliced(start, end, step=1):
    return make_model(
        """(float[n,8] x) => (float[?,8] y) {
            s = Slice(x, start, end, axis, step)  d = Cast<to=11>(s)  a = Abs(d)  f = Cast<to=1>(a)
            y = MatMul(f, w) }""",
        start=[start],
        end=[end],
        axis=[0],
        step=[step],
        w=floats(8, 8),
    )


@pytest.mark.parametrize(
    "bounds", [(0, 12, 1), (3, 12, 1), (2, 12, 3), (0, 1, 1), (5, 3, 1), (1, -2, 2), (0, 2**40, 1)]
)
def test_a_slice_of_a_free_axis_has_the_right_size(bounds):
    prepared = Prepared.load(ModelFile(sliced(*bounds)), Variant(), None, analyse=True).refined
    size = str(prepared.spec_named("f").shape[0])
    for rows in range(1, 20):
        assert span_of(size, {"n": Span(rows, rows, rows)}).opt == len(range(rows)[slice(*bounds)])


def test_a_slice_on_axes_that_a_run_gives_fixes_no_size():
    model = make_model("(float[6,8] x, int64[1] axes) => (float[?,?] y) { y = Slice(x, a, b, axes) }", a=[0], b=[2])
    prepared = Prepared.load(ModelFile(model), Variant(), None, analyse=True).refined
    assert not any(isinstance(size, int) for size in prepared.spec_named("y").shape)


def test_a_compiled_file_takes_rows_on_both_sides_of_a_slices_end():
    model = sliced(0, 12)
    with compiled(model, {"n": (1, 8, 40)}) as session:
        assert_runs_right(session, model, *({"x": floats(rows, 8)} for rows in (1, 7, 12, 40)))
        assert "MatMul" in ops_on(session, "tensorrt")


@pytest.mark.small_engines
def test_a_run_corrects_any_size_that_inference_gets_wrong(open_session, monkeypatch, caplog):
    monkeypatch.setattr("trt_ep.graph.shapes.corrections.correct_rules", lambda outline: None)
    model = sliced(0, 12)
    session = open_session(model, exclude_ops=["Slice"])
    assert "f float[12,8]" in str(session.explain())
    assert_runs_right(session, model, *({"x": floats(rows, 8)} for rows in (7, 3, 40)))
    assert (session.stats().engine_runs, caplog.messages) == (3, [])

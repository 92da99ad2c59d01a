"""An engine in fp16 reports an overflow on any later input, and `keep_fp32` prevents one."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from decoders import ATTENTION, VOCABULARY, decoder
from internals import finish_builds, program_of, unread_flags_of
from support import assert_same, call, engines, floats, lower, make_model, reference, run_bound

import trt_ep
from trt_ep.cli import main
from trt_ep.emulator import Emulator
from trt_ep.emulator.streams import native

pytestmark = pytest.mark.mismatch

TAME = floats(2, 64)
WILD = TAME * 300
WEIGHTS = {"w": floats(64, 64) * 30, "v": floats(64, 64) / 300}
ENDINGS = {
    "floats": ("float[N,64]", "y = Identity(b)"),
    "a scalar": ("float", "y = ReduceMax<keepdims=0>(b)"),
    "ArgMax": ("int64[N,1]", "y = ArgMax<axis=1>(b)"),
    "TopK": ("int64[N,3]", "k = Constant<value_ints=[3]>() t, y = TopK(b, k)"),
    "a threshold": ("bool[N,64]", "z = Constant<value_float=0.0>() y = Greater(b, z)"),
    "a cast": ("int32[N,64]", "y = Cast<to=6>(b)"),
}


def ending_in(name):
    output, lines = ENDINGS[name]
    return make_model(f"(float[N,64] x) => ({output} y) {{ a = MatMul(x, w) b = MatMul(a, v) {lines} }}", **WEIGHTS)


FLOATS = ending_in("floats")


def assert_right(got, model, x):
    (want,) = reference(model).run(None, {"x": x})
    assert np.linalg.norm(got.astype(float) - want) <= 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_later_overflow_gets_the_right_answer(open_session, ending, place):
    model = ending_in(ending)
    session = open_session(model, precision="fp16")
    session.run(None, {"x": TAME})
    assert session.stats().engine_builds == 1
    assert_right(run_bound(session, WILD, place).numpy(), model, WILD)
    assert "a (MatMul), b (MatMul): kept in fp32: verify saw" in engines(session)[0].notes[0]


def test_a_model_that_is_in_fp16_itself_is_watched_too(open_session):
    graph = "(float16[N,64] x) => (float16[N,64] y) { a = MatMul(x, w) y = MatMul(a, v) }"
    model = make_model(graph, **{name: each.astype(np.float16) for name, each in WEIGHTS.items()})
    session = open_session(model)
    for x in (TAME, WILD):
        feed = {"x": x.astype(np.float16)}
        assert_same(session.run(None, feed), reference(model).run(None, feed), 2e-2)
    assert (len(engines(session)), session.stats().fallback_runs, session.stats().failed_builds) == (1, 0, 0)
    kept = open_session(model, keep_fp32=["MatMul"], verify=False)
    assert np.isfinite(kept.run(None, feed)[0]).all()


def test_on_the_users_stream_the_next_run_acts_on_it(open_session, cudart, on_device, warnings):
    stream = native(call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))
    providers = [("TensorrtExecutionProvider", {"user_compute_stream": stream})]
    session, tame, wild = open_session(FLOATS, providers=providers, precision="fp16"), on_device(TAME), on_device(WILD)
    for x in (tame, tame, wild):
        run_bound(session, x)
    assert warnings() == []
    assert_right(run_bound(session, tame).numpy(), FLOATS, TAME)
    assert "in an earlier run on user_compute_stream" in warnings()[0]
    assert_right(run_bound(session, wild).numpy(), FLOATS, WILD)


def test_infinities_that_the_model_gives_itself_stop_being_checked_but_a_nan_is(open_session, references):
    graph = "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = MatMul(a, v) y = Where(keep, b, least) }"
    model = make_model(graph, keep=np.arange(64) > 0, least=np.float32(-np.inf), **WEIGHTS)
    for _ in range(2):
        session = open_session(model, precision="fp16")
        for seed in range(5):
            session.run(None, {"x": floats(2, 64, seed=seed)})
    assert len(references) == 3
    assert np.isfinite(session.run(None, {"x": WILD})[0][:, 1:]).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_bad_requests_do_not_excuse_a_later_overflow(open_session, value):
    session, bad = open_session(FLOATS, precision="fp16"), TAME.copy()
    bad[0, 0] = value
    for x in (bad, bad, TAME, bad, bad):
        session.run(None, {"x": x})
    assert_right(open_session(FLOATS, precision="fp16").run(None, {"x": WILD})[0], FLOATS, WILD)
    assert_right(session.run(None, {"x": WILD})[0], FLOATS, WILD)


def test_with_no_room_for_a_check_the_fallback_answers_an_overflow(open_session, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trt_ep.verify.comparison.free_bytes", lambda: 1000)
        session = open_session(FLOATS, precision="fp16")
        for x in (TAME, WILD, WILD, WILD, WILD, TAME):
            assert_right(session.run(None, {"x": x})[0], FLOATS, x)
        assert session.stats().fallback_runs == 4
        assert session.explain().flop_share == pytest.approx(2 / 6)
    later = open_session(FLOATS, precision="fp16")
    assert_right(later.run(None, {"x": WILD})[0], FLOATS, WILD)
    assert later.stats().fallback_runs == 0


def test_after_a_repair_no_shape_that_was_served_is_new(open_session):
    session = open_session(FLOATS, precision="fp16", on_new_shape="error", profiles=[{"N": (1, 2, 4)}])
    large = floats(5000, 64)
    session.warmup({"x": TAME}, {"x": large})
    session.run(None, {"x": WILD})
    finish_builds(session)
    assert "kept in fp32" in engines(session)[0].notes[0]
    for x in (TAME, large):
        assert_right(session.run(None, {"x": x})[0], FLOATS, x)
    with pytest.raises(trt_ep.NewShapeError):
        session.run(None, {"x": np.zeros((2_000_000, 64), np.float32)})


def test_a_masked_output_on_the_users_stream_raises_no_alarm(open_emulated, emulator, warnings):
    graph = "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = MatMul(a, v) y = Where(keep, b, least) }"
    model = make_model(graph, keep=np.arange(64) > 0, least=np.float32(-np.inf), **WEIGHTS)
    stream = native(call(emulator.cudart.cudaStreamCreateWithFlags, emulator.cudart.cudaStreamNonBlocking))
    providers = [("TensorrtExecutionProvider", {"user_compute_stream": stream})]
    session = open_emulated(model, providers=providers, precision="fp16")
    for _ in range(8):
        run_bound(session, TAME)
    assert (warnings(), len(unread_flags_of(session))) == ([], 1)  # The last run has not waited.


def test_with_verify_off_nothing_is_watched(open_session, references):
    assert not np.isfinite(open_session(FLOATS, precision="fp16", verify=False).run(None, {"x": WILD})[0]).all()
    assert references == []


def test_a_compiled_file_warns_once(open_emulated, tmp_path, warnings):
    compiler = trt_ep.ModelCompiler(None, FLOATS.SerializeToString(), device="emulator", precision="fp16")
    compiler.compile_to_file(tmp_path / "c.onnx")
    session = open_emulated(tmp_path / "c.onnx", device=Emulator(source=FLOATS))
    session.run(None, {"x": TAME})
    assert warnings() == []
    session.run(None, {"x": WILD}), session.run(None, {"x": WILD})
    assert ["Build the file again" in warning for warning in warnings()] == [True]


def test_the_flag_reads_no_cache_and_no_engine_in_fp32_has_one():
    model = decoder(ATTENTION, 2)
    assert len(lower(model).model.graph.outputs) == len(model.graph.output)
    graph = lower(model, half=True).model.graph
    assert graph.outputs[-1].producer().inputs[0].shape[-1] == VOCABULARY


HEAD = make_model(
    "(float[N,64] x) => (float[N,64] y) { t = Gemm(x, u) a = MatMul(t, w) y = MatMul(a, v) }",
    u=np.eye(64, dtype=np.float32),
    **WEIGHTS,
)
for node, name in zip(HEAD.graph.node, ("/body/Gemm", "/head/first", "/head/second[0]"), strict=True):
    node.name = name


@pytest.mark.parametrize("kept", [["/head/*"], ["MatMul", "Conv"], ["/head/first", "/head/second[0]"]])
def test_keep_fp32_takes_patterns_operators_and_names(open_session, kept):
    session = open_session(HEAD, precision="fp16", keep_fp32=kept, verify=False)
    assert_right(session.run(None, {"x": WILD})[0], HEAD, WILD)
    *notes, last = engines(session)[0].notes
    assert ("/head/first (MatMul)" in notes[0], "kept in fp32: keep_fp32 lists" in notes[0]) == (True, True)
    assert ("Gemm" in "".join(notes), last) == (False, "in fp16")
    assert not np.isfinite(open_session(HEAD, precision="fp16", verify=False).run(None, {"x": WILD})[0]).all()


@pytest.mark.parametrize("kept", ["s", "p", "y"])
def test_keep_fp32_holds_inside_an_attention(open_session, tmp_path, kept):
    graph = """(float[B,2,S,16] q, float[B,2,16,S] k, float[B,2,S,16] v) => (float[B,2,S,16] y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    session = open_session(make_model(graph), precision="fp16", keep_fp32=[kept], verify=False)
    session.run(None, {"q": floats(1, 2, 4, 16), "k": floats(1, 2, 16, 4), "v": floats(1, 2, 4, 16)})
    (path,) = program_of(session).dump(tmp_path)
    nodes = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*nodes.value_info, *nodes.output)}
    found = [types[node.output[0]] for node in nodes.node if node.op_type in ("MatMul", "Softmax")]
    assert found["spy".index(kept)] == onnx.TensorProto.FLOAT


def test_a_name_that_matches_nothing_is_an_error(open_session):
    with pytest.raises(trt_ep.TrtEpError, match=r"'/head/frist', which matches no node.*/head/first"):
        open_session(HEAD, precision="fp16", keep_fp32=["/head/frist"])


def test_explain_says_why_other_nodes_are_in_fp32(open_session):
    graph = "(float[2,8] x) => (float[2,8] y) { p = MatMul(x, w) e = Exp(p) y = MatMul(e, huge) }"
    session = open_session(make_model(graph, w=floats(8, 8), huge=floats(8, 8) * 1e6), precision="fp16")
    assert [note.split(": its")[0].split(": fp16")[0] for note in engines(session)[0].notes] == [
        "e (Exp): left in fp32",
        "y (MatMul): left in fp32",
        "in fp16",
    ]


@pytest.mark.parametrize("words", ["run m.onnx a.npz b.npz", "build m.onnx --input a.npz --input b.npz"])
def test_the_commands_check_several_feeds_and_print_the_worst_error(tmp_path, monkeypatch, words):
    def cli(line):
        return CliRunner().invoke(main, f"{line} --device emulator --fp16", catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    onnx.save(FLOATS, "m.onnx")
    np.savez("a.npz", x=TAME), np.savez_compressed("b.npz", x=WILD), np.savez("c.npz", z=TAME)
    out = " ".join(cli(f"{words} --verify").stdout.split())
    assert "kept in fp32" in out
    assert float(out.split("worst relative error in 2 feeds ")[1].split()[0]) < 1e-2
    assert "c.npz holds z, but a.npz holds x" in cli(f"{words} c.npz").stderr
    (tmp_path / "b.npz").write_text("not an archive")
    assert "b.npz is not a whole .npz file" in cli(words).stderr


def test_the_flags_turn_it_off_and_keep_nodes(tmp_path, references):
    onnx.save(HEAD, tmp_path / "m.onnx")
    words = ["run", str(tmp_path / "m.onnx"), "--device", "emulator", "--fp16", "--keep-fp32", "/head/*"]
    assert "keep_fp32 lists /head/*" in " ".join(CliRunner().invoke(main, [*words, "--no-verify"]).stdout.split())
    assert references == []
    assert "verified: its error" in CliRunner().invoke(main, words).stdout

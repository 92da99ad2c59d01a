"""The same programs on onnxruntime and on trt_ep, and the places where they differ on purpose."""

import json
import os
import queue
import threading
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import (
    ONE_ENGINE,
    PATIENCE,
    ROOT,
    STATIC,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    engines,
    floats,
    in_threads,
    make_model,
    ops_on,
    rows,
)

import trt_ep
from trt_ep.compat import provider_options

ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
MODEL = make_model(
    "(float[N,3] x, int64[2] i, float[3] b) => (float[N,3] y, float[N,2] z) { y = Add(x, b) z = Gather<axis=1>(y, i) }",
    b=floats(3),
)
MODEL.producer_name, MODEL.doc_string = "tests", "about"
onnx.helper.set_model_props(MODEL, {"licence": "MIT"})
X, INDICES = floats(4, 3), np.array([2, 0])
FEED = {"x": X, "i": INDICES}
TENSORRT = "TensorrtExecutionProvider"


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def with_x(value):
    return lambda ort, session: session.run(None, {**FEED, "x": value})


def describe(ort, session):
    args = (*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers())
    meta = session.get_modelmeta()
    about = [meta.producer_name, meta.graph_name, meta.description, meta.version, meta.custom_metadata_map]
    return [[arg.name, arg.type, arg.shape] for arg in args] + about


def terminated(ort, session):
    options = ort.RunOptions()
    options.terminate = True
    return session.run(None, FEED, options)


def ort_values(ort, session):
    values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in FEED.items()}
    (z,) = session.run_with_ort_values(["z"], values)
    facts = [z.shape(), z.data_type(), z.element_type(), z.device_name(), z.is_tensor(), z.tensor_size_in_bytes()]
    shared = np.from_dlpack(z) if ort is trt_ep or hasattr(z, "__dlpack__") else z.numpy()  # Not in ONNX Runtime 1.23.
    return [z.numpy(), shared, *facts, session.run(None, values)]


def bound(ort, session, output_shape=(4, 2)):
    x, z, binding = X.copy(), np.zeros(output_shape, np.float32), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_input("i", "cpu", 0, np.int64, [2], INDICES.ctypes.data)
    binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
    binding.bind_output("y")
    x += 1
    session.run_with_iobinding(binding)
    return [z, binding.copy_outputs_to_cpu(), [value.shape() for value in binding.get_outputs()]]


def asynchronous(ort, session):
    results = queue.SimpleQueue()
    session.run_async(["y"], FEED, lambda *arguments: results.put(list(arguments)), 5)
    return results.get(timeout=PATIENCE)


PROGRAMS = {
    "metadata": describe,
    "all outputs": lambda ort, session: [session.run(None, FEED), session.run([], FEED)],
    "repeated outputs": lambda ort, session: session.run(["z", "y", "z"], FEED),
    "unknown output": lambda ort, session: session.run(["w"], FEED),
    "missing input": lambda ort, session: session.run(None, {"x": X}),
    "unknown input": lambda ort, session: session.run(None, {**FEED, "w": X}),
    "extra None": lambda ort, session: session.run(None, {**FEED, "w": None}),
    "override": lambda ort, session: session.run(None, {**FEED, "b": X[0]}),
    "wrong dtype": with_x(X.astype(np.float64)),
    "wrong rank": with_x(X[0]),
    "wrong size": with_x(X[:, :2]),
    "list": with_x([[1, 2, 3]]),
    "strided": with_x(floats(8, 6)[::2, ::2]),
    "fortran": with_x(np.asfortranarray(X)),
    "unaligned": with_x(unaligned(X)),
    "broadcast and read-only": with_x(np.broadcast_to(X[0], (5, 3))),
    "empty": with_x(X[:0]),
    "terminate": terminated,
    "OrtValue": ort_values,
    "IOBinding": bound,
    "IOBinding to a buffer of the wrong shape": lambda ort, session: bound(ort, session, (3, 2)),
    "run_async": asynchronous,
    "missing file": lambda ort, session: ort.InferenceSession("absent.onnx"),
    "not a model": lambda ort, session: ort.InferenceSession(b"\xff" * 9),
    "not a path": lambda ort, session: ort.InferenceSession(5),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_behaves_as_on_onnxruntime(program, monkeypatch, on_gpu):
    def outcome(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 2, 4
        providers = [TENSORRT] * (ort is trt_ep) + ["CPUExecutionProvider"]
        assert set(providers) <= set(ort.get_available_providers())
        session = ort.InferenceSession(MODEL.SerializeToString(), options, providers=providers)
        assert session.get_providers() == providers
        try:
            return program(ort, session)
        except Exception as error:
            return error.with_traceback(None)

    monkeypatch.setenv("TRT_EP_DEVICE", "cuda:0" if on_gpu else "emulator")
    expected, got = outcome(onnxruntime), outcome(trt_ep)
    if isinstance(expected, Exception):
        assert isinstance(got, type(expected)), (got, expected)
        assert isinstance(got, trt_ep.TrtEpError)
    else:
        assert_same(got, expected)


def test_inputs_that_onnxruntime_refuses_or_garbles(open_session):
    session = open_session(make_model("(float k, float[2] x) => (float[2] y) { y = Mul(k, x) }"))
    for k, x in ((2, (1, 3)), (np.float32(2), np.array([1, 3], ">f4"))):
        assert_same(session.run(None, {"k": k, "x": x}), [np.float32([2, 6])])


@pytest.mark.parametrize("excluded", [[], ["Identity"]])
@pytest.mark.small_engines
def test_bfloat16_goes_in_and_out(open_session, excluded):
    model = make_model("(bfloat16[2] x) => (bfloat16[2] y) { n = Neg(x) y = Identity(n) }")
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    assert_same(open_session(model, exclude_ops=excluded).run(None, {"x": x}), [-x])


def test_a_wrong_feed_names_the_tensor_what_was_expected_and_what_was_given(open_session):
    with pytest.raises(ERRORS.InvalidArgument, match=r"'x' must be tensor\(float\).*but is float64"):
        open_session(STATIC).run(None, {"x": np.zeros((2, 8))})


def test_without_a_gpu_it_warns_once_and_falls_back(no_gpu):
    with warnings.catch_warnings(record=True, action="always") as caught:
        session = trt_ep.InferenceSession(TWO_ENGINES)
        assert_runs_right(session, TWO_ENGINES, rows(2), rows(3))
    (warning,) = caught
    assert ("no GPU" in str(warning.message), warning.filename) == (True, __file__)
    assert (session.get_providers(), session.explain().node_share) == (["CPUExecutionProvider"], 0)
    for keywords in ({"device": "cuda:0"}, {"device": 0}, {"strict": True}):
        with pytest.raises(trt_ep.TrtEpError, match="no GPU"):
            trt_ep.InferenceSession(STATIC, **keywords)


def test_a_list_without_tensorrt_uses_none_of_it(open_emulated, emulator):
    session = open_emulated(STATIC, providers=["CPUExecutionProvider"])
    assert_runs_right(session, STATIC, rows(2))
    assert not emulator.calls
    session.set_providers([TENSORRT], [{"trt_fp16_enable": "true"}])
    assert session.get_provider_options()[TENSORRT]["trt_fp16_enable"] == "1"
    assert engines(session)[0].notes == ["in fp16"]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"context": 2}, "Did you mean 'contexts'"),
        ({"contexts": 0}, "contexts must be"),
        ({"on_new_shape": "wait"}, "on_new_shape must be"),
        ({"precision": "int8"}, "precision must be"),
        ({"exclude_ops": "Add"}, "exclude_ops must be a list"),
        ({"profiles": {"N": (1, 2, 3)}}, "profiles must be a list"),
        ({"device": "tpu"}, "device must be"),
        ({"strict": True, "on_new_shape": "background"}, "forbids the fallback"),
        ({"providers": ["TensorRTExecutionProvider"]}, f"Did you mean '{TENSORRT}'"),
        ({"providers": [(TENSORRT, {"trt_fp16_enabled": 1})]}, "Did you mean 'trt_fp16_enable'"),
        ({"providers": [(TENSORRT, {"trt_fp16_enable": "maybe"})]}, "trt_fp16_enable must be true, false"),
        ({"providers": [(TENSORRT, {"trt_min_subgraph_size": 5})]}, "contradicts"),
        ({"providers": [(TENSORRT, {"trt_int8_enable": True})]}, "Quantize it first"),
        ({"providers": [(TENSORRT, {"trt_preview_features": "MAGIC"})]}, "no PreviewFeature MAGIC"),
        ({"providers": [(TENSORRT, {"trt_profile_min_shapes": "x:2x8"})]}, "must each mention 'x'"),
        ({"providers": [(TENSORRT, {"device_id": 99})]}, "99"),
    ],
)
@pytest.mark.small_engines
def test_a_bad_option_is_named(open_session, keywords, cause):
    with pytest.raises(trt_ep.TrtEpError, match=cause):
        open_session(STATIC, **keywords)


def test_weights_in_session_options_are_refused():
    with pytest.raises(trt_ep.TrtEpError, match="would not reach TensorRT"):
        trt_ep.SessionOptions().add_initializer("w", None)


@pytest.mark.parametrize(
    "name", [name for name, option in provider_options.BY_NAME.items() if option.verdict != "works"]
)
def test_options_that_change_nothing_or_are_refused(name):
    assert provider_options.read_options({name: "0"}) == {}
    if provider_options.BY_NAME[name].verdict == "accepted":
        assert provider_options.read_options({name: 1}) == {}
    else:
        with pytest.raises(trt_ep.TrtEpError, match=f"{name} is not supported. [A-Z]"):
            provider_options.read_options({name: 1})


@pytest.mark.parametrize("value", [True, "true", "True", 1, "1"])
def test_booleans(value):
    assert provider_options.read_options({"trt_cuda_graph_enable": value}) == {"cuda_graph": True}


def test_profile_strings_with_several_profiles_spaces_colons_and_inner_tensors(open_session):
    model = make_model('(float[N,8] "in:0") => (float[N,8] y) { y = Tanh("in:0") }')
    bounds = {"min": (1, 20), "opt": (2, 30), "max": (4, 40)}
    given = {f"trt_profile_{k}_shapes": f"in:0:{a}x8, y:1x8, in:0 : {b} x 8, y:1x8" for k, (a, b) in bounds.items()}
    session = open_session(model, providers=[(TENSORRT, given)])
    assert engines(session)[0].profiles == ["in:0[1:2:4,8]", "in:0[20:30:40,8]"]


@pytest.mark.small_engines
def test_the_environment_counts_only_without_provider_options(open_session, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_TENSORRT_OP_TYPES_TO_EXCLUDE", "Tanh")
    monkeypatch.setenv("ORT_TENSORRT_CACHE_PATH", str(tmp_path / "theirs"))
    assert ops_on(open_session(STATIC), "fallback") == {"Tanh"}
    assert list((tmp_path / "theirs").rglob("*.engine"))
    assert ops_on(open_session(STATIC, providers=[(TENSORRT, {"device_id": 0})]), "fallback") == set()
    monkeypatch.setenv("ORT_TENSORRT_DLA_ENABLE", "1")
    with pytest.raises(trt_ep.TrtEpError, match="ORT_TENSORRT_DLA_ENABLE is not supported"):
        open_session(STATIC)


def test_the_docs_show_the_table_of_options():
    def names(text, prefix=""):
        return ", ".join(f"`{name.removeprefix(prefix)}`" for name in text.split())

    lines = [
        f"| {names(o.names)} | {names(o.variables)} | {o.verdict} | {o.meaning} |" for o in provider_options.OPTIONS
    ]
    assert "\n".join(lines) in (ROOT / "docs/onnxruntime.md").read_text("utf-8")


@pytest.mark.small_engines
def test_custom_operators_come_through_session_options(open_session):
    extensions = pytest.importorskip("onnxruntime_extensions")

    @extensions.onnx_op(
        op_type="Triple", inputs=[extensions.PyCustomOpDef.dt_float], outputs=[extensions.PyCustomOpDef.dt_float]
    )
    def triple(x):
        return x * 3

    graph = "(float[N,8] x) => (float[N,8] y) { a = Abs(x) t = ai.onnx.contrib.Triple(a) y = Add(t, a) }"
    model = make_model(graph, domains=', "ai.onnx.contrib": 1')
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("t", 1, ["N", 8]))
    options = trt_ep.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    session = open_session(model, options)
    assert_same(session.run(None, rows(2)), [4 * np.abs(rows(2)["x"])])
    assert (ops_on(session, "tensorrt"), ops_on(session, "fallback")) == ({"Abs", "Add"}, {"Triple"})


@pytest.mark.small_engines
def test_profiling_writes_one_trace_by_thread(open_session, tmp_path):
    options = trt_ep.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = open_session(TWO_ENGINES, options)
    threads = in_threads(2, lambda _: (session.run(None, rows(2)), threading.get_native_id())[1])
    path = session.end_profiling()
    with open(path) as file:
        spans = [event for event in json.load(file) if event["ph"] == "X"]
    assert {span["cat"] for span in spans} == {"run", "wait", "context", "copy", "engine", "fallback", "build"}
    assert {span["tid"] for span in spans if span["cat"] == "engine"} == set(threads)
    assert (list(map(os.fspath, tmp_path.glob("trace*"))), session.end_profiling(), options.enable_profiling) == (
        [path],
        "",
        True,
    )


def test_onnxs_backend_interface(device):
    from trt_ep import backend

    assert_same(backend.run_node(onnx.helper.make_node("Abs", ["x"], ["y"]), [X], device), [np.abs(X)])
    assert backend.run_model(ONE_ENGINE, [rows(2)["x"]], device)["y"].shape == (2, 8)

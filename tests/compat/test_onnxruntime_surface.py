"""ONNX Runtime's less common names, keywords and options."""

import gc
import json
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from internals import state_of
from support import (
    ONE_ENGINE,
    STATIC,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    engines,
    floats,
    make_model,
    ops_on,
    reference,
    rows,
    run_python,
)

import trt_ep
from trt_ep.compat import ep_devices
from trt_ep.emulator import Emulator
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.fallback.ort_model import CPU

TENSORRT, PLUGIN = "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"
DENOTED = onnx.ModelProto.FromString(TWO_ENGINES.SerializeToString())
for dim, denotation in zip(
    DENOTED.graph.input[0].type.tensor_type.shape.dim, ("DATA_BATCH", "DATA_CHANNEL"), strict=True
):
    dim.denotation = denotation
HAS_MEMORY_INFO = hasattr(onnxruntime, "OrtDeviceMemoryType")  # Not in ONNX Runtime 1.23.

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def overriding(kind=onnxruntime.SessionOptions, **sizes):
    options = kind()
    for name, size in sizes.items():
        getattr(options, f"add_free_dimension_override_by_{'name' if name == 'N' else 'denotation'}")(name, size)
    return options


@pytest.mark.parametrize("owner", ["", "InferenceSession", "IOBinding", "OrtValue"])
def test_no_public_name_is_missing(owner):
    theirs, ours = (getattr(module, owner) if owner else module for module in (onnxruntime, trt_ep))
    submodules = {name for name, value in vars(theirs).items() if isinstance(value, type(json))}
    inherited = {name for name in vars(theirs) if owner and getattr(ours, name, None) is getattr(theirs, name)}
    missing = {name for name in dir(theirs) if not hasattr(ours, name)} | inherited
    assert {name for name in missing - submodules if not name.startswith("_")} == set()
    assert not hasattr(trt_ep, "InferenceSesion")


@pytest.mark.parametrize(("kind", "name"), [(onnxruntime.SessionOptions, "N"), (trt_ep.SessionOptions, "data_batch")])
@pytest.mark.small_engines
def test_an_override_fixes_the_dimension_and_builds_at_once(open_session, kind, name):
    options = overriding(kind, **{name: 3})
    session, expected = open_session(DENOTED, options), reference(DENOTED, options)
    for side in ("get_inputs", "get_outputs"):
        assert [arg.shape for arg in getattr(session, side)()] == [arg.shape for arg in getattr(expected, side)()]
    assert (session.stats().engine_builds, engines(session)[0].inputs) == (2, {"x": "float[3,8]"})
    assert_runs_right(session, DENOTED, rows(3))
    assert session.stats().engine_builds == 2
    for each in (session, open_session(DENOTED, options, providers=[CPU])):
        with pytest.raises(trt_ep.InvalidArgument, match=r"must have shape \[3, 8\]"):
            each.run(None, rows(2))


@pytest.mark.small_engines
def test_overrides_are_in_the_cache_key_only_if_they_change_the_model(open_session, on_gpu, tmp_path):
    for size in (2, 3):
        assert_runs_right(open_session(ONE_ENGINE, overriding(N=size)), ONE_ENGINE, rows(size))
    assert_runs_right(open_session(ONE_ENGINE), ONE_ENGINE, rows(5))
    assert_runs_right(open_session(ONE_ENGINE, overriding(DATA_TIME=7), build=False), ONE_ENGINE, rows(5))
    with pytest.raises(trt_ep.TrtEpError, match="fixed dimensions"):
        open_session(ONE_ENGINE, overriding(N=4), build=False)
    onnx.save(ONE_ENGINE, tmp_path / "model.onnx")
    code = """
        import sys, trt_ep
        options = trt_ep.SessionOptions()
        options.add_free_dimension_override_by_name("N", 2)
        session = trt_ep.InferenceSession(sys.argv[1], options, device=sys.argv[2], min_engine_nodes=1, build=False)
        print(session.get_inputs()[0].shape, "onnx" in sys.modules)
    """
    assert run_python(code, tmp_path / "model.onnx", "cuda:0" if on_gpu else "emulator") == "[2, 8] False"


@pytest.mark.parametrize("sizes", [{"N": 2, "DATA_BATCH": 3}, {"DATA_CHANNEL": 4}])
def test_overrides_that_contradict(open_session, sizes):
    with pytest.raises(trt_ep.InvalidArgument, match="overrides contradict"):
        open_session(DENOTED, overriding(**sizes))


@pytest.mark.parametrize("route", ["import", "patch"])
@pytest.mark.parametrize("name", [PLUGIN, "nv_tensorrt_rtx"])
def test_a_program_for_nvidias_plugin(monkeypatch, route, name):
    emulator = Emulator(devices=2)
    monkeypatch.setattr("trt_ep.api.device_choice._process_emulator", lambda: emulator)
    monkeypatch.setattr(ep_devices, "_listed", [PLUGIN])
    monkeypatch.setenv("TRT_EP_DEVICE", "emulator")
    ort = trt_ep if route == "import" else onnxruntime
    with trt_ep.patch() if route == "patch" else nullcontext():
        ort.register_execution_provider_library(name, "/absent/libonnxruntime_providers_nv_tensorrt_rtx.so")
        try:
            devices = [each for each in ort.get_ep_devices() if each.ep_name == name]
            assert [each.device.type for each in devices] == [ort.OrtHardwareDeviceType.GPU] * 2
            options = ort.SessionOptions()
            options.add_provider_for_devices(
                devices[1:], {"nv_op_types_to_exclude": "Tanh", "trt_min_subgraph_size": "1"}
            )
            assert options.has_providers()
            session = ort.InferenceSession(STATIC.SerializeToString(), sess_options=options)
            x = rows(2)["x"]
            if HAS_MEMORY_INFO:
                memory, on_host = (
                    devices[1].memory_info(ort.OrtDeviceMemoryType.DEFAULT),
                    ort.OrtValue.ortvalue_from_numpy(x),
                )
                x = ort.OrtValue.ortvalue_from_shape_and_type([2, 8], np.float32, memory_info=memory)
                ort.copy_tensors([on_host], [x])
        finally:
            ort.unregister_execution_provider_library(name)
        assert name not in [each.ep_name for each in ort.get_ep_devices()]
    with session:
        assert_same(session.run(None, {"x": x}), reference(STATIC).run(None, rows(2)))
        assert (session.get_providers(), session.get_provider_options()[PLUGIN]["device_id"]) == ([PLUGIN, CPU], "1")
        assert (ops_on(session, "tensorrt"), ops_on(session, "fallback")) == ({"MatMul"}, {"Tanh"})


@pytest.mark.parametrize("kind", [onnxruntime.SessionOptions, trt_ep.SessionOptions])
def test_the_cpus_device_is_honoured(open_emulated, emulator, kind):
    options = kind()
    options.add_provider_for_devices([each for each in trt_ep.get_ep_devices() if each.ep_name == CPU], {})
    session = open_emulated(STATIC, options)
    assert_runs_right(session, STATIC, rows(2))
    assert (session.get_providers(), emulator.calls) == ([CPU], {})
    assert engines(open_emulated(STATIC, options, [TENSORRT]))


def test_nv_target_sm(open_emulated, monkeypatch, tmp_path):
    open_emulated(STATIC, providers=[(PLUGIN, {"nv_target_sm": "sm89"})])
    (plan,) = (tmp_path / "cache").rglob("*.engine")
    assert b'"sm89"' in plan.read_bytes()[:4096]
    with pytest.raises(trt_ep.TrtEpError, match=r"must be one of .*sm86"):
        open_emulated(STATIC, providers=[(PLUGIN, {"nv_target_sm": "sm70"})])
    monkeypatch.setattr(EmulatedDevice, "architecture", "sm86")
    with pytest.raises(trt_ep.TrtEpError, match=r"is sm86\. To build for another GPU"):
        open_emulated(STATIC, providers=[(PLUGIN, {"nv_target_sm": "sm89"})])


def test_a_program_for_nvidias_plugin_compiles_and_loads(tmp_path):
    source, compiled = tmp_path / "model.onnx", tmp_path / "compiled.onnx"
    onnx.save(ONE_ENGINE, source)
    with trt_ep.patch(device=Emulator(source=source), min_engine_nodes=1):
        options = overriding(N=2)
        devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == PLUGIN]
        options.add_provider_for_devices(devices, {"nv_target_sm": "sm89"})
        onnxruntime.ModelCompiler(options, source, embed_compiled_data_into_model=True).compile_to_file(compiled)
        session = onnxruntime.InferenceSession(compiled, options)
        with pytest.raises(trt_ep.TrtEpError, match="damaged"):
            onnxruntime.InferenceSession(compiled.read_bytes().replace(b"ftrt", b"xxxx").replace(b"vtrt", b"xxxx"))
    with session:
        assert_runs_right(session, ONE_ENGINE, rows(2))
        assert (session.stats().engine_builds, session.stats().engine_runs) == (0, 1)


def test_the_plugins_profile_strings(open_session):
    model = make_model("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    given = {f"nv_profile_{bound}_shapes": f"a:{n};b:{n}" for bound, n in (("min", 1), ("opt", 2), ("max", 4))}
    assert engines(open_session(model, providers=[(PLUGIN, given)]))[0].profiles == ["a[1:2:4], b[1:2:4]"]


@pytest.mark.parametrize("provider", [TENSORRT, PLUGIN])
@pytest.mark.parametrize(
    "keywords",
    [{"min_engine_nodes": None}, {"precision": "fp16", "exclude_ops": ["Det", "Abs"], "profiles": [{"N": (1, 2, 4)}]}],
)
def test_provider_options_have_defaults_and_can_be_given_back(open_session, provider, keywords):
    session = open_session(ONE_ENGINE, providers=[provider], **keywords)
    reported, before = session.get_provider_options(), state_of(session).options
    expected = {"device_id": "0", "nv_max_workspace_size": "0", "nv_target_sm": ""}
    if provider == TENSORRT:
        expected = {"trt_fp16_enable": str(int("precision" in keywords)), "trt_builder_optimization_level": "3"}
    assert expected.items() <= reported[provider].items()
    session.set_providers(list(reported), list(reported.values()))
    assert (state_of(session).options, session.get_provider_options()) == (before, reported)


def test_reported_numbers_can_be_read_changed_and_given_back(open_session):
    session = open_session(ONE_ENGINE, providers=[TENSORRT], min_engine_nodes=None)
    reported = session.get_provider_options()[TENSORRT]
    numbers = {name: int(reported[name]) for name in reported if name.endswith(("size", "level", "iterations"))}
    assert numbers["trt_min_subgraph_size"] == 1
    session.set_providers([TENSORRT], [{**reported, "trt_min_subgraph_size": "1"}])
    assert state_of(session).options.placement.min_engine_nodes == 1


def test_disabled_optimizers_reach_the_fallback(open_session, monkeypatch):
    seen, create = [], onnxruntime.InferenceSession._create_inference_session

    def spy(session, providers, options, disabled=None):
        seen.append(set(disabled or ()))
        create(session, providers, options, disabled)

    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", spy)
    open_session(STATIC, providers=[CPU], disabled_optimizers={"ConstantFolding"}, enable_fallback=0)
    assert seen == [{"ConstantFolding"}]


def test_options_from_the_model(open_session, monkeypatch, tmp_path):
    model = onnx.ModelProto.FromString(STATIC.SerializeToString())
    config = {"session_options": {"intra_op_num_threads": 3, "graph_optimization_level": 1, "execution_mode": 1}}
    onnx.helper.set_model_props(model, {"ort_config": json.dumps(config)})

    def settings(session):
        return [getattr(session.get_session_options(), name) for name in config["session_options"]]

    onnx.save(model, tmp_path / "model.onnx")
    asked, plain = settings(open_session(model, read_config_from_model=True)), settings(open_session(model))
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    assert settings(open_session(model)) == settings(reference(tmp_path / "model.onnx")) == asked != plain
    model.metadata_props[0].value = "{"
    with pytest.raises(trt_ep.TrtEpError, match=r"ort_config .* cannot be read"):
        open_session(model)


@pytest.mark.small_engines
def test_the_optimized_model_is_written_whole(open_session, tmp_path):
    options = trt_ep.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    assert_runs_right(open_session(TWO_ENGINES, options), tmp_path / "optimized.onnx", rows(2))


def test_an_optimized_model_that_cannot_be_written_is_named(open_session, tmp_path):
    options = trt_ep.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "absent" / "optimized.onnx")
    with pytest.raises(trt_ep.errors.TrtEpError, match=r"saving it optimized as .*absent.* failed"):
        open_session(STATIC, options)


@pytest.mark.skipif(not HAS_MEMORY_INFO, reason="needs a later ONNX Runtime")
@pytest.mark.small_engines
def test_where_nodes_and_tensors_are(open_session):
    session = open_session(STATIC, exclude_ops=["Tanh"])
    steps = [
        (each.ep_name, [n.op_type for n in each.get_nodes()]) for each in session.get_provider_graph_assignment_info()
    ]
    assert steps == [(TENSORRT, ["MatMul"]), (session.get_providers()[1], ["Tanh"])]
    assert [each.name for each in (*session.get_input_memory_infos(), *session.get_output_memory_infos())] == [
        "Cuda",
        "Cpu",
    ]
    assert [each.ep_name for each in session.get_input_epdevices()] == [TENSORRT]
    x = session.create_ortvalue_from_shape_and_type([2, 8], np.float32, "cuda")
    x.update_inplace(rows(2)["x"])
    assert_same(session.run(None, {"x": x}), reference(STATIC).run(None, rows(2)))


def test_what_cannot_work_says_what_to_do(open_session):
    session = open_session(STATIC)
    for call, advice in (
        (trt_ep.LoraAdapter, "Feed its parameters"),
        (lambda: trt_ep.SessionIOBinding(session), "io_binding"),
        (lambda: session.run_with_ortvaluevector(None), "run_with_iobinding"),
        (lambda: session.set_ep_dynamic_options({"trt_fp16_enable": "1"}), "set_providers"),
        (lambda: session.set_tuning_results([{}], error_on_invalid=True), "kept in the cache"),
    ):
        with pytest.raises(trt_ep.TrtEpError, match=advice):
            call()


def test_onnxruntime_takes_our_host_values(open_session):
    x = trt_ep.OrtValue.from_dlpack(np.asfortranarray(rows(2)["x"]))
    expected, session = reference(STATIC), open_session(STATIC)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    vector = binding.get_outputs_as_ortvaluevector()
    gc.collect()
    assert_same([*expected.run(None, {"x": x}), vector[0].numpy()], expected.run(None, rows(2)) * 2)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
@pytest.mark.small_engines
def test_float8_bindings(open_session, device, on_gpu, name, place):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code, kind = onnx.helper.np_dtype_to_tensor_dtype(dtype), name.replace("_", "")
    graph = (
        f"({kind}[4] x) => ({kind}[4] y) {{ wide = Cast<to=1>(x) twice = Add(wide, wide) y = Cast<to={code}>(twice) }}"
    )
    session, array = open_session(make_model(graph, opset=21)), floats(4).astype(dtype)
    where, expected = device if place == "cuda" and not on_gpu else place, (array.astype("f4") * 2).astype(dtype)
    x = trt_ep.OrtValue.ortvalue_from_numpy(array, where)
    y = trt_ep.OrtValue.ortvalue_from_shape_and_type([4], code, where)
    binding = session.io_binding()
    binding.bind_input("x", place, 0, code, [4], x.data_ptr())
    binding.bind_output("y", place, 0, code, [4], y.data_ptr())
    session.run_with_iobinding(binding)
    assert (y.data_type(), y.numpy().tobytes(), session.stats().engine_runs) == (
        f"tensor({kind})",
        expected.tobytes(),
        1,
    )
    (result,) = session.run(None, {"x": trt_ep.OrtValue.from_dlpack(x) if place == "cpu" else x})
    assert (result.tobytes(), result.dtype) == (expected.tobytes(), np.uint8 if name == "float8_e4m3fn" else dtype)

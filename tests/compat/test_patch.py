"""Programs that use onnxruntime, under `trt_ep.patch`."""

import copy
import gc
import pickle
import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from internals import gpu_of, program_of
from onnxruntime import InferenceSession, IOBinding, OrtValue
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    TWO_ENGINES,
    assert_same,
    engines,
    floats,
    in_threads,
    make_model,
    ops_on,
    reference,
    rows,
    run_python,
)
from systems import linux_only

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.fallback.ort_model import CPU, CUDA

TENSORRT = "TensorrtExecutionProvider"
MODEL = STATIC.SerializeToString()
FEED = rows(2)
EXPECTED = reference(STATIC).run(None, FEED)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


class Doubling(InferenceSession):
    """A library's subclass, defined before any patch."""

    def __init__(self, model):
        self.model = model
        super().__init__(model, providers=[CPU])
        self.names = [arg.name for arg in self.get_outputs()]

    def run(self, feed):
        return 2 * super().run(self.names, feed)[0]

    def run_the_old_way(self, feed):
        return InferenceSession.run(self, None, feed)

    def __getstate__(self):
        return {"model": self.model}

    def __setstate__(self, state):
        self.__init__(state["model"])


@pytest.fixture
def patched(device):
    with trt_ep.patch(device=device, min_engine_nodes=1):
        yield
    gc.collect()


def assert_on_an_engine(session):
    before = session.stats().engine_runs
    assert_same(session.run(None, FEED), EXPECTED)
    assert session.stats().engine_runs == before + 1


def is_ours(session):
    assert isinstance(session, onnxruntime.InferenceSession)
    return isinstance(session, trt_ep.InferenceSession)


@pytest.mark.parametrize(
    ("providers", "reported"),
    [
        (None, [TENSORRT, CPU]),
        ([CPU], [CPU]),
        ([(CPU, {"arena_extend_strategy": "kSameAsRequested"})], [CPU]),
        ([CUDA], [CUDA, CPU]),
        ([CPU, TENSORRT], [CPU, TENSORRT]),
        ([TENSORRT, CUDA, CPU], [TENSORRT, CUDA, CPU]),
    ],
)
def test_any_list_of_providers_gets_tensorrt_and_is_reported_back(patched, providers, reported):
    assert set(reported) <= set(onnxruntime.get_available_providers())
    session = InferenceSession(MODEL, providers=providers, provider="ignored, as by ONNX Runtime")
    assert_on_an_engine(session)
    if providers or CUDA not in session.get_providers():
        assert session.get_providers() == session._providers == list(session.get_provider_options()) == reported
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]
    assert_on_an_engine(session)


def test_a_library_that_takes_the_first_available_provider_keeps_its_tensors_on_the_host(no_gpu, patched):
    """As sentence-transformers does, where PyTorch may have no CUDA."""
    if CUDA in trt_ep.get_available_providers():
        pytest.skip("needs a CUDA provider that does not load")
    session = InferenceSession(MODEL, providers=onnxruntime.get_available_providers()[:1])
    assert {TENSORRT, CUDA}.isdisjoint(session.get_providers())
    assert_on_an_engine(session)


@pytest.mark.parametrize("name", ["CoreMLExecutionProvider", "FutureExecutionProvider"])
def test_a_provider_that_is_not_here_is_left_out(patched, name):
    with pytest.warns(UserWarning, match=f"{name}.* left out"):
        assert_on_an_engine(InferenceSession(MODEL, providers=[name, CPU]))


def test_subclasses_from_before_and_after(patched):
    class Later(Doubling):
        pass

    for kind in (Doubling, Later):
        session = kind(MODEL)
        assert (isinstance(session, kind), type(session).__name__) == (True, kind.__name__)
        assert_same([session.run(FEED) / 2, *session.run_the_old_way(FEED)], EXPECTED * 2)
        assert session.stats().engine_runs == 2
    session = Doubling(MODEL)
    for duplicate in (pickle.loads(pickle.dumps(session)), copy.deepcopy(session), type(session)(MODEL)):
        assert_same([duplicate.run(FEED) / 2], EXPECTED)
        assert duplicate.stats().engine_runs == 1


def test_patches_nest_reach_every_thread_and_leave_nothing_behind(device):
    owners = (onnxruntime, InferenceSession, IOBinding, OrtValue, onnxruntime.SessionOptions, onnxruntime.RunOptions)
    before = [dict(vars(owner)) for owner in owners]
    with trt_ep.patch(device=device, min_engine_nodes=1):
        with pytest.raises(KeyError), trt_ep.patch(exclude_ops=["Tanh"]):  # noqa: PT012
            assert ops_on(InferenceSession(MODEL), "fallback") == {"Tanh"}
            raise KeyError
        sessions = in_threads(3, lambda _: InferenceSession(MODEL))
        from onnxruntime import get_available_providers

    assert [dict(vars(owner)) for owner in owners] == before
    assert get_available_providers() == onnxruntime.get_available_providers()
    assert not is_ours(InferenceSession(MODEL))
    for session in sessions:
        with session:
            assert ops_on(session, "fallback") == set()
            assert_on_an_engine(session)


def test_patches_may_end_in_any_order(device):
    first, second = trt_ep.patch(device=device, precision="fp16"), trt_ep.patch(device=device, min_engine_nodes=1)
    with second:
        with first:
            pass
        with InferenceSession(MODEL) as session:
            assert engines(session)[0].notes == []
    assert not is_ours(InferenceSession(MODEL))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [({"context": 2}, "Did you mean 'contexts'"), ({"contexts": 0}, "contexts must be"), ({"device": "tpu"}, "device")],
)
def test_a_bad_keyword_fails_at_once_and_patches_nothing(keywords, cause):
    with pytest.raises(trt_ep.TrtEpError, match=cause):
        trt_ep.patch(**keywords)
    assert not is_ours(InferenceSession(MODEL))


def test_our_own_sessions_stay_real_also_when_another_library_wraps_the_class(patched, monkeypatch):
    """Folding, the fallback, verify's reference and the emulator each open one."""
    opened, hook = [], InferenceSession.__init__

    def traced(self, *arguments, **keywords):
        hook(self, *arguments, **keywords)
        opened.append(is_ours(self))

    with monkeypatch.context() as wrapping, trt_ep.patch(verify=True):
        wrapping.setattr(InferenceSession, "__init__", traced)
        session = InferenceSession(TWO_ENGINES.SerializeToString())
        session.run(None, FEED)
    assert (opened.count(True), opened.count(False) > 3, session.stats().fallback_runs) == (1, True, 1)


def test_a_callback_may_open_a_session(patched):
    results = queue.SimpleQueue()
    session = InferenceSession(MODEL)
    session.run_async(None, FEED, lambda *_: results.put(is_ours(InferenceSession(MODEL))), None)
    assert results.get(timeout=PATIENCE)


def test_onnxruntimes_tools_get_its_own_session(emulator, tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Feeds(CalibrationDataReader):
        left = iter([FEED])

        def get_next(self):
            return next(self.left, None)

    onnx.save(STATIC, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    with trt_ep.patch(device=emulator, min_engine_nodes=1):
        quantize_static(tmp_path / "model.onnx", tmp_path / "int8.onnx", Feeds())
        assert not is_ours(InferenceSession(MODEL, options))
    assert not emulator.calls["execute_async_v3"]
    assert_same(reference(tmp_path / "optimized.onnx").run(None, FEED), EXPECTED)
    assert_same(reference(tmp_path / "int8.onnx").run(None, FEED), EXPECTED, tolerance=0.1)


def test_what_trt_ep_cannot_open_goes_to_onnxruntime_with_a_warning(patched, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "model.ort")
    InferenceSession(MODEL, options)
    with pytest.warns(
        RuntimeWarning, match="model.ort runs on ONNX Runtime, without TensorRT: .*not a whole"
    ) as caught:
        session = InferenceSession(path, providers=["NvTensorRTRTXExecutionProvider"])
    assert (type(session), caught[0].filename) == (InferenceSession, __file__)
    assert_same(session.run(None, FEED), EXPECTED)
    with pytest.warns(RuntimeWarning):
        assert_same([Doubling(path).run(FEED) / 2], EXPECTED)
    with trt_ep.patch(strict=True), pytest.raises(trt_ep.TrtEpError, match="not a whole ONNX model"):
        InferenceSession(path)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile):
        InferenceSession(tmp_path / "absent.onnx")


def test_weights_in_options_go_to_onnxruntime(patched, tmp_path):
    weights = OrtValue.ortvalue_from_numpy(np.zeros((8, 8), np.float32))
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", weights)
    with pytest.warns(RuntimeWarning, match="Weights in SessionOptions"):
        assert not InferenceSession(MODEL, options).run(None, FEED)[0].any()

    adapter, stored, run_options = onnxruntime.LoraAdapter(), onnxruntime.AdapterFormat(), onnxruntime.RunOptions()
    stored.set_parameters({"w": weights})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    run_options.add_active_adapter(adapter)
    model = make_model("(float[2,8] x, float[8,8] w) => (float[2,8] y) { y = MatMul(x, w) }", w=floats(8, 8))
    session = InferenceSession(model.SerializeToString())
    with pytest.warns(RuntimeWarning, match="LoRA adapter"):
        assert not session.run(None, FEED, run_options)[0].any()
    assert session.run(None, FEED)[0].any()


def test_without_a_gpu_it_warns_unless_one_was_demanded(no_gpu):
    with trt_ep.patch(), pytest.warns(RuntimeWarning, match="no GPU"):
        session = InferenceSession(MODEL, providers=[CUDA])
    assert session.get_providers() == [CPU]
    assert_same(session.run(None, FEED), EXPECTED)
    with trt_ep.patch(device="cuda:0"), pytest.raises(trt_ep.TrtEpError, match="no GPU"):
        InferenceSession(MODEL)


def test_the_patch_wins_over_a_librarys_options_and_keeps_the_rest(patched, tmp_path):
    given = {"trt_min_subgraph_size": 9, "trt_engine_cache_path": str(tmp_path / "theirs"), "trt_fp16_enable": True}
    assert engines(InferenceSession(MODEL, providers=[(TENSORRT, given)]))[0].notes == ["in fp16"]
    assert list((tmp_path / "theirs").rglob("*.engine"))


def test_profiles_serve_the_models_that_they_suit(patched):
    with trt_ep.patch(profiles=[{"N": (1, 2, 4)}]):
        assert engines(InferenceSession(ONE_ENGINE.SerializeToString()))[0].profiles == ["x[1:2:4,8]"]
        with pytest.warns(RuntimeWarning, match="without the patch's profiles"):
            assert_on_an_engine(InferenceSession(MODEL))


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_values_and_bindings_by_onnxruntimes_names(patched, place):
    session = InferenceSession(MODEL, providers=[CUDA])
    x, y = (
        OrtValue.ortvalue_from_numpy(rows(2, seed=1)["x"], place),
        OrtValue.ortvalue_from_shape_and_type([2, 8], np.float32, device_type=place, device_id=0),
    )
    binding = IOBinding(session)
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    x.update_inplace(FEED["x"])
    session.run_with_iobinding(binding)
    (bound,), (returned,) = binding.get_outputs(), session.run_with_ort_values(None, {"x": x})
    assert_same([y.numpy(), bound.numpy(), returned.numpy()], EXPECTED * 3)
    assert all(isinstance(value, OrtValue) for value in (x, bound, returned))
    assert (isinstance(binding, IOBinding), y.device_name(), session.stats().engine_runs) == (True, place, 3)


def test_the_cuda_providers_gpu_and_stream_become_tensorrts():
    emulator = Emulator(devices=2)
    emulator.cudart.cudaSetDevice(1)
    _, stream = emulator.cudart.cudaStreamCreate()
    with trt_ep.patch(device=emulator, min_engine_nodes=1):
        session = InferenceSession(MODEL, providers=[(CUDA, {"device_id": 1, "user_compute_stream": str(int(stream))})])
        x = OrtValue.ortvalue_from_numpy(FEED["x"], "cuda", 1)
    with session:
        assert_same(session.run(None, {"x": x}), EXPECTED)
        assert session.get_provider_options()[CUDA]["device_id"] == "1"
        assert (gpu_of(session).user_stream, emulator.violations) == (int(stream), [])


def test_a_run_may_shrink_the_arena_of_the_cuda_provider_that_it_was_told_of(patched):
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    session = InferenceSession(TWO_ENGINES.SerializeToString(), providers=[CUDA])
    assert_same(session.run(None, FEED, options), session.run(None, FEED))


@pytest.mark.parametrize(("wanted", "given"), [(0, 1), (2, 2)])
def test_a_librarys_session_options_do_not_give_each_small_step_a_pool_of_threads(patched, wanted, given):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = wanted
    with InferenceSession(TWO_ENGINES.SerializeToString(), options) as session:
        step = program_of(session).executor.steps[1]
        assert step._model.session.get_session_options().intra_op_num_threads == given
    assert options.intra_op_num_threads == wanted


def test_private_attributes(patched, tmp_path):
    onnx.save(STATIC, tmp_path / "model.onnx")
    session = InferenceSession(tmp_path / "model.onnx")
    assert (session._model_path, session._model_bytes) == (str(tmp_path / "model.onnx"), None)
    assert (InferenceSession(MODEL)._model_bytes, session._inputs_meta[0].name) == (MODEL, "x")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same([session._sess.run(["y"], FEED, None) for _ in range(2)], [EXPECTED] * 2)
    assert ["_sess" in str(warning.message) for warning in caught] == [True]


@linux_only("fork")
def test_a_forked_child_runs_on_onnxruntime():
    code = """
        import os, warnings, onnxruntime, trt_ep
        from support import *
        expected = reference(STATIC).run(None, rows(2))
        trt_ep.patch(device="emulator", min_engine_nodes=1)
        session = onnxruntime.InferenceSession(STATIC.SerializeToString())
        if not os.fork():
            with warnings.catch_warnings(record=True) as caught:
                assert_same(session.run(None, rows(2)), expected)
            print(caught[0].message, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "opened before the process forked" in run_python(code)

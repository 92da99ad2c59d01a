"""IOBinding, and device tensors of other libraries."""

import ctypes
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from foreign import Foreign
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    TWO_ENGINES,
    assert_same,
    bind,
    make_model,
    reference,
    rows,
    run_bound,
    run_python,
)

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.streams import Stream
from trt_ep.fallback.ort_model import CUDA, OrtModel
from trt_ep.gpu import dlpack

X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))


@pytest.fixture
def copies(emulator, monkeypatch):
    """The direction of each copy from here on. None may be on a default or a blocking stream."""
    seen, copy = [], emulator.cudart._copy

    def record(target, source, size, kind, stream):
        assert not stream.blocking
        seen.append(kind.name.removeprefix("cudaMemcpy"))
        copy(target, source, size, kind, stream)

    monkeypatch.setattr(emulator.cudart, "_copy", record)
    return seen


def test_a_pipeline_bound_on_the_device_makes_no_copy_in_between(open_emulated, copies):
    first, second = open_emulated(STATIC), open_emulated(ONE_ENGINE)
    result = run_bound(second, run_bound(first, X))
    copies.clear()
    result = run_bound(second, run_bound(first, result))
    assert (copies, result.device_name()) == ([], "cuda")
    expected = X
    for _ in range(4):
        (expected,) = reference(STATIC).run(None, {"x": expected})
    assert_same(result.numpy(), expected)


@pytest.mark.small_engines
def test_tensors_stay_on_the_device_between_engines(open_emulated, copies):
    open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}], verify=False).run(["y"], rows(2))
    assert copies == ["HostToDevice", "DeviceToHost"] * 2  # x in, m out; d in, y out. Never `early`.


@pytest.mark.parametrize("offset", [0, 4])
def test_pointers_are_used_in_place_unless_misaligned(open_session, foreign, on_gpu, copies, offset):
    session, x, y = (
        open_session(STATIC, verify=False),
        foreign(X, offset).synchronized(),
        foreign(0 * Y, offset).synchronized(),
    )
    copies.clear()
    assert run_bound(session, x.pointer(), y.pointer()).data_ptr() == y.address
    assert on_gpu or copies == ["DeviceToDevice"] * (2 if offset else 0)
    assert_same(y.read(), Y)


def test_an_output_may_be_bound_over_an_input(open_session, foreign):
    x = foreign(X).synchronized()
    run_bound(open_session(STATIC), x.pointer(), x.pointer())
    assert_same(x.read(), Y)


@pytest.mark.small_engines
def test_fallback_and_empty_outputs_reach_the_device_too(open_session):
    session = open_session(ONE_ENGINE, exclude_ops=["Tanh"])
    for count in (2, 0):
        result = run_bound(session, run_bound(session, rows(count)["x"]))
        assert (result.device_name(), result.numpy().shape) == ("cuda", (count, 8))


def test_buffers_that_do_not_suit_are_errors(open_emulated, emulator):
    session, small = open_emulated(STATIC), Foreign(emulator.cudart, X[:1]).synchronized()
    other = trt_ep.OrtValue.ortvalue_from_numpy(X, Emulator(devices=2), 1)
    for x, y, cause in [
        (X, small.pointer(), r"has shape \[2, 8\], but its buffer has \[1, 8\]"),
        (X, ("cuda", 0, np.float32, (2, 8), small.address), "too small"),
        (X, ("cuda", 0, np.int8, (2, 8), small.address), "holds int8"),
        (X, ("cuda", 1), "the session is on cuda:0"),
        (("cuda", 0, np.float32, (2, 8), X.ctypes.data), "cpu", "not device memory"),
        (other, "cpu", "another device"),
        (small.as_interface(shape=(2, 8), strides=(0, 4)), "cpu", "not contiguous"),
    ]:
        with pytest.raises(trt_ep.InvalidArgument, match=cause):
            run_bound(session, x, y)
    small.free()


def test_an_output_lives_while_a_consumer_holds_it(open_emulated, emulator):
    with open_emulated(STATIC) as session:
        value = run_bound(session, X)
        interface, view = value.__cuda_array_interface__, dlpack.borrow(value, None)
        view = view._replace(owner=view.owner[0])  # The capsule alone.
        del value
        run_bound(session, -X)
    gc.collect()
    assert (interface["data"][0], interface["shape"], view.dtype) == (view.address, Y.shape, Y.dtype)
    reader = Foreign(emulator.cudart, Y)
    assert_same(reader.read(view.address), Y)
    reader.free()
    del view
    assert emulator.allocated_bytes == 0


@pytest.mark.small_engines
def test_after_a_failed_run_a_bound_value_has_no_stale_copy(open_session, on_device):
    graph = "(float[2,8] x, int64[1] i) => (float[2,8] y, float[1,8] z) { y = Neg(x) z = Gather(y, i) }"
    session, y = open_session(make_model(graph), exclude_ops=["Gather"]), on_device(0 * X)
    binding = bind(session, X)
    binding.bind_cpu_input("i", np.array([7]))
    binding.bind_ortvalue_output("y", y)
    binding.bind_output("z")
    with pytest.raises(trt_ep.TrtEpError, match="out of data bounds"):
        session.run_with_iobinding(binding)
    y.update_inplace(Y)
    assert_same(y.numpy(), Y)


def test_other_python_threads_run_while_a_bound_run_waits(open_emulated, emulator, monkeypatch):
    session, waiting, ticked, run_to = open_emulated(STATIC), threading.Event(), threading.Event(), Stream.run_to

    def long_run(stream, mark):
        waiting.set()
        assert ticked.wait(PATIENCE)
        run_to(stream, mark)

    monkeypatch.setattr(Stream, "run_to", long_run)
    threading.Thread(target=lambda: waiting.wait(PATIENCE) and ticked.set()).start()
    assert_same(run_bound(session, X, "cpu").numpy(), Y)


@pytest.mark.small_engines
def test_tensors_cross_to_a_cuda_fallback_without_the_host(open_emulated, emulator, copies, monkeypatch):
    """ONNX Runtime's CUDA provider needs a GPU, so its CPU session here works on the emulator's memory."""

    class CudaSession:
        def __init__(self, real):
            self.real, self.get_providers = real, lambda: [CUDA]

        def io_binding(self):
            feeds, outputs = {}, []

            def bind_input(name, kind, ordinal, element, shape, address):
                feeds[name] = dlpack.as_array(dlpack.TensorView(address, tuple(shape), None, np.dtype("f4"), None))

            return SimpleNamespace(
                feeds=feeds,
                bind_input=bind_input,
                bind_output=lambda *_: None,
                get_outputs=outputs.copy,
                outputs=outputs,
            )

        def run_with_iobinding(self, binding, options):
            for result in self.real.run(None, binding.feeds):
                binding.outputs.append(
                    trt_ep.OrtValue.ortvalue_from_shape_and_type(result.shape, result.dtype, emulator)
                )
                ctypes.memmove(binding.outputs[-1].data_ptr(), result.ctypes.data, result.nbytes)

    class CudaModel(OrtModel):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.session = CudaSession(self.session)

    monkeypatch.setattr("trt_ep.runtime.fallback_step.OrtModel", CudaModel)
    session = open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}], verify=False)
    assert_same(session.run(["y"], rows(2)), reference(TWO_ENGINES).run(["y"], rows(2)))
    assert copies == ["HostToDevice", "DeviceToHost"]


def test_host_tensors_by_dlpack(open_session):
    strided = np.asfortranarray(X)
    tensor = SimpleNamespace(__dlpack__=strided.__dlpack__, __dlpack_device__=strided.__dlpack_device__)
    assert_same(open_session(STATIC).run(None, {"x": tensor}), [Y])


def test_a_shape_tensor_may_be_on_the_device(open_session, foreign):
    session = open_session(make_model("(float[2,8] x, int64[1] s) => (float[K] y) { y = Reshape(x, s) }"))
    assert_same(session.run(None, {"x": X, "s": foreign(np.array([16])).as_interface()}), [X.ravel()])


@pytest.mark.parametrize("device", ['"emulator"', "Emulator()"])
def test_with_no_gpu_a_value_on_cuda_is_on_the_sessions_emulator(no_gpu, device):
    code = f"""
        import trt_ep
        from support import STATIC, assert_same, reference, rows, run_bound
        from trt_ep.emulator import Emulator
        try:
            trt_ep.OrtValue.ortvalue_from_numpy(rows(2)["x"], "cuda")
        except trt_ep.TrtEpError as error:
            print(error)
        session = trt_ep.InferenceSession(STATIC, device={device})
        x = trt_ep.OrtValue.ortvalue_from_numpy(rows(2)["x"], "cuda")
        assert_same([run_bound(session, x).numpy()], reference(STATIC).run(None, rows(2)))
    """
    assert run_python(code).endswith('For a tensor on the emulator, give "emulator" as its device type.')


def test_a_value_may_name_the_emulator(open_session):
    x = trt_ep.OrtValue.ortvalue_from_numpy(X, "emulator")
    assert_same(run_bound(open_session(STATIC, device="emulator"), x).numpy(), Y)

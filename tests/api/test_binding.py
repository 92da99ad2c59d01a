"""IOBinding, device tensors of other libraries, and streams."""

import ctypes
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import ONE_ENGINE, PATIENCE, STATIC, TWO_ENGINES, Gate, assert_same, call, make_model, reference, rows

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.streams import Stream, native
from trt_ep.gpu import dlpack
from trt_ep.host.ort_model import CUDA, OrtModel
from trt_ep.runtime.slot import Slot

X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))


class Foreign:
    """Another library's tensor. Its stream has the write queued, which the emulator leaves as late as it may."""

    def __init__(self, cudart, array, offset=0):
        self.cudart, self.array = cudart, array.copy()
        self.stream = native(call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))
        self.base = call(cudart.cudaMalloc, array.nbytes + offset)
        self.address = self.base + offset
        self.write(array)

    def write(self, array):
        self.array = array.copy()
        kind = self.cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        call(self.cudart.cudaMemcpyAsync, self.address, self.array.ctypes.data, array.nbytes, kind, self.stream)

    def synchronized(self):
        call(self.cudart.cudaStreamSynchronize, self.stream)
        return self

    def pointer(self):
        return "cuda", 0, self.array.dtype, self.array.shape, self.address

    def read(self):
        return read(self.cudart, self.address, self.array, self.stream)

    def as_interface(self, **changes):
        interface = {"version": 3, "data": (self.address, False), "shape": self.array.shape, "stream": self.stream}
        return SimpleNamespace(__cuda_array_interface__=interface | {"typestr": self.array.dtype.str} | changes)

    def as_dlpack(self):
        def export(stream=None):  # An older producer, which takes no max_version.
            event = call(self.cudart.cudaEventCreate)
            call(self.cudart.cudaEventRecord, event, self.stream)
            call(self.cudart.cudaStreamWaitEvent, stream, event, 0)
            call(self.cudart.cudaEventDestroy, event)
            return dlpack.export(
                dlpack.View(self.address, self.array.shape, None, self.array.dtype, self), (2, 0), None
            )

        return SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))


def read(cudart, address, like, stream):
    result = np.empty_like(like)
    call(
        cudart.cudaMemcpyAsync,
        result.ctypes.data,
        address,
        result.nbytes,
        cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        stream,
    )
    call(cudart.cudaStreamSynchronize, stream)
    return result


@pytest.fixture
def foreign(cudart):
    made = []
    yield lambda array, offset=0: made.append(Foreign(cudart, array, offset)) or made[-1]
    for tensor in made:
        call(cudart.cudaFree, tensor.synchronized().base)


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


def bind(session, x, y="cuda"):
    binding = session.io_binding()
    binding.bind_input("x", *x) if isinstance(x, tuple) else binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", *y) if isinstance(y, tuple) else binding.bind_output("y", y)
    return binding


def run_bound(session, x, y="cuda"):
    binding = bind(session, x, y)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


@pytest.mark.parametrize("form", [Foreign.as_interface, Foreign.as_dlpack])
def test_a_producer_that_fills_its_tensor_late_gives_the_right_answer(open_session, foreign, form):
    session, x = open_session(STATIC), foreign(X)
    assert_same(session.run(None, {"x": form(x)}), [Y])
    binding = bind(session, form(x), "cpu")
    x.write(-X)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [-Y])
    x.write(X)
    future = session.submit(None, {"x": form(x)})
    x.write(-X)
    assert_same(future.result(PATIENCE), [Y])


def test_synchronize_inputs_covers_a_bare_pointers_unknown_stream(open_session, foreign):
    session = open_session(STATIC)
    binding = bind(session, foreign(X).pointer(), "cpu")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [Y])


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


def test_tensors_stay_on_the_device_between_engines(open_emulated, copies):
    open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}]).run(["y"], rows(2))
    assert copies == ["HostToDevice", "DeviceToHost"] * 2  # x in, m out; d in, y out. Never `early`.


@pytest.mark.parametrize("offset", [0, 4])
def test_pointers_are_used_in_place_unless_misaligned(open_session, foreign, on_gpu, copies, offset):
    session, x, y = open_session(STATIC), foreign(X, offset).synchronized(), foreign(0 * Y, offset).synchronized()
    copies.clear()
    assert run_bound(session, x.pointer(), y.pointer()).data_ptr() == y.address
    assert on_gpu or copies == ["DeviceToDevice"] * (2 if offset else 0)
    assert_same(y.read(), Y)


def test_an_output_may_be_bound_over_an_input(open_session, foreign):
    x = foreign(X).synchronized()
    run_bound(open_session(STATIC), x.pointer(), x.pointer())
    assert_same(x.read(), Y)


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
    call(emulator.cudart.cudaFree, small.base)


def test_an_output_lives_while_a_consumer_holds_it(open_emulated, emulator):
    with open_emulated(STATIC) as session:
        value = run_bound(session, X)
        interface, view = value.__cuda_array_interface__, dlpack.borrow(value, None)
        view = view._replace(owner=view.owner[0])  # The capsule alone.
        del value
        run_bound(session, -X)
    gc.collect()
    assert (interface["data"][0], interface["shape"], view.dtype) == (view.address, Y.shape, Y.dtype)
    assert_same(read(emulator.cudart, view.address, Y, 0), Y)
    del view
    assert emulator.allocated_bytes == 0


def test_on_the_users_stream_work_is_ordered_with_no_host_wait(open_emulated, emulator):
    x = Foreign(emulator.cudart, X)
    given = {"has_user_compute_stream": "1", "user_compute_stream": str(x.stream)}
    session = open_emulated(STATIC, providers=[("TensorrtExecutionProvider", given)])
    first = run_bound(session, x.pointer())
    assert not [name for name in emulator.calls if "Synchronize" in name]
    x.write(-X)
    second = run_bound(session, x.pointer())
    assert emulator.calls["cudaEventSynchronize"] == 1  # Before the context was used again.
    consumer = native(call(emulator.cudart.cudaStreamCreateWithFlags, 1))
    assert_same(read(emulator.cudart, dlpack.borrow(second, consumer).address, Y, consumer), -Y)
    assert_same([first.numpy(), *session.run(None, rows(2))], [Y, Y])
    call(emulator.cudart.cudaFree, x.base)


@pytest.fixture
def on_a_users_stream(open_session, cudart):
    stream = native(call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))
    return lambda model: open_session(model, providers=[("TensorrtExecutionProvider", {"user_compute_stream": stream})])


@pytest.fixture
def on_device(device):
    return lambda array: trt_ep.OrtValue.ortvalue_from_numpy(array, "cuda" if isinstance(device, str) else device)


def test_preallocated_values_wait_for_the_users_stream(on_a_users_stream, on_device):
    session, x, y = on_a_users_stream(STATIC), on_device(X), on_device(0 * Y)
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    x.update_inplace(-X)
    assert_same(y.numpy(), Y)
    session.run_with_iobinding(binding)
    assert_same(y.numpy(), -Y)


def test_submit_has_copied_its_inputs_on_the_users_stream_too(on_a_users_stream, on_device, foreign, monkeypatch):
    session, ours, theirs = on_a_users_stream(STATIC), on_device(X), foreign(X)
    with Gate(monkeypatch, Slot, "compute"):
        futures = [session.submit(None, {"x": x}) for x in (ours, theirs.as_interface())]
        ours.update_inplace(-X)
        theirs.write(-X)
        theirs.synchronized()
    assert_same([future.result(PATIENCE) for future in futures], [[Y], [Y]])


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


def test_tensors_cross_to_a_cuda_fallback_without_the_host(open_emulated, emulator, copies, monkeypatch):
    """ONNX Runtime's CUDA provider needs a GPU, so its CPU session here works on the emulator's memory."""

    class CudaSession:
        def __init__(self, real):
            self.real, self.get_providers = real, lambda: [CUDA]

        def io_binding(self):
            feeds, outputs = {}, []

            def bind_input(name, kind, ordinal, element, shape, address):
                feeds[name] = dlpack.as_array(dlpack.View(address, tuple(shape), None, np.dtype("f4"), None))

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
    session = open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}])
    assert_same(session.run(["y"], rows(2)), reference(TWO_ENGINES).run(["y"], rows(2)))
    assert copies == ["HostToDevice", "DeviceToHost"]


def test_host_tensors_by_dlpack(open_session):
    strided = np.asfortranarray(X)
    tensor = SimpleNamespace(__dlpack__=strided.__dlpack__, __dlpack_device__=strided.__dlpack_device__)
    assert_same(open_session(STATIC).run(None, {"x": tensor}), [Y])


def test_a_shape_tensor_may_be_on_the_device(open_session, foreign):
    session = open_session(make_model("(float[2,8] x, int64[1] s) => (float[K] y) { y = Reshape(x, s) }"))
    assert_same(session.run(None, {"x": X, "s": foreign(np.array([16])).as_interface()}), [X.ravel()])

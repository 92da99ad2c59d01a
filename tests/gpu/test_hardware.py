"""One test for each assumption in docs/hardware.md. They settle something only with --device cuda.

On the emulator they only show that the tests themselves work. Those named test_cuda_* do not use TensorRT.
"""

import numpy as np
import pytest
from support import (
    ONE_ENGINE,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    call,
    engines,
    floats,
    hammer,
    in_threads,
    make_model,
    ops_on,
    reference,
    rows,
)

from trt_ep import OrtValue, get_available_providers
from trt_ep.api.device_choice import choose_device
from trt_ep.errors import DeviceError, InvalidArgument
from trt_ep.gpu.adopt import adopt, check_location
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.tensors import DeviceTensor, Gpu
from trt_ep.host.ort_model import CUDA

BYTE = np.dtype(np.uint8)
WIDE = [{"N": (1, 8, 256)}]


@pytest.fixture
def gpu(device):
    opened = Gpu(choose_device(device, None)[0])
    with opened.cuda.current():
        yield opened
    opened.close()


@pytest.fixture
def real_gpu(on_gpu):
    if not on_gpu:
        pytest.skip("needs --device cuda")


def fill(gpu, tensor, value, stream):
    gpu.cuda.call("cudaMemsetAsync", tensor.address, value, tensor.nbytes, stream)


def begin_capture(gpu, stream):
    gpu.cuda.call("cudaStreamBeginCapture", stream, gpu.cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)


def test_cuda_keeps_the_order_of_an_event_that_is_destroyed_at_once(gpu):
    tensor = gpu.empty((1 << 24,), BYTE)
    with gpu.stream() as earlier, gpu.stream() as later:
        for value in range(20):
            fill(gpu, tensor, value, earlier)
        gpu.cuda.order(later, earlier)
        fill(gpu, tensor, 99, later)
    assert (gpu.to_host(tensor) == 99).all()


def test_cuda_puts_back_a_thread_that_had_no_context(gpu):
    def visit(_):
        before = gpu.cuda._current_context()
        gpu.cuda.enter()
        inside = gpu.cuda._current_context()
        gpu.cuda.leave(before)
        return before, inside, gpu.cuda._current_context()

    assert in_threads(1, visit) == [(0, gpu.cuda._current_context(), 0)]


def test_cuda_tells_device_memory_from_host_memory(gpu):
    check_location(gpu.empty((1000,), BYTE), gpu, "x")
    host = np.zeros(1000, BYTE)
    with pytest.raises(InvalidArgument, match="not device memory"):
        check_location(DeviceTensor(host.ctypes.data, host.shape, BYTE, host), gpu, "x")


def test_cuda_lets_other_threads_allocate_during_a_thread_local_capture(gpu):
    def allocate(_):
        with gpu.cuda.current():
            gpu.cuda.call("cudaFree", gpu.cuda.call("cudaMalloc", 1 << 20))

    tensor = gpu.clone(np.zeros(256, BYTE))
    with gpu.stream() as stream:
        begin_capture(gpu, stream)
        fill(gpu, tensor, 7, stream)
        in_threads(2, allocate)
        graph = gpu.cuda.call("cudaStreamEndCapture", stream)
        executable = gpu.cuda.call("cudaGraphInstantiate", graph, 0)
        gpu.cuda.call("cudaGraphDestroy", graph)
        gpu.cuda.call("cudaGraphLaunch", executable, stream)
    gpu.cuda.call("cudaGraphExecDestroy", executable)
    assert (gpu.to_host(tensor) == 7).all()


def test_cuda_goes_on_with_a_stream_whose_capture_failed(gpu):
    tensor = gpu.empty((256,), BYTE)
    with gpu.stream() as stream:
        begin_capture(gpu, stream)
        for forbidden in ("cudaStreamSynchronize", "cudaStreamEndCapture"):
            with pytest.raises(DeviceError, match="StreamCapture"):
                gpu.cuda.call(forbidden, stream)
        fill(gpu, tensor, 7, stream)
    assert (gpu.to_host(tensor) == 7).all()


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_cuda_tensors_of_pytorch_and_cupy_are_shared_in_order(real_gpu, gpu, name):
    library = pytest.importorskip(name)
    if name == "torch":
        tensor, side_stream = library.zeros(1 << 24, device="cuda"), library.cuda.stream(library.cuda.Stream())
    else:
        tensor, side_stream = library.zeros(1 << 24, np.float32), library.cuda.Stream(non_blocking=True)
    call(gpu.cuda.api.cudaDeviceSynchronize)
    with side_stream:
        for _ in range(200):
            tensor += 1
        assert (gpu.to_host(adopt(tensor, gpu, "x")) == 200).all()

    value = OrtValue.ortvalue_from_numpy(floats(4, 8), "cuda")
    address, shared, by_interface = value.data_ptr(), library.from_dlpack(value), library.asarray(value)
    del value
    assert (shared.data_ptr() if name == "torch" else shared.data.ptr) == address
    assert shared.tolist() == by_interface.tolist() == floats(4, 8).tolist()
    assert library.from_dlpack(OrtValue.ortvalue_from_numpy(floats(0, 8), "cuda")).shape == (0, 8)


def test_the_builder_works_beside_a_session_that_uses_the_gpu(open_session):
    session = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}], strict=True)
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(100))
    assert session.stats().engine_builds == 2


def test_a_plan_built_with_no_gpu_loads(open_session, open_emulated, gpu):
    edition = gpu.cuda.device.edition
    if not edition.is_rtx or gpu.cuda.device.architecture not in (None, *edition.portable_targets):
        pytest.skip("needs TensorRT-RTX, and a GPU that it builds for by default")
    open_emulated(ONE_ENGINE, profiles=WIDE).close()
    assert_runs_right(open_session(ONE_ENGINE, build=False, strict=True), ONE_ENGINE, rows(1), rows(256))


def test_contexts_run_at_once_on_one_dynamic_profile(open_session):
    session = open_session(ONE_ENGINE, profiles=WIDE, contexts="per_thread", strict=True)
    hammer(session, ONE_ENGINE, lengths=(1, 200, 8, 64, 3) * 10)
    assert session.stats().engine_builds == 1


def test_a_context_changes_shapes_between_runs_and_shares_scratch_with_another_profiles(open_session):
    session = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 8)}, {"N": (100, 150, 200)}], strict=True)
    assert_runs_right(session, ONE_ENGINE, *map(rows, (2, 200, 8, 1, 100, 2)))
    assert (session.stats().engine_builds, session.stats().contexts) == (1, 2)


def test_scratch_memory_may_be_smaller_than_the_profiles_largest(open_session):
    graph = "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, up) q = Softmax(p) y = MatMul(q, down) }"
    model = make_model(graph, up=floats(8, 512), down=floats(512, 8))
    session = open_session(model, profiles=[{"N": (1, 8, 1 << 18)}], strict=True)
    assert_runs_right(session, model, rows(2), rows(64), rows(2))
    (lease,) = session._core.program.owners[0].step.manager._current.slots
    assert lease._scratch.size < 1 << 26  # The builder's floor is 8.2 MB. The largest shape needs 1 << 29.


def test_tensors_may_be_empty_or_256_bytes_apart(open_session):
    model = make_model("(float[N] a, float[M] b) => (float[K] y, float[M] z) { y = Concat<axis=0>(a, b) z = Neg(b) }")
    session = open_session(model, profiles=[{"N": (0, 2, 8), "M": (0, 2, 8)}], strict=True)
    assert_runs_right(session, model, *({"a": floats(n), "b": floats(m)} for n, m in ((3, 5), (0, 1), (2, 0), (0, 0))))


def test_shape_tensors_are_where_the_parser_says_and_are_read_anew(open_session):
    model = make_model(
        "(float[1] x, int64[2] size) => (float[A,B] y, int64[2] twice) { y = Expand(x, size) twice = Add(size, size) }"
    )
    session = open_session(model, profiles=[{"size": ((1, 1), (2, 2), (8, 8))}], strict=True)
    assert_runs_right(session, model, *({"x": floats(1), "size": np.array(size)} for size in ((2, 3), (8, 1), (2, 3))))


def test_data_dependent_outputs_come_through_the_allocator(open_session):
    graph = "(float[N] x) => (float[K] y) { a = Abs(x) s = ReduceSum(a) n = Cast<to=7>(s) y = Slice(x, start, n) }"
    model = make_model(graph, start=[0])
    session = open_session(model, strict=True)
    assert_runs_right(session, model, *({"x": np.float32(x)} for x in ([1, 0], [0, 0], [400, 3])))
    assert session._core.program.owners[0].step.manager.engine.has_data_dependent_outputs


def test_contexts_share_one_kernel_cache_and_it_loads_again(open_session):
    for builds in (1, 0):
        with open_session(ONE_ENGINE, profiles=WIDE, contexts=8, strict=True) as session:
            hammer(session, ONE_ENGINE, lengths=(1, 250, 17))
            assert session.stats().engine_builds == builds


@pytest.mark.parametrize("by_hand", [False, True], ids=["the edition's way", "by hand"])
def test_a_graph_replays_with_new_data_while_other_contexts_are_made(open_session, monkeypatch, by_hand):
    if by_hand:
        monkeypatch.setattr(Edition, "use_own_cuda_graphs", lambda *arguments: False)
    session = open_session(ONE_ENGINE, profiles=WIDE, contexts="per_thread", cuda_graph=True, strict=True)
    hammer(session, ONE_ENGINE, lengths=(4, 4, 4, 4, 90, 90, 90, 4, 4))
    assert engines(session)[0].notes == ["CUDA graphs are on"]


def test_fp16_kernels_stay_within_a_hundredth(open_session):
    graph = "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, up) q = LayerNormalization(p, g) y = MatMul(q, down) }"
    model = make_model(graph, up=floats(8, 256), g=np.ones(256, np.float32), down=floats(256, 8) / 16)
    session = open_session(model, precision="fp16", strict=True)
    assert_runs_right(session, model, rows(32), tolerance=1e-2)
    assert engines(session)[0].notes == ["in fp16"]


def test_onnx_runtimes_cuda_provider_takes_and_gives_device_pointers(real_gpu, open_session):
    if CUDA not in get_available_providers():
        pytest.skip("needs the CUDA provider's libraries: see docs/install.md")
    session = open_session(TWO_ENGINES, exclude_ops=["Slice"])
    assert CUDA in session.get_providers()
    assert "Slice" in ops_on(session, "fallback")
    results = in_threads(4, lambda index: session.run(None, rows(3, seed=index)))
    assert_same(results, [reference(TWO_ENGINES).run(None, rows(3, seed=index)) for index in range(4)])

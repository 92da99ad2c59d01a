"""One test for each assumption in docs/hardware.md.

Those named test_cuda_* are about CUDA, and --device hybrid settles them on any GPU. The rest are about TensorRT, and
need --device cuda. On the emulator they all show only that the tests themselves work.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from foreign import keep_busy
from host_functions import stalled
from internals import engine_of, profile_manager_of, slots_of, state_of
from support import (
    ONE_ENGINE,
    STATIC,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    bind,
    engines,
    floats,
    hammer,
    in_threads,
    make_model,
    ops_on,
    reference,
    rows,
    run_bound,
)

from trt_ep import OrtValue, get_available_providers
from trt_ep.api.device_choice import choose_device
from trt_ep.errors import DeviceError, InvalidArgument
from trt_ep.fallback.ort_model import CUDA
from trt_ep.gpu import dlpack
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.imports import StreamWaits, check_location, import_tensor
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor

BYTE = np.dtype(np.uint8)
WIDE = [{"N": (1, 8, 256)}]
X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))
NEEDS_SCRATCH = make_model(
    "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, up) q = Softmax(p) y = MatMul(q, down) }",
    up=floats(8, 512),
    down=floats(512, 8),
)


@pytest.fixture
def gpu(device):
    opened = DeviceResources(choose_device(device, None)[0])
    with opened.cuda.current():
        yield opened
    opened.close()


def slot_of(session):
    (slot,) = slots_of(session)
    return slot


def fill(gpu, tensor, value, stream):
    gpu.cuda.call("cudaMemsetAsync", tensor.address, value, tensor.nbytes, stream)


def begin_capture(gpu, stream):
    gpu.cuda.call("cudaStreamBeginCapture", stream, gpu.cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)


def test_cuda_keeps_the_order_of_an_event_that_is_destroyed_at_once(gpu):
    tensor = gpu.empty((1 << 24,), BYTE)
    with gpu.stream() as earlier, gpu.stream() as later, stalled(gpu.cuda.api, earlier):
        fill(gpu, tensor, 1, earlier)
        gpu.cuda.order(later, earlier)
        fill(gpu, tensor, 99, later)
        gpu.cuda.call("cudaStreamSynchronize", later)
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


def test_cuda_reuses_an_exported_tensor_after_its_consumers_stream(open_session, foreign, cudart):
    session, consumer = open_session(STATIC), foreign(0 * Y).synchronized()
    view, spare = dlpack.borrow(run_bound(session, X), consumer.stream), run_bound(session, X)
    del spare  # cudaMalloc might wait for the stalled stream.
    with stalled(cudart, consumer.stream):
        address, result = view.address, consumer.queue_read(view.address)
        del view
        dlpack.borrow(other := run_bound(session, X), consumer.stream)  # This shows that the stream still exists.
        later = run_bound(session, -X)
    consumer.synchronized()
    assert_same([result.copy(), later.numpy(), other.numpy(), later.data_ptr()], [Y, -Y, Y, address])


def test_cuda_tensors_of_pytorch_and_cupy_are_shared_in_order(library, gpu):
    with StreamWaits(gpu) as waits:
        imported = import_tensor(keep_busy(library), waits, "x")
    assert (gpu.to_host(imported) == 200).all()

    value = OrtValue.ortvalue_from_numpy(floats(4, 8), "cuda")
    address, shared, by_interface = value.data_ptr(), library.module.from_dlpack(value), library.module.asarray(value)
    del value
    assert library.address(shared) == address
    assert shared.tolist() == by_interface.tolist() == floats(4, 8).tolist()
    assert library.module.from_dlpack(OrtValue.ortvalue_from_numpy(floats(0, 8), "cuda")).shape == (0, 8)


@pytest.mark.parametrize("on_its_stream", [False, True])
def test_cuda_runs_are_ordered_with_the_librarys_own_kernels(library, open_session, on_its_stream):
    given = {"user_compute_stream": library.stream} if on_its_stream else {}
    session = open_session(STATIC, providers=[("TensorrtExecutionProvider", given)])
    x, y = library.upload(X), library.upload(0 * Y)
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", y)
    for sign in (-1, 1, -1):
        keep_busy(library)
        x *= -1
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()  # Some of a library's calls hold the GIL, which an emulated engine needs.
        assert_same(library.download(y), sign * Y)
    assert_same(library.download(library.module.from_dlpack(run_bound(session, x))), -Y)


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


def test_a_context_changes_shapes_between_runs(open_session):
    session = open_session(NEEDS_SCRATCH, profiles=WIDE, strict=True)
    assert_runs_right(session, NEEDS_SCRATCH, *map(rows, (2, 200, 8, 1, 256, 2)))
    assert (session.stats().engine_builds, session.stats().contexts) == (1, 1)


def test_the_contexts_of_a_slot_take_turns_on_one_scratch_block(open_session):
    session = open_session(NEEDS_SCRATCH, profiles=[{"N": (1, 2, 8)}, {"N": (100, 150, 200)}], strict=True)
    assert_runs_right(session, NEEDS_SCRATCH, *(rows(count, seed) for seed in range(4) for count in (200, 2)))
    first, second = slot_of(session).contexts.values()
    assert first._scratch == second._scratch


def test_scratch_memory_may_be_smaller_than_the_profiles_largest(open_session):
    session = open_session(NEEDS_SCRATCH, profiles=[{"N": (1, 8, 1 << 18)}], strict=True)
    assert_runs_right(session, NEEDS_SCRATCH, rows(2), rows(64), rows(2))
    assert slot_of(session)._scratch.size < 1 << 26  # The builder's floor is 8.2 MB. The largest shape needs 1 << 29.


def test_generous_ranges_cost_only_what_is_run(open_session, gpu):
    if not gpu.cuda.device.edition.is_rtx:
        pytest.skip("the full edition starts with narrow ranges")
    model = make_model(
        """(float[B,T,8] x) => (float[B,T,8] y) { q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x)
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, x) }""",
        w=floats(8, 8) / 8,
    )
    session = open_session(model, strict=True)
    assert_runs_right(session, model, *({"x": floats(*shape, 8)} for shape in ((2, 5), (1, 300), (40, 1))))
    batch, length, _ = engine_of(session).profiles[-1][0]
    assert batch.max * length.max**2 > 1 << 29
    assert (session.stats().engine_builds, session.stats().engine_runs) == (1, 3)
    assert slot_of(session)._scratch.size < 1 << 26


def test_a_key_value_cache_is_updated_in_place_or_spared(open_session, on_device):
    model = make_model(
        """(float[1,2,16,8] past, float[1,2,1,8] x, int64[1] at) => (float[1,2,16,8] y) {
        row = Neg(x) y = TensorScatter<axis=2>(past, row, at) }""",
        opset=24,
    )
    session, expected, row = open_session(model, strict=True), floats(1, 2, 16, 8), floats(1, 2, 1, 8)
    assert engine_of(session).outputs[0].alias is not None
    cache, binding = on_device(expected), bind(session, row)
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("y", cache)
    for at in (3, 4, 15):
        binding.bind_cpu_input("at", np.array([at]))
        session.run_with_iobinding(binding)
        expected[:, :, at : at + 1] = -row
        assert_same(cache.numpy(), expected)
    (result,) = session.run(None, {"past": cache, "x": row, "at": np.array([0])})
    assert_same([cache.numpy(), result], [expected, np.concatenate([-row, expected[:, :, 1:]], axis=2)])


def test_fused_attention_stops_at_each_rows_length_and_masks_1024_keys(open_session, on_device):
    model = make_model(
        """(float16[B,S,64] q, float16[B,S,32] k, float16[B,2,P,16] pk, float16[B,2,P,16] pv, int32[B] n, int32 t)
        => (float16[B,S,64] y, float16[B,2,L,16] ok, float16[B,2,L,16] ov) {
        y, ok, ov = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, k, pk, pv, n, t) }""",
        21,
        ', "com.microsoft": 1',
    )
    feed = {"q": floats(1, 1001, 64).astype(np.float16), "k": floats(1, 1001, 32).astype(np.float16)}
    feed |= {"n": np.array([1000], np.int32), "t": np.array(1001, np.int32)}
    session, clean = open_session(model, strict=True), np.zeros((1, 2, 1024, 16), np.float16)
    binding = session.io_binding()
    binding.bind_output("y")
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    for side in "kv":
        cache = on_device(clean + np.float16("nan"))
        binding.bind_ortvalue_input(f"p{side}", cache)
        binding.bind_ortvalue_output(f"o{side}", cache)
    session.run_with_iobinding(binding)
    (expected,) = reference(model).run(["y"], feed | {"pk": clean, "pv": clean})
    assert_same(binding.get_outputs()[0].numpy(), expected, 1e-2)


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
    assert engine_of(session).has_data_dependent_outputs


def test_contexts_share_one_kernel_cache_and_it_loads_again(open_session):
    for builds in (1, 0):
        with open_session(ONE_ENGINE, profiles=WIDE, contexts=8, strict=True) as session:
            hammer(session, ONE_ENGINE, lengths=(1, 250, 17))
            assert session.stats().engine_builds == builds


def test_kernels_are_serialized_between_runs(open_session):
    session, done = open_session(ONE_ENGINE, profiles=WIDE, contexts=4, strict=True), threading.Event()
    state = state_of(session)

    def save(run):
        while not done.wait(0.001):
            profile_manager_of(session).save_kernels()

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(state.perform, save, None)
        try:
            hammer(session, ONE_ENGINE, lengths=range(1, 250, 25))
        finally:
            done.set()
    saving.result()
    session.close()
    assert_runs_right(open_session(ONE_ENGINE, build=False, strict=True), ONE_ENGINE, rows(26), rows(7))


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
    assert engines(session)[0].notes[-1] == "in fp16"


def test_onnx_runtimes_cuda_provider_takes_and_gives_device_pointers(open_session, gpu):
    if not gpu.cuda.device.is_hardware or CUDA not in get_available_providers():
        pytest.skip("needs --device cuda, and the CUDA provider's libraries: see docs/install.md")
    session = open_session(TWO_ENGINES, exclude_ops=["Slice"])
    assert CUDA in session.get_providers()
    assert "Slice" in ops_on(session, "fallback")
    results = in_threads(4, lambda index: session.run(None, rows(3, seed=index)))
    assert_same(results, [reference(TWO_ENGINES).run(None, rows(3, seed=index)) for index in range(4)])

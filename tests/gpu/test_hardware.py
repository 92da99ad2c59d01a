"""One test for each assumption in docs/hardware.md. Those that `trt-ep doctor --self-test` tries are its own checks.

--device hybrid settles the assumptions about CUDA on any GPU, and those about TensorRT need --device cuda. On the
emulator they all show only that the tests themselves work.
"""

import numpy as np
import pytest
from foreign import keep_busy
from host_functions import stalled
from support import (
    ONE_ENGINE,
    STATIC,
    assert_runs_right,
    assert_same,
    bind,
    engines,
    floats,
    hammer,
    in_threads,
    reference,
    rows,
    run_bound,
)

from trt_ep import OrtValue
from trt_ep.api.device_choice import choose_device
from trt_ep.errors import DeviceError
from trt_ep.gpu import dlpack
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.imports import StreamWaits, import_tensor
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.self_test.rig import NotApplicable, Rig
from trt_ep.self_test.suite import CHECKS

BYTE = np.dtype(np.uint8)
WIDE = [{"N": (1, 8, 256)}]
X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))


@pytest.fixture
def gpu(device):
    opened = DeviceResources(choose_device(device, None)[0])
    with opened.cuda.current():
        yield opened
    opened.close()


def fill(gpu, tensor, value, stream):
    gpu.cuda.call("cudaMemsetAsync", tensor.address, value, tensor.nbytes, stream)


def begin_capture(gpu, stream):
    gpu.cuda.call("cudaStreamBeginCapture", stream, gpu.cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_of_doctor(check, device, tmp_path):
    try:
        with Rig(device, tmp_path, tolerance=1e-4) as rig:  # The tests turn TF32 off.
            check.function(rig)
    except NotApplicable as reason:
        pytest.skip(str(reason))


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


def test_a_plan_built_with_no_gpu_loads(open_session, open_emulated, gpu):
    edition = gpu.cuda.device.edition
    if not edition.is_rtx or gpu.cuda.device.architecture not in (None, *edition.portable_targets):
        pytest.skip("needs TensorRT-RTX, and a GPU that it builds for by default")
    open_emulated(ONE_ENGINE, profiles=WIDE).close()
    assert_runs_right(open_session(ONE_ENGINE, build=False, strict=True), ONE_ENGINE, rows(1), rows(256))


@pytest.mark.parametrize("by_hand", [False, True], ids=["the edition's way", "by hand"])
def test_a_graph_replays_with_new_data_while_other_contexts_are_made(open_session, monkeypatch, by_hand):
    if by_hand:
        monkeypatch.setattr(Edition, "use_own_cuda_graphs", lambda *arguments: False)
    session = open_session(ONE_ENGINE, profiles=WIDE, contexts="per_thread", cuda_graph=True, strict=True)
    hammer(session, ONE_ENGINE, lengths=(4, 4, 4, 4, 90, 90, 90, 4, 4))
    assert engines(session)[0].notes == ["CUDA graphs are on"]

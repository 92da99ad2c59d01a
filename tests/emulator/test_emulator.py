"""The emulator notices each misuse that it claims to, and fails as the vendor's libraries do."""

import ctypes
from types import SimpleNamespace

import host_functions
import numpy as np
import pytest
from internals import engine_of
from support import ONE_ENGINE, assert_same, call, in_threads, reference, rows

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.streams import native

SIZE = 1024


@pytest.fixture
def rig():
    """A context that is ready to enqueue, by the vendor's calls alone."""
    emulator = Emulator(devices=2)
    api = emulator.cudart
    with trt_ep.InferenceSession(ONE_ENGINE, device=emulator, profiles=[{"N": (1, 2, 4)}]) as session:
        engine = engine_of(session)
        call(api.cudaSetDevice, 0)
        rig = SimpleNamespace(emulator=emulator, api=api, engine=engine, context=engine.new_context())
        rig.a, rig.b = (native(call(api.cudaStreamCreateWithFlags, api.cudaStreamNonBlocking)) for _ in range(2))
        rig.x, rig.y, rig.scratch = (call(api.cudaMalloc, SIZE) for _ in range(3))
        rig.pinned = call(api.cudaHostAlloc, SIZE, 0)
        rig.up, rig.down = api.cudaMemcpyKind.cudaMemcpyHostToDevice, api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        rig.enqueue = lambda stream=rig.a: rig.context.execute_async_v3(stream)
        rig.context.set_device_memory(rig.scratch, SIZE)
        assert rig.context.set_input_shape("input_0", (2, 8))
        assert rig.context.set_tensor_address("input_0", rig.x)
        assert rig.context.set_tensor_address("output_0", rig.y)
        yield rig
        rig.context = None


def pinned_bytes(rig):
    return set(ctypes.string_at(rig.pinned, SIZE))


MISUSES = {
    "its work on another was unfinished": lambda r: (r.enqueue(), r.enqueue(r.b)),
    "set_input_shape while": lambda r: (r.enqueue(), r.context.set_input_shape("input_0", (3, 8))),
    "freed memory that queued work uses": lambda r: (r.enqueue(), r.api.cudaFree(r.y)),
    "a copy races with an engine": lambda r: (r.enqueue(), r.api.cudaMemcpyAsync(r.pinned, r.y, 64, r.down, r.b)),
    "destroyed while its work was queued": lambda r: (r.enqueue(), delattr(r, "context")),
    "overlaps another of its buffers": lambda r: (r.context.set_tensor_address("output_0", r.x), r.enqueue()),
    "is not in the memory of device 0": lambda r: (r.context.set_tensor_address("input_0", r.pinned), r.enqueue()),
    "runs past the end": lambda r: (r.context.set_tensor_address("input_0", call(r.api.cudaMalloc, 8)), r.enqueue()),
    "has not made device 0 current": lambda r: in_threads(1, lambda _: r.enqueue()),
    "not of the engine's device": lambda r: r.enqueue(0xDEAD),
    "which is not allocated": lambda r: (r.api.cudaFree(r.x), r.api.cudaFree(r.x)),
    "is not in host memory": lambda r: r.api.cudaMemcpyAsync(r.x, r.y, 64, r.up, r.a),
    "a stream that does not exist": lambda r: (r.api.cudaStreamDestroy(r.b), r.api.cudaStreamSynchronize(r.b)),
    "a runtime config was destroyed before its context": lambda r: setattr(r.engine, "_config", None),
    "a global capture": lambda r: (r.api.cudaStreamBeginCapture(r.b, 0), r.api.cudaStreamEndCapture(r.b)),
    "a host function called cudaMalloc": lambda r: (
        host_functions.launch(r.api, r.a, lambda: r.api.cudaMalloc(8)),
        r.api.cudaStreamSynchronize(r.a),
    ),
    "pinned memory was changed": lambda r: (
        r.api.cudaMemcpyAsync(r.x, r.pinned, 64, r.up, r.a),
        ctypes.memset(r.pinned, 0, 1),
        r.api.cudaStreamSynchronize(r.a),
    ),
}


@pytest.mark.parametrize("violation", MISUSES)
def test_a_misuse_is_a_violation(rig, violation):
    MISUSES[violation](rig)
    assert violation in "\n".join(rig.emulator.violations)


def test_another_threads_wait_for_the_whole_gpu_fails_and_breaks_a_capture(rig):
    call(rig.api.cudaStreamBeginCapture, rig.b, rig.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
    assert in_threads(1, lambda _: rig.api.cudaDeviceSynchronize()[0].name) == ["cudaErrorStreamCaptureUnsupported"]
    assert rig.api.cudaStreamEndCapture(rig.b)[0].name == "cudaErrorStreamCaptureInvalidated"


def test_work_that_is_ordered_is_no_violation(rig):
    event = call(rig.api.cudaEventCreate)
    assert rig.enqueue()
    assert rig.enqueue()
    call(rig.api.cudaEventRecord, event, rig.a)
    call(rig.api.cudaStreamWaitEvent, rig.b, event, 0)
    call(rig.api.cudaMemcpyAsync, rig.pinned, rig.y, 64, rig.down, rig.b)
    call(rig.api.cudaStreamSynchronize, rig.b)
    assert rig.context.set_input_shape("input_0", (3, 8))
    assert rig.emulator.violations == []


def test_memory_is_poisoned_and_work_waits_until_someone_does(rig):
    call(rig.api.cudaMemsetAsync, rig.x, 5, SIZE, rig.a)
    call(rig.api.cudaMemcpyAsync, rig.pinned, rig.x, SIZE, rig.down, rig.a)
    call(rig.api.cudaStreamSynchronize, 0)
    assert pinned_bytes(rig) == {0xFF}
    call(rig.api.cudaStreamSynchronize, rig.a)
    assert pinned_bytes(rig) == {5}
    call(rig.api.cudaFreeHost, rig.pinned)
    assert pinned_bytes(rig) == {0xFF}


def test_what_tensorrt_detects_is_reported_in_its_way(rig):
    context = rig.context
    assert context.set_input_shape("input_0", (5, 8)) is False
    assert context.set_input_shape("output_0", (2, 8)) is False
    assert context.set_tensor_address("input_0", rig.x + 4) is False
    with pytest.raises(RuntimeError):
        context.set_optimization_profile_async(1, rig.a)
    assert context.set_optimization_profile_async(0, rig.a)
    assert context.infer_shapes() == ["input_0"]
    assert context.get_tensor_shape("output_0") == (-1, 8)
    assert rig.enqueue() is False
    call(rig.api.cudaStreamSynchronize, rig.a)
    assert rig.emulator.violations == []


def test_an_injected_failure_happens_once_unless_it_is_sticky(rig):
    errors = rig.api.cudaError_t
    rig.emulator.fail_next("cudaMalloc")
    assert rig.api.cudaMalloc(8) == (errors.cudaErrorMemoryAllocation, None)
    assert rig.api.cudaMalloc(8)[0] == errors.cudaSuccess
    rig.emulator.fail_next("cudaFree", 700)
    assert rig.api.cudaFree(0) == rig.api.cudaStreamSynchronize(rig.a) == (errors.cudaErrorIllegalAddress,)
    assert rig.enqueue() is False
    with pytest.raises(trt_ep.TrtEpError, match="Did you mean 'cudaMalloc'"):
        rig.emulator.fail_next("cudaMaloc")


def test_an_engine_reads_and_writes_through_its_addresses(rig):
    x, y = rows(2)["x"], np.empty((2, 8), np.float32)
    call(rig.api.cudaMemcpyAsync, rig.x, x, x.nbytes, rig.up, rig.a)
    assert rig.enqueue()
    call(rig.api.cudaMemcpyAsync, y, rig.y, y.nbytes, rig.down, rig.a)
    call(rig.api.cudaStreamSynchronize, rig.a)
    assert_same([y], reference(ONE_ENGINE).run(None, rows(2)))

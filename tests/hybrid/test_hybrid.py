"""The hybrid device itself: it is asynchronous, can be captured, and keeps the emulator's rules."""

from types import SimpleNamespace

import host_functions
import numpy as np
import pytest
from cuda.bindings import runtime
from foreign import Foreign
from internals import engine_of
from support import ONE_ENGINE, assert_same, call, finish, reference, rows, start_python

import trt_ep
from trt_ep.errors import DeviceError

pytestmark = pytest.mark.device

X = rows(2)["x"]
(Y,) = reference(ONE_ENGINE).run(None, rows(2))


@pytest.fixture
def rig(hybrid_device):
    """A context that is ready to enqueue, by the vendor's calls alone."""
    api = hybrid_device.cudart
    with trt_ep.InferenceSession(ONE_ENGINE, device="cuda:0", profiles=[{"N": (1, 2, 4)}]) as session:
        call(api.cudaSetDevice, 0)
        x, y, scratch = tensors = [Foreign(api, each).synchronized() for each in (X, 0 * Y, np.zeros(256))]
        rig = SimpleNamespace(api=api, x=x, y=y, stream=x.stream, violations=hybrid_device._machine.violations)
        rig.context = engine_of(session).new_context()
        rig.context.set_device_memory(scratch.address, scratch.array.nbytes)
        assert rig.context.set_input_shape("input_0", (2, 8))
        assert rig.context.set_tensor_address("input_0", x.address)
        assert rig.context.set_tensor_address("output_0", y.address)
        yield rig
        for tensor in tensors:
            tensor.free()
        del rig.context


def capture(rig):
    call(rig.api.cudaStreamBeginCapture, rig.stream, rig.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
    enqueued = rig.context.execute_async_v3(rig.stream)
    graph = call(rig.api.cudaStreamEndCapture, rig.stream)
    executable = call(rig.api.cudaGraphInstantiate, graph, 0) if enqueued else None
    call(rig.api.cudaGraphDestroy, graph)
    return executable


def test_an_enqueue_returns_at_once_and_its_context_is_busy_until_it_has_run(rig):
    assert rig.context.execute_async_v3(rig.stream)
    rig.x.synchronized()
    with host_functions.stalled(rig.api, rig.stream, at_most=20) as ended:
        rig.x.write(-X)
        assert rig.context.execute_async_v3(rig.stream)
        rig.context.set_input_shape("input_0", (2, 8))
        assert not ended.is_set()
    assert_same(rig.x.read(rig.y.address), -Y)
    assert rig.violations.pop() == "set_input_shape while the context's work was unfinished"


def test_a_graph_replays_it_until_the_context_is_modified(rig):
    assert capture(rig) is None
    assert rig.context.execute_async_v3(rig.stream)
    rig.x.synchronized()
    executable = capture(rig)
    for sign in (-1, 1, -1):
        rig.x.write(sign * X)
        call(rig.api.cudaGraphLaunch, executable, rig.stream)
        assert_same(rig.x.read(rig.y.address), sign * Y)
    assert rig.violations == []
    rig.context.set_input_shape("input_0", (1, 8))
    call(rig.api.cudaGraphLaunch, executable, rig.stream)
    rig.x.synchronized()
    call(rig.api.cudaGraphExecDestroy, executable)
    assert rig.violations.pop() == "a graph was launched after its context was modified"


def test_an_address_in_host_memory_is_refused(rig):
    assert rig.context.set_tensor_address("input_0", rig.x._pinned)
    assert rig.context.execute_async_v3(rig.stream) is False
    assert rig.violations.pop() == "input_0 is not wholly in the memory of device 0"


def test_a_subprocess_gets_it_too_and_fails_if_it_breaks_a_rule(hybrid_device):
    code = """
    import trt_ep
    from internals import engine_of, gpu_of
    from support import STATIC, in_threads
    with trt_ep.InferenceSession(STATIC, device="cuda:0") as session:
        print(gpu_of(session).cuda.device.name)
        in_threads(1, lambda _: engine_of(session).new_context() and None)
    """
    out, err = finish(start_python(code, PYTHONUNBUFFERED="1"), 1)
    assert (out.strip(), "this thread has not made device 0 current" in err) == (hybrid_device.name, True)


def test_without_a_gpu_the_real_launch_gets_as_far_as_the_driver(no_gpu):
    with pytest.raises(DeviceError, match=f"cudaLaunchHostFunc failed: {runtime.cudaGetDeviceCount()[0].name}"):
        host_functions.launch(runtime, 1, print)

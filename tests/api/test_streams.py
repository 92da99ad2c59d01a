"""Order between a session and other streams: producers', consumers' and user_compute_stream.

The emulator leaves queued work as late as it may. A GPU does not, so these tests stall its streams. Each first runs
its session once, or the stall would be over before the context exists.
"""

import pytest
from foreign import Foreign
from host_functions import stalled
from support import PATIENCE, STATIC, Gate, assert_same, bind, call, reference, rows, run_bound

from trt_ep.emulator.streams import native
from trt_ep.gpu import dlpack
from trt_ep.runtime.slot import Slot

X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))


@pytest.fixture
def warm(open_session):
    def opener(user_stream=None):
        given = {"user_compute_stream": user_stream} if user_stream else {}
        session = open_session(STATIC, providers=[("TensorrtExecutionProvider", given)])
        session.run(None, {"x": 0 * X})
        return session

    return opener


@pytest.fixture
def user_stream(cudart):
    return native(call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))


@pytest.mark.parametrize("on_users_stream", [False, True])
@pytest.mark.parametrize("form", [Foreign.as_interface, Foreign.as_dlpack])
def test_a_producer_that_fills_its_tensor_late_gives_the_right_answer(
    warm, foreign, user_stream, form, on_users_stream
):
    session, x = warm(on_users_stream and user_stream), foreign(0 * X).synchronized()
    with x.written_late(X):
        assert_same(session.run(None, {"x": form(x)}), [Y])
    binding = bind(session, form(x), "cpu")
    with x.written_late(-X):
        session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [-Y])
    with x.written_late(X):
        future = session.submit(None, {"x": form(x)})
        x.write(-X)
    assert_same(future.result(PATIENCE), [Y])


def test_synchronize_inputs_covers_a_bare_pointers_unknown_stream(warm, foreign):
    session, x = warm(), foreign(0 * X).synchronized()
    binding = bind(session, x.pointer(), "cpu")
    with x.written_late(X):
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [Y])


def test_on_the_users_stream_a_bound_run_and_its_export_return_before_any_work_starts(warm, foreign, cudart):
    x, consumer = foreign(0 * X), foreign(0 * Y).synchronized()
    session = warm(x.stream)
    binding = bind(session, x.pointer())
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    with stalled(cudart, x.stream, at_most=20) as ended:
        x.write(X)
        session.run_with_iobinding(binding)
        result = consumer.queue_read(dlpack.borrow(binding.get_outputs()[0], consumer.stream).address)
        assert not ended.is_set()
    consumer.synchronized()
    assert_same(result.copy(), Y)


def test_on_the_users_stream_the_host_waits_only_before_a_context_is_used_again(open_emulated, emulator):
    x = Foreign(emulator.cudart, X)
    given = {"has_user_compute_stream": "1", "user_compute_stream": str(x.stream)}
    session = open_emulated(STATIC, providers=[("TensorrtExecutionProvider", given)], verify=False)
    first = run_bound(session, x.pointer())
    assert not [name for name in emulator.calls if "Synchronize" in name]
    x.write(-X)
    second = run_bound(session, x.pointer())
    assert emulator.calls["cudaEventSynchronize"] == 1
    assert_same([second.numpy(), first.numpy(), *session.run(None, rows(2))], [-Y, Y, Y])
    x.free()


def test_preallocated_values_wait_for_the_users_stream(warm, user_stream, on_device, cudart):
    session, x, y = warm(user_stream), on_device(X), on_device(0 * Y)
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", y)
    with stalled(cudart, user_stream):
        session.run_with_iobinding(binding)
        x.update_inplace(-X)
    assert_same(y.numpy(), Y)
    with stalled(cudart, user_stream):
        session.run_with_iobinding(binding)
        assert_same(y.numpy(), -Y)


def test_submit_has_copied_its_inputs_on_the_users_stream_too(
    warm, user_stream, on_device, foreign, cudart, monkeypatch
):
    session, ours, theirs = warm(user_stream), on_device(X), foreign(X)
    with Gate(monkeypatch, Slot, "compute"):
        with stalled(cudart, user_stream):
            first = session.submit(None, {"x": ours})
            ours.update_inplace(-X)
        with stalled(cudart, user_stream):
            second = session.submit(None, {"x": theirs.as_interface()})
            theirs.write(-X)
            theirs.synchronized()
    assert_same([first.result(PATIENCE), second.result(PATIENCE)], [[Y], [Y]])

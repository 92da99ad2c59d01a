"""Memory that other streams still use: a DLPack consumer's, and the user's own."""

import numpy as np
import pytest
from foreign import Foreign
from internals import cuda_objects_of, gpu_of, machine_of
from support import STATIC, assert_same, bind, call, floats, make_model, reference, rows

import trt_ep
from trt_ep.emulator.streams import native
from trt_ep.errors import DeviceError
from trt_ep.gpu import dlpack
from trt_ep.gpu.cuda import LEGACY_STREAM

X = rows(2)["x"]
(Y,) = reference(STATIC).run(None, rows(2))
FOUR_ALIKE = make_model(
    """(float[2,8] x) => (float[2,8] a, float[2,8] b, float[2,8] c, float[2,8] d) {
    a = Neg(x) b = Abs(x) c = Sin(x) d = Cos(x) }"""
)


class Consumer:
    """Another library, whose copies stay queued on its stream until someone waits for them."""

    def __init__(self, emulator, stream=None, route="dlpack"):
        self.api, self.arrays = emulator.cudart, []
        self.route = route
        self.stream = stream or native(call(self.api.cudaStreamCreateWithFlags, self.api.cudaStreamNonBlocking))

    def read(self, value):
        self.arrays.append(np.zeros(value.shape(), np.float32))
        self._copy(self.arrays[-1], self.address_of(value))
        return self.arrays[-1]

    def write(self, value, array):
        self.arrays.append(array.copy())
        self._copy(self.address_of(value), self.arrays[-1])

    def address_of(self, value):
        if self.route == "data_ptr":
            return value.data_ptr()
        if self.route == "interface":
            return value.__cuda_array_interface__["data"][0]
        return dlpack.borrow(value, self.stream).address

    def finish(self):
        call(self.api.cudaStreamSynchronize, self.stream)
        if self.stream != LEGACY_STREAM:
            call(self.api.cudaStreamDestroy, self.stream)

    def _copy(self, target, source):
        size, kind = self.arrays[-1].nbytes, self.api.cudaMemcpyKind.cudaMemcpyDefault
        call(self.api.cudaMemcpyAsync, target, source, size, kind, self.stream)


def run(session, binding, x, *outputs):
    binding.bind_ortvalue_input("x", x)
    for name in outputs:
        binding.bind_output(name, "cuda")
    session.run_with_iobinding(binding)
    return binding.get_outputs()


def test_a_consumer_may_destroy_its_stream_once_the_tensor_is_gone(open_emulated, emulator):
    session, sizes = open_emulated(STATIC), []
    for _ in range(40):
        consumer = Consumer(emulator)
        result = consumer.read(*run(session, session.io_binding(), X, "y"))
        consumer.finish()
        assert_same(result, Y)
        sizes.append(emulator.allocated_bytes)
    assert max(sizes) == max(sizes[:20])
    session.close()
    assert cuda_objects_of(emulator) == {}


def test_a_tensor_outlives_the_stream_that_it_was_exported_to(open_emulated, emulator):
    session, consumer = open_emulated(STATIC), Consumer(emulator)
    (value,) = run(session, session.io_binding(), X, "y")
    result = consumer.read(value)
    consumer.finish()
    assert_same([result, value.numpy()], [Y, Y])


def test_a_new_stream_with_an_old_ones_handle_is_not_taken_for_it(open_emulated, emulator):
    session, streams, results, destroyed = open_emulated(STATIC), machine_of(emulator).streams, [], []
    consumer = Consumer(emulator)
    for sign in (1, -1, -1):
        results.append(consumer.read(*run(session, session.io_binding(), X * sign, "y")))
        destroyed.append(other := Consumer(emulator))  # It keeps the queued work, as a destroyed stream does.
        streams[consumer.stream], streams[other.stream] = streams[other.stream], streams[consumer.stream]
    for each in (*destroyed, consumer):
        each.finish()
    assert_same(results, [Y, -Y, -Y])


def test_memory_that_two_consumers_read_is_reused_after_both(open_emulated, emulator):
    session, consumers, results = open_emulated(STATIC), [Consumer(emulator), Consumer(emulator)], []
    for turn in range(12):
        (value,) = run(session, session.io_binding(), X * (-1) ** (turn // 2), "y")
        results += [(consumer.read(value), Y * (-1) ** (turn // 2)) for consumer in consumers[turn % 3 == 2 :]]
        del value
    for consumer in consumers:
        consumer.finish()
    assert_same(*zip(*results, strict=True))
    assert emulator.calls["cudaMalloc"] <= 6


def test_a_write_to_the_second_of_outputs_that_share_a_block_is_waited_for(open_emulated, emulator):
    session, consumer = open_emulated(FOUR_ALIKE), Consumer(emulator, LEGACY_STREAM)
    binding = session.io_binding()
    a, b, _, _ = run(session, binding, trt_ep.OrtValue.ortvalue_from_numpy(X, emulator), *"abcd")
    consumer.read(a)
    consumer.write(b, Y)
    assert_same(run(session, binding, b)[0].numpy(), -Y)
    consumer.finish()


@pytest.mark.parametrize("cleared", ["inputs", "outputs"])
def test_clearing_one_side_of_a_binding_does_not_hide_an_export_from_the_other(open_emulated, emulator, cleared):
    session, consumer = open_emulated(STATIC), Consumer(emulator, LEGACY_STREAM)
    binding, (x, y) = session.io_binding(), (trt_ep.OrtValue.ortvalue_from_numpy(X, emulator) for _ in range(2))
    binding.bind_ortvalue_output("y", y)
    run(session, binding, x)
    if cleared == "inputs":
        first = consumer.read(y)
        binding.clear_binding_inputs()
        run(session, binding, -X)
        consumer.finish()
        assert_same(first, Y)
    else:
        consumer.write(x, -X)
        binding.clear_binding_outputs()
        assert_same(run(session, binding, x, "y")[0].numpy(), -Y)
        consumer.finish()


@pytest.fixture(params=["dlpack", "interface", "data_ptr"])
def consumer(request, emulator):
    """One whose stream a session must follow unasked. A bare pointer implies the default stream."""
    return Consumer(emulator, LEGACY_STREAM if request.param == "data_ptr" else None, request.param)


@pytest.mark.parametrize("on_users_stream", [False, True])
def test_every_run_follows_the_consumer_of_a_bound_input(open_emulated, emulator, consumer, on_users_stream):
    given = {"user_compute_stream": Consumer(emulator).stream} if on_users_stream else {}
    session = open_emulated(STATIC, providers=[("TensorrtExecutionProvider", given)])
    x = trt_ep.OrtValue.ortvalue_from_numpy(0 * X, emulator)
    binding = bind(session, x, "cpu")
    session.run_with_iobinding(binding)
    for sign in (1, -1, 1):
        consumer.write(x, sign * X)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [sign * Y])


@pytest.mark.parametrize("buffer", ["value", "pointer", "tensor"])
def test_a_bound_output_is_not_overwritten_while_its_consumer_reads_it(open_emulated, emulator, consumer, buffer):
    session = open_emulated(STATIC)
    theirs = Foreign(emulator.cudart, 0 * Y).synchronized()
    binding = session.io_binding()
    if buffer == "pointer":
        binding.bind_output("y", *theirs.pointer())
    elif buffer == "tensor":
        binding.bind_ortvalue_output("y", theirs.as_dlpack())
    else:
        binding.bind_ortvalue_output("y", trt_ep.OrtValue.ortvalue_from_numpy(0 * Y, emulator))
    results = [consumer.read(*run(session, binding, sign * X)) for sign in (1, -1, 1)]
    consumer.finish()
    theirs.free()
    assert_same(results, [Y, -Y, Y])


def test_each_use_of_a_value_follows_its_consumer(open_emulated, emulator, consumer):
    session = open_emulated(STATIC)
    value = trt_ep.OrtValue.ortvalue_from_numpy(0 * X, emulator)
    consumer.write(value, X)
    assert_same(session.run(None, {"x": value}), [Y])
    consumer.write(value, -X)
    assert_same(session.submit(None, {"x": value}).result(), [-Y])
    consumer.write(value, X)
    assert_same(value.numpy(), X)
    earlier = consumer.read(value)
    value.update_inplace(-X)
    consumer.finish()
    assert_same([earlier, value.numpy()], [X, -X])


def test_memory_is_not_freed_while_its_consumer_reads_it(open_emulated, emulator, consumer):
    session = open_emulated(STATIC)
    result = consumer.read(*run(session, session.io_binding(), X, "y"))
    session.close()
    assert emulator.allocated_bytes == 0
    consumer.finish()
    assert_same(result, Y)


def test_synchronize_inputs_covers_the_pointers_of_inputs_and_of_outputs(open_emulated, emulator):
    session = open_emulated(STATIC)
    consumer = Consumer(emulator, route="data_ptr")
    x, y = (trt_ep.OrtValue.ortvalue_from_numpy(0 * X, emulator) for _ in range(2))
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", y)
    consumer.write(x, X)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    first = consumer.read(y)
    binding.bind_cpu_input("x", -X)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    consumer.finish()
    assert_same([first, y.numpy()], [Y, -Y])


@pytest.mark.parametrize("on_users_stream", [False, True])
def test_a_consumer_on_a_known_stream_costs_no_wait_for_the_whole_gpu(open_emulated, emulator, on_users_stream):
    consumer = Consumer(emulator, None if on_users_stream else LEGACY_STREAM)
    given = {"user_compute_stream": consumer.stream} if on_users_stream else {}
    session = open_emulated(STATIC, providers=[("TensorrtExecutionProvider", given)])
    x = trt_ep.OrtValue.ortvalue_from_numpy(0 * X, emulator)
    binding = bind(session, x, "cpu")
    for sign in (1, -1):
        consumer.write(x, sign * X)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [sign * Y])
    assert emulator.calls["cudaDeviceSynchronize"] == 0


@pytest.fixture
def open_on_a_stream(open_emulated, emulator):
    given = {"user_compute_stream": Consumer(emulator).stream}
    return lambda model: open_emulated(model, providers=[("TensorrtExecutionProvider", given)])


def test_a_tensor_is_not_freed_while_a_copy_to_it_is_queued_on_the_users_stream(open_on_a_stream, emulator):
    session = open_on_a_stream(make_model("(float[2,8] x) => (float[2,8] y, float[2,8] x) { y = Neg(x) }"))
    binding = session.io_binding()
    binding.bind_ortvalue_output("x", trt_ep.OrtValue.ortvalue_from_numpy(Y, emulator))
    run(session, binding, trt_ep.OrtValue.ortvalue_from_numpy(X, emulator))
    del binding
    assert emulator.allocated_bytes  # This waits for the clean-up thread.
    gpu_of(session).pool.trim()
    session.close()
    assert (emulator.violations, cuda_objects_of(emulator)) == ([], {})


def test_asking_after_a_queued_copy_leaves_no_error_for_other_cuda_code(open_on_a_stream, emulator):
    session = open_on_a_stream(make_model("(float[2,8] x) => (float[2,8] y, float[2,8] x) { y = Neg(x) }"))
    binding = session.io_binding()
    binding.bind_ortvalue_output("x", trt_ep.OrtValue.ortvalue_from_numpy(Y, emulator))
    run(session, binding, trt_ep.OrtValue.ortvalue_from_numpy(X, emulator))
    gpu_of(session).trim()
    assert emulator.calls["cudaEventQuery"]
    assert not emulator.cudart.cudaGetLastError()[0]


@pytest.mark.parametrize("size", [8, 1 << 19])
def test_a_copy_that_fails_on_the_users_stream_leaves_nothing_queued(open_on_a_stream, emulator, size):
    session = open_on_a_stream(make_model("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    (value,) = run(session, session.io_binding(), floats(size), "y")
    emulator.fail_next("cudaStreamSynchronize")
    with pytest.raises(DeviceError, match="cudaStreamSynchronize"):
        value.numpy()
    assert not any(stream.mark().is_pending() for stream in machine_of(emulator).streams.values())

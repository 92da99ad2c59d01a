"""Memory is reused, follows what runs need, and carries large tensors outside the engine's lock."""

import threading

import copies
import numpy as np
import pytest
from internals import engine_of, program_of, slots_of, state_of
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    TWO_ENGINES,
    assert_runs_right,
    assert_same,
    call,
    floats,
    hammer,
    make_model,
    rows,
)

import trt_ep
from trt_ep.api import session_state
from trt_ep.api.device_choice import choose_device
from trt_ep.emulator import Emulator
from trt_ep.emulator.streams import native
from trt_ep.gpu import dlpack
from trt_ep.gpu.memory import host_bytes
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import finalizers

NEGATE = make_model("(float[N,8] x) => (float[N,8] y) { y = Neg(x) }")


def allocations(emulator):
    return emulator.calls["cudaMalloc"] + emulator.calls["cudaHostAlloc"]


def bound_run(session, x):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(session_state, "_RUNS_BETWEEN_TRIMS", 4)


@pytest.fixture
def quick_clock(monkeypatch):
    monkeypatch.setattr(finalizers, "TICK_SECONDS", 0.005)


def test_an_outliers_memory_is_given_back(open_emulated, emulator, impatient):
    session = open_emulated(NEGATE, profiles=[{"N": (1, 2, 200_000)}])
    session.run(None, rows(2))
    usual = emulator.allocated_bytes
    session.run(None, rows(200_000))
    assert emulator.allocated_bytes > usual + 10**7
    assert_runs_right(session, NEGATE, *[rows(2)] * 12)
    assert emulator.allocated_bytes == usual


@pytest.mark.parametrize("period", [1, 3, 14])
def test_large_runs_that_keep_coming_stop_costing_allocations(open_emulated, emulator, impatient, period):
    session, large = open_emulated(NEGATE, profiles=[{"N": (1, 2, 40_000)}]), rows(40_000)
    for cycle in range(8 if period > 4 else 14):
        if cycle == (4 if period > 4 else 1):
            emulator.calls.clear()
        for turn in range(period):
            session.run(None, rows(2) if turn else large)
    assert allocations(emulator) == 0


def test_an_idle_session_gives_memory_back_and_saves_kernels(
    open_emulated, emulator, quick_clock, monkeypatch, tmp_path
):
    trims = threading.Semaphore(0)
    maintain = session_state.SessionState.maintain

    def counted(self, trim):
        maintain(self, trim)
        if trim and self is state_of(session):
            trims.release()

    session = open_emulated(NEGATE)
    session.run(None, rows(200_000))
    monkeypatch.setattr(session_state.SessionState, "maintain", counted)
    assert all(trims.acquire(timeout=PATIENCE) for _ in range(3))
    assert emulator.allocated_bytes < 10**6
    assert list(tmp_path.rglob("*.kernels"))
    assert_runs_right(session, NEGATE, rows(3))


def test_exported_outputs_are_reused_after_the_consumers_stream(open_emulated, emulator):
    api, session, results = emulator.cudart, open_emulated(STATIC), np.zeros((100, 2, 8), np.float32)
    consumer = native(call(api.cudaStreamCreateWithFlags, api.cudaStreamNonBlocking))
    session.run(None, rows(2))
    emulator.calls.clear()
    for seed, result in enumerate(results):
        view = dlpack.borrow(bound_run(session, rows(2, seed)["x"]), consumer)
        call(
            api.cudaMemcpyAsync,
            result,
            view.address,
            result.nbytes,
            api.cudaMemcpyKind.cudaMemcpyDeviceToHost,
            consumer,
        )
        del view
    assert (allocations(emulator), emulator.calls["cudaFree"]) == (2, 0)
    call(api.cudaStreamSynchronize, consumer)
    expected = [session.run(None, rows(2, seed))[0] for seed in range(100)]
    assert_same(list(results), expected)


def test_a_tensor_that_grows_a_little_each_run_is_rarely_allocated_again(open_emulated, emulator):
    model = make_model("(float[N,8] x) => (float[M,8] y) { y = Concat<axis=0>(x, one) }", one=floats(1, 8))
    session, value = open_emulated(model), rows(65)["x"]
    for _ in range(3):
        value = bound_run(session, value)
    emulator.calls.clear()
    for _ in range(100):
        value = bound_run(session, value)
    assert (value.shape(), allocations(emulator)) == ([168, 8], 3)


@pytest.mark.parametrize("model", [NEGATE, TWO_ENGINES], ids=["one engine", "two engines"])
@pytest.mark.small_engines
def test_large_tensors_are_copied_outside_the_lock(open_emulated, emulator, monkeypatch, model):
    session, feed, held = open_emulated(model, profiles=[{"N": (1, 2, 200_000)}]), rows(150_001), []
    engine_count = len(program_of(session).managers)
    copy = emulator.cudart._copy

    def record(target, source, size, kind, stream):
        if any(slot.holder for index in range(engine_count) for slot in slots_of(session, index)):
            held.append(size)
        copy(target, source, size, kind, stream)

    monkeypatch.setattr(emulator.cudart, "_copy", record)
    assert_runs_right(session, model, feed, {"x": np.asfortranarray(feed["x"])})
    assert max(held, default=0) < 1 << 20
    assert emulator.calls["cudaEventSynchronize"] >= 8  # The host's copies take turns with the transfers.


@pytest.mark.parametrize("model", [NEGATE, TWO_ENGINES], ids=["one engine", "two engines"])
@pytest.mark.small_engines
def test_large_tensors_of_many_threads_do_not_mix(open_session, model):
    session = open_session(model, contexts=2, profiles=[{"N": (1, 2, 200_000)}])
    hammer(session, model, lengths=(150_001, 2, 40_000), threads=3)


def test_the_benchmark_of_copies_gets_its_bytes_back_by_each_route(device):
    gpu = DeviceResources(choose_device(device, None)[0])
    with gpu.cuda.current():
        routes = [name for name, _, _ in copies.measure(gpu, (5 << 20) + 3)]
    gpu.close()
    assert routes == ["pageable", "arena", "staged", "pinned"]


def test_a_pinned_input_goes_straight_to_the_gpu(open_emulated, emulator, monkeypatch):
    session, x = open_emulated(NEGATE, profiles=[{"N": (1, 2, 200_000)}], verify=False), rows(150_000)["x"]
    address, sources, copy = call(emulator.cudart.cudaHostAlloc, x.nbytes, 0), [], emulator.cudart._copy
    pinned = host_bytes(address, x.nbytes).view(np.float32).reshape(x.shape)
    pinned[...] = x
    monkeypatch.setattr(emulator.cudart, "_copy", lambda *given: (sources.append(given[1:3]), copy(*given)))
    result = bound_run(session, pinned)
    assert sources == [(address, x.nbytes)]
    assert_same(result.numpy(), -x)
    call(emulator.cudart.cudaFreeHost, address)


def test_two_profiles_in_turn_set_nothing(open_emulated, emulator):
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}, {"N": (50, 60, 70)}])
    assert_runs_right(session, ONE_ENGINE, *[rows(60), rows(2)] * 50)
    assert (emulator.calls["set_optimization_profile_async"], emulator.calls["set_input_shape"]) == (2, 2)


@pytest.mark.parametrize("feeds", [[], [rows(3)]], ids=["samples", "feeds"])
def test_warmup_runs_every_context_that_it_makes_and_saves_the_kernels(open_emulated, emulator, tmp_path, feeds):
    session = open_emulated(ONE_ENGINE, contexts=3, profiles=[{"N": (1, 2, 4)}, {"N": (50, 60, 70)}])
    session.warmup(*feeds)
    assert (session.stats().contexts, emulator.calls["execute_async_v3"], session.stats().engine_runs) == (
        6,
        6,
        len(feeds),
    )
    assert list(tmp_path.rglob("*.kernels"))


def test_kernels_for_new_shapes_are_compiled_in_the_background_unless_there_is_one_shape():
    for model, strategy in ((STATIC, "EAGER"), (ONE_ENGINE, "LAZY")):
        with trt_ep.InferenceSession(model, device=Emulator()) as session:
            session.run(None, rows(2))
            config = engine_of(session)._config
            assert config.dynamic_shapes_kernel_specialization_strategy.name == strategy
            del config

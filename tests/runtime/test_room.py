"""A GPU that has room for the work, but only if the session gives something up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from decoders import ATTENTION, Decoding, decoder
from internals import gpu_of, machine_of, profile_manager_of, state_of
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    Gate,
    assert_runs_right,
    assert_same,
    floats,
    make_model,
    rows,
)

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import finalizers
from trt_ep.runtime import profile_manager
from trt_ep.runtime.context import Context
from trt_ep.runtime.slot import Slot

MIB = 1 << 20
NEGATE = make_model("(float[N] x) => (float[N] y) { y = Neg(x) }")


def test_runs_that_wait_with_large_inputs_leave_room_for_the_one_ahead(open_emulated, emulator, monkeypatch):
    session, x = open_emulated(NEGATE, profiles=[{"N": (1, 2, MIB)}], verify=False), floats(MIB // 4)
    machine_of(emulator).memory.limit = emulator.allocated_bytes + 4 * MIB + MIB // 2  # One run needs 3.
    with ThreadPoolExecutor(4) as pool:
        with Gate(monkeypatch, profile_manager.ProfileManager, "acquire") as gate:
            runs = [pool.submit(session.run, None, {"x": x}) for _ in range(4)]
            gate.await_arrivals(4)
        assert_same([run.result(PATIENCE) for run in runs], [[-x]] * 4)


def test_a_run_waits_for_the_large_output_that_another_is_still_fetching(open_emulated, emulator, monkeypatch):
    session, x = open_emulated(NEGATE, profiles=[{"N": (1, 2, MIB)}], verify=False), floats(MIB // 4)
    machine_of(emulator).memory.limit = emulator.allocated_bytes + 3 * MIB + MIB // 2
    with ThreadPoolExecutor(2) as pool:
        with Gate(monkeypatch, DeviceResources, "to_host") as fetching:
            runs = [pool.submit(session.run, None, {"x": x})]
            fetching.await_arrivals()
            with Gate(monkeypatch, profile_manager.ProfileManager, "evict_slot") as evicting:
                runs.append(pool.submit(session.run, None, {"x": x}))
                evicting.await_arrivals()
        assert_same([run.result(PATIENCE) for run in runs], [[-x]] * 2)


def test_while_memory_is_short_no_context_is_added_and_nothing_is_uploaded_ahead(open_emulated, monkeypatch):
    session = open_emulated(NEGATE, contexts=3, profiles=[{"N": (1, 2, MIB)}])
    uploads = []
    clone = DeviceResources.clone
    monkeypatch.setattr(DeviceResources, "clone", lambda gpu, array: uploads.append(array) or clone(gpu, array))
    gpu_of(session).shortage.begin()
    session.warmup({"x": floats(MIB // 4)})
    assert (session.stats().contexts, len(uploads)) == (1, 0)
    gpu_of(session).shortage.end()
    session.warmup({"x": floats(MIB // 4)})
    assert (session.stats().contexts, len(uploads)) == (3, 1)


def test_idle_tensors_make_way_for_scratch_memory(open_emulated, emulator):
    model = make_model("(float[N] x, float[M] z) => (float[N,M] y) { c = Unsqueeze(x, a) y = Mul(c, z) }", a=[1])
    session = open_emulated(model, profiles=[{"N": (1, 2, MIB), "M": (1, 2, MIB)}])
    machine_of(emulator).memory.limit = emulator.allocated_bytes + MIB // 2 + MIB // 8
    binding = session.io_binding()
    binding.bind_cpu_input("x", floats(256))
    binding.bind_cpu_input("z", floats(512))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    del binding
    assert_runs_right(session, model, {"x": floats(1 << 15), "z": floats(1)})


@pytest.mark.parametrize(("engines", "cache"), [(1.5, True), (1.5, False), (2, True)])
def test_the_engine_for_one_cache_length_makes_way_for_anothers(open_emulated, emulator, engines, cache):
    model = decoder(ATTENTION, 1, vocabulary=4096)
    session = open_emulated(model, cache=cache)
    decodings = [Decoding(session, model, emulator, length=length) for length in (24, 32)]
    decodings[0].step(3)
    size = max(size for _, size in machine_of(emulator).memory.held.values())
    machine_of(emulator).memory.limit = int(engines * size) + 40_000  # Two engines fit, but not with a run's memory.
    for decoding in (decodings[1], decodings[0]):
        decoding.step(2)
        decoding.assert_caches_are_right()
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (2 if cache else 3, 0)


def test_making_room_does_not_wait_for_the_clean_up_thread(open_emulated, monkeypatch):
    """That thread may be closing this very session, and waiting for the build that needs the room."""
    session, resume = open_emulated(STATIC), threading.Event()
    manager = profile_manager_of(session)
    finalizers.defer(resume.wait)
    with ThreadPoolExecutor(2) as pool:
        try:
            with Gate(monkeypatch, Context, "enqueue") as gate:
                pool.submit(session.run, None, rows(2))
                gate.await_arrivals()
                manager.publish(None)
            pool.submit(manager.drain).result(PATIENCE)
        finally:
            resume.set()


@pytest.mark.parametrize("contexts", ["per_thread", 2])
def test_a_run_that_meets_a_trim_makes_no_second_context(open_emulated, monkeypatch, contexts):
    session, waiting = open_emulated(ONE_ENGINE, contexts=contexts), threading.Event()
    monkeypatch.setattr("trt_ep.runtime.run.Run.check_terminate", lambda run: waiting.set())
    with ThreadPoolExecutor(1) as runner, ThreadPoolExecutor(1) as trimmer:
        runner.submit(session.run, None, rows(2)).result()
        waiting.clear()
        with Gate(monkeypatch, Slot, "trim") as gate:
            trimmer.submit(state_of(session).maintain, trim=True)
            gate.await_arrivals()
            run = runner.submit(session.run, None, rows(2))
            run.add_done_callback(lambda _: waiting.set())
            waiting.wait(PATIENCE)
        run.result(PATIENCE)
        assert session.stats().contexts == 1


def test_a_run_that_can_never_fit_fails_though_others_are_always_about_to_free_memory(open_emulated, emulator):
    session = open_emulated(NEGATE, profiles=[{"N": (1, 2, MIB)}])
    machine_of(emulator).memory.limit = emulator.allocated_bytes + MIB

    class Busy(set):
        def __bool__(self):
            return True

    gpu_of(session).transferring = Busy()
    with pytest.raises(OutOfMemory):
        session.run(None, {"x": floats(MIB)})
    assert emulator.calls["create_execution_context"] <= 4

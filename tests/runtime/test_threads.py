"""Many threads on one session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from internals import engine_of, machine_of
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    TWO_ENGINES,
    Gate,
    assert_runs_right,
    assert_same,
    hammer,
    in_threads,
    reference,
    rows,
)

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.cudart import CudaRuntime
from trt_ep.runtime.context import Context
from trt_ep.runtime.profile_manager import ProfileManager

PROFILES = [{"N": (1, 4, 64)}]


@pytest.mark.parametrize("policy", ["build", "background"])
@pytest.mark.parametrize("contexts", ["shared", "per_thread", 3])
@pytest.mark.small_engines
def test_growing_shapes_rebuild_engines_under_running_threads(open_session, growing, contexts, policy):
    """The failure that made ONNX Runtime back out per-thread contexts."""
    session = open_session(TWO_ENGINES, contexts=contexts, on_new_shape=policy, profiles=[{"N": (1, 1, 1)}])
    for longest in (2, 40, 700):
        hammer(session, TWO_ENGINES, lengths=[1, longest, 2, longest + 1] * 3)
        session.warmup(rows(longest))
    assert session.stats().engine_builds >= 8


def test_the_concurrency_test_passes_with_the_lock_and_the_sync(open_session):
    hammer(open_session(ONE_ENGINE, profiles=PROFILES), ONE_ENGINE)


def assert_the_emulator_objects(break_runtime):
    device = Emulator(engine_latency=0.002)
    with trt_ep.InferenceSession(ONE_ENGINE, device=device, profiles=PROFILES) as session:
        session.warmup(rows(64))
        break_runtime()
        with pytest.raises((AssertionError, trt_ep.TrtEpError, AttributeError)):
            hammer(session, ONE_ENGINE)
    assert device.violations


def test_it_fails_without_the_lock(monkeypatch):
    def share_the_slot():
        monkeypatch.setattr(ProfileManager, "acquire", lambda manager, shapes, run: manager._current.slots[0])

    assert_the_emulator_objects(share_the_slot)


def test_it_fails_without_the_sync(monkeypatch):
    def skip_syncs():
        monkeypatch.setattr(CudaRuntime, "cudaStreamSynchronize", lambda api, stream: (0,))

    assert_the_emulator_objects(skip_syncs)


@pytest.mark.small_engines
def test_the_lock_is_per_engine(open_session, monkeypatch):
    session = open_session(TWO_ENGINES, profiles=PROFILES)
    enqueue, second = Context.enqueue, engine_of(session, 1)
    inside, leave = threading.Event(), threading.Event()

    def hold_the_second(context):
        if context._engine is second:
            inside.set()
            leave.wait(PATIENCE)
        enqueue(context)

    monkeypatch.setattr(Context, "enqueue", hold_the_second)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(session.run, None, rows(2))
        inside.wait(PATIENCE)
        assert_same(session.run(["early"], rows(3)), reference(TWO_ENGINES).run(["early"], rows(3)))
        assert not held.done()
        leave.set()


@pytest.mark.parametrize(("contexts", "at_once"), [("shared", 1), (3, 3), ("per_thread", 6)])
def test_how_many_runs_are_inside_an_engine_at_once(open_session, monkeypatch, contexts, at_once):
    session = open_session(STATIC, contexts=contexts, verify=False)
    assert session.stats().contexts == 0
    with ThreadPoolExecutor(6) as pool:
        with Gate(monkeypatch, Context, "enqueue") as gate:
            runs = [pool.submit(session.run, None, rows(2)) for _ in range(6)]
            gate.await_arrivals(at_once)
        assert_same([run.result() for run in runs], [reference(STATIC).run(None, rows(2))] * 6)
        assert session.stats().contexts == at_once


def test_a_threads_context_goes_with_it_and_their_number_is_bounded(open_session):
    session, counts = open_session(STATIC, contexts="per_thread"), []
    all_ran = threading.Barrier(40, action=lambda: counts.append(session.stats().contexts))
    in_threads(40, lambda _: (session.run(None, rows(2)), all_ran.wait(PATIENCE)))
    assert (counts, session.stats().contexts) == ([32], 0)


def test_exclusive_profiles():
    device = Emulator(exclusive_profiles=True, engine_latency=0.002)
    with trt_ep.InferenceSession(
        ONE_ENGINE, device=device, contexts=3, exclusive_profiles=True, profiles=PROFILES
    ) as session:
        hammer(session, ONE_ENGINE, lengths=(1, 9, 200, 4, 60))
    assert (device.violations, device.allocated_bytes) == ([], 0)
    sharing = trt_ep.InferenceSession(ONE_ENGINE, device=device, contexts=3, profiles=PROFILES)
    with sharing, pytest.raises(trt_ep.TrtEpError, match="set_optimization_profile_async"):
        hammer(sharing, ONE_ENGINE)


def test_the_old_generation_drains_and_is_then_freed(open_emulated, emulator, monkeypatch):
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}], verify=False)
    old = engine_of(session)
    enqueue, inside, leave = Context.enqueue, threading.Event(), threading.Event()
    monkeypatch.setattr(
        Context, "enqueue", lambda c: (c._engine is old and (inside.set(), leave.wait(PATIENCE)), enqueue(c))
    )
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(session.run, None, rows(2))
        inside.wait(PATIENCE)
        assert_runs_right(session, ONE_ENGINE, rows(50))
        assert session.stats().contexts == 3
        assert len(machine_of(emulator).memory.held) == 5  # Two engines, with a context for each profile.
        leave.set()
    assert_same(held.result(), reference(ONE_ENGINE).run(None, rows(2)))
    assert session.stats().contexts == 2
    assert len(machine_of(emulator).memory.held) == 3


@pytest.mark.parametrize("model", [ONE_ENGINE, TWO_ENGINES], ids=["one engine", "two engines"])
@pytest.mark.small_engines
def test_short_of_memory_callers_wait_for_a_slot(open_emulated, emulator, model):
    session = open_emulated(model, contexts="per_thread", profiles=PROFILES)
    in_threads(1, lambda _: session.run(None, rows(64)))
    idle = emulator.allocated_bytes
    machine_of(emulator).engine_latency = 0.002
    machine_of(emulator).memory.limit = idle + 45_000
    hammer(session, model)
    assert session.stats().fallback_runs == (41 if model is TWO_ENGINES else 0)


def test_a_run_too_large_by_itself_fails_and_holds_no_one_back(open_emulated, emulator):
    session = open_emulated(ONE_ENGINE, contexts=4, profiles=[{"N": (1, 2, 100_000)}])
    session.warmup(rows(2))
    machine_of(emulator).memory.limit = emulator.allocated_bytes + 100_000
    with pytest.raises(trt_ep.TrtEpError, match="cudaErrorMemoryAllocation"):
        session.run(None, rows(100_000))
    session.warmup(rows(2))
    assert session.stats().contexts == 4


@pytest.mark.small_engines
def test_outputs_belong_to_the_caller(open_session):
    session = open_session(TWO_ENGINES)
    first = session.run(["y", "y"], rows(2))
    kept = first[1].copy()
    first[0][...] = np.nan
    session.run(None, rows(2, seed=1))
    assert_same(first[1], kept)


def test_sessions_on_two_devices_leave_each_threads_device_as_it_was():
    device = Emulator(devices=3)
    sessions = [
        trt_ep.InferenceSession(
            TWO_ENGINES, None, [("TensorrtExecutionProvider", {"device_id": n})], device=device, min_engine_nodes=1
        )
        for n in (1, 2)
    ]

    def work(thread):
        if own := thread % 3:
            device.cudart.cudaSetDevice(own)
        for session in sessions:
            assert_runs_right(session, TWO_ENGINES, rows(2))
            assert device.cudart.cudaGetDevice()[1] == own

    in_threads(6, work)
    for session in sessions:
        session.close()
    assert (device.violations, device.allocated_bytes, device.cudart.cudaGetDevice()[1]) == ([], 0, 0)
    assert machine_of(device).initialized == {1, 2}

"""verify beside other runs, rebuilds, faults and a full GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from internals import machine_of, pending_build
from support import (
    ONE_ENGINE,
    PATIENCE,
    Gate,
    assert_runs_right,
    assert_same,
    floats,
    make_model,
    ops_on,
    reference,
    rows,
)
from tampering import tampered, wrong

import trt_ep
from trt_ep.engines import manager
from trt_ep.engines.build_queue import Build
from trt_ep.engines.verification import Verification
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.verify.reference import Reference

pytestmark = pytest.mark.mismatch

THREE = make_model("(float[N,8] x) => (float[N,8] y) { a = Sin(x) b = Atan(a) y = Neg(b) }")


@pytest.fixture
def emulator():
    device = tampered(wrong("Atan"))
    yield device
    assert (device.violations, device.allocated_bytes) == ([], 0)


def test_a_run_that_waited_while_its_engine_was_replaced_is_checked(open_emulated, emulator, monkeypatch):
    fault, machine_of(emulator).tamper = machine_of(emulator).tamper, None
    session = open_emulated(THREE, verify=True, profiles=[{"N": (1, 2, 2)}], on_new_shape="background")
    assert_runs_right(session, THREE, rows(2))
    acquire = ProfileManager.acquire
    arrived, resume = threading.Event(), threading.Event()

    def hold_the_first(*arguments):
        if not arrived.is_set():
            arrived.set()
            resume.wait(PATIENCE)
        return acquire(*arguments)

    monkeypatch.setattr(ProfileManager, "acquire", hold_the_first)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(session.run, None, rows(2))
        arrived.wait(PATIENCE)
        machine_of(emulator).tamper = fault
        session.run(None, rows(9))
        if build := pending_build(session):
            build.done.wait()
        resume.set()
    assert_same(held.result(), reference(THREE).run(None, rows(2)))


@pytest.mark.small_engines
def test_an_engine_that_passed_once_and_was_then_wrong_is_checked_again_by_the_next_session(open_emulated):
    with pytest.raises(trt_ep.TrtEpError, match="disagrees"):
        open_emulated(THREE, verify=True, strict=True).warmup({"x": np.zeros((2, 8), np.float32)}, rows(2))
    assert_runs_right(open_emulated(THREE, verify=True), THREE, rows(2))


@pytest.mark.small_engines
def test_a_transient_fault_does_not_end_repairing_for_good(open_emulated, emulator, monkeypatch):
    session = open_emulated(THREE, verify=True)
    with ThreadPoolExecutor(1) as pool:
        with Gate(monkeypatch, manager, "repair") as gate:
            run = pool.submit(assert_runs_right, session, THREE, rows(2))
            gate.await_arrivals()
            emulator.fail_next("execute_async_v3")
        run.result()
    assert ops_on(session, "fallback") == {"Atan"}


def test_repairing_needs_no_room_beside_the_engine_that_is_wrong(open_emulated, emulator):
    graph = "(float[N,512] x) => (float[N,512] y) { a = MatMul(x, w0) b = MatMul(a, w1) y = Atan(b) }"
    model = make_model(graph, **{f"w{index}": floats(512, 512, seed=index) / 20 for index in range(2)})
    machine_of(emulator).memory.limit = 5 << 19
    session = open_emulated(model, verify=True)
    assert_runs_right(session, model, {"x": floats(2, 512)})
    assert (ops_on(session, "tensorrt"), ops_on(session, "fallback")) == ({"MatMul"}, {"Atan"})


@pytest.mark.small_engines
def test_repairing_with_exclusive_profiles(open_emulated):
    session = open_emulated(THREE, verify=True, contexts=2, exclusive_profiles=True)
    assert_runs_right(session, THREE, rows(2))
    assert ops_on(session, "fallback") == {"Atan"}


def test_first_runs_from_many_threads_share_one_reference(open_session, monkeypatch):
    session = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 8)}], contexts=4)
    references, run = [], Reference.run
    monkeypatch.setattr(Reference, "run", lambda *arguments: references.append(1) or run(*arguments))
    with ThreadPoolExecutor(4) as pool:
        with Gate(monkeypatch, Verification, "turn") as waiting:
            runs = [pool.submit(assert_runs_right, session, ONE_ENGINE, rows(count)) for count in range(1, 5)]
            waiting.await_arrivals(4)
        for each in runs:
            each.result()
    assert (len(references), session.stats().engine_runs) == (1, 4)


@pytest.mark.small_engines
def test_a_run_that_needs_a_repair_does_not_get_the_error_of_anothers_build(open_emulated, monkeypatch):
    model = make_model("(float[N,8] x, float[K,8] z) => (float[N,8] y) { a = Add(x, z) y = Atan(a) }")
    session = open_emulated(model, verify=True, profiles=[{"N": (1, 2, 4), "K": (1, 2, 4)}])
    with ThreadPoolExecutor(2) as pool:
        with Gate(monkeypatch, manager.EngineManager, "build") as building, Gate(monkeypatch, Build, "wait") as waiting:
            bad = pool.submit(session.run, None, {"x": floats(9, 8), "z": floats(7, 8)})
            building.await_arrivals()
            good = pool.submit(assert_runs_right, session, model, {"x": floats(2, 8), "z": floats(2, 8)})
            waiting.await_arrivals(2)
        good.result()
        assert isinstance(bad.exception(), trt_ep.TrtEpError)


@pytest.mark.small_engines
def test_a_verdict_outlasts_its_session(open_session):
    with open_session(THREE, verify=True, exclude_ops=["Atan"]) as session:
        session.run(None, rows(2))
    assert session.explain().partitions[0].verification.startswith("verified")

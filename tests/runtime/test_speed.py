"""What a steady run does not do. How long it takes is for benchmarks/."""

import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from internals import cuda_objects_of, engine_of, gpu_of, manager_of, slots_of
from support import (
    ONE_ENGINE,
    ROOT,
    STATIC,
    TWO_ENGINES,
    Gate,
    assert_runs_right,
    engines,
    floats,
    hammer,
    make_model,
    rows,
)

import trt_ep
from trt_ep.gpu.edition import Edition

THREE_INPUTS = make_model("(float[N,8] a, float[N,8] b, float[N,8] c) => (float[N,8] y) { y = Sum(a, b, c) }")
FEED = {name: floats(2, 8) for name in "abc"}


def steady_calls(emulator, run):
    for _ in range(3):
        run()
    emulator.calls.clear()
    run()
    return dict(emulator.calls)


def test_a_steady_run_makes_six_vendor_calls(open_emulated, emulator):
    session = open_emulated(THREE_INPUTS)
    assert steady_calls(emulator, lambda: session.run(None, FEED)) == {
        "cuCtxGetCurrent": 1,
        "cudaSetDevice": 1,
        "cudaMemcpyAsync": 2,
        "execute_async_v3": 1,
        "cudaStreamSynchronize": 1,
    }


def test_a_steady_run_makes_at_most_30_python_calls(open_emulated):
    session, ours = open_emulated(THREE_INPUTS), []

    def count(frame, event, _):
        files = [Path(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)]
        in_emulator = any(file.is_relative_to(ROOT / "trt_ep/emulator") for file in files)
        if event == "call" and files[0].is_relative_to(ROOT / "trt_ep") and not in_emulator:
            ours.append(frame.f_code.co_name)

    session.run(None, FEED)
    sys.setprofile(count)
    try:
        session.run(None, FEED)
    finally:
        sys.setprofile(None)
    assert 5 < len(ours) <= 30


@pytest.mark.small_engines
def test_a_steady_partitioned_run_allocates_and_sets_nothing(open_emulated, emulator):
    session = open_emulated(TWO_ENGINES)
    calls = steady_calls(emulator, lambda: session.run(None, rows(2)))
    assert set(calls) == {
        "cuCtxGetCurrent",
        "cudaSetDevice",
        "cudaMemcpyAsync",
        "execute_async_v3",
        "cudaStreamSynchronize",
    }


@pytest.mark.small_engines
def test_alternating_shapes_allocate_nothing_and_ask_for_no_shape(open_emulated, emulator):
    session = open_emulated(TWO_ENGINES)
    calls = steady_calls(emulator, lambda: [session.run(None, rows(count)) for count in (60, 2)])
    assert not {"cudaMalloc", "cudaHostAlloc", "get_tensor_shape"} & set(calls)


@pytest.mark.small_engines
def test_buffers_between_engines_are_reused_by_lifetime(open_emulated):
    steps = " ".join(
        f"a{i} = Tanh(t{i}) b{i} = Sin(a{i}) d{i} = Det(b{i}) t{i + 1} = Add(a{i}, d{i})" for i in range(8)
    )
    model = make_model(f"(float[3,3] t0) => (float[3,3] t8) {{ {steps} }}")
    session = open_emulated(model)
    assert_runs_right(session, model, {"t0": floats(3, 3)})
    pool = gpu_of(session).pool
    assert (len(engines(session)), sum(map(len, pool.idle.values()))) == (9, 2)


@pytest.mark.small_engines
def test_only_the_steps_that_the_outputs_need_are_run(open_session):
    session = open_session(TWO_ENGINES)
    session.run(["early"], rows(2))
    assert (session.stats().engine_runs, session.stats().fallback_runs) == (1, 0)


def test_memos_are_bounded(open_emulated, monkeypatch):
    monkeypatch.setattr("trt_ep.runtime.io_layout._MAX_REMEMBERED_SHAPES", 256)
    session = open_emulated(ONE_ENGINE, profiles=[{"N": (1, 2, 400)}])
    for count in range(400, 0, -1):
        session.run(None, rows(count))
    assert len(slots_of(session)[0]._plans) <= 64
    assert len(manager_of(session).runner.history()) <= 64 + 2 * 32 + 2


@pytest.fixture(params=["TensorRT's capture", "our capture"])
def ours(request, monkeypatch):
    """The full edition leaves capturing to its caller."""
    if request.param == "our capture":
        monkeypatch.setattr(Edition, "use_own_cuda_graphs", lambda *arguments: False)
    return request.param == "our capture"


@pytest.mark.small_engines
def test_cuda_graphs_with_new_arrays_changing_shapes_threads_and_partitions(open_session, emulator, on_gpu, ours):
    session = open_session(TWO_ENGINES, cuda_graph=True, contexts="per_thread")
    hammer(session, TWO_ENGINES, lengths=(2, 2, 2, 2, 30, 30, 30, 2, 2), threads=4)
    assert on_gpu or bool(emulator.calls["cudaGraphLaunch"]) == ours
    assert on_gpu or [part.notes for part in engines(session)] == [["CUDA graphs are on"]] * 2
    session.close()
    assert cuda_objects_of(emulator) == {}


@pytest.mark.parametrize("ours", ["our capture"], indirect=True)
def test_waiting_for_the_whole_gpu_never_meets_a_capture(open_emulated, emulator, monkeypatch, ours):
    session = open_emulated(STATIC, cuda_graph=True)
    assert_runs_right(session, STATIC, rows(2))
    tensor, binding = trt_ep.OrtValue.ortvalue_from_numpy(floats(2, 8), emulator), session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [2, 8], tensor.data_ptr())
    with ThreadPoolExecutor(1) as pool, Gate(monkeypatch, emulator.cudart, "cudaDeviceSynchronize") as gate:
        waiting = pool.submit(binding.synchronize_inputs)
        gate.await_arrivals()
        assert_runs_right(session, STATIC, rows(2), rows(2, seed=1))
        assert emulator.calls["cudaStreamBeginCapture"] == 0
    waiting.result()
    assert_runs_right(session, STATIC, rows(2))
    assert emulator.calls["cudaGraphLaunch"] == 1


def test_tensorrt_rtx_is_asked_for_its_own_capture(open_emulated):
    engine = engine_of(open_emulated(STATIC, cuda_graph=True))
    assert engine._config.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE"


def test_an_engine_that_cannot_be_captured_runs_normally_and_says_so(open_session, ours):
    model = make_model(
        """(float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p) { p = Abs(x) },
        else_branch = b () => (float[2] q) { q = Neg(x) }> }"""
    )
    session = open_session(model, cuda_graph=True)
    assert_runs_right(session, model, *({"x": floats(2, seed=seed), "c": np.array(seed % 2 == 0)} for seed in range(4)))
    assert engines(session)[0].notes[0].startswith("no CUDA graph")


@pytest.mark.parametrize(
    "function", ["cudaStreamBeginCapture", "execute_async_v3", "cudaStreamEndCapture", "cudaGraphInstantiate"]
)
def test_a_failed_capture_fails_no_run(open_emulated, emulator, monkeypatch, function):
    monkeypatch.setattr(Edition, "use_own_cuda_graphs", lambda *arguments: False)
    session = open_emulated(STATIC, cuda_graph=True)
    session.run(None, rows(2))
    emulator.fail_next(function)
    assert_runs_right(session, STATIC, rows(2, seed=1), rows(2, seed=2))
    assert "capture failed" in engines(session)[0].notes[0]
    assert cuda_objects_of(emulator) == {}

"""submit, arun and run_async."""

import asyncio
import queue
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import ONE_ENGINE, PATIENCE, STATIC, Gate, assert_same, reference, rows

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.runtime.context import Context

EXPECTED = reference(ONE_ENGINE)


def right(count=2, seed=0):
    return EXPECTED.run(None, rows(count, seed))


def test_shared_mode_goes_in_order_and_inputs_are_copied(open_session, monkeypatch):
    session, feed, finished, futures = open_session(STATIC), rows(2), [], []
    with Gate(monkeypatch, Context, "enqueue"):
        for seed in range(8):
            feed["x"][...] = rows(2, seed)["x"]
            futures.append(session.submit(None, feed))
            futures[-1].add_done_callback(lambda _, seed=seed: finished.append(seed))
    session.close()
    assert finished == list(range(8))
    assert_same([future.result() for future in futures], [right(seed=seed) for seed in range(8)])


def test_a_full_queue_holds_the_caller_back(open_session, monkeypatch):
    session = open_session(STATIC)
    with ThreadPoolExecutor(1) as pool, Gate(monkeypatch, Context, "enqueue"):
        for _ in range(9):
            session.submit(None, rows(2))
        tenth = pool.submit(session.submit, None, rows(2))
        assert not wait([tenth], 0.2).done
    assert_same(tenth.result().result(PATIENCE), right())


def test_cancel_and_terminate(open_session, monkeypatch):
    session, options = open_session(STATIC), trt_ep.RunOptions()
    with Gate(monkeypatch, Context, "enqueue") as gate:
        running, cancelled, terminated = (session.submit(None, rows(2), each) for each in (None, None, options))
        gate.await_arrivals()
        assert cancelled.cancel()
        options.terminate = True
        with pytest.raises(trt_ep.TrtEpError, match="terminate"):
            session.run(None, rows(2), options)
    assert_same(running.result(PATIENCE), right())
    assert "terminate" in str(terminated.exception(PATIENCE))
    assert session.stats().engine_runs == 1


@pytest.mark.parametrize(("owner", "name"), [(Worker, "build"), (Context, "enqueue")], ids=["build", "context"])
def test_terminate_ends_a_wait(open_session, monkeypatch, owner, name):
    session, options = open_session(ONE_ENGINE), trt_ep.RunOptions()
    with ThreadPoolExecutor(2) as pool, Gate(monkeypatch, owner, name) as gate:
        first = pool.submit(session.run, None, rows(2))
        gate.await_arrivals()
        second = pool.submit(session.run, None, rows(2), options)
        assert not wait([second], 0.1).done
        options.terminate = True
        assert "terminate" in str(second.exception(PATIENCE))
    assert_same(first.result(), right())


def test_in_a_pool_work_that_fits_passes_work_that_waits_for_a_build(open_session, monkeypatch):
    session = open_session(ONE_ENGINE, contexts=2, profiles=[{"N": (1, 2, 4)}])
    with Gate(monkeypatch, Worker, "build"):
        waiting = [session.submit(None, rows(50)) for _ in range(4)]
        assert_same(session.submit(None, rows(2)).result(PATIENCE), right())
    assert_same([future.result(PATIENCE) for future in waiting], [right(50)] * 4)


def test_arun_leaves_the_event_loop_free(open_session, monkeypatch):
    session = open_session(STATIC, contexts=2)

    async def main():
        with Gate(monkeypatch, Context, "enqueue"):
            tasks = [asyncio.create_task(session.arun(None, rows(2, seed))) for seed in range(40)]
            await asyncio.sleep(0)
            tasks.pop().cancel()
        return await asyncio.gather(*tasks)

    assert_same(asyncio.run(main()), [right(seed=seed) for seed in range(39)])


def test_run_async_reports_results_and_errors(open_session):
    session, calls = open_session(STATIC), queue.SimpleQueue()
    session.run_async(["y"], rows(2), lambda *arguments: calls.put(arguments), "mine")
    assert_same(calls.get(timeout=PATIENCE), (right(), "mine", ""))
    session.run_async(["z"], rows(2), lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=PATIENCE)
    assert (outputs, "no output 'z'" in error) == ([], True)


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_callback_may_raise(open_session, error):
    def callback(*arguments):
        raise error

    session = open_session(STATIC)
    session.run_async(None, rows(2), callback, None)
    assert_same(session.submit(None, rows(2)).result(PATIENCE), right())


def test_a_callback_may_submit_more_than_the_queue_holds_wait_for_it_and_close(open_session):
    session, results = open_session(STATIC), queue.SimpleQueue()

    def callback(*arguments):
        futures = [session.submit(None, rows(2)) for _ in range(30)]
        first = futures[0].result(PATIENCE)
        session.close()
        results.put([first, *(future.result(PATIENCE) for future in futures[1:])])

    session.run_async(None, rows(2), callback, None)
    assert_same(results.get(timeout=PATIENCE), [right()] * 30)


@pytest.mark.parametrize("name", ["y", "no such output"])
def test_a_callback_may_drop_the_last_reference(emulator, name):
    holder, gone = [trt_ep.InferenceSession(STATIC, device=emulator)], threading.Event()
    weakref.finalize(holder[0], gone.set)
    holder[0].run_async([name], rows(2), lambda *arguments: holder.clear(), None)
    assert gone.wait(PATIENCE)
    for thread in threading.enumerate():
        if thread.name == "trt_ep-run":
            thread.join(PATIENCE)
    assert emulator.allocated_bytes == 0


def test_an_error_keeps_its_traceback(open_session):
    error = open_session(STATIC).submit(["z"], rows(2)).exception(PATIENCE)
    assert traceback.extract_tb(error.__traceback__)[-1].filename.endswith("executor.py")

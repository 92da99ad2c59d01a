"""Ctrl-C before each bytecode that a call executes, one at a time."""

import dis
import sys
import threading
from concurrent.futures import Future

import pytest
from internals import manager_of, program_of, state_of
from support import ONE_ENGINE, PATIENCE, STATIC, assert_same, reference, rows

import trt_ep
from trt_ep.engines.requests import BuildRequest
from trt_ep.host import forks

FINALIZERS = ("__del__", "remove", "_remove")  # Python ignores what they raise.
NOP = dis.opmap["NOP"]  # Python leaves some outside every `try`, and never takes a signal at one.
BOOKKEEPING = ("core.py", "dispatch.py", "profile_manager.py", "build_queue.py", "threads.py")


@pytest.fixture(params=[BOOKKEEPING, pytest.param(".py", marks=pytest.mark.large)], ids=["bookkeeping", "anywhere"])
def interrupt_somewhere_new(request):
    """Gives False if the call ran to its end. The emulator's bytecodes stand for native code, and so are spared."""

    def interrupt(call, seen):
        before, here = len(seen), sys._getframe()

        def on_call(frame, event, argument):
            code, is_in_traced_code = frame.f_code, frame.f_back is here or frame.f_back.f_trace
            if not is_in_traced_code or "/emulator/" in code.co_filename or code.co_name in FINALIZERS:
                return None
            frame.f_trace = on_opcode
            frame.f_trace_opcodes, frame.f_trace_lines = code.co_filename.endswith(request.param), False
            return on_opcode

        def on_opcode(frame, event, argument):
            place = id(frame.f_code), frame.f_lasti
            if place not in seen and event == "opcode" and frame.f_code.co_code[frame.f_lasti] != NOP:
                seen[place] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
            return on_opcode

        outer, here.f_trace_opcodes = sys.gettrace(), True  # Or Python 3.12 reports none.
        sys.settrace(on_call)
        try:
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
        return len(seen) > before

    return interrupt


def on_another_thread(call, seen):
    """The interrupted thread itself could pass a re-entrant lock that it has left held."""
    future = Future()

    def work():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return future.result(PATIENCE)
    except Exception as error:
        error.add_note(f"After Ctrl-C at {list(seen.values())[-1]}")
        raise


@pytest.mark.parametrize("method", ["run", "submit"])
def test_the_session_goes_on(interrupt_somewhere_new, method):
    emulator = trt_ep.emulator.Emulator()
    session = trt_ep.InferenceSession(STATIC, device=emulator)
    feed, seen = rows(2), {}
    right = reference(STATIC).run(None, feed)
    session.run(None, feed)
    while interrupt_somewhere_new(lambda: getattr(session, method)(None, feed), seen):
        assert_same(on_another_thread(lambda: session.submit(None, feed).result(), seen), right)
    on_another_thread(session.close, seen)
    assert (len(seen) > 100, emulator.violations) == (True, [])


def test_a_run_that_waits_for_a_build_leaves_the_queue_working(interrupt_somewhere_new, monkeypatch):
    session = trt_ep.InferenceSession(ONE_ENGINE, device="emulator")
    manager, seen = manager_of(session), {}
    monkeypatch.setattr(manager, "build", lambda *arguments: None)  # It runs on another thread in any case.

    def miss():
        def action(run):
            run.feeds, run.delivered = rows(2), ()
            program_of(session)._queue(manager, BuildRequest(((2, 8),)), run)

        state_of(session).perform(action, None)

    while interrupt_somewhere_new(miss, seen):
        on_another_thread(miss, seen)
    monkeypatch.undo()
    assert_same(session.run(None, rows(2)), reference(ONE_ENGINE).run(None, rows(2)))
    assert (session.stats().engine_runs, threading.get_ident() in forks._holders()) == (1, False)
    on_another_thread(session.close, seen)


def test_closing_again_frees_everything(interrupt_somewhere_new, emulator):
    seen, is_interrupted = {}, True
    while is_interrupted:
        session = trt_ep.InferenceSession(STATIC, device=emulator)
        future = session.submit(None, rows(2))
        is_interrupted = interrupt_somewhere_new(session.close, seen)
        on_another_thread(session.close, seen)
        assert (future.result(0)[0].shape, emulator.allocated_bytes) == ((2, 8), 0), list(seen.values())[-1]

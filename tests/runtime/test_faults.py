"""Vendor calls that fail."""

import contextlib
import logging
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from internals import machine_of
from support import STATIC, TWO_ENGINES, assert_runs_right, assert_same, fail_at, in_threads, reference, rows

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.gpu import vendor_log

EXPECTED = reference(TWO_ENGINES)
OPTIONS = {"min_engine_nodes": 1, "profiles": [{"N": (1, 4, 8)}]}


def life(device, attempts=1):
    """Opens, runs on both sides of a change of shape, and closes. Returns the errors of the steps that failed."""
    errors, session = [], None
    for length in (None, 2, 7, 2):
        for attempt in range(attempts):
            try:
                if length is None:
                    session = trt_ep.InferenceSession(TWO_ENGINES, device=device, **OPTIONS)
                else:
                    assert_same(session.run(None, rows(length)), EXPECTED.run(None, rows(length)))
                break
            except trt_ep.TrtEpError as error:
                errors.append(error)
                assert attempt + 1 < attempts
    session.close()
    return errors


def test_any_one_failed_call_fails_one_step_at_most_and_leaks_nothing():
    survey = Emulator()
    life(survey)
    assert len(survey.calls) > 25
    for function, count in survey.calls.items():
        for position in sorted({0, count // 2, count - 1}):
            device = Emulator()
            fail_at(device, function, position)
            errors = life(device, attempts=2)  # Kept, since a traceback must not hold device memory either.
            assert (errors[1:], device.violations, device.allocated_bytes) == ([], [], 0), (function, position)


@pytest.mark.parametrize("function", ["execute_async_v3", "cudaMemcpyAsync", "cudaStreamSynchronize"])
def test_the_error_names_the_call(open_emulated, emulator, function):
    session = open_emulated(STATIC)
    emulator.fail_next(function)
    with pytest.raises(trt_ep.TrtEpError, match=function):
        session.run(None, rows(2))
    assert_runs_right(session, STATIC, rows(2))


@pytest.mark.parametrize("function", ["cudaStreamSynchronize", "execute_async_v3", "create_execution_context"])
def test_a_sticky_error_says_to_restart(function):
    device = Emulator()
    with trt_ep.InferenceSession(STATIC, device=device) as session:
        device.fail_next(function, 700)
        for _ in range(2):
            with pytest.raises(trt_ep.DeviceLost, match="restart the process"):
                session.run(None, rows(2))


class Life(RuleBasedStateMachine):
    FAULTS = (
        *("cudaMalloc", "cudaHostAlloc", "cudaMemcpyAsync", "cudaStreamSynchronize", "cudaStreamCreateWithFlags"),
        *("cudaSetDevice", "create_execution_context", "set_input_shape", "set_tensor_address", "execute_async_v3"),
    )

    @initialize(contexts=st.sampled_from(["shared", "per_thread", 2]), policy=st.sampled_from(["build", "background"]))
    def start(self, contexts, policy):
        self.device, self.options = Emulator(), {"contexts": contexts, "on_new_shape": policy}
        self.session, self.excusable, self.counting = None, 0, threading.Lock()
        self.reopen()

    @contextlib.contextmanager
    def may_fail_once_for_each_fault(self):
        try:
            yield
        except trt_ep.TrtEpError:
            with self.counting:
                self.excusable -= 1
                assert self.excusable >= 0

    def check(self, length, run):
        with self.may_fail_once_for_each_fault():
            assert_same(run(None, rows(length)), EXPECTED.run(None, rows(length)))

    @rule(length=st.sampled_from([1, 3, 8, 20, 100, 500]))
    def run(self, length):
        self.check(length, self.session.run)

    @rule(length=st.sampled_from([2, 50]))
    def submit(self, length):
        self.check(length, lambda *arguments: self.session.submit(*arguments).result())

    @rule(lengths=st.lists(st.integers(1, 600), min_size=2, max_size=5))
    def run_on_threads_that_end(self, lengths):
        in_threads(len(lengths), lambda index: self.check(lengths[index], self.session.run))

    @rule(function=st.sampled_from(FAULTS))
    def inject(self, function):
        if not any(machine_of(self.device)._failures.values()):
            self.excusable += 5  # A fault in a shared build reaches every thread that waits for it.
            self.device.fail_next(function)

    @rule()
    def reopen(self):
        self.teardown()
        while self.session is None:
            with self.may_fail_once_for_each_fault():
                self.session = trt_ep.InferenceSession(TWO_ENGINES, device=self.device, **OPTIONS, **self.options)

    def teardown(self):
        if getattr(self, "session", None):
            self.session.close()
            assert (self.device.violations, self.device.allocated_bytes, self.session.stats().contexts) == ([], 0, 0)
            self.session = None


def test_runs_rebuilds_faults_thread_exits_and_closes_in_any_order():
    run_state_machine_as_test(Life, settings=settings(max_examples=20, stateful_step_count=25))


def test_an_error_quotes_only_its_own_threads_message(open_emulated, emulator):
    session = open_emulated(STATIC)
    session.run(None, rows(2))
    vendor_log.record(logging.ERROR, "ours")
    in_threads(1, lambda _: (vendor_log.report(), vendor_log.record(logging.ERROR, "another thread's")))
    emulator.fail_next("execute_async_v3")
    with pytest.raises(trt_ep.TrtEpError, match=r"failed: ours$"):
        session.run(None, rows(2))

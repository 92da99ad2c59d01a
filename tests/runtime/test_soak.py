"""Lowered, decoding, verified, compiled and large workloads, under failed vendor calls and under threads."""

import contextlib
import random

import pytest
from decoders import ATTENTION, Decoding, decoder
from support import TWO_ENGINES, assert_same, fail_at, floats, in_threads, make_model, reference, rows
from tampering import tampered, wrong

import trt_ep
from trt_ep.emulator import Emulator

FUSED = make_model(
    """(float[N,8] x) => (float[1,N,8] y) { b = Unsqueeze(x, zero) g = com.microsoft.BiasGelu(b, bias)
    y = com.microsoft.SkipLayerNormalization(g, b, scale) }""",
    domains=', "com.microsoft": 1',
    zero=[0],
    bias=floats(8),
    scale=floats(8, seed=1),
)
CHAIN = make_model("(float[N,8] x) => (float[N,8] y) { a = Sin(x) b = Atan(a) y = Neg(b) }")
DECODER = decoder(ATTENTION, 2)


class Plain:
    """A workload: a device, a session on it, and for each caller a function that takes one checked step."""

    def __init__(self, model, lengths=(2, 7, 3), file=None, device=Emulator, **keywords):
        self.model, self.lengths, self.file, self.device, self.keywords = model, lengths, file, device, keywords
        self.expected = reference(model)

    def open(self, device, **keywords):
        return trt_ep.InferenceSession(
            self.file or self.model, device=device, min_engine_nodes=1, **self.keywords, **keywords
        )

    def caller(self, session, device):
        def step(turn):
            feed = rows(self.lengths[turn % 3], seed=turn)
            assert_same(session.run(None, feed), self.expected.run(None, feed))

        return step


class InPlace(Plain):
    def caller(self, session, device):
        decoding = Decoding(session, self.model, device)
        return lambda turn: decoding.step(1 + turn % 2)


def compiled():
    compiler = trt_ep.ModelCompiler(None, TWO_ENGINES, device="emulator", min_engine_nodes=1)
    return Plain(TWO_ENGINES, file=compiler.compile_to_bytes(), device=lambda: Emulator(source=TWO_ENGINES))


WORKLOADS = {
    "lowered": lambda: Plain(FUSED, strict=True),
    "in place": lambda: InPlace(DECODER, cuda_graph=True),
    "verified": lambda: Plain(CHAIN, device=lambda: tampered(wrong("Atan")), verify=True),
    "compiled": compiled,
    "large": lambda: Plain(CHAIN, lengths=(1 << 15, 2, 1 << 15)),
}


@pytest.fixture(params=WORKLOADS)
def workload(request):
    return WORKLOADS[request.param]()


def life(workload, device):
    """Takes each step again if it fails, and returns the errors."""
    errors = []

    def twice(action, *arguments):
        try:
            return action(*arguments)
        except trt_ep.TrtEpError as error:
            errors.append(error.with_traceback(None))  # Its causes stay, and must hold no device memory.
            return action(*arguments)

    with twice(workload.open, device) as session:
        step = twice(workload.caller, session, device)
        for turn in range(3):
            twice(step, turn)
    return errors


@pytest.mark.large
@pytest.mark.mismatch
def test_any_one_failed_call_fails_one_step_at_most_and_leaks_nothing(workload):
    life(workload, workload.device())
    life(workload, survey := workload.device())
    for function, count in survey.calls.items():
        fail_at(device := workload.device(), function, position := random.Random(function).randrange(count))
        errors = life(workload, device)
        assert (errors[1:], device.violations, device.allocated_bytes) == ([], [], 0), (function, position)


@pytest.mark.parametrize("contexts", ["shared", "per_thread"])
@pytest.mark.mismatch
def test_threads_from_a_cold_start_get_right_answers_or_an_injected_error(workload, contexts):
    device, faults = workload.device(), ["execute_async_v3", "cudaMemcpyAsync", "set_tensor_address", "cudaMalloc"]

    def work(thread):
        step, done = steps[thread], 0
        for turn in range(10):
            if thread == 0 and turn % 3 == 0:
                device.fail_next(faults.pop())
            with contextlib.suppress(trt_ep.TrtEpError):
                step(turn + thread)
                done += 1
        return done

    with workload.open(device, contexts=contexts) as session:
        steps = [workload.caller(session, device) for _ in range(4)]
        assert sum(in_threads(4, work)) >= 40 - 4 * 4  # A fault in a shared build reaches every thread.
        assert session.stats().engine_runs
        steps.clear()
    assert (device.violations, device.allocated_bytes) == ([], 0)

"""Compares one run of an engine with the same nodes on ONNX Runtime."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait

import onnxruntime

from trt_ep.compiler.source import PartitionSource
from trt_ep.errors import NoKernel, TrtEpError
from trt_ep.host import forks
from trt_ep.host.memory import free_bytes
from trt_ep.spec.digest import digest
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.records import VerificationResult, VerificationStatus
from trt_ep.spec.units import format_size
from trt_ep.verify.measure import compare

PATIENCE_SECONDS = 60
"""How long a run waits for the reference, by default, once its engine has answered."""

_POLL_SECONDS = 0.05
_LEAST_FREE_BYTES = 128 << 20  # The estimate can be too low, so the reference is stopped before memory runs out.
_BUILDER_WEIGHT_COPIES = 4
_BOUNDARY_COPIES = 4  # Inputs and outputs are held for both the engine and the reference.


class Comparison:
    """A comparison on fixed inputs. It has a thread of its own, so the reference can run while the builder works."""

    def __init__(self, source: PartitionSource, inputs: Mapping[str, Array], options: Options) -> None:
        """Starts the reference. Call `finish` or `cancel` afterwards, or the thread waits for ever."""
        self.fingerprint = fingerprint(inputs)
        self._seconds_left: float = PATIENCE_SECONDS
        self._awaits_outputs = threading.Event()
        self._run_options = onnxruntime.RunOptions()
        self._is_bounded = options.verify_is_default
        self._has_overflowed = False
        self._outputs: Future[Sequence[Array]] = Future()
        self._result: Future[VerificationResult] = Future()
        self._thread = threading.Thread(
            target=self._work, args=(source, inputs, options), name="trt_ep-verify", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._result.set_result(_without_verdict("unjudged", f"it needs a thread: {error}"))

    @property
    def is_running(self) -> bool:
        """Whether its thread is alive. After `cancel`, ONNX Runtime still finishes loading, or its present node."""
        return self._thread.is_alive()

    def wait_for_reference(self, check_open: Callable[[], None]) -> None:
        """Waits until only the engine's outputs are missing. The time counts towards the default's bound."""
        deadline = time.monotonic() + self._seconds_left
        while self.is_running and not self._awaits_outputs.wait(_POLL_SECONDS):
            check_open()
            if self._is_bounded and (time.monotonic() > deadline or free_bytes() < _LEAST_FREE_BYTES):
                break
        self._seconds_left = deadline - time.monotonic()

    def finish(
        self, outputs: Sequence[Array], has_overflowed: bool, check_terminate: Callable[[], None]
    ) -> VerificationResult:
        """Waits for the result on the engine's outputs. If it reported an overflow, time is no limit."""
        deadline = time.monotonic() + self._seconds_left
        self._has_overflowed = has_overflowed
        try:
            self._outputs.set_result(outputs)
            while not wait([self._result], _POLL_SECONDS).done:
                check_terminate()
                if self._is_bounded and not has_overflowed and time.monotonic() > deadline:
                    return _without_verdict("skipped", f"ONNX Runtime took over {PATIENCE_SECONDS} seconds")
                if self._is_bounded and free_bytes() < _LEAST_FREE_BYTES:
                    return _without_verdict("skipped", "ONNX Runtime was about to use up the free memory")
            result = self._result.result()
        finally:
            self.cancel()
        if result.status not in ("unjudged", "skipped"):
            return dataclasses.replace(result, feeds=(self.fingerprint,))
        return result

    def cancel(self) -> None:
        """Stops the reference soon, and never waits."""
        self._run_options.terminate = True
        self._outputs.cancel()
        cancelled: Future[Sequence[Array]] = Future()
        cancelled.cancel()
        self._outputs = cancelled  # The earlier one may hold the outputs, which belong to the caller.

    def join(self) -> None:
        """Cancels it, and waits until its thread has left ONNX Runtime."""
        self.cancel()
        if self.is_running:
            self._thread.join()

    def _work(self, source: PartitionSource, inputs: Mapping[str, Array], options: Options) -> None:
        try:
            result = self._compare(source, inputs, options)
        except NoKernel as error:
            result = _without_verdict("uncheckable", f"ONNX Runtime cannot run its nodes: {error}")
        except BaseException as error:
            # A check that nobody asked for must not fail a run which the engine has answered.
            is_tolerated = self._is_bounded and isinstance(error, TrtEpError | OSError | MemoryError)
            # Nobody reads the error of a cancelled comparison, and its traceback would keep the model alive.
            if not (is_tolerated or self._run_options.terminate):
                self._result.set_exception(error)
                return
            result = _without_verdict("unjudged", f"ONNX Runtime failed: {error}")
        self._result.set_result(result)

    def _compare(self, source: PartitionSource, inputs: Mapping[str, Array], options: Options) -> VerificationResult:
        with forks.blocked():  # These modules need onnx, which a warm start never imports.
            from trt_ep.verify.footprint import footprint
            from trt_ep.verify.reference import Reference

            model = source.original_model()
            needed = footprint(model, inputs) if self._is_bounded else None
        if needed and free_bytes() < needed.total + _BUILDER_WEIGHT_COPIES * needed.weights:
            self._engine_outputs()  # There may be room once the builder has finished.
            if free_bytes() < needed.total:
                reason = f"ONNX Runtime would need about {format_size(needed.total)} of memory, which is not free"
                return _without_verdict("skipped", reason)
        reference = Reference(model, options.session_options, self._run_options)
        if reference.flaw:
            return _without_verdict("uncheckable", reference.flaw)
        expected = reference.run(inputs)
        result = compare(reference, inputs, self._engine_outputs(), expected, source.partition.network, options)
        if result.status == "unverified" and self._has_overflowed:
            with forks.blocked():
                typed = source.original_model(analysed=True)
            if Reference(typed, options.session_options, self._run_options).overflows_in_fp16(inputs):
                return dataclasses.replace(result, status="wrong", detail="it overflows in fp16")
        return result

    def _engine_outputs(self) -> Sequence[Array]:
        self._awaits_outputs.set()
        return self._outputs.result()


def too_large_to_copy(input_bytes: int, options: Options) -> VerificationResult | None:
    """Returns the result for inputs whose copies on the host would alone pass the default's bound, or else None."""
    if options.verify_is_default and free_bytes() < _BOUNDARY_COPIES * input_bytes:
        return _without_verdict("skipped", f"its {format_size(input_bytes)} of inputs do not fit in free memory")
    return None


def fingerprint(inputs: Mapping[str, Array]) -> str:
    """Returns a short digest of the inputs, by which a later run knows that they have been checked."""
    shapes = repr([each.shape for each in inputs.values()]).encode()
    return digest(shapes, *(each.tobytes() for each in inputs.values()))[:16]


def _without_verdict(status: VerificationStatus, reason: str) -> VerificationResult:
    return VerificationResult(status, 0.0, 0.0, reason)

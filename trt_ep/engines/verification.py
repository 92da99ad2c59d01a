"""What `verify` has found of one partition's engines, and whether a run must be checked."""

from __future__ import annotations

import dataclasses
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from trt_ep.compiler.source import PartitionSource
from trt_ep.engines.overflow import MASKED, Overflow
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.run import Run
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.records import VerificationResult
from trt_ep.store.artifacts import Artifacts
from trt_ep.store.cache.key import Key
from trt_ep.verify.comparison import Comparison, fingerprint

log = logging.getLogger("trt_ep")

_POLL_SECONDS = 0.05  # How soon a waiting run notices `RunOptions.terminate`.
_MAX_REMEMBERED_FEEDS = 64
_MAX_FAILED_CHECKS = 3
_MAX_HARMLESS_OVERFLOWS = 3  # One right answer could be luck. After this many, the model gives such values itself.


@dataclass
class _Subject:
    """What is known of one loaded engine."""

    key: Key
    result: VerificationResult | None
    overflows: Counter[Overflow]  # These count what its flag held in the checks that found no fault.
    checks: int = 0  # Only this session's are counted.

    @property
    def is_settled(self) -> bool:
        return self.result is not None and self.result.status != "unjudged"


class Mismatch(NamedTuple):
    """A wrong answer, and host copies of the engine's inputs that gave it."""

    result: VerificationResult
    inputs: Mapping[str, Array]


class _Early(NamedTuple):
    """A comparison that was started during a build, on the inputs of the run that asked for the build."""

    comparison: Comparison
    inputs: Mapping[str, Array]


class Verification:
    """Any thread may ask whether a check is due. Checks take turns, since each holds the weights on the host."""

    def __init__(self, source: PartitionSource, artifacts: Artifacts, options: Options) -> None:
        self.settled: Engine | None = None
        """The last engine that was found to need no check, so that a steady run need not ask."""
        self.mismatch: Mismatch | None = None
        """What was wrong with an engine. From then on no engine of this partition is trusted."""
        self._source = source
        self._artifacts = artifacts
        self._options = options
        self._subjects: weakref.WeakKeyDictionary[Engine, _Subject] = weakref.WeakKeyDictionary()
        self._turn = threading.Lock()
        self._early: list[_Early] = []  # It holds at most one, which belongs to the thread that pops it.
        self._started: list[Comparison] = []
        self._has_warned = False

    def result_of(self, engine: Engine) -> VerificationResult | None:
        """Returns what has been found of an engine."""
        return self.mismatch.result if self.mismatch else self._subjects[engine].result

    def follow(self, engine: Engine, key: Key, is_from_cache: bool) -> None:
        """Takes on a newly loaded engine. A new build may have other kernels than an earlier one with its key."""
        result = self._artifacts.load_verification(key) if is_from_cache else None
        if result and result.status == "skipped" and not self._options.verify_is_default:
            result = None
        self._subjects[engine] = _Subject(key, result, Counter(result.overflows if result else ()))

    def is_due(self, engine: Engine, run: Run, has_results: bool) -> bool:
        """Whether this run of the engine must be checked. `has_results` says that it gave a tensor with elements."""
        subject = self._subjects[engine]
        is_default = self._options.verify_is_default
        if self.mismatch:
            return True
        if subject.is_settled:
            self.settled = engine
            return run.warming is not None and not is_default
        # Where outputs have been empty, the default does not pay for the reference again until they are not.
        return has_results or not subject.checks or not is_default

    def is_harmless(self, engine: Engine, overflow: Overflow, has_been_finite: bool) -> bool:
        """Whether the flag's value is the model's own: it has come several times, and no fault was found.

        A NaN that comes only in some runs cannot be told from an overflow, so it is never harmless.
        """
        is_frequent = self._subjects[engine].overflows[overflow] >= _MAX_HARMLESS_OVERFLOWS
        return is_frequent and (overflow == MASKED or not has_been_finite)

    def has_passed_with(self, engine: Engine, overflow: Overflow) -> bool:
        """Whether some check has found no fault while the flag held this value."""
        return overflow in self._subjects[engine].overflows

    def start_early(self, inputs: Mapping[str, Array]) -> None:
        """Starts the reference on the inputs of the run that has asked for a build."""
        self.cancel_early()
        self._early.append(_Early(self._start(inputs), inputs))

    def wait_for_early(self, check_open: Callable[[], None]) -> None:
        """Waits for the reference that `start_early` began."""
        for early in list(self._early):
            early.comparison.wait_for_reference(check_open)

    def early_inputs(self) -> Mapping[str, Array] | None:
        """Returns the inputs of the reference that `start_early` began, if no check has used it."""
        return next((early.inputs for early in list(self._early)), None)

    def cancel_early(self) -> None:
        """Stops and frees the reference that `start_early` began, if no check has used it."""
        if early := self._take_early():
            early.cancel()

    @contextmanager
    def turn(self, run: Run) -> Iterator[None]:
        """Waits until no other run is being checked."""
        while not self._turn.acquire(timeout=_POLL_SECONDS):
            run.check_terminate()
        try:
            yield
        finally:
            self._turn.release()

    def check(
        self, engine: Engine, inputs: Mapping[str, Array], outputs: Sequence[Array], overflow: Overflow | None, run: Run
    ) -> VerificationResult:
        """Compares the outputs with ONNX Runtime's, and records the result, for later sessions too. Needs the turn."""
        subject = self._subjects[engine]
        earlier = subject.result
        if earlier and fingerprint(inputs) in earlier.feeds:
            result = dataclasses.replace(earlier, feeds=())
        else:
            result = self._comparison_for(inputs).finish(outputs, overflow is not None, run.check_terminate)

        if result.status == "wrong":
            self.mismatch = Mismatch(result, inputs)
            # A later session must not trust a pass on an earlier input.
            if earlier:
                doubt = VerificationResult("unjudged", 0.0, 0.0, "it has been wrong on an earlier input")
                self._artifacts.save_verification(subject.key, doubt)
        else:
            self.record(engine, result, overflow)
        return result

    def record(self, engine: Engine, new: VerificationResult, overflow: Overflow | None) -> None:
        """Adds a result that is no mismatch to what is known of the engine. Needs the turn."""
        subject = self._subjects[engine]
        earlier = subject.result
        subject.checks += 1
        if overflow:
            subject.overflows[overflow] += 1
            if overflow != MASKED and subject.overflows[overflow] == _MAX_HARMLESS_OVERFLOWS + 1:
                log.warning(
                    "An engine of %s in fp16 gives %s in some runs, and ONNX Runtime answers each of those again "
                    "to rule out an overflow. That is slow: verify=False turns it off.",
                    self._source.partition.extent,
                    overflow,
                )
        is_hopeless = new.status == "unjudged" and subject.checks >= _MAX_FAILED_CHECKS
        if is_hopeless and self._options.verify_is_default:
            new = dataclasses.replace(new, status="skipped")
        if new.status in ("unverified", "skipped") and not self._has_warned:
            self._has_warned = True
            seen = f", though it gave {overflow} in fp16" if overflow else ""
            log.warning("An engine of %s is not verified%s: %s", self._source.partition.extent, seen, new.detail)

        subject.result = _combined(earlier, new, is_masked=overflow == MASKED and new.status != "skipped")
        if subject.is_settled:
            self.settled = engine
            if not is_hopeless:  # The next session may get better inputs.
                self._artifacts.save_verification(subject.key, subject.result)

    def close(self) -> None:
        """Waits for the references that are still running. No run may be under way."""
        self._early.clear()
        while self._started:
            self._started.pop().join()

    def _comparison_for(self, inputs: Mapping[str, Array]) -> Comparison:
        early = self._take_early()
        if early and early.fingerprint == fingerprint(inputs):
            return early
        if early:  # Another run that waited for the same build has come first.
            early.cancel()
        return self._start(inputs)

    def _take_early(self) -> Comparison | None:
        try:
            return self._early.pop().comparison
        except IndexError:
            return None

    def _start(self, inputs: Mapping[str, Array]) -> Comparison:
        comparison = Comparison(self._source, inputs, self._options)
        self._started.append(comparison)
        for each in list(self._started):
            if not each.is_running:
                with suppress(ValueError):  # Another thread has removed it.
                    self._started.remove(each)
        return comparison


def _combined(earlier: VerificationResult | None, new: VerificationResult, is_masked: bool) -> VerificationResult:
    """Returns the worse of two results. An engine has passed only if every input that could be judged has passed."""
    results = [earlier, new] if earlier else [new]
    judged = [each for each in results if each.status != "unjudged"] or [new]
    worst = max(judged, key=lambda each: (each.status != "passed", each.error))
    feeds = tuple(feed for each in results for feed in each.feeds)
    overflows = (*(earlier.overflows if earlier else ()), *([MASKED] if is_masked else ()))
    return dataclasses.replace(worst, feeds=feeds[-_MAX_REMEMBERED_FEEDS:], overflows=overflows)

"""Checks single runs of an engine: by the overflow flag, and against the reference. The manager acts on the results."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from trt_ep.engines.overflow import MASKED, Overflow, OverflowWatch, hold_nan_or_infinity
from trt_ep.engines.verification import Verification
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.engine_runner import EngineRunner, Unserved
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import DEVICE, HOST, Run, Task, Values
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import OVERFLOW_FLAG, Partition
from trt_ep.spec.records import VerificationResult
from trt_ep.verify.comparison import too_large_to_copy

log = logging.getLogger("trt_ep")


class Doubt(NamedTuple):
    """A run that could not be checked, and whose outputs must not be used."""

    reason: str


class RunChecker:
    """Takes a run's tensors to `Verification`, and decides which overflows call for that."""

    def __init__(
        self,
        partition: Partition,
        runner: EngineRunner,
        verification: Verification | None,
        gpu: SessionResources,
        options: Options,
    ) -> None:
        """`verification` is None for a compiled file, and with `verify=False`."""
        self.watch = OverflowWatch(gpu, options) if partition.network.has_overflow_flag else None
        self.own_runs = 0  # These runs of the engine served only a check, and no caller.
        self._partition = partition
        self._inputs, self._outputs = partition.boundary
        self._runner = runner
        self._verification = verification
        self._gpu = gpu
        self._options = options
        self._has_warned_of_overflow = False

    def inputs_to_check(self, values: Values) -> dict[str, Array] | None:
        """Returns the copies on which the reference can start during a build."""
        return self._host_copies(values) if self._verification and not self._result_if_too_large(values) else None

    def check_on_early_inputs(self, verification: Verification, values: Values, run: Run) -> None:
        """Checks a new engine on the inputs that it was built for, if this run has other shapes.

        Their reference is ready, and they try the new profile, which this run may not use.
        """
        inputs = verification.early_inputs()
        if inputs is None or self._partition.network.aliases:
            return
        if any(each.shape != values[name].shape for name, each in inputs.items()):
            own_run = Run()
            own_run.options = run.options
            own_run.shape_entries = []
            outcome = self.check(verification, dict(inputs), Task((HOST,) * len(self._outputs)), own_run)
            if not isinstance(outcome, Unserved):  # Otherwise their engine is still being built.
                self.own_runs += 1
                verification.cancel_early()

    def check(self, verification: Verification, values: Values, task: Task, run: Run) -> Unserved | Doubt | None:
        """Runs the engine on the caller's own buffers, as later runs will, and compares host copies of them."""
        result = self._result_if_too_large(values)
        inputs = {} if result else self._host_copies(values)
        places = (*(place or DEVICE for place in task.places), *([HOST] if self.watch else []))
        usual = self.watch.with_flag(task) if self.watch else task  # With this one, the next run need not bind again.
        outcome = self._runner.run(values, usual if usual.places == places else Task(places, task.aliased), run)
        if isinstance(outcome, Unserved):
            return outcome
        overflow = self.watch.read(values.pop(OVERFLOW_FLAG.name)) if self.watch else None
        if overflow and self._has_spoiled_input(values):
            overflow = None

        updated = {self._outputs[output]: self._inputs[source] for output, source in self._partition.network.aliases}
        updated = {output: source for output, source in updated.items() if source in task.aliased}
        if result:
            verification.record(outcome, result, overflow)
        else:
            outputs = [self._gpu.to_host(values[updated.get(name, name)]) for name in self._outputs]
            result = verification.check(outcome, inputs, outputs, overflow, run)

        # With no room for the check, an engine that has suddenly given NaN or infinity is taken to have overflowed.
        is_sudden = self.watch and self.watch.has_been_finite and overflow not in (None, MASKED)
        is_doubted = is_sudden and result.status == "skipped"
        if inputs and (verification.mismatch or is_doubted):  # The run is answered again, from the caches as they were.
            for name in updated.values():
                self._gpu.assign(values[name], inputs[name])
        return Doubt(f"it gave {overflow} in fp16, and {result.detail}") if is_doubted else None

    def has_overflowed(self, watch: OverflowWatch, engine: Engine, values: Values) -> bool:
        """Whether the run's flag reports an overflow that should be looked into."""
        overflow = watch.read(values.pop(OVERFLOW_FLAG.name))
        if overflow is None:
            return False
        if self._can_ignore(watch, engine, overflow):
            watch.set_waiting(self._has_warned_of_overflow)
            return False
        if self._has_spoiled_input(values):
            return False
        if not self._verification:
            self._warn_of_overflow(f"gave {overflow}. Build the file again with --verify, and this input")
        return True

    def act_on_earlier_overflow(self, watch: OverflowWatch, engine: Engine) -> None:
        """The inputs of a run that did not wait may be gone, so the repair waits for the next run that overflows."""
        for overflow in watch.read_earlier():
            if self._can_ignore(watch, engine, overflow):
                continue
            watch.set_waiting(True)
            if not (self._verification and self._verification.has_passed_with(engine, overflow)):
                self._warn_of_overflow(
                    f"gave {overflow} in an earlier run on user_compute_stream, whose outputs may be wrong. "
                    "From now on each run waits for the GPU, to see whether it has overflowed"
                )

    def _host_copies(self, values: Values) -> dict[str, Array]:
        return {name: np.array(self._gpu.to_host(values[name])) for name in self._inputs}

    def _result_if_too_large(self, values: Values) -> VerificationResult | None:
        return too_large_to_copy(sum(values[name].nbytes for name in self._inputs), self._options)

    def _has_spoiled_input(self, values: Values) -> bool:
        caches = {
            self._inputs[source] for _, source in self._partition.network.aliases
        }  # The run has written to these.
        return hold_nan_or_infinity(self._gpu.to_host(values[name]) for name in self._inputs if name not in caches)

    def _can_ignore(self, watch: OverflowWatch, engine: Engine, overflow: Overflow) -> bool:
        if self._verification:
            return self._verification.is_harmless(engine, overflow, watch.has_been_finite)
        return self._has_warned_of_overflow  # A compiled file can only warn, which it does once.

    def _warn_of_overflow(self, what: str) -> None:
        if not self._has_warned_of_overflow:
            self._has_warned_of_overflow = True
            log.warning("An engine of %s in fp16 %s.", self._partition.extent, what)

"""`verify`: holds an engine's first run on real inputs to ONNX Runtime, and has the engine mended if it is off."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_ep.engines import failures
from trt_ep.engines.build_queue import Build
from trt_ep.errors import NoKernel, WrongAnswer
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import forks
from trt_ep.host.locks import new_lock
from trt_ep.runtime.executor import Repartitioned
from trt_ep.runtime.run import HOST, Run, Task
from trt_ep.spec.digest import digest
from trt_ep.spec.dtypes import Array
from trt_ep.spec.records import VerificationResult
from trt_ep.verify.compare import judge

if TYPE_CHECKING:
    from trt_ep.engines.owner import EngineOwner
    from trt_ep.engines.program import Program
    from trt_ep.verify.reference import Reference

_MAX_REMEMBERED_FEEDS = 64


class Verifier:
    """One for each engine. Once that has been judged, a run costs one comparison, and in fp16 a look for NaN."""

    def __init__(self, program: Program, owner: EngineOwner, gpu: DeviceResources) -> None:
        self._program = program
        self._owner = owner
        self._step = owner.step
        self._gpu = gpu
        self._options = program.options
        self._task = Task((HOST,) * len(owner.step.outputs))
        self._lock = new_lock()
        self._fault: VerificationResult | None = None
        self._mend_error: BaseException | None = None
        has_half = any("float16" in spec.type for spec in (*owner.partition.inputs, *owner.partition.outputs))
        self._watched = set(owner.step.outputs if has_half or self._options.engine.precision else ())
        self._may_be_infinite: set[str] = set()

    @property
    def finding(self) -> VerificationResult | None:
        """What is known of the present engine, or else of the last."""
        engine = self._step.manager.engine or self._owner.supplier.last_engine
        return self._fault or (engine.finding if engine else None)

    def is_due(self, run: Run) -> bool:
        """Whether this run must go through `check`."""
        finding = self.finding
        return finding is None or finding.status in ("unjudged", "off") or run.warming is not None

    def is_suspect(self, values: dict[str, Any]) -> bool:
        """Whether a run that is done has NaN or infinity in a host output, and none in its inputs."""
        for name in self._watched:
            output = values.get(name)
            if type(output) is np.ndarray and "float" in output.dtype.name and not np.isfinite(output).all():
                inputs = (self._gpu.to_host(values[each]) for each in self._step.inputs)
                if name not in self._may_be_infinite or np.isnan(output).any():
                    return all(np.isfinite(each).all() for each in inputs)
        return False

    def check(self, values: dict[str, Any], run: Run) -> None:
        """Puts right outputs in `values`, all on the host. Or it raises."""
        feeds = {name: np.array(self._gpu.to_host(values[name])) for name in self._step.inputs}
        if self._fault:
            return self._after_fault(self._fault, feeds, values, run)
        answers, own = dict(feeds), copy.copy(run)
        own.in_place, own.destinations = None, {}
        engine = self._step.run(answers, self._task, own, unchecked=True)
        values.update({name: answers[name] for name in self._step.outputs})
        supplier, results = self._owner.supplier, [answers[name] for name in self._step.outputs]
        name = digest(
            repr([each.shape for each in feeds.values()]).encode(), *(each.tobytes() for each in feeds.values())
        )[:16]
        if engine is None or (engine.finding and name in engine.finding.feeds):  # The first: the fallback has answered.
            return None
        try:
            with forks.blocked():
                reference = self._reference()
        except NoKernel as error:
            finding = VerificationResult("unverified", 0.0, 0.0, f"ONNX Runtime cannot run its nodes: {error}")
        else:
            expected = reference.run(feeds)
            finding = judge(reference, feeds, results, expected, self._options)
            self._note_what_is_not_finite(expected)
        with self._lock:
            if finding.status == "off":  # A later session must not trust a pass on an earlier input.
                self._fault = finding
                supplier.record(engine, VerificationResult("unjudged", 0.0, 0.0, "it has been off on an earlier input"))
            elif not self._fault:
                supplier.record(engine, _combined(engine.finding, dataclasses.replace(finding, feeds=(name,))))
        return self._after_fault(finding, feeds, values, run) if finding.status == "off" else None

    def _reference(self) -> Reference:
        """Made anew for each check, since it holds the weights again."""
        from trt_ep.verify.reference import Reference

        twin = self._program.source.twin(self._owner.supplier.partitioning, self._owner.partition)
        return Reference(twin, self._options.session_options)

    def _note_what_is_not_finite(self, expected: list[Array]) -> None:
        for name, output in zip(self._step.outputs, expected, strict=True):
            if "float" in output.dtype.name and np.isnan(output).any():
                self._watched = self._watched - {name}
            elif "float" in output.dtype.name and np.isinf(output).any():
                self._may_be_infinite.add(name)

    def _after_fault(
        self, fault: VerificationResult, feeds: dict[str, Array], values: dict[str, Any], run: Run
    ) -> None:
        if self._owner not in self._program.owners:
            raise Repartitioned
        policy = "build" if run.warming is not None else self._options.on_new_shape
        refuses = self._options.strict or not self._options.build
        if self._mend_error is None and (refuses or policy != "fallback"):
            waits = refuses or policy == "build"
            own = None  # A build that is already pending may be for another run's shapes.
            if not (build := self._program.builds.pending(self._owner)):
                build = self._program.builds.request(self._owner, own := self._mending(fault, feeds, run, waits))
            if waits:
                build.wait(run)
                if build is own and build.error and not self._mend_error:  # It never began.
                    raise copy.copy(build.error) from build.error
                raise Repartitioned
        if self._mend_error and (refuses or isinstance(self._mend_error, WrongAnswer)):
            raise copy.copy(self._mend_error) from self._mend_error
        self._owner.stand_in(f"verify found it off: {fault.detail}", warn=policy == "fallback").run(
            values, self._task, run
        )

    def _mending(self, fault: VerificationResult, inputs: dict[str, Array], run: Run, waits: bool) -> Build:
        feeds = {name: copy.deepcopy(self._gpu.to_host(value)) for name, value in run.feeds.items()}

        def work() -> None:
            from trt_ep.verify.repair import mend

            self._step.manager.drain()  # No run uses this engine again, and the trials may need its room.
            for failed in itertools.count(1):
                try:
                    if self._owner in self._program.owners:
                        mend(self._program, self._gpu, self._owner.partition, fault, inputs, feeds)
                    return
                except Exception as error:
                    if failures.after_mend(error, failed) is failures.Action.FAIL:
                        self._mend_error = error
                        raise

        return Build(run if waits and self._options.strict else None, work)


def _combined(earlier: VerificationResult | None, new: VerificationResult) -> VerificationResult:
    """An engine has passed only if every input that could be judged passed."""
    judged = [each for each in (earlier, new) if each and each.status != "unjudged"] or [new]
    worst = max(judged, key=lambda each: (each.status != "passed", each.error))
    return dataclasses.replace(worst, feeds=(*(earlier.feeds if earlier else ()), *new.feeds)[-_MAX_REMEMBERED_FEEDS:])

"""A partitioned model, whose plan is kept supplied with engines as new shapes arrive."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from trt_ep.compiler.artifacts import BuiltEngine
from trt_ep.compiler.compiler import Compiler, Progress, StaleLayout, wanted_profiles
from trt_ep.compiler.ranges import GivenProfile, given_profiles
from trt_ep.compiler.source import GraphSource
from trt_ep.engines.demands import check_demands
from trt_ep.engines.misses import Misses, Unbuildable
from trt_ep.engines.samples import make_up_feeds
from trt_ep.errors import (
    BuildError,
    CacheMiss,
    DeviceError,
    SessionClosed,
    TrtEpError,
)
from trt_ep.gpu.device import EngineOrigin
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.engine import Engine, PlanRefused
from trt_ep.runtime.engine_step import EngineStep
from trt_ep.runtime.executor import Plan, Step
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.run import Run
from trt_ep.runtime.trace import Laps, Trace
from trt_ep.spec import profiles as profiles_of
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Layout, StepSpec
from trt_ep.spec.profiles import Shapes

log = logging.getLogger("trt_ep")


class Replanned(Exception):
    """The run's plan was replaced while it waited. It starts again on the new one."""


@dataclass
class EngineState:
    learned: bool = False
    precision_note: str | None = None


class TensorRtProgram:
    """Builds, loads and changes of plan happen in `open`, and from then on only on the build queue's thread."""

    plan: Plan

    def __init__(
        self, source: GraphSource, options: Options, gpu: Gpu, trace: Trace | None, on_progress: Progress | None
    ) -> None:
        self._source = source
        self._options = options
        self._gpu = gpu
        self._trace = trace
        self._compiler = Compiler(source, options, gpu.cuda.device, on_progress)
        self._given: list[GivenProfile] = []
        self._misses = Misses(options, gpu, self._supply)
        self._steps: dict[object, Step] = {}  # Of the present plan, by what they compute.
        self.all_steps: list[Step] = []
        self.states: dict[EngineStep, EngineState] = {}
        self.cache_hits = 0

    @property
    def builds(self) -> int:
        return self._compiler.builds

    def open(self) -> None:
        """Loads what the cache has, and builds every engine whose ranges are known without a run."""
        self._gpu.cuda.device.load_plugins(self._options.engine.plugins)
        self._install(self._compiler.layout())
        tried: set[EngineStep] = set()
        while step := next((step for step in self.plan.engines if step not in tried), None):
            tried.add(step)
            whole, partial = wanted_profiles(step.spec, self._given)
            if not step.manager.engine and ((whole and not partial) or not self._options.build):
                self._supply(step, None, None)

    def cancel(self) -> None:
        self._compiler.cancel()

    def close(self) -> None:
        self._misses.close()
        self._compiler.close()
        for step in self.all_steps:
            step.close()
        self._source.close()

    def _on_miss(self, step: EngineStep, shapes: Shapes, run: Run) -> str | None:
        if step not in self.plan.steps:
            raise Replanned
        return self._misses.handle(step, shapes, run, self._given)

    def _supply(self, step: EngineStep, shapes: Shapes | None, feeds: Mapping[str, Any] | None) -> None:
        current = step.manager.profiles
        if step not in self.plan.steps or (shapes is not None and profiles_of.nearest(current, shapes) is not None):
            return
        if shapes is not None and not _admits(step.spec, shapes):
            raise Unbuildable("a tensor's shape is not the one that ONNX's shape inference gives")
        if self._load_cached(step, shapes):
            return
        if not self._options.build:
            asked = (profiles_of.exactly(shapes),) if shapes else wanted_profiles(step.spec, self._given)[0] or None
            raise self._compiler.records.miss(self._compiler.records.engine_key(step.spec, asked), "an engine")
        laps = Laps(self._trace) if self._trace else None
        try:
            built, was_cached = self._compiler.build_engine(
                self.plan.layout, step.spec, self._given, shapes, current, self.states[step].learned
            )
        except StaleLayout:
            self._install(self._compiler.layout(stale=self.plan.layout), reuse=False)
        except BuildError as error:
            self._after_failed_build(step, shapes, feeds, error)
        else:
            self._load(step, built)
            self.cache_hits += was_cached
        finally:
            if laps:
                laps.finish("build", f"build an engine of {step.spec.extent}")

    def _after_failed_build(
        self, step: EngineStep, shapes: Shapes | None, feeds: Mapping[str, Any] | None, error: BuildError
    ) -> None:
        # Once an engine has built, the shapes are at fault, not the nodes. So they may be if a tensor is empty.
        if shapes is not None and (feeds is None or any(0 in shape for shape in _real_shapes(step.spec, shapes))):
            if error.passing:
                raise error
            raise Unbuildable(f"TensorRT cannot build for these shapes: {error}")
        whole, _ = wanted_profiles(step.spec, self._given)
        opt = shapes or (profiles_of.opt_shapes(whole[0]) if whole else ())
        if whole and whole != (profiles_of.exactly(opt),) and self._compiler.builds_for(step.spec, opt):
            ranges = "; ".join(profiles_of.describe(step.inputs, profile) for profile in whole)
            raise BuildError(f"TensorRT builds this model, but not for the profiles {ranges}: {error}")
        made_up = feeds is None
        try:
            feeds = make_up_feeds(self.plan.layout.signature.inputs, self._given, {}, {}) if feeds is None else feeds
            layout = self._compiler.recover(self.plan.layout, step.spec, error, feeds)
        except TrtEpError as problem:
            if not made_up or isinstance(problem, SessionClosed | DeviceError):
                raise
            log.warning("An engine does not build (%s), and waits for a run: made-up inputs gave: %s", error, problem)
        else:
            self._install(layout)

    def _install(self, layout: Layout, reuse: bool = True) -> None:
        check_demands(layout, self._options)
        self._given = given_profiles(self._options, layout)
        earlier = self._steps if reuse else {}
        steps: dict[object, Step] = {}
        for index, spec in enumerate(layout.steps):
            identity = (spec.backend, spec.nodes)
            steps[identity] = earlier.get(identity) or self._new_step(layout, index)
        replaced = [step for step in self._steps.values() if step not in steps.values()]
        self._steps = steps
        self.plan = Plan(layout, list(steps.values()), self._gpu)
        for step in replaced:
            if isinstance(step, EngineStep):  # A fallback step stays usable for the runs that are on the old plan.
                step.retire()

    def _new_step(self, layout: Layout, index: int) -> Step:
        spec = layout.steps[index]
        if spec.backend == "fallback":
            fallback = FallbackStep(spec, layout.fallbacks[index], self._gpu, self._options, len(layout.steps) == 1)
            self.all_steps.append(fallback)
            return fallback
        step = EngineStep(spec, self._gpu, self._options, self._on_miss, partial(self._standby, layout, spec))
        self.all_steps.append(step)
        self.states[step] = EngineState()
        self._load_cached(step, None, layout)
        if self._options.on_new_shape in ("background", "fallback"):
            step.standby()  # Now, so that no run waits for it.
        return step

    def _standby(self, layout: Layout, spec: StepSpec) -> FallbackStep:
        subgraph = self._source.as_written(layout.fingerprint, spec)
        return FallbackStep(spec, subgraph, self._gpu, self._options, len(layout.steps) == 1)

    def _load_cached(self, step: EngineStep, shapes: Shapes | None, layout: Layout | None = None) -> bool:
        while built := self._compiler.cached_engine(step.spec, self._given, shapes, step.manager.profiles):
            try:
                self._load(step, built, layout)
            except PlanRefused as error:
                if not self._options.build:
                    raise CacheMiss(
                        f"build=False, and the cached engine {built.key.id[:12]} does not load: {error}"
                    ) from None
                log.warning("The cached engine %s cannot be used, and is built again: %s", built.key.id[:12], error)
                self._compiler.records.pass_over(built)
            else:
                self.cache_hits += 1
                return True
        return False

    def _load(self, step: EngineStep, built: BuiltEngine, layout: Layout | None = None) -> None:
        assert step.spec.network
        records, fingerprint = self._compiler.records, (layout or self.plan.layout).fingerprint
        half = self._options.engine.precision == "fp16" and not built.precision_note
        profiles = built.profiles * self._options.engine.profile_copies
        origin = EngineOrigin(step.spec.network, profiles, partial(self._source.as_built, fingerprint, step.spec, half))
        key = records.kernels_key(built)
        with self._gpu.cuda.current():
            step.manager.publish(
                Engine(
                    self._gpu,
                    built.plan,
                    origin,
                    self._options,
                    records.load_blob(key),
                    partial(records.save_blob, key),
                )
            )
        if built.precision_note and not self.states[step].precision_note:
            log.warning("An engine of %s is not in fp16: %s", step.spec.extent, built.precision_note)
        self.states[step] = EngineState(built.learned, built.precision_note)


def _admits(spec: StepSpec, shapes: Shapes) -> bool:
    assert spec.network
    return all(
        len(shape) == (port.shape[0] if port.shape else 1)
        if port.is_shape_tensor
        else len(shape) == len(port.shape)
        and all(fixed in (-1, size) for fixed, size in zip(port.shape, shape, strict=True))
        for port, shape in zip(spec.network.inputs, shapes, strict=True)
    )


def _real_shapes(spec: StepSpec, shapes: Shapes) -> list[tuple[int, ...]]:
    assert spec.network
    return [shape for port, shape in zip(spec.network.inputs, shapes, strict=True) if not port.is_shape_tensor]

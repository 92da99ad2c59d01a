"""A model that runs without TensorRT."""

from __future__ import annotations

from trt_ep.compiler.ranges import given_profiles
from trt_ep.compiler.source import GraphSource
from trt_ep.engines.demands import check_demands
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.executor import Plan, Step
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.spec.options import Options


class FallbackProgram:
    builds = cache_hits = 0
    plan: Plan

    def __init__(self, source: GraphSource, options: Options, gpu: Gpu | None, reason: str) -> None:
        self._source, self._options, self._gpu, self._reason = source, options, gpu, reason
        self.all_steps: list[Step] = []

    def open(self) -> None:
        from trt_ep.compiler.partitioner import without_tensorrt
        from trt_ep.graph.prepare import prepare_for_fallback

        layout = without_tensorrt(prepare_for_fallback(self._source.file, self._source.overridden), self._reason)
        check_demands(layout, self._options)
        given_profiles(self._options, layout)  # A mistake in one should show on any machine.
        for index, spec in enumerate(layout.steps):
            self.all_steps.append(FallbackStep(spec, layout.fallbacks[index], self._gpu, self._options, alone=True))
        self.plan = Plan(layout, self.all_steps, self._gpu)

    def cancel(self) -> None:
        """It builds nothing."""

    def close(self) -> None:
        for step in self.all_steps:
            step.close()

"""Supplies a model's layout and engines: from the cache if it can, from TensorRT if it may."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from trt_ep.compiler.artifacts import BuiltEngine, Records
from trt_ep.compiler.ranges import GivenProfile, fixed_sizes
from trt_ep.compiler.source import GraphSource
from trt_ep.errors import BuildError, DeviceError, SessionClosed
from trt_ep.gpu.device import Device
from trt_ep.spec import profiles as profiles_of
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Bytes, Layout, StepSpec
from trt_ep.spec.profiles import PartialProfile, Profile, Shapes

if TYPE_CHECKING:
    from trt_ep.compiler.builder.worker import Worker
    from trt_ep.compiler.partitioner import Planner
    from trt_ep.graph.extract import Piece

log = logging.getLogger("trt_ep")

Profiles = tuple[Profile, ...]
Progress = Callable[[str, str], None]  # Takes an activity, which is empty when it ends, and TensorRT's phase.


class StaleLayout(Exception):
    """A cached layout does not match the graph as it is prepared here, so its engines cannot be rebuilt."""


class Compiler:
    """One caller at a time, but for `cancel`."""

    def __init__(self, source: GraphSource, options: Options, device: Device, on_progress: Progress | None) -> None:
        self._source = source
        self._options = options
        self._device = device
        self._on_progress = on_progress
        self.records = Records(source.file, source.overridden, options, device)
        self._worker: Worker | None = None
        self._cancelled = False
        self._activity = ""
        self._may_save_layout = True
        self.builds = 0

    def layout(self, stale: Layout | None = None) -> Layout:
        if stale is None and (cached := self.records.load_layout()):
            return cached
        if not self._options.build:
            raise self.records.miss(self.records.layout_key(), "this model")
        self._start_worker()  # It loads TensorRT while this process loads the graph.
        self._source.graph()
        with self.records.locked(self.records.layout_key(), self._check_open):
            cached = self.records.load_layout()
            return cached if cached and cached != stale else self._finish(self._planner(None))

    def recover(self, layout: Layout, step: StepSpec, error: BuildError, feeds: Mapping[str, Any]) -> Layout:
        """A layout without the part of `step` that does not build. Raises if the feeds do not suit the model."""
        from trt_ep.graph.probe import probe

        with self.records.locked(self.records.layout_key(), self._check_open):
            cached = self.records.load_layout()
            if cached and len(cached.rejected) + len(cached.cuts) > len(layout.rejected) + len(layout.cuts):
                return cached  # Another process got there first.
            observed = probe(self._source.graph(), feeds, self._options.session_options)
            log.info("An engine of %s does not build, and is split: %s", step.extent, error)
            self._activity = "Checking that the builder works"
            self._check_builder_works()
            planner = self._planner(layout)
            planner.blame_build(step.nodes, error, observed, self._trial)
            return self._finish(planner)

    def cached_engine(
        self, step: StepSpec, given: Sequence[GivenProfile], shapes: Shapes | None, current: Profiles
    ) -> BuiltEngine | None:
        """An engine that was built for the given profiles, and holds `shapes` if there are any."""
        whole, partial = wanted_profiles(step, given)
        if self._options.build:  # One that held less than the current engine could take turns with it for ever.
            partial += current

        def serves(profiles: Profiles) -> bool:
            return (
                profiles[: len(whole)] == whole
                and all(any(profiles_of.covers(profile, want) for profile in profiles) for want in partial)
                and (shapes is None or profiles_of.nearest(profiles, shapes) is not None)
            )

        return self.records.load_engine(step, serves)

    def build_engine(
        self,
        layout: Layout,
        step: StepSpec,
        given: Sequence[GivenProfile],
        shapes: Shapes | None = None,
        current: Profiles = (),
        current_is_learned: bool = False,
    ) -> tuple[BuiltEngine, bool]:
        """An engine for the given profiles and for `shapes`, and whether another process had just built it."""
        whole, partial = wanted_profiles(step, given)
        kept = (current[:-1] if current_is_learned else current) or whole
        attempts = [kept]
        if shapes is not None and profiles_of.nearest(kept, shapes) is None:
            include = [*partial, *current[len(kept) :]]
            attempts = [(*kept, grown) for grown in profiles_of.candidates(shapes, fixed_sizes(step), include)]
        with self.records.locked(self.records.engine_key(step), self._check_open):
            if cached := self.cached_engine(step, given, shapes, current):
                return cached, True
            if not self._source.still_yields(layout, step):
                raise StaleLayout
            for profiles in attempts[:-1]:
                try:
                    return self._build(step, profiles, learned=True), False
                except BuildError as error:
                    log.info("A wide profile does not build, so a narrower one is tried: %s", error)
            return self._build(step, attempts[-1], learned=attempts[-1] != kept), False

    def builds_for(self, step: StepSpec, shapes: Shapes) -> bool:
        try:
            self._trial(step.nodes, profiles_of.exactly(shapes))
        except BuildError:
            return False
        return True

    def cancel(self) -> None:
        self._cancelled = True
        if self._worker:
            self._worker.cancel()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()

    def _build(self, step: StepSpec, profiles: Profiles, learned: bool) -> BuiltEngine:
        names = [spec.name for spec in step.inputs]
        ranges = "; ".join(profiles_of.describe(names, profile) for profile in profiles)
        log.info("Building an engine of %s for %s", step.extent, ranges)
        self._activity = f"Building an engine of {step.extent}"
        half = self._options.engine.precision == "fp16"
        piece, note = self._source.canonical(step.nodes, half)
        try:
            plan = self._plan(piece, profiles)
        except BuildError as error:
            if not half or note or error.passing:
                raise
            plan, note = self._plan(self._source.canonical(step.nodes)[0], profiles), f"it fails in fp16: {error}"
        engine = BuiltEngine(self.records.engine_key(step, profiles), plan, profiles, learned, note)
        self._source.file.check_unchanged()
        self.records.save_engine(step, engine)
        self.builds += 1
        return engine

    def _check_builder_works(self) -> None:
        """Or every node in turn would take the blame."""
        from trt_ep.graph.extract import smallest_piece

        try:
            self._plan(smallest_piece(), (profiles_of.exactly(((1,),)),))
        except BuildError as error:
            raise DeviceError(
                f"{self._device.edition.label} cannot build for {', '.join(self.records.targets)}: {error}. "
                "Run trt-ep doctor."
            ) from None

    def _trial(self, nodes: tuple[int, ...], profile: Profile) -> None:
        self._activity = f"Looking for what does not build, in a part of size {len(nodes)}"
        self._plan(self._source.canonical(nodes)[0], (profile,))

    def _plan(self, piece: Piece, profiles: Profiles) -> Bytes:
        timing_key = self.records.timing_key()
        timings = self.records.load_blob(timing_key)
        try:
            outcome, plan = self._start_worker().build(piece.for_tensorrt(), profiles, self.records.targets, timings)
        finally:
            self._report("")
        self.records.save_blob(timing_key, outcome.timing_cache)
        return plan

    def _planner(self, earlier: Layout | None) -> Planner:
        from trt_ep.compiler.partitioner import Planner

        return Planner(self._source.graph(), self._options.placement, self._start_worker(), earlier)

    def _finish(self, planner: Planner) -> Layout:
        self._activity = "Partitioning"
        try:
            layout = planner.plan()
        finally:
            self._report("")
        # Later layouts inherit this one's verdicts, so one passing fault bars them all.
        self._may_save_layout &= not planner.met_passing_fault
        if self._may_save_layout:
            self.records.save_layout(layout)
        return layout

    def _start_worker(self) -> Worker:
        from trt_ep.compiler.builder.worker import Worker

        if self._worker is None:
            gpu = self._device.ordinal if self._device.architecture else 0
            self._worker = Worker(self._device.edition.name, self._options, gpu, self._report)
        self._check_open()
        self._worker.start()
        return self._worker

    def _report(self, phase: str) -> None:
        if self._on_progress:
            self._on_progress(self._activity if phase else "", phase)

    def _check_open(self) -> None:
        if self._cancelled:
            raise SessionClosed("The session was closed during a build")


def wanted_profiles(step: StepSpec, given: Sequence[GivenProfile]) -> tuple[Profiles, list[PartialProfile]]:
    """What the user's profiles ask of an engine: those that are known whole, and those with gaps."""
    assert step.network
    if all(map(all, fixed_sizes(step))):
        fixed = tuple(() if port.is_shape_tensor else port.shape for port in step.network.inputs)
        return (profiles_of.exactly(fixed),), []
    derived = list(dict.fromkeys(profile.for_step(step) for profile in given))
    partial = [profile for profile in derived if any(None in spans for spans in profile)]
    return tuple(cast(Profile, profile) for profile in derived if profile not in partial), partial

"""The facts in a report. They are plain data, so a report outlives its session and converts to JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_ep.spec.findings import Module
from trt_ep.spec.profiles import Span

NOT_RUN = "not verified: it has not run yet"


@dataclass(frozen=True)
class CauseReport:
    """One reason why the model is cut, or why some of it does not run on TensorRT."""

    nodes: list[str]  # The list is empty if the fallback answers for a whole engine.
    steps: list[int]  # Steps are numbered from 1.
    reason: str
    advice: str
    module: str = ""  # The first node is in this module of the source program.
    moved_bytes: int = 0  # This much passes between TensorRT and the fallback in one run, because of it.
    flop_share: float = 0.0  # This share of the arithmetic is on the fallback, with the followers'.
    uncounted: list[str] = field(default_factory=list)  # The arithmetic of these nodes is only a guess.
    followers: Mapping[str, list[str]] = field(default_factory=dict)  # These only followed it, by their own reason.


@dataclass(frozen=True)
class AxisReport:
    """A free axis of an engine's input, or an element of a shape tensor."""

    input: str
    axis: int
    name: str  # It is the model's name for the size, or "?".
    ranges: list[Span]  # Each profile has one.
    seen: Span | None  # These are the least, the usual and the greatest size in the runs so far.


@dataclass(frozen=True)
class PartitionReport:
    """One step, as `explain()` shows it."""

    backend: str  # It is "tensorrt" or "fallback".
    op_types: Mapping[str, int]
    reason: str | None  # Why its nodes are on the fallback, or why an engine is split from the one before.
    nodes_by_reason: Mapping[str, list[str]]
    nodes: int
    flop_share: float  # This is its share of the model, whether or not it has run.
    inputs: Mapping[str, str]  # Each tensor's type and shape, by its name.
    outputs: Mapping[str, str]
    profiles: list[str]  # The list is empty until the engine is built.
    notes: list[str]
    verification: str | None = None  # With `verify`, what the check of an engine found.
    # These two have an item for each profile, from the builder's report. Scratch memory is for the largest shapes.
    scratch_bytes: list[int] = field(default_factory=list)
    allocates_at_run_time: list[bool] = field(default_factory=list)
    is_flop_share_a_guess: bool = False  # Whether it is one of several steps, and only a run can size its inputs.
    condition: str = ""  # A step in a branch runs only if this holds, as in "use_cache is true".
    engine_runs: int = 0
    fallback_runs: int = 0  # For an engine, these are the runs that the fallback answered in its place.
    moved_bytes: int = 0  # It takes this much from steps on the other side, in one run.
    modules: tuple[Module, ...] = ()
    axes: list[AxisReport] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """All that `explain()` has found."""

    partitions: list[PartitionReport]  # They are in run order.
    # These two are TensorRT's shares, from 0 to 1. Once there have been runs, they count what has really run where.
    node_share: float
    flop_share: float
    crossing_bytes: int = 0  # This much passes between engines and fallback steps in one run.
    seen_profiles: list[dict[str, Any]] = field(default_factory=list)  # The shapes of the runs so far, for `profiles`.
    causes: list[CauseReport] = field(default_factory=list)  # The costliest comes first.
    is_flop_share_a_guess: bool = False
    are_bytes_assumed: bool = False  # Whether a size that no run has shown went into the bytes.
    model_name: str = ""
    emulated: bool = False

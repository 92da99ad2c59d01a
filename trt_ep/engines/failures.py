"""The one place that decides what follows a failure to get an engine: try again, fall back, or fail."""

from __future__ import annotations

from enum import Enum, auto

from trt_ep.errors import BuildError, CacheMiss, DeviceError, DeviceLost, OutOfMemory
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused, PlanRefused
from trt_ep.spec.options import Options

_MAX_TRIES = 3


class Action(Enum):
    """What an engine's owner does next."""

    RETRY = auto()
    REBUILD = auto()  # Passes over the cached plan.
    MAKE_ROOM = auto()  # Frees the old engine, or else those of other variants, and loads the same plan again.
    SPLIT = auto()  # Looks for the nodes at fault.
    FALL_BACK = auto()  # For this run.
    GIVE_UP = auto()  # Falls back, for these shapes from now on.
    FAIL = auto()


def should_retry(error: BuildError, failures: int) -> bool:
    """For each job of the builder's, so that a transient fault is not blamed on the nodes that it happened to meet."""
    return error.transient and failures < _MAX_TRIES


def after_build(error: BuildError, options: Options, shapes_at_fault: bool) -> Action:
    """Once retries are spent. The shapes are at fault if the nodes have built before, or if a tensor is empty."""
    return after_all(error, options) if shapes_at_fault else Action.SPLIT


def after_load(error: Exception, options: Options, failures: int, cached: bool, can_make_room: bool) -> Action:
    """For a plan that did not become an engine. Room can be made while another engine has the same weights."""
    if isinstance(error, OutOfMemory):
        return Action.MAKE_ROOM if can_make_room else Action.FAIL
    if isinstance(error, PlanRefused) and cached and options.build:
        return Action.REBUILD
    return Action.RETRY if isinstance(error, PlanRefused) and failures < _MAX_TRIES else Action.FAIL


def after_mend(error: Exception, failures: int) -> Action:
    """For a mend that did not finish. A fault of the GPU in one of its trials says nothing about the next."""
    is_transient = isinstance(error, DeviceError) and not isinstance(error, DeviceLost)
    return Action.RETRY if is_transient and failures < _MAX_TRIES else Action.FAIL


def after_all(error: BaseException, options: Options) -> Action:
    """For a run that no engine can serve."""
    if isinstance(error, CacheMiss):
        return Action.GIVE_UP if options.on_new_shape in ("background", "fallback") else Action.FAIL
    if options.strict or not options.has_source or not isinstance(error, BuildError | ShapesRefused | ContextRefused):
        return Action.FAIL
    return Action.GIVE_UP if isinstance(error, BuildError) and not error.transient else Action.FALL_BACK

"""Loads a plan onto the GPU, and makes room for it if need be."""

from __future__ import annotations

from collections.abc import Callable

from trt_ep.errors import OutOfMemory
from trt_ep.runtime.engine import Engine, PlanRefused
from trt_ep.runtime.profile_manager import ProfileManager

_MAX_TRIES = 3


def load_and_publish(load: Callable[[], Engine], profile_manager: ProfileManager, retries_refusal: bool) -> Engine:
    """Makes the engine that `load` gives the one that new runs get, and returns it. The GPU must be current.

    When memory is short it frees other engines that hold the same weights, and tries again: first the partition's
    earlier engine, and then those of the model's other variants. Raises OutOfMemory once there are none, and
    PlanRefused if TensorRT does not take the plan.
    """
    refusals = 0
    while True:
        can_make_room = bool(profile_manager.engine or profile_manager.other_variants())
        try:
            engine = load()
            if engine.is_over_budget and can_make_room:
                engine.close()
                raise OutOfMemory("Another engine holds the room for this one's weights")
            profile_manager.publish(engine)
            return engine
        except OutOfMemory:
            if not can_make_room:
                raise
            if profile_manager.engine or not profile_manager.evict_other_variants():
                profile_manager.drain()
        except PlanRefused:
            refusals += 1
            if not retries_refusal or refusals == _MAX_TRIES:
                raise

"""Decides which lengths of a KV cache get engines of their own.

TensorRT updates a cache in place only at the length that it built for, and engines cannot share weights. The plain
model's engines take every length, but copy the cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trt_ep.shapes.user_profiles import UserProfile
from trt_ep.spec.options import Variant
from trt_ep.spec.partitioning import Partitioning

MAX_LENGTHS = 4
"""A session builds for this many lengths, besides those that its profiles fix."""

_RUNS_WORTH_A_LOAD = 1000  # Loading the weights takes about as long as copying the cache this often.
_MAX_WASTED_LOADS = 2


class Reloads:
    """Notices that an engine and those of other lengths keep pushing each other off the GPU."""

    def __init__(self) -> None:
        self._runs_at_last_load = 0
        self._wasted = 0

    def is_thrashing(self, runs: int) -> bool:
        """Counts one more load of an engine that was unloaded, and has had this many runs in all."""
        is_wasted = runs - self._runs_at_last_load < _RUNS_WORTH_A_LOAD
        self._wasted = self._wasted + 1 if is_wasted else 0
        self._runs_at_last_load = runs
        return self._wasted >= _MAX_WASTED_LOADS


def fixed_by_profiles(partitioning: Partitioning, profiles: Iterable[UserProfile]) -> list[Variant]:
    """Returns a variant with all caches in place, for each set of their lengths that a profile fixes."""
    names = sorted(partitioning.caches)
    variants = []
    for profile in profiles:
        caches = {name: profile.shapes.get(name, ())[1:] for name in names}
        is_fixed = all(spans and all(0 < span.min == span.max for span in spans) for spans in caches.values())
        if caches and is_fixed:
            in_place = tuple((name, tuple(span.max for span in spans)) for name, spans in caches.items())
            variants.append(Variant(in_place=in_place))
    return list(dict.fromkeys(variants))


def padded_for(variant: Variant, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the feeds with each cache padded to the variant's size, or None if one is larger."""
    padded = dict(feeds)
    for name, sizes in variant.in_place:
        cache = feeds[name]
        missing = [size - own for size, own in zip(sizes, cache.shape[1:], strict=True)]
        if min(missing) < 0:
            return None
        padded[name] = np.pad(cache, [(0, count) for count in (0, *missing)])
    return padded

"""Which profiles an engine is built for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from trt_ep.engines.given import GivenProfile
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Profile, Profiles, Shapes, candidates, covers, exactly, nearest, opt_shapes


class Ranges:
    """What the user's profiles ask of one engine: those that are known `whole`, and those with gaps."""

    def __init__(self, partition: Partition, given: Sequence[GivenProfile]) -> None:
        self._ports = partition.network.inputs
        derived = list(dict.fromkeys(profile.for_partition(partition) for profile in given))
        if not partition.network.is_dynamic:
            derived = [exactly(tuple(port.sizes for port in self._ports))]
        self._partial = [profile for profile in derived if any(None in spans for spans in profile)]
        self.whole = tuple(cast(Profile, profile) for profile in derived if profile not in self._partial)
        self.are_known = bool(self.whole and not self._partial)

    def admit(self, shapes: Shapes) -> bool:
        """Whether the shapes agree with all that the network fixes."""
        return all(
            len(shape) == len(port.sizes) and all(f in (-1, size) for f, size in zip(port.sizes, shape, strict=True))
            for port, shape in zip(self._ports, shapes, strict=True)
        )

    def has_empty_tensor(self, shapes: Shapes) -> bool:
        """Whether an input has no elements."""
        return any(0 in shape for port, shape in zip(self._ports, shapes, strict=True) if not port.is_shape_tensor)

    def serve(self, shapes: Shapes | None, current: Profiles, profiles: Profiles) -> bool:
        """Whether a plan with `profiles` will do. One that held less than `current` could take turns with it."""
        return (
            profiles[: len(self.whole)] == self.whole
            and all(any(covers(profile, want) for profile in profiles) for want in (*self._partial, *current))
            and (shapes is None or nearest(profiles, shapes) is not None)
        )

    def attempts(self, shapes: Shapes | None, kept: Profiles, learned: Profiles) -> list[Profiles]:
        """What to build for, widest first."""
        if shapes is None or nearest(kept, shapes) is not None:
            return [kept]
        fixed = [[size >= 0 for size in port.sizes] for port in self._ports]
        return [(*kept, grown) for grown in candidates(shapes, fixed, [*self._partial, *learned])]

    def narrower_than_given(self, shapes: Shapes | None) -> Profile | None:
        """A profile whose build would show that the user's ranges are at fault, and not the nodes."""
        usual = exactly(shapes or opt_shapes(self.whole[0])) if self.whole else None
        return None if self.whole == (usual,) else usual

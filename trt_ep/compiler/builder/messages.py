"""What passes between a session and its builder process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import BuildOptions
from trt_ep.spec.partitioning import BuildRecord, Network
from trt_ep.spec.profiles import Profile, Shapes, Ties


@dataclass(frozen=True)
class Job:
    """A request to the builder. A build is sent with each weight's bytes. A query, which has no profiles, is not."""

    model: bytes
    weight_sizes: Mapping[str, int]
    options: BuildOptions
    profiles: tuple[Profile, ...] = ()
    targets: tuple[str, ...] = ()
    timing_cache: bytes = b""
    verbose: bool = False
    ties: Ties = ()
    growth: Growth | None = None  # It makes a query look for the limits of a profile.


@dataclass(frozen=True)
class Progress:
    """TensorRT has begun a phase of the build."""

    phase: str


@dataclass
class Outcome:
    """The builder's answer to a job. A successful build is sent with the plan."""

    error: str | None = None
    bad_option: bool = False
    network: Network = field(default_factory=Network)
    inner_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    limits: Shapes | None = None
    record: BuildRecord | None = None
    plan: Bytes = b""  # Filled in by the session, from what came with it.
    timing_cache: bytes = b""
    log: list[tuple[int, str]] = field(default_factory=list)

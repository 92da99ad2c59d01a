"""What passes between a session and its builder process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trt_ep.layout import Network
from trt_ep.options import BuildOptions
from trt_ep.shapes import Profile


@dataclass(frozen=True)
class Job:
    """A build is followed on the wire by each weight's bytes. A query, which has no profiles, is not."""

    edition: str
    model: bytes
    weight_sizes: Mapping[str, int]
    options: BuildOptions
    profiles: tuple[Profile, ...] = ()
    targets: tuple[str, ...] = ()
    gpu: int = 0
    timing_cache: bytes = b""
    verbose: bool = False


@dataclass(frozen=True)
class Progress:
    phase: str


@dataclass
class Outcome:
    """A successful build is followed on the wire by the plan."""

    error: str | None = None
    bad_option: bool = False
    network: Network | None = None
    inner_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    timing_cache: bytes = b""
    log: list[tuple[int, str]] = field(default_factory=list)

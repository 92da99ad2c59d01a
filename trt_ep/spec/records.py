"""What builds and checks have shown of an engine, which the cache keeps beside its plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Refusals:
    """What the builder has refused for one engine."""

    builds: dict[str, str] = field(default_factory=dict)  # The error, by a digest of the profiles.
    widths: list[tuple[int, int, int]] = field(default_factory=list)  # An input, an axis, and how far to narrow it.


@dataclass(frozen=True)
class VerificationResult:
    """What `verify` found of an engine.

    The status is stored, so its words cannot change. "off" means that the answers were wrong. "unverified" means that
    no comparison can tell, as for random numbers. "unjudged" means that these inputs gave nothing to compare, so the
    engine is checked again.
    """

    status: Literal["passed", "unverified", "unjudged", "off"]
    error: float
    tolerance: float
    detail: str = ""
    feeds: tuple[str, ...] = ()  # Digests of the inputs that it was checked on.

"""What builds and checks have shown of an engine, which the cache keeps beside its plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Refusals:
    """What the builder has refused for one engine."""

    builds: dict[str, str] = field(default_factory=dict)  # The error, by a digest of the profiles.
    widths: list[tuple[int, int, int]] = field(default_factory=list)  # An input, an axis, and how far to narrow it.


VerificationStatus = Literal[
    "passed",
    "wrong",  # The engine is wrong.
    "unverified",  # It differs, but a tie or rounding may explain that.
    "uncheckable",  # No reference could agree with it, as with random numbers.
    "skipped",  # The reference was too slow or too large for the default. An explicit `verify` tries again.
    "unjudged",  # These inputs showed nothing, so later ones are checked.
]


@dataclass(frozen=True)
class VerificationResult:
    """What `verify` has found of an engine."""

    status: VerificationStatus
    error: float
    tolerance: float
    detail: str = ""
    feeds: tuple[str, ...] = ()  # These are digests of the inputs that it was checked on.
    overflows: tuple[str, ...] = ()  # This has "-inf" for each right answer that raised its overflow flag so.

"""Keys, in named parts, so that a miss can say what differed."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from trt_ep.spec.digest import digest

FORMAT_VERSION = 1
KINDS = ("engine", "partitioning", "layout", "refusals", "finding", "files", "timing", "kernels")
_ID_DIGITS = 32  # A key's id has this many hex digits for its variant, and as many for its family.
_DIGEST_DIGITS = 64


@dataclass(frozen=True)
class Key:
    """What identifies an entry. Those that differ only in `variant` form a family, from which a reader picks."""

    kind: str
    family: Mapping[str, str]
    variant: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def family_id(self) -> str:
        """32 hex digits that all entries of the family share."""
        return _hash([FORMAT_VERSION, self.kind, self.family])

    @cached_property
    def id(self) -> str:
        """64 hex digits: the variant's, and then the family's."""
        return _hash([self.family_id, self.variant]) + self.family_id

    @property
    def parts(self) -> dict[str, str]:
        """The family's and the variant's parts together, by name."""
        return {**self.family, **self.variant}


def explain_miss(wanted: Key, present: Iterable[Key], unquoted: Collection[str] = ()) -> str:
    """Returns a phrase that says how the closest entry differs from the one that was wanted.

    The `unquoted` parts are named without their values.
    """
    candidates = [key for key in present if key.kind == wanted.kind]
    if not candidates:
        return f"it holds no {wanted.kind}"
    closest = min(candidates, key=lambda key: len(_differences(wanted, key)))
    differences = _differences(wanted, closest, unquoted)
    if not differences:
        return f"its {wanted.kind} {closest.id[:12]} is damaged, or TensorRT refuses it"
    return f"the closest {wanted.kind}, {closest.id[:12]}, differs in: {', '.join(differences)}"


def _differences(wanted: Key, cached: Key, unquoted: Collection[str] = ()) -> list[str]:
    """Describes each part that differs. A digest's value would tell the reader nothing, so it is only named."""
    differences = []
    for name, value in wanted.parts.items():
        cached_value = cached.parts.get(name)
        if cached_value == value:
            continue
        is_digest = len(value) == _DIGEST_DIGITS and value.isalnum()
        is_only_named = is_digest or name in unquoted
        differences.append(name if is_only_named else f"{name} (cached: {cached_value}; wanted: {value})")
    return differences


def _hash(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())[:_ID_DIGITS]

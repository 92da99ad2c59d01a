"""Keys, in named parts, so that a miss can say what differed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from trt_ep.spec.digest import digest

FORMAT_VERSION = 1
KINDS = ("engine", "partitioning", "layout", "refusals", "finding", "files", "timing", "kernels")
_HALF = 32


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


def explain_miss(wanted: Key, present: Iterable[Key]) -> str:
    """How the closest entry differs from the one that was wanted."""

    def differences(key: Key) -> list[str]:
        return [name for name, value in wanted.parts.items() if key.parts.get(name) != value]

    def phrase(name: str, cached: str | None) -> str:
        if len(wanted.parts[name]) == 2 * _HALF and wanted.parts[name].isalnum():
            return name
        return f"{name} (cached: {cached}; wanted: {wanted.parts[name]})"

    closest = min((key for key in present if key.kind == wanted.kind), key=lambda k: len(differences(k)), default=None)
    if closest is None:
        return f"it holds no {wanted.kind}"
    if not differences(closest):
        return f"its {wanted.kind} {closest.id[:12]} is damaged, or TensorRT refuses it"
    listed = ", ".join(phrase(name, closest.parts.get(name)) for name in differences(closest))
    return f"the closest {wanted.kind}, {closest.id[:12]}, differs in: {listed}"


def _hash(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())[:_HALF]

"""What a compiled file says of itself, beyond what ONNX has fields for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_ep.spec.options import BuildOptions, FixedSizes
from trt_ep.spec.partitioning import BuildRecord, Partitioning
from trt_ep.spec.profiles import Profiles
from trt_ep.store import schemas
from trt_ep.store.codecs import ByName, Many, Nullable, Record, Row
from trt_ep.store.schemas import INTEGER, TEXT

FORMAT_VERSION = 2
"""Every earlier format is read too."""

FORMAT_KEY = "trt_ep.format"
MANIFEST_KEY = "trt_ep.manifest"
CHECKSUM_KEY = "trt_ep.checksum"
CHECKSUM_BYTES = 64
"""The checksum is the file's last metadata entry, and so its last bytes. It covers all that comes before."""

OPERATOR = "EPContext"
DOMAIN = "com.microsoft"
OWN_SOURCE = "trt_ep"
BRANCHES = {True: "then_branch", False: "else_branch"}


@dataclass(frozen=True)
class Part:
    """Where one partition lies in the file."""

    ifs: tuple[int, ...]  # The position of the If for each condition in the partition's guard.
    start: int  # The position of its first node, in the innermost graph.
    count: int
    # Only an engine has these:
    profiles: Profiles = ()
    record: BuildRecord | None = None
    # Only a fallback partition has these:
    frame: str = ""  # Its ONNX model without the nodes and the embedded constants, in base64.
    constants: tuple[int, ...] = ()  # Positions among the initializers.
    weights: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # The offset and size in the data file.


@dataclass(frozen=True)
class Manifest:
    """Everything that a session needs to open the file without parsing its graph."""

    partitioning: Partitioning
    parts: tuple[Part, ...]
    options: BuildOptions
    profiles: tuple[Mapping[str, Any], ...]  # These are as the user gave them.
    targets: tuple[str, ...]
    data_file: str = ""
    data_digest: str = ""
    fixed_sizes: FixedSizes = ()
    # Each variant with KV caches in place is a compiled file of its own, held by an initializer. These are its caches'
    # sizes, as `Variant.in_place` has them, and that initializer's position.
    in_place: tuple[tuple[tuple[tuple[str, tuple[int, ...]], ...], int], ...] = ()

    def to_json(self) -> str:
        """Returns the manifest as it is stored. The user's profiles may hold NumPy's integers."""
        return json.dumps(MANIFEST.encode(self), separators=(",", ":"), default=lambda number: number.tolist())

    @staticmethod
    def from_json(text: bytes) -> Manifest:
        """Reads what `to_json` wrote. Raises one of MALFORMED."""
        stored = json.loads(text)
        stored["partitioning"].pop("fallbacks", None)  # Format 1 has this key, which is always empty.
        return MANIFEST.decode(stored)


PART = Record(
    Part,
    {
        "ifs": ("ifs", Many(INTEGER)),
        "start": ("start", INTEGER),
        "count": ("count", INTEGER),
        "profiles": ("profiles", schemas.PROFILES),
        "receipt": ("record", Nullable(schemas.BUILD_RECORD)),
        "frame": ("frame", TEXT),
        "constants": ("constants", Many(INTEGER)),
        "weights": ("weights", ByName(Row(INTEGER, INTEGER))),
    },
)

MANIFEST = Record(
    Manifest,
    {
        "partitioning": ("partitioning", schemas.PARTITIONING),
        "parts": ("parts", Many(PART)),
        "options": ("options", schemas.BUILD_OPTIONS),
        "profiles": ("profiles", Many(schemas.OBJECT)),
        "targets": ("targets", schemas.TEXTS),
        "data_file": ("data_file", TEXT),
        "data_digest": ("data_digest", TEXT),
        "fixed_sizes": ("fixed_sizes", Many(Row(TEXT, INTEGER, INTEGER))),
        "in_place": ("in_place", Many(Row(Many(Row(TEXT, Many(INTEGER))), INTEGER))),
    },
)

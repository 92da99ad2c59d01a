"""Assembles every cache key. A key is a list of named parts, and docs/cache.md says what each kind covers.

Released caches hold these names and values, so changing one makes their entries miss.
"""

from __future__ import annotations

import dataclasses
import json
import os
import platform
from pathlib import Path

from trt_ep.errors import OptionError
from trt_ep.gpu.device import Device
from trt_ep.gpu.edition import RTX
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import digest
from trt_ep.spec.options import BuildOptions, Options, Variant
from trt_ep.spec.partitioning import RULES, Partition
from trt_ep.spec.profiles import Profiles, Ties
from trt_ep.store import schemas
from trt_ep.store.cache.key import FORMAT_VERSION, Key

_NO_GPU = "no GPU"
_REPAIRED_ON = "mended on"

Parts = dict[str, str]


class CacheKeys:
    """Makes the keys of one program's entries, and tells which of the stored entries suit it."""

    def __init__(self, file: ModelFile, variant: Variant, options: Options, device: Device) -> None:
        self.rules = RULES  # A plan must have been made under the same rules as the partitioning in use.
        self._needed_targets, self.targets = targets_for(options, device)
        self._file = file
        self._edition = device.edition.label
        self._gpu_name = device.name if device.is_hardware else _NO_GPU
        self._tolerance = "default" if isinstance(options.verify, bool) else repr(options.verify)
        self._build_parts = _build_parts(options.engine, self._edition)
        self._placement_parts = _placement_parts(options, variant)

    def external_files(self) -> Key:
        """Returns the key of the list of the model's external data files."""
        return Key("files", {"model": self._file.digest})

    def partitioning(self, rules: int = RULES) -> Key:
        """Returns the key of the model's partitioning under this version of the rules."""
        family = {
            "model graph or weights": self._file.digest,
            "external weights": self._file.external_digest(),
            **self._build_parts,
            **self._placement_parts,
            **_rules_parts(rules),
        }
        kind = "partitioning" if rules > 1 else "layout"
        return Key(kind, family, {"target": ",".join(self.targets)})

    def repaired_partitioning(self) -> Key:
        """Returns the key of a partitioning that `verify` has repaired, on this model of GPU and to this tolerance."""
        key = self.partitioning()
        return Key(key.kind, key.family, {**key.variant, _REPAIRED_ON: self._gpu_name, "tolerance": self._tolerance})

    def plan(self, partition: Partition, profiles: Profiles | None = None, ties: Ties = ()) -> Key:
        """Returns the key of a partition's plan. Without profiles, it stands for the family of all its plans."""
        graph, weights = partition.digests
        family = {"graph": graph, "weights": weights, **self._build_parts, **_rules_parts(self.rules)}
        variant = {"target": ",".join(self.targets)}
        if profiles is not None:
            variant["profiles"] = json.dumps(profiles, separators=(",", ":"))
        if ties:
            variant["ties"] = json.dumps(ties, separators=(",", ":"))
        return Key("engine", family, variant)

    def refusals(self, partition: Partition) -> Key:
        """Returns the key of the builds that TensorRT has refused for a partition."""
        return Key("refusals", {**self.plan(partition).parts, "build_timeout": self._placement_parts["build_timeout"]})

    def verification(self, plan: Key) -> Key:
        """Returns the key of what `verify` found of a plan on this model of GPU."""
        return Key("finding", {"engine": plan.id, "gpu": self._gpu_name, "tolerance": self._tolerance})

    def timing(self) -> Key:
        """Returns the key of the full edition's kernel timings."""
        return Key("timing", {"edition": self._edition, "gpu": self._gpu_name})

    def kernels(self, plan: Key) -> Key:
        """Returns the key of the kernels that TensorRT-RTX compiles for a plan."""
        return Key("kernels", {"engine": plan.id, "gpu": self._gpu_name})

    def suits_device(self, stored: Key) -> bool:
        """Whether a stored entry was built for each GPU that this program needs."""
        return self._needed_targets.issubset(targets_in(stored))

    def preference(self, partitioning: Key) -> int:
        """Ranks a stored partitioning, where more is better. It is 0 if it was repaired for another GPU or tolerance.

        A repair made with no GPU concerns only the conversion of the graph, and so suits every GPU.
        """
        if not is_repaired(partitioning):
            return 1
        ranks = {
            (_NO_GPU, "default"): 2,
            (_NO_GPU, self._tolerance): 3,
            (self._gpu_name, "default"): 4,
            (self._gpu_name, self._tolerance): 5,
        }
        return ranks.get((partitioning.variant[_REPAIRED_ON], partitioning.variant.get("tolerance", "")), 0)


def is_repaired(partitioning: Key) -> bool:
    """Whether `verify` has repaired the partitioning with this key."""
    return _REPAIRED_ON in partitioning.variant


def targets_in(key: Key) -> tuple[str, ...]:
    """Returns the GPUs that a partitioning or a plan was made for."""
    return tuple(key.variant.get("target", "").split(","))


def profiles_in(plan: Key) -> Profiles:
    """Returns the profiles that a plan was built for. Raises one of MALFORMED."""
    profiles: Profiles = schemas.PROFILES.decode(json.loads(plan.variant["profiles"]))
    return profiles


def targets_for(options: Options, device: Device) -> tuple[frozenset[str], tuple[str, ...]]:
    """Returns the GPUs that a stored entry must have been built for, and the GPUs to build a new one for."""
    if not options.targets and device.architecture is None:
        return frozenset(), device.edition.portable_targets
    compatible = options.engine.hardware_compatible
    targets = options.targets or device.edition.targets_of(device.architecture or "", device.name, compatible)
    return frozenset(targets), targets


def _build_parts(options: BuildOptions, edition: str) -> Parts:
    """Returns the parts that a plan's key and a partitioning's key share."""
    options = dataclasses.replace(options, plugins=_plugin_digests(options))
    parts = {
        "format": str(FORMAT_VERSION),
        "edition": edition,
        "platform": _platform(edition),
        "tf32_override": os.environ.get("NVIDIA_TF32_OVERRIDE", ""),  # TensorRT reads it when it builds.
        **_as_parts(schemas.BUILD_OPTIONS.encode(options)),
    }
    if not options.weight_streaming:
        del parts["weight_streaming"]  # Keys from before this option existed must still match.
    return parts


def _platform(edition: str) -> str:
    """Returns the name of the platform, which is the same for those that can load each other's plans.

    NVIDIA documents TensorRT-RTX's plans as portable between Linux and Windows, and the full edition's as not.
    """
    name = f"{platform.system()} {platform.machine()}"
    if edition.startswith(RTX) and name == "Windows AMD64":
        return "Linux x86_64"  # Released caches have this name.
    return name


def _placement_parts(options: Options, variant: Variant) -> Parts:
    """Returns the parts that only a partitioning's key has."""
    parts = _as_parts(schemas.PLACEMENT_OPTIONS.encode(options.placement))
    if not options.placement.keep_fp32:
        del parts["keep_fp32"]  # Keys from before this option existed must still match.
    parts["overridden"] = json.dumps(variant.overridden)
    if variant.in_place:
        parts["caches in place"] = digest(json.dumps(variant.in_place).encode())
    if options.fixed_sizes:
        parts["fixed dimensions"] = json.dumps(options.fixed_sizes)
    return parts


def _rules_parts(rules: int) -> Parts:
    """Returns the part that names the version of the rules. The keys of version 1 had none."""
    return {"rules": str(rules)} if rules > 1 else {}


def _as_parts(fields: dict[str, object]) -> Parts:
    return {name: json.dumps(value) for name, value in fields.items()}


def _plugin_digests(options: BuildOptions) -> tuple[str, ...]:
    try:
        return tuple(digest(Path(path).read_bytes()) for path in options.plugins)
    except OSError as error:
        raise OptionError(f"Cannot read the TensorRT plugin library {error.filename}: {error.strerror}") from None

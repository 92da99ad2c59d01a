"""What a session keeps in the cache, and under which keys."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trt_ep.errors import CacheMiss, OptionError, TrtEpError
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.options import BuildOptions, Options, Variant
from trt_ep.spec.partitioning import RULES, BuildRecord, Partition, Partitioning
from trt_ep.spec.profiles import Profiles, Ties
from trt_ep.spec.records import Refusals, VerificationResult
from trt_ep.store import payloads, schemas
from trt_ep.store.cache.entry import Header, file_name
from trt_ep.store.cache.folder import Store
from trt_ep.store.cache.key import FORMAT_VERSION, Key, explain_miss
from trt_ep.store.cache.settings import size_limit
from trt_ep.store.codecs import Nullable, Record
from trt_ep.store.consistency import MALFORMED, check_profiles

log = logging.getLogger("trt_ep")

_NO_GPU = "no GPU"

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class StoredPlan:
    """A plan, with what its user must know of it."""

    key: Key
    plan: Bytes
    profiles: Profiles
    record: BuildRecord | None  # Version 1 of the rules kept none.

    @property
    def ties(self) -> Ties:
        """The axes that must be equal in every run of the plan."""
        return self.record.ties if self.record else ()


class Artifacts:
    """One program's view of the cache. With no cache folder, every lookup misses and nothing is kept."""

    def __init__(self, file: ModelFile, variant: Variant, options: Options, device: Device) -> None:
        try:
            self._store = Store(options.cache_dir, size_limit()) if options.cache_dir else None
        except ValueError as error:
            raise OptionError(str(error)) from None
        self.edition = device.edition.label
        self._file = file
        self._may_build = options.build
        self._rules = RULES  # Those of the partitioning in use, whose plans must match it.
        self._refused: set[str] = set()
        self._gpu_name = device.name if device.is_hardware else _NO_GPU
        self._tolerance = "default" if isinstance(options.verify, bool) else repr(options.verify)
        self._is_mended = False
        self._needed, self.targets = targets_for(options, device)
        self._common = {
            "format": str(FORMAT_VERSION),
            "edition": self.edition,
            "platform": f"{platform.system()} {platform.machine()}",
            "tf32_override": os.environ.get("NVIDIA_TF32_OVERRIDE", ""),  # TensorRT reads it when it builds.
            **_parts(
                schemas.BUILD_OPTIONS, dataclasses.replace(options.engine, plugins=_plugin_digests(options.engine))
            ),
        }
        if not options.engine.weight_streaming:
            del self._common["weight_streaming"]  # Keys from before this option must still match.
        self._placement = {
            **_parts(schemas.PLACEMENT_OPTIONS, options.placement),
            "overridden": json.dumps(variant.overridden),
        }
        if variant.in_place:
            self._placement["caches in place"] = digest(json.dumps(variant.in_place).encode())
        if options.fixed_sizes:
            self._placement["fixed dimensions"] = json.dumps(options.fixed_sizes)
        self._about = {"model": file.path.name if file.path else ""}

    def locked(self, key: Key, check_cancelled: Callable[[], None]) -> AbstractContextManager[None]:
        """Keeps other processes from making the same thing meanwhile."""
        return self._store.locked(key, check_cancelled) if self._store else nullcontext()

    def miss(self, key: Key, what: str) -> CacheMiss:
        """The error for `build=False`, which says how the nearest entry differs."""
        why = explain_miss(key, self._store.keys()) if self._store else "it is turned off"
        where = f" in {self._store.root}" if self._store else ""
        return CacheMiss(f"build=False, and the cache{where} lacks {what}: {why}. Build it with: trt-ep build")

    def partitioning_key(self, rules: int = RULES) -> Key:
        """The key of the model's partitioning. Version 1 of the rules called this kind of entry a layout."""
        model = {"model graph or weights": self._file.digest, "external weights": self._file.external_digest()}
        family = model | self._common | self._placement | _rules_part(rules)
        return Key("partitioning" if rules > 1 else "layout", family, {"target": ",".join(self.targets)})

    def load_partitioning(self) -> Partitioning | None:
        """The cached partitioning. One made under older rules serves only a session that may not make a new one."""
        if not self._store:
            return None
        # Only the model says which files it needs, and parsing it takes onnx, so their names are kept too.
        files_key = Key("files", {"model": self._file.digest})
        if files := self._store.get(files_key):
            for location in self._read(files_key, schemas.TEXTS.decode, files.header.about.get("locations")) or ():
                self._file.external(location)
        elif locations := self._file.external_locations:  # Once the model has been parsed.
            self._store.put(files_key, self._about | {"locations": locations})
        for rules in (RULES,) if self._may_build else range(RULES, 0, -1):
            usable = [header for header in self._usable(self.partitioning_key(rules)) if self._rank(header)]
            for header in sorted(usable, key=self._rank, reverse=True):
                entry = self._store.get(header.key)
                if entry and (partitioning := self._read(header.key, payloads.decode, entry.payloads, rules)):
                    self._rules, self._is_mended = rules, self._is_mended or "mended on" in header.key.variant
                    if rules < RULES:
                        log.warning(
                            "%s was built under an older version of trt_ep's rules, and runs without later fixes. "
                            "Build it again with: trt-ep build",
                            self._file.label,
                        )
                    return partitioning
        return None

    def save_partitioning(self, partitioning: Partitioning, mended: bool) -> None:
        """Caches a partitioning. One that `verify` has mended, or its descendant, is kept for this model of GPU."""
        key, self._is_mended = self.partitioning_key(), self._is_mended or mended
        if self._is_mended:
            key = Key(key.kind, key.family, {**key.variant, "mended on": self._gpu_name, "tolerance": self._tolerance})
        about = self._about | {"steps": [partition.backend for partition in partitioning.partitions]}
        self._put_weights(key, about, payloads.encode(partitioning))

    def plan_key(self, partition: Partition, profiles: object = None, ties: Ties = ()) -> Key:
        """The key of a partition's plan. Without profiles, it names only the family."""
        variant = {"target": ",".join(self.targets)}
        if profiles is not None:
            variant["profiles"] = json.dumps(profiles, separators=(",", ":"))
        if ties:
            variant["ties"] = json.dumps(ties, separators=(",", ":"))
        family = dict(zip(("graph", "weights"), partition.digests, strict=True))
        return Key("engine", family | self._common | _rules_part(self._rules), variant)

    def load_plan(self, partition: Partition, serves: Callable[[Profiles, Ties], bool]) -> StoredPlan | None:
        """The newest plan whose profiles will do."""

        def describe(header: Header) -> tuple[Profiles, BuildRecord | None]:
            profiles = schemas.PROFILES.decode(json.loads(header.key.variant["profiles"]))
            record = Nullable(schemas.BUILD_RECORD).decode(header.about.get("receipt"))
            check_profiles(profiles, partition.network, record.ties if record else ())
            return profiles, record

        for header in self._usable(self.plan_key(partition)):
            found = self._read(header.key, describe, header)
            if not (self._store and found):
                continue
            profiles, record = found
            entry = self._store.get(header.key) if serves(profiles, record.ties if record else ()) else None
            if entry and entry.payloads:
                return StoredPlan(header.key, entry.payloads[0], profiles, record)
        return None

    def save_plan(self, partition: Partition, stored: StoredPlan) -> None:
        """Keeps a plan for later sessions."""
        if self._store and stored.record:
            about = {"nodes": partition.nodes, "inputs": partition.boundary[0]}
            about |= {"receipt": schemas.BUILD_RECORD.encode(stored.record)}
            self._put_weights(stored.key, self._about | about, [stored.plan])

    def no_plan(self, partition: Partition, asked: Profiles | None, present: Profiles) -> TrtEpError:
        """The error for a session that may not build, and has no plan for these profiles."""
        return self.miss(self.plan_key(partition, asked), "an engine")

    def refusal(self, stored: StoredPlan, error: Exception) -> TrtEpError:
        """The error for a session that may not build, and whose plan TensorRT refuses."""
        return CacheMiss(f"build=False, and the cached engine {stored.key.id[:12]} does not load: {error}")

    def load_refusals(self, partition: Partition) -> Refusals | None:
        """What the builder has refused for the partition, in any process."""
        return self._load_record(self._refusals_key(partition), schemas.REFUSALS)

    def save_refusals(self, partition: Partition, refusals: Refusals) -> None:
        """Keeps the builder's refusals, so that later sessions do not try those builds."""
        self.save_blob(self._refusals_key(partition), json.dumps(schemas.REFUSALS.encode(refusals)).encode())

    def load_verification(self, plan: Key) -> VerificationResult | None:
        """What `verify` found of a plan on this model of GPU."""
        return self._load_record(self._finding_key(plan), schemas.VERIFICATION_RESULT)

    def save_verification(self, plan: Key, finding: VerificationResult) -> None:
        """Keeps what `verify` found, so that a warm start checks nothing."""
        self.save_blob(self._finding_key(plan), json.dumps(schemas.VERIFICATION_RESULT.encode(finding)).encode())

    def pass_over(self, stored: StoredPlan) -> None:
        """Stops offering a plan that TensorRT refuses. The file stays, since the cause may lie in this machine."""
        self._refused.add(stored.key.id)

    def timing_key(self) -> Key:
        """The key of the full edition's kernel timings."""
        return Key("timing", {"edition": self.edition, "gpu": self._gpu_name})

    def kernels_key(self, stored: StoredPlan) -> Key:
        """The key of the kernels that TensorRT-RTX compiles for a plan."""
        return Key("kernels", {"engine": stored.key.id, "gpu": self._gpu_name})

    def load_blob(self, key: Key) -> bytes:
        """An entry's one payload, or nothing."""
        entry = self._store.get(key) if self._store else None
        return bytes(entry.payloads[0]) if entry and entry.payloads else b""

    def save_blob(self, key: Key, blob: bytes) -> None:
        """Keeps an entry with one payload."""
        if self._store and blob:
            self._store.put(key, self._about, [blob])

    def _put_weights(self, key: Key, about: Mapping[str, object], blobs: Sequence[Bytes]) -> None:
        """Stores an entry that was made from the model's weights, unless those may differ from what its key says.

        External data is mapped, so it can change while it is read. The entry's checksum is taken before the last look
        at the files, and so fails if they change while the entry is being written.
        """
        if self._store:
            self._store.put(key, about, blobs, self._file.is_untouched)
        else:
            self._file.check_unchanged()

    def _load_record(self, key: Key, schema: Record[Stored]) -> Stored | None:
        blob = self.load_blob(key)
        return self._read(key, lambda: schema.decode(json.loads(blob))) if blob else None

    def _read(self, key: Key, reader: Callable[..., Stored], *arguments: object) -> Stored | None:
        """Drops an entry that passes its checksum and still makes no sense."""
        try:
            return reader(*arguments)
        except MALFORMED:
            if self._store:
                self._store.discard(file_name(key), "is malformed")
            return None

    def _refusals_key(self, partition: Partition) -> Key:
        return Key("refusals", self.plan_key(partition).parts | {"build_timeout": self._placement["build_timeout"]})

    def _finding_key(self, plan: Key) -> Key:
        return Key("finding", {"engine": plan.id, "gpu": self._gpu_name, "tolerance": self._tolerance})

    def _rank(self, partitioning: Header) -> int:
        """0 if it was mended for others. With no GPU, what is mended is the conversion, which every GPU shares."""
        variant = partitioning.key.variant
        if "mended on" not in variant:
            return 1
        by_gpu = {_NO_GPU: 2, self._gpu_name: 4}.get(variant["mended on"], 0)
        return by_gpu and {"default": by_gpu, self._tolerance: by_gpu + 1}.get(variant.get("tolerance", ""), 0)

    def _usable(self, key: Key) -> Iterator[Header]:
        for header in self._store.family(key) if self._store else ():
            targets = header.key.variant.get("target", "").split(",")
            if header.key.id not in self._refused and self._needed.issubset(targets):
                yield header


def targets_for(options: Options, device: Device) -> tuple[frozenset[str], tuple[str, ...]]:
    """What an entry must have been built for to be of use, and what to build for."""
    if not options.targets and device.architecture is None:
        return frozenset(), device.edition.portable_targets
    compatible = options.engine.hardware_compatible
    targets = options.targets or device.edition.targets_of(device.architecture or "", device.name, compatible)
    return frozenset(targets), targets


def _rules_part(rules: int) -> dict[str, str]:
    return {"rules": str(rules)} if rules > 1 else {}


def _parts(schema: Record[Stored], options: Stored) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in schema.encode(options).items()}


def _plugin_digests(options: BuildOptions) -> tuple[str, ...]:
    try:
        return tuple(digest(Path(path).read_bytes()) for path in options.plugins)
    except OSError as error:
        raise OptionError(f"Cannot read the TensorRT plugin library {error.filename}: {error.strerror}") from None

"""Loads and saves what a program keeps in the cache."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trt_ep.errors import CacheMiss, OptionError, TrtEpError
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import RULES, BuildRecord, Partition, Partitioning
from trt_ep.spec.profiles import Profiles, Ties
from trt_ep.spec.records import Refusals, VerificationResult
from trt_ep.store import payloads, schemas
from trt_ep.store.cache.entry import Header, file_name
from trt_ep.store.cache.folder import Store
from trt_ep.store.cache.key import Key, explain_miss
from trt_ep.store.cache.settings import size_limit
from trt_ep.store.codecs import Nullable, Record
from trt_ep.store.consistency import MALFORMED, check_profiles
from trt_ep.store.keys import CacheKeys, is_repaired, profiles_in

log = logging.getLogger("trt_ep")

_BUILD_RECORD = "receipt"  # Released caches keep a plan's BuildRecord under this name.

Stored = TypeVar("Stored")

# A cache that cannot be written is verified once in each process, which keeps the results here.
_unstored_results: dict[tuple[Path, str], VerificationResult] = {}


@dataclass(frozen=True)
class StoredPlan:
    """A serialized engine, with its key, its profiles and the record of its build."""

    key: Key
    plan: Bytes
    profiles: Profiles
    record: BuildRecord | None  # Version 1 of the rules kept no record.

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
        self.keys = CacheKeys(file, variant, options, device)
        self.edition = device.edition.label
        self.targets = self.keys.targets
        self._file = file
        self._may_build = options.build
        self._refused_plans: set[str] = set()
        self._is_repaired = False  # Whether the partitioning in use descends from one that `verify` repaired.
        self._about = {"model": file.path.name if file.path else ""}

    def locked(self, key: Key, check_cancelled: Callable[[], None]) -> AbstractContextManager[None]:
        """Returns a lock that keeps other processes from making the same entry at the same time."""
        return self._store.locked(key, check_cancelled) if self._store else nullcontext()

    def why_missing(self, key: Key) -> str:
        """Returns a phrase for the log, which says how the cache's nearest entry differs. Profiles can fill pages."""
        return explain_miss(key, self._store.keys(), unquoted=["profiles"]) if self._store else "it is turned off"

    def miss(self, key: Key, what: str) -> CacheMiss:
        """Returns the error for a miss under `build=False`, which says how the nearest entry differs."""
        why = explain_miss(key, self._store.keys()) if self._store else "it is turned off"
        where = f" in {self._store.root}" if self._store else ""
        return CacheMiss(f"build=False, and the cache{where} lacks {what}: {why}. Build it with: trt-ep build")

    def load_partitioning(self) -> Partitioning | None:
        """Returns the cached partitioning, or None. One made under older rules serves only if `build=False`."""
        if not self._store:
            return None
        self._find_external_files(self._store)
        for rules in (RULES,) if self._may_build else range(RULES, 0, -1):
            keys = [header.key for header in self._usable(self.keys.partitioning(rules))]
            for key in sorted(filter(self.keys.preference, keys), key=self.keys.preference, reverse=True):
                entry = self._store.get(key)
                partitioning = self._read(key, payloads.decode, entry.payloads, rules) if entry else None
                if partitioning is None:
                    continue
                self.keys.rules = rules
                self._is_repaired |= is_repaired(key)
                if rules < RULES:
                    log.warning(
                        "%s was built under an older version of trt_ep's rules, and runs without later fixes. "
                        "Build it again with: trt-ep build",
                        self._file.label,
                    )
                return partitioning
        return None

    def save_partitioning(self, partitioning: Partitioning, repaired: bool) -> None:
        """Caches a partitioning. One that `verify` has repaired, or its descendant, is kept for this model of GPU."""
        if self._store:
            self._find_external_files(self._store)
        self._is_repaired |= repaired
        key = self.keys.repaired_partitioning() if self._is_repaired else self.keys.partitioning()
        about = self._about | {"steps": [partition.backend for partition in partitioning.partitions]}
        self._put_if_model_unchanged(key, about, payloads.encode(partitioning))

    def load_plan(self, partition: Partition, serves: Callable[[Profiles, Ties], bool]) -> StoredPlan | None:
        """Returns the partition's newest plan whose profiles and ties `serves` accepts, or None."""
        if not self._store:
            return None
        for header in self._usable(self.keys.plan(partition)):
            described = self._read(header.key, _describe_plan, header, partition)
            if described is None or not serves(described.profiles, described.ties):
                continue
            entry = self._store.get(header.key)
            if entry and entry.payloads:
                return dataclasses.replace(described, plan=entry.payloads[0])
        return None

    def save_plan(self, partition: Partition, stored: StoredPlan) -> None:
        """Keeps a plan for later sessions."""
        if self._store and stored.record:
            about = {
                **self._about,
                "nodes": partition.nodes,
                "inputs": [spec.name for spec in partition.inputs],
                _BUILD_RECORD: schemas.BUILD_RECORD.encode(stored.record),
            }
            self._put_if_model_unchanged(stored.key, about, [stored.plan])

    def no_plan(self, partition: Partition, asked: Profiles | None, present: Profiles) -> TrtEpError:
        """Returns the error for a session that may not build, and has no plan for these profiles."""
        return self.miss(self.keys.plan(partition, asked), "an engine")

    def refusal(self, stored: StoredPlan, error: Exception) -> TrtEpError:
        """Returns the error for a session that may not build, and whose plan TensorRT refuses."""
        return CacheMiss(f"build=False, and the cached engine {stored.key.id[:12]} does not load: {error}")

    def load_refusals(self, partition: Partition) -> Refusals | None:
        """Returns what the builder has refused for the partition in any process, or None."""
        return self._load_record(self.keys.refusals(partition), schemas.REFUSALS)

    def save_refusals(self, partition: Partition, refusals: Refusals) -> None:
        """Keeps the builder's refusals, so that later sessions do not try those builds."""
        self.save_blob(self.keys.refusals(partition), json.dumps(schemas.REFUSALS.encode(refusals)).encode())

    def load_verification(self, plan: Key) -> VerificationResult | None:
        """Returns what `verify` found of a plan on this model of GPU, or None."""
        key = self.keys.verification(plan)
        if not self._store:
            return None
        return _unstored_results.get((self._store.root, key.id)) or self._load_record(key, schemas.VERIFICATION_RESULT)

    def save_verification(self, plan: Key, result: VerificationResult) -> None:
        """Keeps what `verify` found, so that a warm start checks nothing."""
        key = self.keys.verification(plan)
        blob = json.dumps(schemas.VERIFICATION_RESULT.encode(result)).encode()
        if self._store and not self._store.put(key, self._about, [blob]):
            _unstored_results[self._store.root, key.id] = result

    def pass_over(self, stored: StoredPlan) -> None:
        """Stops offering a plan that TensorRT refuses. The file stays, since the cause may lie in this machine."""
        self._refused_plans.add(stored.key.id)

    def load_blob(self, key: Key) -> bytes:
        """Returns an entry's one payload, or no bytes if there is no such entry."""
        entry = self._store.get(key) if self._store else None
        return bytes(entry.payloads[0]) if entry and entry.payloads else b""

    def save_blob(self, key: Key, blob: bytes) -> None:
        """Keeps an entry with one payload."""
        if self._store and blob:
            self._store.put(key, self._about, [blob])

    def close(self) -> None:
        """Lets go of any plans that it holds. The cache holds none."""

    def _find_external_files(self, store: Store) -> None:
        """Maps the model's external data files, which the partitioning's key covers.

        Only the model names them, and parsing it needs onnx, which a warm start avoids. So their names are cached.
        """
        key = self.keys.external_files()
        entry = store.get(key)
        if entry:
            for location in self._read(key, schemas.TEXTS.decode, entry.header.about.get("locations")) or ():
                self._file.external(location)
        elif self._file.external_locations:  # They are known once the model has been parsed.
            store.put(key, self._about | {"locations": self._file.external_locations})

    def _put_if_model_unchanged(self, key: Key, about: Mapping[str, object], blobs: Sequence[Bytes]) -> None:
        """Stores an entry that was made from the model's weights, unless the files that hold those have changed.

        External data is mapped, so it can change while it is read. The files are checked after the entry's checksum is
        taken. If they change later still, while the entry is being written, the entry fails that checksum.
        """
        if self._store:
            self._store.put(key, about, blobs, self._file.is_untouched)
        else:
            self._file.check_unchanged()

    def _load_record(self, key: Key, schema: Record[Stored]) -> Stored | None:
        blob = self.load_blob(key)
        return self._read(key, lambda: schema.decode(json.loads(blob))) if blob else None

    def _read(self, key: Key, reader: Callable[..., Stored], *arguments: object) -> Stored | None:
        """Returns what `reader` makes of an entry. If the entry is malformed, drops it and returns None."""
        try:
            return reader(*arguments)
        except MALFORMED:
            if self._store:
                self._store.discard(file_name(key), "is malformed")
            return None

    def _usable(self, key: Key) -> Iterator[Header]:
        """Yields the entries of the key's family that this device can use, newest first."""
        for header in self._store.family(key) if self._store else ():
            if header.key.id not in self._refused_plans and self.keys.suits_device(header.key):
                yield header


def _describe_plan(header: Header, partition: Partition) -> StoredPlan:
    """Returns all that a header says of its plan, without the plan's bytes. Raises one of MALFORMED."""
    record = Nullable(schemas.BUILD_RECORD).decode(header.about.get(_BUILD_RECORD))
    described = StoredPlan(header.key, b"", profiles_in(header.key), record)
    check_profiles(described.profiles, partition.network, described.ties)
    return described

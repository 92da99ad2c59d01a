"""What a session keeps in the cache, and under which keys."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_ep.cache.entry import Header
from trt_ep.cache.key import FORMAT_VERSION, Key, explain_miss
from trt_ep.cache.settings import size_limit
from trt_ep.cache.store import Store
from trt_ep.errors import CacheMiss, OptionError
from trt_ep.gpu.device import Device
from trt_ep.host.model_file import ModelFile
from trt_ep.spec.digest import digest
from trt_ep.spec.options import BuildOptions, Options
from trt_ep.spec.partitioning import Bytes, Layout, Signature, StepSpec, Subgraph
from trt_ep.spec.profiles import Profile, profile_from_json


@dataclass(frozen=True)
class BuiltEngine:
    key: Key
    plan: Bytes
    profiles: tuple[Profile, ...]
    learned: bool  # Whether the last profile grew from shapes that runs showed.
    precision_note: str | None  # Why it is not in the precision that was asked for.


class Records:
    """With no cache folder, every lookup misses and nothing is kept."""

    def __init__(self, file: ModelFile, overridden: Sequence[str], options: Options, device: Device) -> None:
        try:
            self._store = Store(options.cache_dir, size_limit()) if options.cache_dir else None
        except ValueError as error:
            raise OptionError(str(error)) from None
        self._file = file
        self._refused: set[str] = set()
        self._gpu_name = device.name
        self._needed, self.targets = _targets(options, device)
        self._common = {
            "format": str(FORMAT_VERSION),
            "edition": device.edition.label,
            "platform": f"{platform.system()} {platform.machine()}",
            "tf32_override": os.environ.get("NVIDIA_TF32_OVERRIDE", ""),  # TensorRT reads it when it builds.
            **_parts(dataclasses.replace(options.engine, plugins=_plugin_digests(options.engine))),
        }
        self._placement = {**_parts(options.placement), "overridden": json.dumps(sorted(overridden))}
        self._model_name = file.path.name if file.path else ""

    def locked(self, key: Key, check_cancelled: Callable[[], None]) -> AbstractContextManager[None]:
        return self._store.locked(key, check_cancelled) if self._store else nullcontext()

    def miss(self, key: Key, what: str) -> CacheMiss:
        why = explain_miss(key, self._store.keys()) if self._store else "it is turned off"
        where = f" in {self._store.root}" if self._store else ""
        return CacheMiss(f"build=False, and the cache{where} lacks {what}: {why}. Build it with: trt-ep build")

    # Layouts

    def layout_key(self) -> Key:
        family = {
            "model graph or weights": self._file.digest,
            "external weights": self._file.external_digest(),
            **self._common,
            **self._placement,
        }
        return Key("layout", family, {"target": ",".join(self.targets)})

    def load_layout(self) -> Layout | None:
        if not self._store:
            return None
        # Only the model says which files it needs, and parsing it takes onnx, so their names are kept too.
        if files := self._store.get(self._files_key()):
            for location in files.header.about["locations"]:
                self._file.external(location)
        elif locations := self._file.external_locations:  # Once the model has been parsed.
            self._store.put(self._files_key(), {"model": self._model_name, "locations": locations})
        for header in self._usable(self.layout_key()):
            if entry := self._store.get(header.key):
                return _decode_layout(entry.payloads)
        return None

    def save_layout(self, layout: Layout) -> None:
        about = {"model": self._model_name, "steps": [step.backend for step in layout.steps]}
        if self._store:
            self._store.put(self.layout_key(), about, _encode_layout(layout))

    def _files_key(self) -> Key:
        return Key("files", {"model": self._file.digest})

    # Engines

    def engine_key(self, step: StepSpec, profiles: object = None) -> Key:
        variant = {"target": ",".join(self.targets)}
        if profiles is not None:
            variant["profiles"] = json.dumps(profiles, separators=(",", ":"))
        return Key("engine", {"graph": step.graph_digest, "weights": step.weights_digest, **self._common}, variant)

    def load_engine(self, step: StepSpec, serves: Callable[[tuple[Profile, ...]], bool]) -> BuiltEngine | None:
        for header in self._usable(self.engine_key(step)):
            profiles = tuple(map(profile_from_json, json.loads(header.key.variant["profiles"])))
            if self._store and serves(profiles) and (entry := self._store.get(header.key)):
                about = entry.header.about
                return BuiltEngine(header.key, entry.payloads[0], profiles, about["learned"], about["precision_note"])
        return None

    def save_engine(self, step: StepSpec, engine: BuiltEngine) -> None:
        about = {
            "model": self._model_name,
            "nodes": len(step.nodes),
            "inputs": [spec.name for spec in step.inputs],
            "learned": engine.learned,
            "precision_note": engine.precision_note,
        }
        if self._store:
            self._store.put(engine.key, about, [engine.plan])

    def pass_over(self, engine: BuiltEngine) -> None:
        """For a plan that TensorRT refuses. The file stays, since the cause may lie in this machine."""
        self._refused.add(engine.key.id)

    # TensorRT's own caches

    def timing_key(self) -> Key:
        return Key("timing", {"edition": self._common["edition"], "gpu": self._gpu_name})

    def kernels_key(self, engine: BuiltEngine) -> Key:
        return Key("kernels", {"engine": engine.key.id, "gpu": self._gpu_name})

    def load_blob(self, key: Key) -> bytes:
        entry = self._store.get(key) if self._store else None
        return bytes(entry.payloads[0]) if entry else b""

    def save_blob(self, key: Key, blob: bytes) -> None:
        if self._store and blob:
            self._store.put(key, {"model": self._model_name}, [blob])

    def _usable(self, key: Key) -> Iterator[Header]:
        for header in self._store.family(key) if self._store else ():
            if header.key.id not in self._refused and self._needed.issubset(header.key.variant["target"].split(",")):
                yield header


def _targets(options: Options, device: Device) -> tuple[frozenset[str], tuple[str, ...]]:
    """What an entry must have been built for to be of use, and what to build for."""
    portable = device.edition.portable_targets
    if options.targets:
        return frozenset(options.targets), options.targets
    if device.architecture is None:
        return frozenset(), portable
    own = device.edition.target_of(
        device.architecture, device.name.replace(",", ""), options.engine.hardware_compatible
    )
    return frozenset([own]), portable if own in portable else (own,)


def _parts(options: Any) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in dataclasses.asdict(options).items()}


def _plugin_digests(options: BuildOptions) -> tuple[str, ...]:
    try:
        return tuple(digest(Path(path).read_bytes()) for path in options.plugins)
    except OSError as error:
        raise OptionError(f"Cannot read the TensorRT plugin library {error.filename}: {error.strerror}") from None


def _encode_layout(layout: Layout) -> list[Bytes]:
    fields = {
        "signature": dataclasses.asdict(layout.signature),
        "symbols": layout.symbols,
        "steps": [dataclasses.asdict(step) for step in layout.steps],
        "fingerprint": layout.fingerprint,
        "rejected": list(layout.rejected.items()),
        "cuts": list(layout.cuts.items()),
        "fallbacks": [(index, list(subgraph.weights)) for index, subgraph in layout.fallbacks.items()],
    }
    blobs = (blob for subgraph in layout.fallbacks.values() for blob in (subgraph.model, *subgraph.weights.values()))
    return [json.dumps(fields).encode(), *blobs]


def _decode_layout(payloads: Sequence[memoryview]) -> Layout:
    blobs = iter(payloads)
    fields: Mapping[str, Any] = json.loads(bytes(next(blobs)))
    return Layout(
        Signature.from_json(fields["signature"]),
        {symbol: (name, axis) for symbol, (name, axis) in fields["symbols"].items()},
        tuple(map(StepSpec.from_json, fields["steps"])),
        fields["fingerprint"],
        dict(fields["rejected"]),
        {(before, after): why for (before, after), why in fields["cuts"]},
        {
            index: Subgraph(bytes(next(blobs)), {name: next(blobs) for name in weights})
            for index, weights in fields["fallbacks"]
        },
    )

"""Opens a compiled file where it lies, without onnx, and says what is wrong with one that cannot be used."""

from __future__ import annotations

import base64
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from trt_ep.errors import DeviceError, Fail, InvalidProtobuf, NoSuchFile
from trt_ep.gpu.device import Device
from trt_ep.graph.io import wire
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.wire import Message
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.options import BuildOptions, FixedSizes, Variant
from trt_ep.spec.partitioning import BuildRecord, Partitioning, Subgraph
from trt_ep.spec.profiles import Profiles
from trt_ep.store.compiled import manifest as file_format
from trt_ep.store.compiled.manifest import Manifest, Part
from trt_ep.store.consistency import MALFORMED, check_partitioning, check_profiles

ADVICE = "trt-ep build MODEL --output FILE.onnx"


@dataclass(frozen=True)
class Contents:
    """What a compiled file holds. Each engine's plan, profiles and record are under its partition's identity."""

    partitioning: Partitioning
    plans: Mapping[object, tuple[Bytes, Profiles, BuildRecord | None]]
    options: BuildOptions = dataclasses.field(default_factory=BuildOptions)
    profiles: tuple[Mapping[str, object], ...] = ()
    fixed_sizes: FixedSizes = ()
    variants: Mapping[Variant, Contents] = dataclasses.field(default_factory=dict)


def is_compiled(file: ModelFile) -> bool:
    """Whether the file is a compiled file of trt_ep's, or has an EPContext node of some other provider's."""
    try:
        model = Message(file.data)
        if file_format.FORMAT_KEY.encode() in _metadata(model):
            return True
        has_domain = any(opset.text(wire.OPSET_DOMAIN) == file_format.DOMAIN for opset in model.messages(wire.OPSETS))
        nodes = model.message(wire.GRAPH).all(wire.NODES) if has_domain else ()
        return any(wire.op_type(node) == file_format.OPERATOR for node in nodes)
    except ValueError:  # Loading the model will say what is wrong with it.
        return False


def read(file: ModelFile, device: Device) -> Contents | None:
    """Returns the checked contents of a compiled file, or None if another provider wrote it."""
    model = Message(file.data)
    metadata = _metadata(model)
    version = metadata.get(file_format.FORMAT_KEY.encode())
    if version is None:
        return None
    if bytes(version).isdigit() and int(version[:9]) > file_format.FORMAT_VERSION:
        raise InvalidProtobuf(
            f"{file.label} is in format {bytes(version[:9]).decode()} of compiled files, and this trt_ep reads up to "
            f"{file_format.FORMAT_VERSION}. Upgrade trt_ep, or build the file again with: {ADVICE}"
        )
    body = file.data[: -file_format.CHECKSUM_BYTES]
    checksum = file.data[-file_format.CHECKSUM_BYTES :]
    is_intact = digest(memoryview(body)).encode() == checksum
    try:
        manifest = Manifest.from_json(bytes(metadata[file_format.MANIFEST_KEY.encode()]))
        contents = _Reader(file, device, model.message(wire.GRAPH), manifest, is_intact).contents()
    except MALFORMED:
        raise damaged(file, "it fails its checksum" if not is_intact else "its manifest does not fit it") from None
    if not is_intact:
        raise damaged(file, "it fails its checksum")
    return contents


def damaged(file: ModelFile, how: str) -> InvalidProtobuf:
    """Returns the error for a file that is not as it was written."""
    return InvalidProtobuf(
        f"{file.label} is damaged, or has been edited: {how}. Copy it again, or build it again with: {ADVICE}"
    )


def file_beside(file: ModelFile, location: str) -> memoryview:
    """Returns the bytes of a plan or data file that the compiled file names. It must be in the same folder."""
    if PurePath(location).anchor or ".." in PurePath(location).parts:
        raise Fail(f"{file.label} names the file {location!r}, which is outside its folder")
    try:
        return file.external(location)
    except NoSuchFile as error:
        raise NoSuchFile(f"{error}. A compiled file and the files beside it must be copied together.") from None


class _Reader:
    """Reads a file by its manifest. One that fails its checksum is still read, to name the part that differs."""

    def __init__(self, file: ModelFile, device: Device, graph: Message, manifest: Manifest, is_intact: bool) -> None:
        self._file = file
        self._device = device
        self._graph = graph
        self._manifest = manifest
        self._is_intact = is_intact

    def contents(self) -> Contents:
        manifest = self._manifest
        plans = {}
        fallbacks = {}
        for at, (partition, part) in enumerate(zip(manifest.partitioning.partitions, manifest.parts, strict=True)):
            graph = self._graph
            for position, (_, wanted) in zip(part.ifs, partition.guard, strict=True):
                branches = attributes_of(graph.all(wire.NODES)[position])
                graph = branches[file_format.BRANCHES[wanted]].message(wire.BODY)
            nodes = graph.all(wire.NODES)[part.start : part.start + part.count]
            if partition.backend == "fallback":
                fallbacks[at] = self._fallback(part, nodes)
            else:
                check_profiles(part.profiles, partition.network, part.record.ties if part.record else ())
                plans[partition.identity] = self._plan(part, attributes_of(nodes[0])), part.profiles, part.record
        if manifest.data_file:
            weights = {name: data for each in fallbacks.values() for name, data in each.weights.items()}
            if digest(*weights.values()) != manifest.data_digest:
                raise damaged(self._file, f"the weights in {manifest.data_file!r} fail their checksum")
        partitioning = dataclasses.replace(manifest.partitioning, fallbacks=fallbacks)
        check_partitioning(partitioning)
        variants = {Variant(in_place=caches): self._variant(at) for caches, at in manifest.in_place}
        return Contents(partitioning, plans, manifest.options, manifest.profiles, manifest.fixed_sizes, variants)

    def _variant(self, position: int) -> Contents:
        """Reads the compiled file in an initializer. The outer file's checksum covers it."""
        model = Message(Message(self._graph.all(wire.INITIALIZERS)[position]).last(wire.RAW_DATA))
        manifest = Manifest.from_json(bytes(_metadata(model)[file_format.MANIFEST_KEY.encode()]))
        if manifest.in_place:
            raise ValueError("a variant has no variants")
        return _Reader(self._file, self._device, model.message(wire.GRAPH), manifest, self._is_intact).contents()

    def _plan(self, part: Part, attributes: Mapping[str, Message]) -> Bytes:
        self._check_device(attributes["ep_sdk_version"].text(wire.STRING))
        plan = attributes["ep_cache_context"].last(wire.STRING)
        where = "an embedded plan"
        is_embedded = attributes["embed_mode"].number(wire.INTEGER)
        if not is_embedded:
            location = os.fsdecode(bytes(plan[:4096]))
            plan = file_beside(self._file, location)
            where = f"the plan in {location!r}"
        if is_embedded and self._is_intact:  # The file's own checksum covers the plan.
            return plan
        if not part.record or digest(plan) != part.record.plan:
            raise damaged(self._file, f"{where} fails its checksum")
        return plan

    def _fallback(self, part: Part, nodes: list[memoryview]) -> Subgraph:
        initializers = self._graph.all(wire.INITIALIZERS)
        graph = [chunk for node in nodes for chunk in wire.field(wire.NODES, [node])]
        graph += (chunk for at in part.constants for chunk in wire.field(wire.INITIALIZERS, [initializers[at]]))
        # Protobuf merges a message that comes twice, so the nodes and constants can follow the rest of the model.
        model = b"".join([base64.b64decode(part.frame), *wire.field(wire.GRAPH, graph)])
        data = file_beside(self._file, self._manifest.data_file) if part.weights else memoryview(b"")
        return Subgraph(model, {name: data[start : start + size] for name, (start, size) in part.weights.items()})

    def _check_device(self, built_with: str) -> None:
        """Raises DeviceError unless the device has the TensorRT and the GPU that the file was built for."""
        device = self._device
        edition = device.edition
        label = self._file.label
        targets = self._manifest.targets
        if built_with != edition.label:
            differs = "version" if built_with.partition(" ")[0] == edition.name else "edition"
            raise DeviceError(
                f"{label} needs another {differs} of TensorRT: it was built with {built_with[:40]!r}, and this is "
                f"{edition.label!r}. Install that one, or build the file again with: {ADVICE}"
            )
        if device.architecture and self._is_intact:
            compatible = self._manifest.options.hardware_compatible
            if not set(edition.targets_of(device.architecture, device.name, compatible)).issubset(targets):
                how = f" --target {device.architecture}" if device.architecture in edition.known_targets else ", here"
                raise DeviceError(
                    f"{label} was built for {', '.join(targets)}, and this GPU, {device.name}, is "
                    f"{device.architecture}. Build the file again with: {ADVICE}{how}"
                )


def _metadata(model: Message) -> dict[bytes, memoryview]:
    return {bytes(entry.last(wire.KEY)): entry.last(wire.VALUE) for entry in model.messages(wire.METADATA)}


def attributes_of(node: memoryview) -> dict[str, Message]:
    """Returns a serialized node's attributes, by name."""
    return {each.text(wire.ATTRIBUTE_NAME): each for each in Message(node).messages(wire.ATTRIBUTES)}

"""Opens the EPContext models of ONNX Runtime's TensorRT providers. They have no manifest, so each engine is asked."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from trt_ep.compiler.partitioner import describe
from trt_ep.compiler.source import PartitionSource, Source
from trt_ep.errors import DeviceError, InvalidGraph
from trt_ep.gpu import vendor_log
from trt_ep.gpu.device import Device, EngineOrigin
from trt_ep.gpu.inspection import inspect_engine
from trt_ep.graph.io import wire
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.nodes import label
from trt_ep.graph.partition.grouping import Group
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.spec import dtypes
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.options import Variant
from trt_ep.spec.partitioning import Constraints, Network, Partition, Partitioning, Port, TensorSpec
from trt_ep.spec.profiles import LARGEST_SIZE, Profiles, Span
from trt_ep.store.compiled import manifest as layout
from trt_ep.store.compiled.reader import ADVICE, Contents, attributes_of, damaged, file_beside

_PLAN_MARK = slice(1, 4)  # A plan begins with "ftrt", "ptrt" or "vtrt".
_REASON = "the provider that compiled the model left it to ONNX Runtime"


def read(file: ModelFile, device: Device, source: Source) -> Contents:
    """The contents of another provider's file. The device must be current. `source` is for the emulator alone."""
    contexts, bare = {}, copy.copy(file)

    def take_attributes(node: memoryview) -> bytes:
        """So that plans stay where they lie."""
        if wire.op_type(node) != layout.OPERATOR:
            return bytes(node)
        contexts[wire.Message(node).text(wire.OUTPUTS)] = attributes_of(node)
        return wire.without(node, wire.ATTRIBUTES)

    try:
        bare.data = wire.rewrite(
            memoryview(file.data), wire.GRAPH, lambda graph: wire.rewrite(graph, wire.NODES, take_attributes)
        )
    except ValueError:
        raise damaged(file, "it is not a whole ONNX model") from None
    prepared = Prepared.load(bare, Variant(), None, analyse=False)
    if any(_is_context(node) and node.graph is not prepared.model.graph for node in prepared.model.graph.all_nodes()):
        raise InvalidGraph(f"{file.label} has an EPContext node inside a branch or loop. Build it again with: {ADVICE}")
    plans = {node: _plan(file, node, contexts) for node in prepared.nodes if _is_context(node)}
    engines, found = {}, {}
    for node, plan in plans.items():
        what = f"the engine of {label(node)} in {file.label}"
        partition, profiles = _inspect(prepared, node, plan, what, device, source)
        engines[node], found[partition.identity] = partition, (plan, profiles, None)
        types = {spec.name: ir.DataType(dtypes.BY_NAME[spec.type].onnx) for spec in partition.outputs}
        for value in (value for value in node.outputs if value.name in types):
            value.type = ir.TensorType(types[value.name or ""])
    runs = itertools.groupby(prepared.nodes, lambda node: node in plans and node)
    groups = [Group(False, tuple(nodes)) for _, nodes in runs]
    partitioning = describe(prepared, groups, dict.fromkeys(prepared.nodes, _REASON), {}, Constraints(), False, False)
    partitions, fallbacks = list(partitioning.partitions), dict(partitioning.fallbacks)
    for at, group in enumerate(groups, len(partitions) - len(groups)):
        if group.nodes[0] in engines:
            partitions[at] = engines[group.nodes[0]]
            del fallbacks[at]
    made = {spec.name: spec for partition in engines.values() for spec in partition.outputs}
    for spec in (spec for spec in prepared.signature.outputs if spec.type and spec.name in made):
        _check_type(spec, made[spec.name].type, file.label)
    ranks = {spec.name: len(spec.shape) for spec in prepared.signature.inputs if spec.shape}
    for spec in (spec for partition in engines.values() for spec in partition.inputs if spec.name in ranks):
        if (rank := len(spec.shape or ())) != ranks[spec.name]:
            raise InvalidGraph(f"{spec.name!r} has rank {ranks[spec.name]} in {file.label}, and {rank} in its engine")
    signature = dataclasses.replace(prepared.signature, overridable=())
    changes: dict[str, Any] = {"signature": signature, "partitions": tuple(partitions), "fallbacks": fallbacks}
    return Contents(dataclasses.replace(partitioning, **changes), found)


def _inspect(
    prepared: Prepared, node: ir.Node, plan: Bytes, what: str, device: Device, source: Source
) -> tuple[Partition, Profiles]:
    """The node as a partition. These providers give an engine's tensors the model's own names."""
    inputs, needed = (tuple(map(prepared.spec, side)) for side in prepared.boundary((node,)))
    declared = Partition("tensorrt", 1, inputs, needed, {layout.OPERATOR: 1}, 0.0, {}, (digest(plan), ""))
    engine = device.load_engine(plan, _origin(device, source, prepared, declared))
    if engine is None:
        raise DeviceError(
            f"{device.edition.label} refuses {what}{vendor_log.report()}. It is damaged, or for another edition, "
            f"version or GPU. Build the file again with: {ADVICE}"
        )
    try:
        network, profiles = inspect_engine(engine, device.edition.trt)
        may_be_stripped = engine.refittable
    finally:
        del engine
    if may_be_stripped:
        raise InvalidGraph(f"The weights of {what} may have been stripped. Build the file again with: {ADVICE}")
    if missing := {spec.name for spec in needed}.difference(port.name for port in network.outputs):
        raise InvalidGraph(f"The model needs the tensor {min(missing)!r}, which {what} does not give")
    known = {spec.name: spec for spec in (*inputs, *map(prepared.spec, node.outputs))}
    inputs, outputs = (
        tuple(_spec(p, known.get(p.name), what) for p in ports) for ports in (network.inputs, network.outputs)
    )
    return dataclasses.replace(declared, inputs=inputs, outputs=outputs, network=network), profiles


def _origin(device: Device, source: Source, prepared: Prepared, partition: Partition) -> EngineOrigin:
    """The emulator cannot look into a plan. It takes the tensors from the source, and allows them any size."""
    twin = PartitionSource(source, Partitioning(prepared.signature, {}, ()), partition).original
    if device.architecture:
        return EngineOrigin(Network(), (), None, twin)
    known = source.prepared(refined=True)
    source.nodes_of(known, partition)  # This raises if the source is another model.
    inputs, outputs = (tuple(_port(known.spec_named(name)) for name in side) for side in partition.boundary)
    profile = tuple(tuple(Span(n, n, n) if n >= 0 else Span(0, 1, LARGEST_SIZE) for n in port.shape) for port in inputs)
    return EngineOrigin(Network(inputs, outputs), (profile,), None, twin)


def _is_context(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (layout.DOMAIN, layout.OPERATOR)


def _plan(file: ModelFile, node: ir.Node, contexts: Mapping[str, Mapping[str, wire.Message]]) -> Bytes:
    """`contexts` has each node's attributes, by the name of its last output."""
    attributes, absent = contexts.get(node.outputs[-1].name or "", {}), wire.Message(b"")
    provider = attributes.get("source", absent).text(wire.STRING)
    context = attributes.get("ep_cache_context", absent).last(wire.STRING)
    if provider == layout.OWN_SOURCE:
        raise damaged(file, "its manifest is gone")
    if not context:
        raise InvalidGraph(f"{file.label}: {label(node)} holds no engine")
    plan = context
    if "embed_mode" in attributes and not attributes["embed_mode"].number(wire.INTEGER):
        location = os.fsdecode(bytes(context[:4096]))
        if location.endswith(".stripped.engine"):
            raise InvalidGraph(f"{file.label} names an engine with no weights. Build the file again with: {ADVICE}")
        plan = file_beside(file, location)
    # `source` is whatever name the provider was registered under, so the plan itself must show whose it is.
    if provider and "tensorrt" not in provider.lower() and bytes(plan[_PLAN_MARK]) != b"trt":
        raise InvalidGraph(f"{file.label} was compiled for {provider[:80]!r}, not for TensorRT")
    return plan


def _port(spec: TensorSpec) -> Port:
    sizes = tuple(size if isinstance(size, int) else -1 for size in spec.shape or ())
    return Port(spec.name, dtypes.tensorrt_name(spec.type) or "", sizes)


def _spec(port: Port, declared: TensorSpec | None, what: str) -> TensorSpec:
    if declared is None:
        raise InvalidGraph(f"The model does not connect the tensor {port.name!r} of {what}")
    kind = dtypes.BY_TENSORRT[port.dtype].name if port.dtype in dtypes.BY_TENSORRT else port.dtype
    _check_type(declared, kind, what)
    fits = declared.shape is not None and len(declared.shape) == len(port.shape)
    return TensorSpec(port.name, kind, declared.shape if fits else tuple(n if n >= 0 else None for n in port.shape))


def _check_type(declared: TensorSpec, found: str, what: str) -> None:
    """Those providers convert doubles at an engine's edge, which trt_ep does not."""
    if found not in dtypes.BY_NAME or declared.type not in ("", found):
        raise InvalidGraph(
            f"{declared.name!r} is a {declared.type or 'tensor'} in the model, and a {found} in {what}. "
            f"Build the file again with: {ADVICE}"
        )

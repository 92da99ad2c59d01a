"""Opens the EPContext models of ONNX Runtime's TensorRT providers. They have no manifest, so each engine is asked."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trt_ep.compiler.partitioner import describe
from trt_ep.compiler.source import PartitionSource, Source
from trt_ep.errors import DeviceError, InvalidGraph
from trt_ep.gpu import vendor_log
from trt_ep.gpu.device import Device, PlanInfo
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
from trt_ep.spec.profiles import Profiles
from trt_ep.store.compiled import manifest as layout
from trt_ep.store.compiled.reader import ADVICE, Contents, attributes_of, damaged, file_beside

_PLAN_MARK = slice(1, 4)  # A plan begins with "ftrt", "ptrt" or "vtrt".
_REASON = "the provider that compiled the model left it to ONNX Runtime"

_Attributes = Mapping[str, wire.Message]


def read(file: ModelFile, device: Device, source: Source) -> Contents:
    """Returns the partitioning and the plans of another provider's file. The device must be current.

    `source` is the model that the file was compiled from. It is read only if the device asks what a plan computes.
    """
    prepared, attributes = _load_without_plans(file)
    plans = {node: _plan(file, node, attributes) for node in prepared.nodes if _is_context(node)}
    engines = {}
    stored = {}
    for node, plan in plans.items():
        what = f"the engine of {label(node)} in {file.label}"
        partition, profiles = _inspect(prepared, node, plan, what, device, source)
        engines[node] = partition
        stored[partition.identity] = (plan, profiles, None)
        # The file need not declare the types of inner tensors, and the nodes that read them need those.
        types = {spec.name: ir.DataType(dtypes.BY_NAME[spec.type].onnx) for spec in partition.outputs}
        for value in node.outputs:
            if value.name in types:
                value.type = ir.TensorType(types[value.name])
    partitioning = _partitioning(prepared, engines)
    _check_signature(prepared, list(engines.values()), file.label)
    return Contents(partitioning, stored)


def _load_without_plans(file: ModelFile) -> tuple[Prepared, dict[str, _Attributes]]:
    """Returns the model, and apart from it each EPContext node's attributes, by the name of the node's last output.

    The attributes are views of the file's bytes, so that no plan is copied.
    """
    attributes: dict[str, _Attributes] = {}

    def take_attributes(node: memoryview) -> bytes:
        if wire.op_type(node) != layout.OPERATOR:
            return bytes(node)
        attributes[wire.Message(node).text(wire.OUTPUTS)] = attributes_of(node)
        return wire.without(node, wire.ATTRIBUTES)

    bare = copy.copy(file)
    try:
        bare.data = wire.rewrite(
            memoryview(file.data), wire.GRAPH, lambda graph: wire.rewrite(graph, wire.NODES, take_attributes)
        )
    except ValueError:
        raise damaged(file, "it is not a whole ONNX model") from None
    prepared = Prepared.load(bare, Variant(), None, analyse=False)
    if any(_is_context(node) and node.graph is not prepared.model.graph for node in prepared.model.graph.all_nodes()):
        raise InvalidGraph(f"{file.label} has an EPContext node inside a branch or loop. Build it again with: {ADVICE}")
    return prepared, attributes


def _partitioning(prepared: Prepared, engines: Mapping[ir.Node, Partition]) -> Partitioning:
    """Returns a partitioning with a step for each engine, and one on the fallback for the nodes between two."""
    runs = itertools.groupby(prepared.nodes, lambda node: node if node in engines else None)
    groups = [Group(False, tuple(nodes)) for _, nodes in runs]
    # Every group is first described as a fallback step, and those that are engines are then replaced.
    partitioning = describe(prepared, groups, dict.fromkeys(prepared.nodes, _REASON), {}, Constraints(), False, False)
    partitions = list(partitioning.partitions)
    fallbacks = dict(partitioning.fallbacks)
    for at, group in enumerate(groups, len(partitions) - len(groups)):
        if group.nodes[0] in engines:
            partitions[at] = engines[group.nodes[0]]
            del fallbacks[at]
    signature = dataclasses.replace(prepared.signature, overridable=())
    # The causes are dropped, because they count the engines' nodes too.
    return dataclasses.replace(
        partitioning, signature=signature, partitions=tuple(partitions), causes=(), fallbacks=fallbacks
    )


def _check_signature(prepared: Prepared, engines: Sequence[Partition], model: str) -> None:
    """Raises InvalidGraph if an engine disagrees with the model about an output's type or an input's rank."""
    computed = {spec.name: spec for partition in engines for spec in partition.outputs}
    for spec in prepared.signature.outputs:
        if spec.type and spec.name in computed:
            _check_type(spec, computed[spec.name].type, model)
    ranks = {spec.name: len(spec.shape) for spec in prepared.signature.inputs if spec.shape}
    for partition in engines:
        for spec in partition.inputs:
            rank = len(spec.shape or ())
            if spec.name in ranks and rank != ranks[spec.name]:
                raise InvalidGraph(f"{spec.name!r} has rank {ranks[spec.name]} in {model}, and {rank} in its engine")


def _inspect(
    prepared: Prepared, node: ir.Node, plan: Bytes, what: str, device: Device, source: Source
) -> tuple[Partition, Profiles]:
    """Loads a node's plan, and returns its partition and profiles. Such an engine's tensors have the model's names."""
    entering, leaving = prepared.boundary((node,))
    inputs = tuple(map(prepared.spec, entering))
    needed = tuple(map(prepared.spec, leaving))
    declared = Partition("tensorrt", 1, inputs, needed, {layout.OPERATOR: 1}, 0.0, {}, (digest(plan), ""))
    nodes = PartitionSource(source, Partitioning(prepared.signature, {}, ()), declared)
    engine = device.load_engine(plan, PlanInfo(Network(), profiles=(), record=None, subgraph=nodes.original))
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
    missing = {spec.name for spec in needed}.difference(port.name for port in network.outputs)
    if missing:
        raise InvalidGraph(f"The model needs the tensor {min(missing)!r}, which {what} does not give")
    known = {spec.name: spec for spec in (*inputs, *map(prepared.spec, node.outputs))}
    inputs = tuple(_spec(port, known.get(port.name), what) for port in network.inputs)
    outputs = tuple(_spec(port, known.get(port.name), what) for port in network.outputs)
    return dataclasses.replace(declared, inputs=inputs, outputs=outputs, network=network), profiles


def _is_context(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (layout.DOMAIN, layout.OPERATOR)


def _plan(file: ModelFile, node: ir.Node, all_attributes: Mapping[str, _Attributes]) -> Bytes:
    """Returns a node's plan, from its attributes or from the file that they name."""
    attributes = all_attributes.get(node.outputs[-1].name or "", {})
    absent = wire.Message(b"")
    provider = attributes.get("source", absent).text(wire.STRING)
    context = attributes.get("ep_cache_context", absent).last(wire.STRING)
    if provider == layout.OWN_SOURCE:
        raise damaged(file, "its manifest is gone")
    if not context:
        raise InvalidGraph(f"{file.label}: {label(node)} holds no engine")
    plan = context
    if "embed_mode" in attributes and not attributes["embed_mode"].number(wire.INTEGER):
        location = bytes(context[:4096]).decode(sys.getfilesystemencoding(), "surrogateescape")
        if location.endswith(".stripped.engine"):
            raise InvalidGraph(f"{file.label} names an engine with no weights. Build the file again with: {ADVICE}")
        plan = file_beside(file, location)
    # `source` is whatever name the provider was registered under, so the plan itself must show whose it is.
    if provider and "tensorrt" not in provider.lower() and bytes(plan[_PLAN_MARK]) != b"trt":
        raise InvalidGraph(f"{file.label} was compiled for {provider[:80]!r}, not for TensorRT")
    return plan


def _spec(port: Port, declared: TensorSpec | None, what: str) -> TensorSpec:
    if declared is None:
        raise InvalidGraph(f"The model does not connect the tensor {port.name!r} of {what}")
    kind = dtypes.BY_TENSORRT[port.dtype].name if port.dtype in dtypes.BY_TENSORRT else port.dtype
    _check_type(declared, kind, what)
    if declared.shape is not None and len(declared.shape) == len(port.shape):
        return TensorSpec(port.name, kind, declared.shape)
    return TensorSpec(port.name, kind, tuple(size if size >= 0 else None for size in port.shape))


def _check_type(declared: TensorSpec, found: str, what: str) -> None:
    """Raises if the types differ. Those providers convert doubles at an engine's edge, which trt_ep does not."""
    if found not in dtypes.BY_NAME or declared.type not in ("", found):
        raise InvalidGraph(
            f"{declared.name!r} is a {declared.type or 'tensor'} in the model, and a {found} in {what}. "
            f"Build the file again with: {ADVICE}"
        )

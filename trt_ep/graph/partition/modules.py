"""Sorts an engine's nodes into the modules of the program that they were exported from."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.nodes import made_by
from trt_ep.graph.partition.lowered import NO_ARITHMETIC, Lowered
from trt_ep.graph.partition.work import Work
from trt_ep.graph.passes.positions import PRODUCTS
from trt_ep.spec.findings import MAX_MODULE_DEPTH, Module
from trt_ep.spec.wording import NOT_FUSED

_SCOPES = "pkg.torch.onnx.name_scopes"  # PyTorch's exporter gives each node its modules here, and then its own name.
_NO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"
_PRODUCTS = (*PRODUCTS, "Conv", "ConvTranspose", "Attention")
_MAX_PARTS = 16
_MAX_MODULES = 200
_FLOATS: dict[ir.DataType | None, str] = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
}


class _Member(NamedTuple):
    """What a module sums up of one node."""

    path: tuple[str, ...]
    flops: float
    precision: str | None
    is_fused: bool | None  # It is None unless the node is, or ends, an attention.


def module_path(node: ir.Node) -> tuple[str, ...]:
    """Returns the modules around a node, outermost first, such as ("encoder", "layers.0", "mlp")."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props[_SCOPES]) if _SCOPES in node.metadata_props else ()
    if len(scopes) > 1:
        names = re.split(r"\.(?!\d)", scopes[-2])  # An index stays with the name of its list.
    else:
        names = (node.name or "").split("/")[:-1]
    return tuple(name for name in names if name and name != _NO_SCOPE)


def modules_of(lowered: Lowered, work: Mapping[ir.Node, Work]) -> tuple[Module, ...]:
    """Returns the engine's outermost modules, with as many levels inside them as a reader can take in.

    A node that is in no module counts as one that is named after its operator.
    """
    given = list(lowered.model.graph.all_nodes())
    precisions = _precisions(given)
    attentions = _attentions(lowered, given)
    paths = list(map(module_path, lowered.nodes))
    loose_operators = {node.op_type for node, path in zip(lowered.nodes, paths, strict=True) if not path}
    around_loose = ("other nodes",) if any(paths) and len(loose_operators) > 1 else ()
    members = []
    for origin, node in enumerate(lowered.nodes):
        path = paths[origin] or (*around_loose, node.op_type)
        members.append(_Member(path, work[node].flops, precisions.get(origin), attentions.get(origin)))
    modules = _parts(members, level=0, depth=MAX_MODULE_DEPTH)
    for depth in range(MAX_MODULE_DEPTH - 1, 0, -1):
        if _count(modules) > _MAX_MODULES:
            modules = _pruned(modules, depth)
    return modules


def _precisions(nodes: Sequence[ir.Node]) -> dict[int, str]:
    """Returns the type that each of the user's nodes computes in. Of several, that of a product counts."""
    found = {}
    for node in nodes:
        op = node.op_type
        precision = _FLOATS.get(node.outputs[0].dtype) if node.outputs else None
        if not precision or op in NO_ARITHMETIC or op == "Constant" or op.endswith("Linear"):
            continue
        context = NodeContext(node)
        if op in _PRODUCTS:
            found[context.origin] = _quantized_type(node) or precision
        elif not context.sums_for_flag:
            found.setdefault(context.origin, precision)
    return found


def _quantized_type(product: ir.Node) -> str | None:
    """Returns the type of a product's operands if both are quantized, so that TensorRT can compute in that type."""
    sources = [made_by(value, "DequantizeLinear") for value in product.inputs[:2]]
    types = {source.inputs[0].dtype if source and source.inputs[0] else None for source in sources}
    dtype = types.pop()
    return dtype.name.lower() if dtype and not types else None


def _attentions(lowered: Lowered, nodes: Sequence[ir.Node]) -> dict[int, bool]:
    """Returns whether each attention is fused, by the position of the user's node that ends it."""
    found = {}
    for node in nodes:
        if node.op_type in ("Attention", "MatMul") and NodeContext(node).is_fused:
            found[NodeContext(node).origin] = True
    for note, origins in ModelContext(lowered.model).notes.items():
        if NOT_FUSED in note:
            found |= dict.fromkeys(origins, False)
    return found


def _parts(members: Sequence[_Member], level: int, depth: int) -> tuple[Module, ...]:
    """Returns the modules that these nodes' paths name at this level, in run order."""
    by_name: dict[str, list[_Member]] = {}
    for member in members if depth else ():
        if len(member.path) > level:
            by_name.setdefault(member.path[level], []).append(member)
    modules = _without_repeats([_module(name, inside, level + 1, depth - 1) for name, inside in by_name.items()])
    if len(modules) <= _MAX_PARTS:
        return tuple(modules)
    ranked = sorted(range(len(modules)), key=lambda index: modules[index].flops, reverse=True)
    others = [modules[index] for index in ranked[_MAX_PARTS - 1 :]]
    count = sum(module.repeats for module in others)
    return (*(modules[index] for index in sorted(ranked[: _MAX_PARTS - 1])), _sum(f"{count} others", others))


def _module(name: str, members: Sequence[_Member], level: int, depth: int) -> Module:
    # A module that holds nothing but one other is joined with it, as in "model.encoder".
    while len(names := {member.path[level : level + 1] for member in members}) == 1 and (inner := names.pop()):
        name = f"{name}.{inner[0]}"
        level += 1
    flops = Counter[str]()
    for member in members:
        if member.precision:
            flops[member.precision] += int(member.flops)
    return Module(
        name=name,
        nodes=len(members),
        flops=sum(member.flops for member in members),
        precisions=tuple(precision for precision, _ in flops.most_common()),
        fused_attentions=sum(member.is_fused is True for member in members),
        unfused_attentions=sum(member.is_fused is False for member in members),
        parts=_parts(members, level, depth),
    )


def _without_repeats(modules: Sequence[Module]) -> list[Module]:
    """Joins neighbours that differ in nothing but the number in their names, as the layers of a stack do."""
    joined = []
    for _, group in itertools.groupby(modules, _without_number):
        alike = list(group)
        if len(alike) == 1:
            joined.append(alike[0])
        else:
            name = f"{alike[0].name} to {alike[-1].name}"
            joined.append(dataclasses.replace(_times(alike[0], len(alike)), name=name, repeats=len(alike)))
    return joined


def _without_number(module: Module) -> Module:
    return dataclasses.replace(module, name=re.sub(r"\d+", "", module.name))


def _times(module: Module, count: int) -> Module:
    return dataclasses.replace(
        module,
        nodes=module.nodes * count,
        flops=module.flops * count,
        fused_attentions=module.fused_attentions * count,
        unfused_attentions=module.unfused_attentions * count,
        parts=tuple(_times(part, count) for part in module.parts),
    )


def _sum(name: str, modules: Sequence[Module]) -> Module:
    return Module(
        name=name,
        nodes=sum(module.nodes for module in modules),
        flops=sum(module.flops for module in modules),
        precisions=tuple(dict.fromkeys(precision for module in modules for precision in module.precisions)),
        fused_attentions=sum(module.fused_attentions for module in modules),
        unfused_attentions=sum(module.unfused_attentions for module in modules),
    )


def _count(modules: Sequence[Module]) -> int:
    return sum(1 + _count(module.parts) for module in modules)


def _pruned(modules: Sequence[Module], depth: int) -> tuple[Module, ...]:
    return tuple(dataclasses.replace(each, parts=_pruned(each.parts, depth - 1)) for each in modules if depth)

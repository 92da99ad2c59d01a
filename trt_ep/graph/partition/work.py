"""Estimates the arithmetic of each node for `explain()`, and says where that is only a guess."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import onnx
import onnx_ir as ir

from trt_ep.graph.nodes import bodies, operands, scalar
from trt_ep.graph.partition.cost import ShapeOf, node_flops
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.partition.typical import TypicalShapes
from trt_ep.graph.shapes.contrib import has_shape_rule
from trt_ep.spec.findings import MAX_FLOPS, MAX_POWER, TYPICAL_SIZE, Powers, Term
from trt_ep.spec.profiles import LARGEST_SIZE

_LISTS = (ir.AttributeType.FLOATS, ir.AttributeType.INTS)
_MAX_DIMENSIONS = 6  # Each costs a pass over the model. Any further ones are taken to keep the typical size.


class Work(NamedTuple):
    """One node's arithmetic in a typical run."""

    flops: float
    is_guess: bool  # Whether the size of an input, the turns of a loop, or the operator itself is unknown.
    powers: Powers = ()


def work_of(prepared: Prepared, with_powers: bool) -> dict[ir.Node, Work]:
    """Returns the work of each node. Its powers come from doubling each free dimension in turn."""
    shapes = TypicalShapes()
    works = {node: _work(node, shapes) for node in prepared.nodes}
    for symbols in _dimensions(prepared) if with_powers else ():
        shapes = TypicalShapes(doubled=frozenset(symbols))
        for node, work in works.items():
            doubled = _work(node, shapes).flops
            # Halves keep the terms few, and still tell a sum of two lengths from their product.
            power = round(2 * math.log2(doubled / work.flops)) / 2 if doubled > work.flops > 0 else 0
            if power:
                works[node] = work._replace(powers=(*work.powers, (symbols[0], float(min(power, MAX_POWER)))))
    return works


def terms_of(works: Iterable[Work]) -> tuple[Term, ...]:
    """Sums the works that grow alike."""
    totals: dict[Powers, float] = defaultdict(float)
    for work in works:
        totals[work.powers] += work.flops
    return tuple(Term(flops, powers) for powers, flops in totals.items())


def _dimensions(prepared: Prepared) -> list[list[str]]:
    """Returns the symbols of the inputs' free axes. Those that share a name in the model are together."""
    declared = {
        (spec.name, axis): size for spec in prepared.signature.inputs for axis, size in enumerate(spec.shape or ())
    }
    by_name: dict[object, list[str]] = {}
    for symbol, axis in prepared.symbols.items():
        by_name.setdefault(declared.get(axis) or axis, []).append(symbol)
    return list(by_name.values())[:_MAX_DIMENSIONS]


def _work(node: ir.Node, shapes: TypicalShapes) -> Work:
    shapes.visit(node)
    if node.attributes and list(bodies(node)):
        return _work_in_bodies(node, shapes)
    total = node_flops(node, shapes)
    is_guess = total > 0 and not shapes.guessed.isdisjoint(node.inputs)
    if _is_opaque(node):
        total = max(total, _flops_with_constants(node, shapes))
        is_guess = True
    return Work(float(min(total, MAX_FLOPS)), is_guess)


def _work_in_bodies(node: ir.Node, shapes: TypicalShapes) -> Work:
    """Counts the larger branch of an If, and the body of any other node once for each turn."""
    totals = []
    is_guess = False
    for body in bodies(node):
        for outer, inner in zip(node.inputs, body.inputs, strict=False):
            shapes.pass_on(outer, inner)
        works = [_work(inner, shapes) for inner in body]
        totals.append(sum(work.flops for work in works))
        is_guess |= any(work.is_guess for work in works)
    if node.op_type == "If":
        return Work(max(totals), is_guess)
    turns = _turns(node, shapes)
    return Work(min(sum(totals) * (turns or TYPICAL_SIZE), MAX_FLOPS), is_guess or turns is None)


def _turns(node: ir.Node, shapes: TypicalShapes) -> float | None:
    """Returns how often a body runs, or at most runs. Returns None if only a run can tell."""
    if node.op_type == "Scan" and node.inputs and node.inputs[-1] not in shapes.guessed:
        return shapes(node.inputs[-1])[0]
    limit = operands(node, 1)[0]
    if node.op_type == "Loop" and limit is not None and limit.dtype == ir.DataType.INT64:
        trips = scalar(limit)
        return trips if trips and 0 < trips < LARGEST_SIZE else None  # A `while` is exported with a huge limit.
    return None


def _is_opaque(node: ir.Node) -> bool:
    """Returns whether nothing here knows what the operator computes."""
    return not has_shape_rule(node) and (bool(node.domain) or not onnx.defs.has(node.op_type))


def _flops_with_constants(node: ir.Node, shape_of: ShapeOf) -> int:
    """Guesses that each row of the first input meets each of the node's constants, as in a matrix product."""
    weights = sum(math.prod(shape_of(value)) for value in node.inputs if value is not None and value.is_initializer())
    weights += sum(len(each.value) for each in node.attributes.values() if each.type in _LISTS and each.value)
    return 2 * math.prod(shape_of(operands(node, 1)[0])[:-1]) * weights

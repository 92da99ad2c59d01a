"""Bounds on a model's size, checked before any work that grows with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from trt_ep.errors import BeyondLimit
from trt_ep.graph.io.serialize import bodies_of

MAX_NODES = 250_000
MAX_NESTING = 24


_FunctionKey = tuple[str, str, str]


class _Extent(NamedTuple):
    """How large some nodes are once functions are inlined."""

    node_count: int
    nesting: int  # The levels of bodies and functions below them.


def check_limits(model: onnx.ModelProto, label: str) -> None:
    """Raises BeyondLimit if the model has too many nodes, or nests too deeply.

    It counts as if functions were inlined, since a small file can expand without end.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    function_extents: dict[_FunctionKey, _Extent] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> _Extent:
        if depth > MAX_NESTING:
            return _Extent(0, 0)  # The caller is one level too deep, and raises.
        node_count = 0
        nesting = 0
        for node in nodes:
            inner = [measure(body.node, depth + 1) for body in bodies_of(node)]
            key = (node.domain, node.op_type, node.overload)
            if key in functions:
                if key not in function_extents:
                    function_extents[key] = measure(functions[key].node, depth + 1)
                inner.append(function_extents[key])
            else:
                node_count += 1
            for extent in inner:
                node_count += extent.node_count
                nesting = max(nesting, extent.nesting + 1)
            if node_count > MAX_NODES:
                raise BeyondLimit(f"{label} has more than {MAX_NODES:,} nodes, which is trt_ep's limit")
            if depth + nesting > MAX_NESTING:
                raise BeyondLimit(
                    f"{label} nests functions and subgraphs more than {MAX_NESTING} deep, which is trt_ep's limit. "
                    "A function that calls itself does so too."
                )
        return _Extent(node_count, nesting)

    measure(model.graph.node, 0)

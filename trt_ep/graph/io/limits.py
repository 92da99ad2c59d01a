"""Bounds on a model's size, checked before any work that grows with it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from trt_ep.errors import InvalidGraph

MAX_NODES = 250_000
MAX_NESTING = 24


def check_limits(model: onnx.ModelProto, label: str) -> None:
    """Counts as if functions were inlined, since a small file can expand without end."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        count = below = 0
        if depth > MAX_NESTING:
            return 0, 0
        for node in nodes:
            bodies = (body for a in node.attribute for body in ([a.g] if a.HasField("g") else a.graphs))
            inner = [measure(body.node, depth + 1) for body in bodies]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].node, depth + 1)
                inner.append(measured[key])
            else:
                count += 1
            count += sum(size for size, _ in inner)
            below = max([below, *(levels + 1 for _, levels in inner)])
            if count > MAX_NODES:
                raise InvalidGraph(f"{label} has more than {MAX_NODES:,} nodes, which is trt_ep's limit")
            if depth + below > MAX_NESTING:
                raise InvalidGraph(
                    f"{label} nests functions and subgraphs more than {MAX_NESTING} deep, which is trt_ep's limit. "
                    "A function that calls itself does so too."
                )
        return count, below

    measure(model.graph.node, 0)

"""Finds the nodes that the user's `keep_fp32` names."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from trt_ep.errors import OptionError, suggest
from trt_ep.graph.nodes import op_of, walk


def kept_in_fp32(graph: ir.Graph, entries: Sequence[str]) -> dict[str, str]:
    """Returns the reason for each node that an entry names, or that has such a node in a body, by the node's name."""
    reasons = {}
    for node in graph.all_nodes() if entries else ():
        for entry in entries:
            if any(_matches(entry, inner) for inner in walk(node)):
                reasons[node.name or ""] = f"keep_fp32 lists {entry}"
    return reasons


def unmatched(graph: ir.Graph, entries: Sequence[str]) -> list[str]:
    """Returns the entries that name nothing. One of ONNX's operators counts as matched, though the model lacks it."""
    return [
        entry
        for entry in entries
        if not onnx.defs.has(entry) and not any(_matches(entry, node) for node in graph.all_nodes())
    ]


def check_all_match(graph: ir.Graph, entries: Sequence[str]) -> None:
    """Raises OptionError for an entry that names nothing, since a typing mistake would leave its nodes in fp16."""
    for entry in unmatched(graph, entries):
        names = dict.fromkeys(name for node in graph.all_nodes() for name in (node.name, node.op_type) if name)
        raise OptionError(f"keep_fp32 lists {entry!r}, which matches no node and no operator. {suggest(entry, names)}")


def _matches(entry: str, node: ir.Node) -> bool:
    name = node.name or ""
    return entry in (name, node.op_type, op_of(node)) or fnmatchcase(name, entry)

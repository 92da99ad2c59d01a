"""A report's steps, and the tensors between them, in Graphviz's language."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable

from trt_ep.explaining.phrases import title
from trt_ep.explaining.records import PartitionReport, Report
from trt_ep.spec.terminal import printable
from trt_ep.spec.wording import some

_MAX_NAMES = 4
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def as_dot(report: Report) -> str:
    """Returns a graph with a box for each step. Each edge is labelled with the tensors that it carries."""
    lines = [
        "digraph partitioning {",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica];',
        "  edge [fontname=Helvetica, fontsize=10];",
    ]
    for number, part in enumerate(report.partitions, 1):
        reason = textwrap.wrap(part.reason or "", 60)[:4]
        label = _dot_label([f"{number}. {title(part)}", some(part.op_types), *reason])
        colour = "#c7e9a8" if part.backend == "tensorrt" else "#fdd9a0"
        lines.append(f'  step{number} [label={label}, fillcolor="{colour}"];')
    lines.append("  inputs [shape=oval, fillcolor=white];")
    lines.append("  outputs [shape=oval, fillcolor=white];")
    for (start, end), tensors in _edges(report.partitions).items():
        shown = sorted(tensors)[:_MAX_NAMES]
        if len(tensors) > _MAX_NAMES:
            shown.append(f"and {len(tensors) - _MAX_NAMES} more")
        lines.append(f"  {start} -> {end} [label={_dot_label(shown)}];")
    lines.append("}")
    return "\n".join(lines)


def _edges(partitions: list[PartitionReport]) -> dict[tuple[str, str], list[str]]:
    """Returns the tensors that pass between each two boxes of the picture."""
    producers: dict[str, str] = {}
    edges: dict[tuple[str, str], list[str]] = defaultdict(list)
    for number, part in enumerate(partitions, 1):
        box = f"step{number}"
        for name, type_and_shape in part.inputs.items():
            edges[producers.get(name, "inputs"), box].append(f"{name} {type_and_shape}")
        producers |= dict.fromkeys(part.outputs, box)
    read = {name for part in partitions for name in part.inputs}
    for part in partitions:
        for name in part.outputs.keys() - read:
            edges[producers[name], "outputs"].append(f"{name} {part.outputs[name]}")
    return edges


def _dot_label(lines: Iterable[str]) -> str:
    return '"' + "\\n".join(printable(line).translate(_DOT_ESCAPES) for line in lines) + '"'

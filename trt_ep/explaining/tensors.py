"""Describes the tensors on a step's boundary: their types, their bytes, and their ranges against the sizes seen."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trt_ep.explaining.records import AxisReport
from trt_ep.runtime.io_layout import usual_shapes
from trt_ep.spec import dtypes
from trt_ep.spec.findings import TYPICAL_SIZE
from trt_ep.spec.formulas import span_of, variables
from trt_ep.spec.partitioning import Dim, Partition, Partitioning, TensorSpec
from trt_ep.spec.profiles import Profiles, Shape, Shapes, Span


class Crossing(NamedTuple):
    """A tensor that an engine makes and a fallback step reads, or the reverse."""

    reader: int  # This is the position of the first step on the other side that reads it.
    bytes: int
    is_assumed: bool


def crossings(partitions: Sequence[Partition], seen: Mapping[str, Shape]) -> dict[str, Crossing]:
    """Returns each tensor that changes sides, by name. `seen` has the usual shapes of those that runs have shown."""
    made_on = {tensor.name: partition.backend for partition in partitions for tensor in partition.outputs}
    parsed: dict[str, Shape] = {}  # TensorRT's parser knows the rank of every output, even where inference does not.
    for partition in partitions:
        parsed |= zip(partition.boundary[1], (port.shape for port in partition.network.outputs), strict=False)
    found: dict[str, Crossing] = {}
    for position, partition in enumerate(partitions):
        for tensor in partition.inputs:
            if made_on.get(tensor.name, partition.backend) != partition.backend and tensor.name not in found:
                known = parsed.get(tensor.name, ()) if tensor.shape is None else tensor.shape
                shape = seen.get(tensor.name, known)
                size = dtypes.BY_NAME[tensor.type].dtype.itemsize * math.prod(map(_typical, shape))
                is_assumed = not all(isinstance(each, int) and each >= 0 for each in shape)
                found[tensor.name] = Crossing(position, size, is_assumed)
    return found


def _typical(size: Dim) -> int:
    span = span_of(str(size), defaultdict(lambda: Span(TYPICAL_SIZE, TYPICAL_SIZE, TYPICAL_SIZE)))
    return span.opt if span and span.opt >= 0 else TYPICAL_SIZE


def free_axes(
    partitioning: Partitioning, partition: Partition, profiles: Profiles, history: Sequence[tuple[Shapes, int]]
) -> list[AxisReport]:
    """Returns each of an engine's axes that can vary, with its ranges and the sizes in the history."""
    usual = usual_shapes(history)
    axes = []
    for at, (tensor, port) in enumerate(zip(partition.inputs, partition.network.inputs, strict=True)):
        declared = () if port.is_shape_tensor else partitioning.as_declared(tensor).shape or ()
        for axis, size in enumerate(port.sizes):
            if size >= 0:
                continue
            sizes = [shapes[at][axis] for shapes, _ in history]
            seen = Span(min(sizes), usual[at][axis], max(sizes)) if usual else None
            name = _size_text(declared[axis]) if axis < len(declared) else "?"
            axes.append(AxisReport(tensor.name, axis, name, [profile[at][axis] for profile in profiles], seen))
    return axes


def has_unknown_size(tensor: TensorSpec) -> bool:
    """Returns whether some size of the tensor follows from no size of the model's inputs."""
    return tensor.shape is None or None in tensor.shape


def type_and_shape(tensor: TensorSpec) -> str:
    """Returns a text such as `float[N,8]`."""
    element = tensor.type
    if element.startswith("tensor("):
        element = element.removeprefix("tensor(").removesuffix(")")
    if tensor.shape is None:
        return element
    return f"{element}[{','.join(map(_size_text, tensor.shape))}]"


def _size_text(size: Dim) -> str:
    """Returns "?" for a size that only a run can tell, and shortens a long formula to a text such as `f(N,M)`."""
    text = str(size)
    if size is None or "UpTo" in text:
        return "?"
    if "(" in text:
        return f"f({','.join(variables(text))})"
    return text

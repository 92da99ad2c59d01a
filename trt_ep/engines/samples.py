"""Sample inputs, for when there are no real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trt_ep.engines.given import GivenProfile
from trt_ep.errors import InvalidArgument
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Dim, TensorSpec
from trt_ep.spec.profiles import Shape

_FREE_SIZE = 32  # Survives the five halvings of a usual convolutional network.


def sample_feeds(
    inputs: Sequence[TensorSpec],
    profiles: Sequence[GivenProfile],
    shapes: Mapping[str, Shape],
    known: Mapping[str, Any],
) -> dict[str, Any]:
    """Completes `known`. A free size comes from `shapes`, else from another input, else from the first profile."""
    feeds, random = dict(known), np.random.default_rng(0)
    sizes: dict[Dim, int] = {}
    for spec in inputs:
        shape = known[spec.name].shape if spec.name in known else shapes.get(spec.name, ())
        sizes |= {dim: size for dim, size in zip(spec.shape or (), shape, strict=False) if isinstance(dim, str)}
    sizes |= {name: shape[0] for name, shape in shapes.items()}
    for spec in inputs:
        if spec.name in feeds or spec.type.startswith("optional"):
            continue
        spans = profiles[0].shapes.get(spec.name) if profiles else None
        shape = []
        for axis, dim in enumerate(spec.shape or ()):
            usual = spans[axis].opt if spans else _FREE_SIZE if axis else 1
            shape.append(dim if isinstance(dim, int) else usual if dim is None else sizes.setdefault(dim, usual))
        feeds[spec.name] = _fill(spec, shapes.get(spec.name, tuple(shape)), random)
        if profiles and spec.name in profiles[0].values:
            feeds[spec.name].flat = [span.opt for span in profiles[0].values[spec.name]]
    return feeds


def _fill(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> dtypes.Array:
    """Integers are ones, which serve as an index, a length and a mask alike."""
    if spec.type not in dtypes.BY_NAME:
        raise InvalidArgument(f"Cannot make a sample of the input {spec.name!r}, which is a {spec.type}")
    dtype = dtypes.BY_NAME[spec.type].dtype
    try:
        if spec.type == dtypes.STRING:
            return np.full(shape, "1", dtype)
        return np.ones(shape, dtype) if dtype.kind in "iub" else np.asarray(random.random(shape), dtype)
    except (MemoryError, ValueError):
        raise InvalidArgument(
            f"Cannot make a sample of the input {spec.name!r}: shape {list(shape)} is too large"
        ) from None

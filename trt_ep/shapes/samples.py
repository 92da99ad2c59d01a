"""Sample inputs, for when there are no real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.shapes.dimensions import dependent_dimensions, past_dimensions
from trt_ep.shapes.user_profiles import UserProfile
from trt_ep.spec import dtypes
from trt_ep.spec.formulas import span_of
from trt_ep.spec.partitioning import TensorSpec
from trt_ep.spec.profiles import Shape, Span

_FREE_SIZE = 32  # This size survives the five halvings of a usual convolutional network.


def sample_feeds(
    inputs: Sequence[TensorSpec],
    profiles: Sequence[UserProfile],
    shapes: Mapping[str, Shape],
    known: Mapping[str, Any],
    first_step: bool = False,
) -> dict[str, Any]:
    """Returns `known` with a sample of each other input.

    A free size comes from `shapes`, else from another input, else from the first profile.
    With `first_step`, a decoder's past is empty and its switches are off, which takes the other branch of a merged one.
    """
    feeds = dict(known)
    random = np.random.default_rng(0)
    sizes = dict.fromkeys(past_dimensions(inputs) if first_step else (), 0)
    for spec in inputs:
        shape = known[spec.name].shape if spec.name in known else shapes.get(spec.name, ())
        sizes |= {dim: size for dim, size in zip(spec.shape or (), shape, strict=False) if isinstance(dim, str)}
    sizes |= {name: shape[0] for name, shape in shapes.items() if shape}
    dependent = {name: formula for name, formula in dependent_dimensions(inputs).items() if name not in sizes}

    def usual(spec: TensorSpec, axis: int) -> int:
        spans = profiles[0].shapes.get(spec.name) if profiles else None
        if spans:
            return spans[axis].opt
        return _FREE_SIZE if axis else 1

    for spec in inputs:
        for axis, dim in enumerate(spec.shape or ()):
            if isinstance(dim, str) and dim not in dependent:
                sizes.setdefault(dim, usual(spec, axis))
    exact = {name: Span(size, size, size) for name, size in sizes.items()}
    for name, formula in dependent.items():
        span = span_of(formula, exact)
        if span:
            sizes[name] = span.opt

    for spec in inputs:
        if spec.name in feeds or spec.type.startswith("optional"):
            continue
        dims = spec.shape or ()
        if profiles and spec.name in profiles[0].given_by_input and not (first_step or shapes):
            dims = tuple(None for _ in dims)  # One name may stand on axes whose usual sizes differ.
        shape = tuple(d if isinstance(d, int) else sizes.get(d or "", usual(spec, axis)) for axis, d in enumerate(dims))
        feeds[spec.name] = _fill(spec, shapes.get(spec.name, shape), random)
        if profiles and spec.name in profiles[0].values:
            feeds[spec.name].flat = [span.opt for span in profiles[0].values[spec.name]]
        elif first_step and spec.type == "tensor(bool)" and feeds[spec.name].size == 1:
            feeds[spec.name][...] = False
    return feeds


def _fill(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> dtypes.Array:
    """Returns random floats. Integers are ones, which serve as an index, a length and a mask alike."""
    if spec.type not in dtypes.BY_NAME:
        raise InvalidArgument(f"Cannot make a sample of the input {spec.name!r}, which is a {spec.type}")
    dtype = dtypes.BY_NAME[spec.type].dtype
    try:
        if spec.type == dtypes.STRING:
            return np.full(shape, "1", dtype)
        return np.ones(shape, dtype) if dtype.kind in "iub" else np.asarray(random.random(shape), dtype)
    except (MemoryError, ValueError):
        raise InvalidArgument(f"A sample of the input {spec.name!r} with shape {list(shape)} is too large") from None

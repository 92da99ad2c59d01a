"""Made-up inputs, for when there are no real ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_ep import dtypes
from trt_ep.compile.ranges import GivenProfile
from trt_ep.errors import InvalidArgument
from trt_ep.layout import TensorSpec
from trt_ep.shapes import Shape


def made_up(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> dtypes.Array:
    """Integers are ones, which serve as an index, a length and a mask alike."""
    if spec.type not in dtypes.BY_NAME:
        raise InvalidArgument(f"Cannot make up the input {spec.name!r}, which is a {spec.type}")
    dtype = dtypes.BY_NAME[spec.type].dtype
    if spec.type == dtypes.STRING:
        return np.full(shape, "1", dtype)
    return np.ones(shape, dtype) if dtype.kind in "iub" else np.asarray(random.random(shape), dtype)


def feeds_at_opt(inputs: Sequence[TensorSpec], given: Sequence[GivenProfile]) -> dict[str, Any]:
    """At the opt shapes of the first profile. With none, a free dimension is 1."""
    random, feeds = np.random.default_rng(0), {}
    for spec in inputs:
        spans = given[0].shapes.get(spec.name) if given else None
        declared = tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())
        feeds[spec.name] = made_up(spec, tuple(span.opt for span in spans) if spans else declared, random)
        if given and spec.name in given[0].values:
            feeds[spec.name].flat = [span.opt for span in given[0].values[spec.name]]
    return feeds

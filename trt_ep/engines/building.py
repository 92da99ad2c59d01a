"""Builds one partition's plan for the best ranges, or finds out why it does not build. Nothing here keeps state."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import PartitionSource
from trt_ep.errors import BuildError, OptionError
from trt_ep.runtime.engine import Engine
from trt_ep.shapes.narrowing import RangeSearch
from trt_ep.shapes.ranges import Ranges
from trt_ep.spec.profiles import Profiles, Shapes, Ties, describe, exactly, nearest, opt_shapes
from trt_ep.spec.records import Refusals
from trt_ep.store.artifacts import StoredPlan

log = logging.getLogger("trt_ep")


def build_plan(
    compiler: Compiler,
    source: PartitionSource,
    ranges: Ranges,
    refusals: Refusals,
    earlier: Engine | None,
    shapes: Shapes | None,
    history: Sequence[tuple[Shapes, int]],
    is_for_compiled_file: bool,
) -> StoredPlan | None:
    """Returns a plan for the user's profiles, all that the earlier engine held, and the shapes. The plan is cached.

    Returns None if the partitioning is stale, because other versions of onnx or onnx_ir made another graph of the
    model. Raises BuildError if not even the exact shapes build. What the builder refuses is added to `refusals`.
    """
    partition = source.partition
    subgraph = source.as_built()
    if not source.is_fresh and subgraph.digests() != partition.digests:
        return None
    held = earlier.profiles if earlier else ()

    def build(profiles: Profiles) -> StoredPlan:
        ties: Ties = ()
        if not is_for_compiled_file:  # Such a file has no fallback for a run that breaks a tie.
            ties = ranges.axes.ties(profiles, shapes, earlier.ties if earlier else None)
        return compiler.build(partition, subgraph, profiles, ties)

    search = RangeSearch(ranges, refusals, build)
    try:
        if shapes is None or (not held and not ranges.partial and nearest(ranges.whole, shapes) is not None):
            stored = search.attempt(ranges.whole)
        elif nearest(held, shapes) is not None:  # The engine was unloaded, or a tie has been broken.
            stored = search.attempt(held)
        else:
            tuned_for = next((opt_shapes(profile) for profile in (*held, *ranges.whole)), None)
            opt = ranges.usual(history) or tuned_for or ranges.axes.without_empty(shapes)
            growth = ranges.axes.growth(shapes, ranges.partial)
            limits = compiler.limits(subgraph, growth) if ranges.starts_wide else None
            # A plan that is built ahead may be used where nothing can be built, and must hold the user's profiles.
            is_built_ahead = not held and (is_for_compiled_file or bool(ranges.partial))
            reserve = ranges.axes.growth_for_reserve(growth) if limits and is_built_ahead else None
            reserve_limits = compiler.limits(subgraph, reserve) if reserve else None
            stored = search.widest(held, shapes, opt, limits, reserve_limits)
    finally:
        if refusals.builds and not search.met_transient_fault:
            compiler.artifacts.save_refusals(partition, refusals)
    compiler.keep(partition, stored)
    return stored


def are_shapes_at_fault(
    compiler: Compiler, source: PartitionSource, ranges: Ranges, shapes: Shapes, sample: Shapes | None
) -> bool:
    """Whether a first build may have failed for these shapes alone. Its nodes must then not be blamed for good.

    `sample` has the shapes that sample inputs give the partition, if they reach it.
    """
    if ranges.axes.has_empty_tensor(shapes):
        return True
    if sample is None or ranges.axes.has_empty_tensor(sample):
        return ranges.is_extreme(shapes)
    return sample != shapes and _builds(compiler, source, sample)


def check_user_profiles(
    compiler: Compiler, source: PartitionSource, ranges: Ranges, shapes: Shapes | None, error: BuildError
) -> None:
    """Raises OptionError if a build has failed only because of the ranges that the user asked for."""
    usual = shapes or opt_shapes(ranges.whole[0])
    has_ranges = ranges.asked and source.partition.network.is_dynamic and ranges.whole != (exactly(usual),)
    if has_ranges and _builds(compiler, source, usual):
        asked = "; ".join(describe(source.partition.boundary[0], profile) for profile in ranges.asked)
        raise OptionError(f"TensorRT builds this model, but not for the profiles {asked}: {error}")


def _builds(compiler: Compiler, source: PartitionSource, shapes: Shapes) -> bool:
    with suppress(BuildError):
        compiler.trial(source.as_built(), exactly(shapes))
        return True
    return False

"""Finds the partitioning with which a program opens."""

from __future__ import annotations

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import Source
from trt_ep.engines.sample_runs import tolerating_unfit_samples
from trt_ep.shapes.samples import sample_feeds
from trt_ep.shapes.user_profiles import user_profiles
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partitioning


def first_partitioning(source: Source, compiler: Compiler | None, options: Options) -> Partitioning:
    """Returns the cached partitioning, or a new one that has the ranks which made-up inputs can show."""
    if compiler is None:
        from trt_ep.compiler.partitioner import without_tensorrt

        return without_tensorrt(source.prepared(analysed=False), str(options.without_tensorrt))
    partitioning = compiler.partitioning()
    if not options.build:
        return partitioning
    if options.output and partitioning.constraints.ranks:
        partitioning = compiler.for_compiled_file(partitioning)

    # On made-up inputs a loop might never end, so one runs only where engines are to be built ahead.
    has_loop = any("Loop" in partition.op_types for partition in partitioning.partitions)
    may_sample = options.output or (source.is_loaded and (options.profiles or not has_loop))
    if partitioning.awaits_ranks and may_sample:
        with tolerating_unfit_samples():
            feeds = sample_feeds(partitioning.inputs, user_profiles(options, partitioning, warn=False), {}, {})
            return compiler.learn(partitioning, feeds, is_real=False)
    return partitioning

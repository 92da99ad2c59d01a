"""Finds the least set of nodes that makes an engine's answers wrong, and partitions anew around them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping

from trt_ep.compiler.compiler import Compiler
from trt_ep.compiler.source import Source
from trt_ep.errors import DeviceError, DeviceLost, TrtEpError, WrongAnswer
from trt_ep.runtime.resources import SessionResources
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.records import VerificationResult

log = logging.getLogger("trt_ep")

_MAX_TRIES = 3


def repair(
    source: Source,
    compiler: Compiler,
    gpu: SessionResources,
    options: Options,
    partitioning: Partitioning,
    partition: Partition,
    mismatch: VerificationResult,
    inputs: Mapping[str, Array],
) -> Partitioning:
    """Returns a partitioning, which is cached, that avoids the mismatch which these inputs gave the partition's engine.

    Raises WrongAnswer, with the nodes at fault, if the options forbid a repair.
    """
    from trt_ep.verify.fault_search import FaultSearch  # It needs onnx, which a warm start never imports.

    search = FaultSearch(source, compiler, gpu, options, partitioning, partition, inputs)
    problem = f"An engine of {partition.extent} disagrees with ONNX Runtime: {mismatch.detail}"
    if not options.build:
        raise WrongAnswer(f"{problem}. {search.suspects()}. build=False forbids a repair: run trt-ep build --verify")

    for attempt in itertools.count(1):
        partitioner = compiler.partitioner(partitioning.constraints)
        try:
            search.constrain(partitioner, mismatch)
            break
        except DeviceError as error:  # A fault of the GPU in one trial says nothing about the next.
            if isinstance(error, DeviceLost) or attempt == _MAX_TRIES:
                raise
    changes = search.describe_changes(partitioner.constraints)
    if not changes:
        raise TrtEpError("An engine disagrees with ONNX Runtime, and no change to it was found")
    if options.strict:
        raise WrongAnswer(f"{problem}. strict=True forbids a repair, which would {changes}.")
    repaired = compiler.finish(partitioner, repaired=True)
    log.warning("%s. To repair it, trt_ep will %s.", problem, changes)
    return repaired

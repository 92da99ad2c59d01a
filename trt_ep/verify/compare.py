"""Compares one run of an engine with the same nodes on ONNX Runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from trt_ep.compiler.source import PartitionSource
from trt_ep.errors import NoKernel
from trt_ep.host import forks
from trt_ep.spec.digest import digest
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.records import VerificationResult
from trt_ep.verify.measure import compare

_MAX_REMEMBERED_FEEDS = 64


def compare_with_reference(
    source: PartitionSource, inputs: Mapping[str, Array], outputs: Mapping[str, Array], options: Options
) -> tuple[VerificationResult, dict[str, Array]]:
    """Returns the result, and the reference's outputs. The reference holds the weights again, so it is not kept."""
    try:
        with forks.blocked():
            from trt_ep.verify.reference import Reference  # It needs onnx, which a warm start never imports.

            reference = Reference(source.original_model(), options.session_options)
    except NoKernel as error:
        result = VerificationResult("unverified", 0.0, 0.0, f"ONNX Runtime cannot run its nodes: {error}")
        expected = {}
    else:
        expected = dict(zip(outputs, reference.run(inputs), strict=True))
        result = compare(reference, inputs, list(outputs.values()), list(expected.values()), options)
    return dataclasses.replace(result, feeds=(fingerprint(inputs),)), expected


def fingerprint(inputs: Mapping[str, Array]) -> str:
    """Returns a short digest of the inputs, by which a later run knows that they have been checked."""
    shapes = repr([each.shape for each in inputs.values()]).encode()
    return digest(shapes, *(each.tobytes() for each in inputs.values()))[:16]


def combined(earlier: VerificationResult | None, new: VerificationResult) -> VerificationResult:
    """Returns the worse of two results. An engine has passed only if every input that could be judged has passed."""
    judged = [each for each in (earlier, new) if each and each.status != "unjudged"] or [new]
    worst = max(judged, key=lambda each: (each.status != "passed", each.error))
    feeds = (*earlier.feeds, *new.feeds) if earlier else new.feeds
    return dataclasses.replace(worst, feeds=feeds[-_MAX_REMEMBERED_FEEDS:])

"""Tells a wrong answer from one that rounding, a tie or chance explains."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Network
from trt_ep.spec.records import VerificationResult

if TYPE_CHECKING:
    from trt_ep.verify.reference import Reference


class _Arithmetic(NamedTuple):
    tolerance: float
    rounding: float  # One rounding can move a value by this share of it.


FP16_TOLERANCE = 5e-2
_ARITHMETICS = {
    "float": _Arithmetic(1e-3, 2**-22),
    "tf32": _Arithmetic(2e-2, 2**-11),
    "float16": _Arithmetic(FP16_TOLERANCE, 2**-11),
    "bfloat16": _Arithmetic(2e-1, 2**-8),
}
_QUANTIZED_TOLERANCE = 5e-2
_DISTURBANCE = 8  # The reference is disturbed by this many roundings, which is more than any right engine is.
_MAX_JUDGEABLE_NOISE = 0.2  # Where rounding alone moves an answer further, a match means little.
_UNEQUAL = 1.0  # The error of integers that differ at all starts here, above every tolerance.
_OTHER_SHAPE = 1e9
_GREATEST_MASK = -9e3  # Models hide an entry by adding -10,000 or less to it.


def compare(
    reference: Reference,
    feeds: Mapping[str, Array],
    results: Sequence[Array],
    expected: Sequence[Array],
    network: Network,
    options: Options,
) -> VerificationResult:
    """Compares an engine's results with the reference's on the same feeds, which are in the network's order."""
    results = list(results)
    inputs = list(feeds.values())
    for result, source in network.aliases:
        results[result] = _without_unused_part(results[result], inputs[source], expected[result])
    arithmetic = _ARITHMETICS[_arithmetic_of(reference, options)]
    is_users_tolerance = not isinstance(options.verify, bool)
    if is_users_tolerance:
        tolerance = float(options.verify)
    elif reference.is_quantized:
        tolerance = max(arithmetic.tolerance, _QUANTIZED_TOLERANCE)
    else:
        tolerance = arithmetic.tolerance

    def errors_of(outputs: Sequence[Array]) -> list[float]:
        return [error_of(*pair, reference.is_quantized) for pair in zip(outputs, expected, strict=True)]

    errors = errors_of(results)
    worst = max(errors, default=0.0)
    differing = {at for at, error in enumerate(errors) if error > tolerance}
    if not any(each.size for each in (*results, *expected)):
        return VerificationResult("unjudged", worst, tolerance, "its outputs were empty")
    if not differing and not any(map(_has_numbers, expected)):
        return VerificationResult("unjudged", worst, tolerance, "its outputs had no finite value, as ONNX Runtime's")
    if not differing:
        return VerificationResult("passed", worst, tolerance)
    if worst == math.inf:
        return VerificationResult("wrong", worst, tolerance, "it gives NaN or infinity where ONNX Runtime does not")
    suspect = differing - reference.random_outputs()
    if not suspect:
        return VerificationResult("uncheckable", worst, tolerance, "it draws random numbers")

    mismatch = VerificationResult("wrong", worst, tolerance, f"its error is {worst:.2g}, above {tolerance:.2g}")
    # A tolerance that the user chose is not stretched for rounding, but a tie can still go either way.
    if is_users_tolerance and not reference.has_jumps:
        return mismatch
    rounding = max(arithmetic.rounding, 2**-11) if reference.has_jumps else arithmetic.rounding
    noise = [0.0] * len(errors)
    for outputs in reference.disturbed(feeds, _DISTURBANCE * rounding):
        noise = list(map(max, noise, errors_of(outputs)))
        if all(_is_explained(errors[at], noise[at], expected[at]) for at in suspect):
            break
    else:
        return mismatch

    widened = 2 * max(noise[at] for at in suspect)
    if widened <= _MAX_JUDGEABLE_NOISE and suspect == differing and not reference.has_jumps:
        return VerificationResult("passed", worst, widened)
    cause = "a tie or a quantization step can go either way" if reference.has_jumps else "it magnifies rounding"
    return VerificationResult("unverified", worst, tolerance, f"{cause}, and ONNX Runtime differs from itself as much")


def error_of(result: Array, expected: Array, quantized: bool) -> float:
    """Returns the largest difference, as a share of the value there plus the output's typical size.

    For integers that differ it is 1 plus the share of them that do. It is infinite for a NaN or an infinity that should
    not be there.
    """
    if result.shape != expected.shape:
        return _OTHER_SHAPE
    if "float" not in expected.dtype.name:
        if quantized and expected.dtype.kind in "iu" and expected.itemsize <= 2:  # One step is a rounding.
            steps = int(np.abs(result.astype(np.int32) - expected).max(initial=0))
            quarter_of_range = 1 << (8 * expected.itemsize - 2)
            return max(steps - 1, 0) / quarter_of_range
        differs = result != expected
        return _UNEQUAL + float(np.mean(differs)) if differs.any() else 0.0

    got = result.astype(np.float64)
    want = expected.astype(np.float64)
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all():
        return math.inf
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return _OTHER_SHAPE
    got = got[finite]
    want = want[finite]
    return float((np.abs(got - want) / (np.abs(want) + (_typical_size(want) or 1.0))).max(initial=0))


def _typical_size(values: Array) -> float:
    """Returns the root mean square of the values that are in use.

    Any error would look small beside a mask's entries, and large beside the zeros of a mostly empty KV cache.
    """
    values = values[values != 0]
    unmasked = values[values > _GREATEST_MASK]
    if unmasked.size and np.abs(unmasked).max() < -_GREATEST_MASK / 10:
        values = unmasked
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0


def _has_numbers(output: Array) -> bool:
    return bool(np.isfinite(output).any() if "float" in output.dtype.name else output.size)


def _without_unused_part(cache: Array, before: Array, expected: Array) -> Array:
    """Returns the KV cache with zeros where the engine has left it as it was, and ONNX Runtime writes zeros."""
    if not cache.shape == before.shape == expected.shape:
        return cache
    bits = f"u{cache.itemsize}"  # A NaN does not equal itself, but its bits do.
    return np.where((cache.view(bits) == before.view(bits)) & (expected == 0), expected, cache)


def _arithmetic_of(reference: Reference, options: Options) -> str:
    if reference.narrowest != "float":
        return reference.narrowest
    if options.engine.precision:
        return "float16"
    return "float" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else "tf32"


def _is_explained(error: float, noise: float, expected: Array) -> bool:
    """Whether the reference differs from itself about as much. One tie does not excuse any number of wrong indices."""
    if "float" not in expected.dtype.name and error > _UNEQUAL:
        return error - _UNEQUAL <= 4 * (noise - _UNEQUAL)
    return error <= 2 * noise

"""Tells a wrong answer from one that rounding, a tie or chance explains."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options
from trt_ep.spec.records import VerificationResult

if TYPE_CHECKING:
    from trt_ep.verify.reference import Reference

# For each arithmetic: the default tolerance, and the share by which one rounding can move a value.
_ARITHMETICS = {"float": (1e-3, 2**-22), "tf32": (2e-2, 2**-11), "float16": (5e-2, 2**-11), "bfloat16": (2e-1, 2**-8)}
_QUANTIZED_TOLERANCE = 5e-2
_DISTURBANCE = 8  # In roundings, so that the reference is shaken harder than any engine.
_JUDGEABLE = 0.2  # Where rounding alone moves an answer further, a match means little.
_OTHER_SHAPE = 1e9


def compare(
    reference: Reference,
    feeds: Mapping[str, Array],
    results: Sequence[Array],
    expected: Sequence[Array],
    options: Options,
) -> VerificationResult:
    """Compares an engine's results with the reference's on the same feeds."""
    kind = "float16" if options.engine.precision and reference.narrowest == "float" else reference.narrowest
    kind = "tf32" if kind == "float" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" else kind
    usual, rounding = _ARITHMETICS[kind]
    is_chosen = options.verify is not True
    tolerance = float(options.verify) if is_chosen else max(usual, _QUANTIZED_TOLERANCE * reference.is_quantized)

    def errors_of(outputs: Sequence[Array]) -> list[float]:
        return [error_of(*pair, reference.is_quantized) for pair in zip(outputs, expected, strict=True)]

    errors = errors_of(results)
    worst, off = max(errors, default=0.0), {at for at, error in enumerate(errors) if error > tolerance}
    if not any(each.size for each in (*results, *expected)):
        return VerificationResult("unjudged", worst, tolerance, "its outputs were empty")
    if not off:
        return VerificationResult("passed", worst, tolerance)
    if worst == math.inf:
        return VerificationResult("off", worst, tolerance, "it gives NaN or infinity where ONNX Runtime does not")
    if not (judged := off - reference.random_outputs()):
        return VerificationResult("unverified", worst, tolerance, "it draws random numbers")
    # A tolerance that the user chose is not stretched for rounding, but a tie can still go either way.
    if reference.has_jumps or not is_chosen:
        share, noise = _DISTURBANCE * max(rounding, 2**-11 * reference.has_jumps), [0.0] * len(errors)
        for outputs in reference.disturbed(feeds, share):
            noise = list(map(max, noise, errors_of(outputs)))
            if all(errors[at] <= 2 * noise[at] for at in judged):
                most = max(2 * noise[at] for at in judged)
                if most <= _JUDGEABLE and judged == off and not is_chosen and not reference.has_jumps:
                    return VerificationResult("passed", worst, most)
                why = (
                    "a tie or a quantization step can go either way" if reference.has_jumps else "it magnifies rounding"
                )
                return VerificationResult(
                    "unverified", worst, tolerance, f"{why}, and ONNX Runtime differs from itself as much"
                )
    return VerificationResult("off", worst, tolerance, f"its error is {worst:.2g}, above {tolerance:.2g}")


def error_of(result: Array, expected: Array, quantized: bool) -> float:
    """The largest difference, as a share of the value there plus the output's typical size.

    For integers it is the share of elements that differ. Infinite for NaN or infinity that should not be there.
    """
    if result.shape != expected.shape:
        return _OTHER_SHAPE
    if "float" not in expected.dtype.name:
        if quantized and expected.dtype.kind in "iu" and expected.itemsize <= 2:  # One step is a rounding.
            steps = np.abs(result.astype(np.int32) - expected).max(initial=0)
            return max(int(steps) - 1, 0) / (1 << 8 * expected.itemsize - 2)
        return 1 + float(np.mean(result != expected)) if (result != expected).any() else 0.0
    got, want = result.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all():
        return math.inf
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return _OTHER_SHAPE
    got, want = got[finite], want[finite]
    typical = math.sqrt(np.mean(np.square(want))) if want.size else 0.0
    return float((np.abs(got - want) / (np.abs(want) + (typical or 1.0))).max(initial=0))

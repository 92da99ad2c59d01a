"""Compares a model's outputs with ONNX Runtime's for `trt-ep run --check`, by the measure that `verify` uses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime

from trt_ep.errors import from_onnxruntime
from trt_ep.fallback.ort_model import CPU
from trt_ep.spec.dtypes import Array
from trt_ep.verify.measure import error_of

DEFAULT_TOLERANCE = 5e-2
"""This is what `verify` allows an engine in fp16."""


def output_errors(model: Path, feed: Mapping[str, Array], runs: Sequence[Sequence[Any]]) -> list[float]:
    """Runs the model on ONNX Runtime's CPU provider, and returns each output's largest error in any of the runs."""
    expected = _run_reference(model, feed)
    return [max(_error(outputs[index], wanted) for outputs in runs) for index, wanted in enumerate(expected)]


def _error(result: Any, expected: Any) -> float:
    """Returns the error of one output, which may also be a sequence or a map."""
    if isinstance(expected, list):
        if len(result) != len(expected):
            return math.inf
        return max(map(_error, result, expected), default=0.0)
    if isinstance(expected, dict):
        result = list(result.values())
        expected = list(expected.values())
    return error_of(np.asarray(result), np.asarray(expected), False)


def _run_reference(model: Path, feed: Mapping[str, Array]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # ONNX Runtime would misread a big-endian array.
    native = {name: value.astype(value.dtype.newbyteorder("=")) for name, value in feed.items()}
    try:
        return list(onnxruntime.InferenceSession(model, options, [CPU]).run(None, native))
    except Exception as error:
        raise click.ClickException(f"ONNX Runtime cannot check {model}: {from_onnxruntime(error)}") from None

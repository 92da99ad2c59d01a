"""Compares a model's outputs with ONNX Runtime's for `--check` and `--verify`, by the measure that `verify` uses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime

from trt_ep.cli.output import echo
from trt_ep.errors import from_onnxruntime
from trt_ep.fallback.ort_model import CPU
from trt_ep.spec.dtypes import Array
from trt_ep.verify.measure import error_of

Feed = Mapping[str, Array]
Runs = Sequence[Sequence[Any]]


def worst_errors(model: Path, feeds: Sequence[Feed], runs: Sequence[Runs], names: Sequence[str]) -> dict[str, float]:
    """Runs the model on ONNX Runtime's CPU provider, and returns each output's largest error, by its name.

    `runs` has, for each feed, the outputs of every run on it.
    """
    worst = dict.fromkeys(names, 0.0)
    for expected, runs_on_feed in zip(_run_reference(model, feeds), runs, strict=True):
        for outputs in runs_on_feed:
            for name, result, wanted in zip(names, outputs, expected, strict=True):
                worst[name] = max(worst[name], _error(result, wanted))
    return worst


def worst_errors_if_possible(
    model: Path, feeds: Sequence[Feed], runs: Sequence[Runs], names: Sequence[str]
) -> dict[str, float]:
    """Returns `worst_errors`, or says why there are none. Each engine has had its own check in any case."""
    try:
        return worst_errors(model, feeds, runs, names)
    except click.ClickException as error:
        echo(error.message, err=True)
        return {}


def errors_as_json(errors: Mapping[str, float]) -> dict[str, float | None]:
    """Returns the errors with None for an infinite one, which JSON cannot hold."""
    return {name: error if math.isfinite(error) else None for name, error in errors.items()}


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


def _run_reference(model: Path, feeds: Sequence[Feed]) -> Iterator[list[Any]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, [CPU])
        for feed in feeds:
            # ONNX Runtime would misread a big-endian array.
            yield session.run(None, {name: value.astype(value.dtype.newbyteorder("=")) for name, value in feed.items()})
    except Exception as error:
        raise click.ClickException(f"ONNX Runtime cannot check {model}: {from_onnxruntime(error)}") from None

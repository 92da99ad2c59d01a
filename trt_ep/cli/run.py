"""trt-ep run"""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime

from trt_ep.cli.inputs import Files, input_options, only_feed
from trt_ep.cli.npz import save_outputs
from trt_ep.cli.output import FilePath, Number, echo, print_json
from trt_ep.cli.sessions import Opener, session_options
from trt_ep.errors import DeviceError, OptionError, TrtEpError, from_onnxruntime
from trt_ep.fallback.ort_model import CPU


@click.command("run")
@click.argument("model", type=click.Path(path_type=Path))
@input_options
@click.option("--threads", type=click.IntRange(1, 1024), default=1, help="Run from this many threads at once.")
@click.option("--check", is_flag=True, help="Compare with ONNX Runtime on the CPU, and exit with 1 if they differ.")
@click.option(
    "--tolerance",
    type=Number(0),
    default=1e-2,
    show_default=True,
    help="For --check: the largest error, as a share of an output's largest value.",
)
@click.option("--output", type=FilePath(), metavar="FILE.npz", help="Save the outputs.")
@session_options
def command(
    model: Path,
    files: Files,
    shapes: Any,
    threads: int,
    check: bool,
    tolerance: float,
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Runs MODEL once. Inputs that are not given are samples."""
    opener = Opener(**options)
    opener.say_if_emulated(as_json)
    with opener.open(model) as session, ThreadPoolExecutor(threads) as pool:
        if check and session.is_compiled and not opener.source:
            raise click.UsageError("--check on a compiled file needs --source, which ONNX Runtime can run")
        feed = only_feed(session, files, shapes)
        try:
            runs = list(pool.map(lambda _: session.run(None, feed), range(threads)))
        except KeyboardInterrupt:
            session.abort()  # Leaving the pool would otherwise wait for a build.
            raise
        except TrtEpError as error:
            if isinstance(error, DeviceError | OptionError) or not (
                guessed := session.guessed_sizes(feed, [*files, *shapes])
            ):
                raise
            advice = (
                f"Sample inputs were made as if by --shape '{guessed}'. Give sizes that suit the model, or --input."
            )
            raise click.ClickException(f"{str(error).rstrip('.')}. {advice}") from None
        names = [arg.name for arg in session.get_outputs()]
        explanation, stats = session.explain(), session.stats()
    errors = {}
    if check:
        for name, expected, *results in zip(names, _reference(opener.source or model, feed), *runs, strict=True):
            errors[name] = max(relative_error(result, expected) for result in results)
    differing = [name for name, error in errors.items() if error > tolerance]

    described = {name: _describe(value) for name, value in zip(names, runs[0], strict=True)}
    if as_json:
        report = {"emulated": opener.emulated, **dataclasses.asdict(explanation), "stats": dataclasses.asdict(stats)}
        finite = {name: error if np.isfinite(error) else None for name, error in errors.items()}
        print_json(report | {"outputs": described} | ({"errors": finite, "matches": not differing} if check else {}))
    else:
        click.echo(f"\n{explanation}\n")
        for name, value in feed.items():
            echo(f"Input   {name} {_describe(value)}{'' if name in files else ', a sample'}")
        for name, description in described.items():
            echo(f"Output  {name} {description}" + (f", relative error {errors[name]:.2g}" if check else ""))
        echo(f"Engines built: {stats.engine_builds}. Cache hits: {stats.cache_hits}.")
        if check and not differing:
            echo(f"Matches ONNX Runtime within {tolerance:g}.")
    if output:
        save_outputs(output, dict(zip(names, runs[0], strict=True)))
    if differing:
        is_random = any(op.startswith("Random") for part in explanation.partitions for op in part.op_types)
        hint = " The model draws random numbers, so they may differ on any run." * is_random
        raise click.ClickException(f"Outputs differ from ONNX Runtime's: {', '.join(differing)}.{hint}")


def relative_error(result: Any, expected: Any) -> float:
    """Infinite for any difference that rounding cannot explain."""
    if isinstance(expected, dict):
        result, expected = (np.array(list(side.values())) for side in (result, expected))
    if isinstance(expected, list):
        return max(map(relative_error, result, expected), default=0.0) if len(result) == len(expected) else np.inf
    result, expected = np.asarray(result), np.asarray(expected)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(result, expected) else np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(result[~finite], expected[~finite], equal_nan=True) or not np.isfinite(result[finite]).all():
        return np.inf
    error = np.abs(result[finite].astype(float) - expected[finite]).max(initial=0)
    return float(error / (float(np.abs(expected[finite]).max(initial=0)) or 1))


def _reference(model: Path, feed: dict[str, Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    native = {name: value.astype(value.dtype.newbyteorder("=")) for name, value in feed.items()}
    try:
        return onnxruntime.InferenceSession(model, options, [CPU]).run(None, native)  # type: ignore[no-any-return]
    except Exception as error:
        raise click.ClickException(f"ONNX Runtime cannot check {model}: {from_onnxruntime(error)}") from None


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__

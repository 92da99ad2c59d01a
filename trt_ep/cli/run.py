"""trt-ep run"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from trt_ep.api.session import Feed
from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.check import DEFAULT_TOLERANCE, output_errors
from trt_ep.cli.flags import session_flags
from trt_ep.cli.inputs import Files, NamedShapes, input_options, only_feed
from trt_ep.cli.npz import save_outputs
from trt_ep.cli.opener import Opener
from trt_ep.cli.output import FilePath, Number, echo, print_json
from trt_ep.errors import DeviceError, OptionError, TrtEpError


@click.command("run")
@click.argument("model", type=click.Path(path_type=Path))
@input_options
@click.option("--threads", type=click.IntRange(1, 1024), default=1, help="Run from this many threads at once.")
@click.option("--check", is_flag=True, help="Compare with ONNX Runtime on the CPU, and exit with 1 if they differ.")
@click.option(
    "--tolerance",
    type=Number(0),
    default=DEFAULT_TOLERANCE,
    show_default=True,
    help="For --check: the largest error that passes, measured as --verify measures it.",
)
@click.option("--output", type=FilePath(), metavar="FILE.npz", help="Save the outputs.")
@session_flags
def command(
    model: Path,
    files: Files,
    shapes: NamedShapes,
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
    with opener.open(model) as session:
        if check and session.is_compiled and not opener.source:
            raise click.UsageError("--check on a compiled file needs --source, which ONNX Runtime can run")
        feed = only_feed(session, files, shapes)
        runs = _run_in_threads(session, feed, threads, [*files, *shapes])
        names = [arg.name for arg in session.get_outputs()]
        explanation = session.explain()
        stats = session.stats()
    outputs = dict(zip(names, runs[0], strict=True))
    errors = {}
    if check:
        errors = dict(zip(names, output_errors(opener.source or model, feed, runs), strict=True))
    differing = [name for name, error in errors.items() if error > tolerance]

    described = {name: _describe(value) for name, value in outputs.items()}
    if as_json:
        report = {"emulated": opener.emulated, **dataclasses.asdict(explanation), "stats": dataclasses.asdict(stats)}
        report["outputs"] = described
        if check:
            report["errors"] = {name: error if np.isfinite(error) else None for name, error in errors.items()}
            report["matches"] = not differing
        print_json(report)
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
        save_outputs(output, outputs)
    if differing:
        message = f"Outputs differ from ONNX Runtime's: {', '.join(differing)}."
        if any(op.startswith("Random") for part in explanation.partitions for op in part.op_types):
            message += " The model draws random numbers, so they may differ on any run."
        raise click.ClickException(message)


def _run_in_threads(session: ToolSession, feed: Feed, threads: int, given: Collection[str]) -> list[list[Any]]:
    """Returns each thread's outputs. `given` names the inputs and dimensions that the user chose."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda _: session.run(None, feed), range(threads)))
        except KeyboardInterrupt:
            session.abort()  # Leaving the pool would otherwise wait for a build.
            raise
        except (DeviceError, OptionError):
            raise
        except TrtEpError as error:
            guessed = session.guessed_sizes(feed, given)
            if not guessed:
                raise
            advice = (
                f"Sample inputs were made as if by --shape '{guessed}'. Give sizes that suit the model, or --input."
            )
            raise click.ClickException(f"{str(error).rstrip('.')}. {advice}") from None


def _describe(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__

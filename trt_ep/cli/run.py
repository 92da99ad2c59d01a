"""trt-ep run"""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from trt_ep.api.session import Feed
from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.check import errors_as_json, worst_errors, worst_errors_if_possible
from trt_ep.cli.flags import session_flags
from trt_ep.cli.inputs import (
    Files,
    NamedShapes,
    advising_on_samples,
    input_options,
    is_feed_file,
    load_feeds,
    with_feed_files,
)
from trt_ep.cli.npz import save_outputs
from trt_ep.cli.opener import Opener
from trt_ep.cli.output import FilePath, Number, echo, print_json
from trt_ep.spec.wording import counted
from trt_ep.verify.measure import FP16_TOLERANCE


@click.command("run")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("feed_files", nargs=-1, metavar="[FEED.npz]...")
@input_options
@click.option("--threads", type=click.IntRange(1, 1024), default=1, help="Run from this many threads at once.")
@click.option("--check", is_flag=True, help="Compare with ONNX Runtime on the CPU, and exit with 1 if they differ.")
@click.option(
    "--tolerance",
    type=Number(0),
    default=FP16_TOLERANCE,
    show_default=True,
    help="For --check: the largest error that passes, measured as --verify measures it.",
)
@click.option("--output", type=FilePath(), metavar="FILE.npz", help="Save the outputs.")
@session_flags
def command(
    model: Path,
    feed_files: tuple[str, ...],
    files: Files,
    shapes: NamedShapes,
    threads: int,
    check: bool,
    tolerance: float,
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Runs MODEL once on each feed. Inputs that are not given are samples."""
    for path in feed_files:
        if not is_feed_file(path):
            raise click.UsageError(f"After the model come only .npz files of feeds, and not {path!r}")
    files = with_feed_files(files, feed_files)
    if output and any(len(each) > 1 for each in files.values()):
        raise click.UsageError("--output saves one run, so it takes only one feed")
    opener = Opener(**options)
    opener.say_if_emulated(as_json)
    with opener.open(model) as session:
        if check and session.is_compiled and not opener.source:
            raise click.UsageError("--check on a compiled file needs --source, which ONNX Runtime can run")
        feeds = load_feeds(session, files, shapes)
        with advising_on_samples(session, feeds[0], [*files, *shapes]):
            if opener.verify:
                session.warmup(*feeds)
            runs = [_run_in_threads(session, feed, threads) for feed in feeds]
        names = [arg.name for arg in session.get_outputs()]
        explanation = session.explain()
        stats = session.stats()
    outputs = dict(zip(names, runs[0][0], strict=True))
    errors = {}
    if check:
        errors = worst_errors(opener.source or model, feeds, runs, names)
    elif opener.verify:
        errors = worst_errors_if_possible(model, feeds, runs, names)
    differing = [name for name, error in errors.items() if check and error > tolerance]

    described = {name: _describe(value) for name, value in outputs.items()}
    if as_json:
        report = {"emulated": opener.emulated, **dataclasses.asdict(explanation), "stats": dataclasses.asdict(stats)}
        report["outputs"] = described
        if errors:
            report["errors"] = errors_as_json(errors)
        if check:
            report["matches"] = not differing
        print_json(report)
    else:
        click.echo(f"\n{explanation}\n")
        for name, value in feeds[0].items():
            echo(f"Input   {name} {_describe(value)}{'' if name in files else ', a sample'}")
        measure = "relative error" if len(feeds) == 1 else f"worst relative error in {counted(len(feeds), 'feed')}"
        for name, description in described.items():
            echo(f"Output  {name} {description}" + (f", {measure} {errors[name]:.2g}" if errors else ""))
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


def _run_in_threads(session: ToolSession, feed: Feed, threads: int) -> list[list[Any]]:
    """Returns each thread's outputs."""
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda _: session.run(None, feed), range(threads)))
        except KeyboardInterrupt:
            session.abort()  # Leaving the pool would otherwise wait for a build.
            raise


def _describe(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__

"""trt-ep build"""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import Any

import click

from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.check import errors_as_json, worst_errors_if_possible
from trt_ep.cli.flags import session_flags
from trt_ep.cli.inputs import (
    Files,
    NamedShapes,
    advised_feed,
    advising_on_samples,
    input_options,
    is_feed_file,
    load_feeds,
    with_feed_files,
)
from trt_ep.cli.opener import Opener
from trt_ep.cli.output import echo, print_json
from trt_ep.errors import NewShapeError, OptionError
from trt_ep.explaining.phrases import headline, unbuilt_engines
from trt_ep.explaining.text import memory_lines, verification_lines
from trt_ep.gpu.device import rtx_edition
from trt_ep.host import system
from trt_ep.spec.options import Output
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import counted


def _targets(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    if not texts:
        return ()
    known = rtx_edition().known_targets
    wanted = {item.strip().lower().replace("_", "") for text in texts for item in text.split(",")}
    unknown = wanted.difference(known)
    if unknown:
        raise click.BadParameter(f"TensorRT-RTX builds for {', '.join(known)}, not for {min(unknown)!r}")
    return tuple(target for target in known if target in wanted)


@click.command("build")
@click.argument("models", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--target",
    "targets",
    multiple=True,
    callback=_targets,
    metavar="sm89,...",
    help="GPUs to build for with TensorRT-RTX. Default: this machine's, or with none Ampere and later.",
)
@click.option("--output", type=click.Path(dir_okay=False), metavar="FILE.onnx", help="Also write one compiled file.")
@click.option("--plans-beside", is_flag=True, help="With --output: keep the plans in files of their own.")
@input_options
@session_flags
def command(
    models: tuple[Path, ...],
    output: str | None,
    plans_beside: bool,
    files: Files,
    shapes: NamedShapes,
    as_json: bool,
    **options: Any,
) -> None:
    """Builds the engines of MODELS into the cache, for sessions with build=False, or into a file. Needs no GPU.

    Sample inputs give the ranges that no profile can. Each .npz file after the models is one feed.
    """
    files = with_feed_files(files, filter(is_feed_file, models))
    models = tuple(path for path in models if not is_feed_file(path))
    if not models:
        raise click.UsageError("Give a model, and not only feeds")
    if output is not None and (len(models) > 1 or not output):
        raise click.UsageError("--output needs a file's name, and one model")
    if plans_beside and not output:
        raise click.UsageError("--plans-beside needs --output")
    compiled = Output(Path(output).absolute(), embed=not plans_beside) if output else None
    if options["targets"]:
        options["device"] = "emulator"  # This machine's GPU may be unable to load what is built.
    opener = Opener(**options)
    if opener.emulated:
        opener.targets = opener.targets or rtx_edition().portable_targets
    reports = [_build(opener, model, compiled, files, shapes, as_json) for model in models]
    if as_json:
        print_json(reports)


def _build(
    opener: Opener, model: Path, output: Output | None, files: Files, shapes: NamedShapes, as_json: bool
) -> dict[str, Any]:
    started = time.monotonic()
    errors: dict[str, float] = {}
    # Without --verify nothing is checked, since this machine need not be the one that runs the engines.
    with opener.open(model, output=output, verify=bool(opener.verify)) as session:
        feeds = []
        if files or shapes or opener.verify:
            feeds = load_feeds(session, files, shapes)
            with advising_on_samples(session, feeds[0], [*files, *shapes]):
                session.warmup(*feeds)
            if opener.verify:
                runs = [[session.run(None, feed)] for feed in feeds]
                errors = worst_errors_if_possible(model, feeds, runs, [arg.name for arg in session.get_outputs()])
        elif opener.profiles and unbuilt_engines(session.explain()):
            _run_samples(session)
        session.warm_in_place(feeds)
        if output:
            try:
                session.compile()
            except OptionError:
                if unbuilt_engines(session.explain()) and not (files or shapes):
                    _run_samples(session)
                raise
        explanation = session.explain()
        stats = session.stats()
    unbuilt = unbuilt_engines(explanation)
    if unbuilt:
        tensors = ", ".join(f"{name} {kind}" for name, kind in unbuilt[0].inputs.items())
        advice = "sample inputs with --input" if opener.profiles else "--profile, or sample inputs with --input"
        raise click.ClickException(f"{model}: an engine needs ranges for {tensors}. Give {advice}.")
    if not output:
        _check_cached(opener, model)
    seconds = time.monotonic() - started
    if not as_json:
        echo(f"{model}: {headline(explanation)}")
        targets = ", ".join(opener.targets) or "this GPU"
        echo(
            f"  Built {stats.engine_builds}, found {stats.cache_hits} in the cache, for {targets}, in {seconds:.1f} s."
        )
        if output and output.path:
            echo(f"  Wrote {output.path}, {format_size(system.long_path(output.path).stat().st_size)}.")
        for line in (*memory_lines(explanation), *verification_lines(explanation)):
            echo(f"  {line}")
        for name, error in errors.items():
            echo(f"  Output {name}: worst relative error in {counted(len(feeds), 'feed')} {error:.2g}")
    if opener.verify and opener.emulated:
        echo(
            "  With no GPU, only the conversion was checked. Use --verify on the GPU to check its kernels.", err=as_json
        )
    return {
        "model": str(model),
        "targets": opener.targets,
        "seconds": seconds,
        "errors": errors_as_json(errors),
        **dataclasses.asdict(stats),
        **dataclasses.asdict(explanation),
    }


def _run_samples(session: ToolSession) -> None:
    """Raises what a run on sample inputs does, with advice. A session that builds from samples only logs that."""
    with advised_feed(session, {}, {}) as feed:
        session.warmup(feed)


def _check_cached(opener: Opener, model: Path) -> None:
    """Fails unless the model now opens from the cache. A session only warns when it cannot write there."""
    try:
        with opener.open(model, build=False):
            pass
    except NewShapeError as error:
        raise click.ClickException(f"{model} was built, but not kept: {error}") from None

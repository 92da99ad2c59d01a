"""trt-ep explain"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from trt_ep.cli.flags import session_flags
from trt_ep.cli.inputs import Files, NamedShapes, advised_feed, input_options, only_feed
from trt_ep.cli.opener import Opener
from trt_ep.cli.output import FilePath, echo
from trt_ep.errors import TrtEpError
from trt_ep.explaining.phrases import unbuilt_engines


@click.command("explain")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--html", "page", type=FilePath(), metavar="FILE", help="Also write the report there, as one page.")
@click.option("--dot", is_flag=True, help="Print a Graphviz picture. Pipe it to: dot -Tsvg")
@click.option(
    "--dump",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write each engine's graph there, as TensorRT gets it.",
)
@input_options
@session_flags
def command(
    model: Path,
    page: Path | None,
    dot: bool,
    dump: Path | None,
    files: Files,
    shapes: NamedShapes,
    as_json: bool,
    **options: Any,
) -> None:
    """Shows what in MODEL runs where, and why. Needs no GPU.

    Only a build proves that TensorRT takes a partition, so engines are built, with sample inputs if need be.
    For --html the model runs once, so that the page has shapes and the result of verify.
    """
    if dot and as_json:
        raise click.UsageError("Give --dot or --json, not both")
    if page and page.resolve() == model.resolve():
        raise click.UsageError("--html names the model itself, which would be lost")
    with Opener(**options).open(model) as session:
        if files or shapes or options["verify"]:
            with advised_feed(session, files, shapes) as feed:
                session.warmup(feed)
        elif unbuilt_engines(session.explain()) or (page and not session.is_compiled):
            try:
                session.warmup(only_feed(session, files, shapes))
            except TrtEpError as error:
                if options["strict"]:
                    raise
                lack = "Not every engine was built" if unbuilt_engines(session.explain()) else "Nothing has run"
                echo(f"{lack}. Give --input or --shape, since sample inputs gave: {error}", err=True)
        explanation = session.explain()
        if dump:
            for path in session.dump(dump):
                echo(f"Wrote {path}", err=True)
    if page:
        _write(page, explanation.to_html())
    if dot:
        click.echo(explanation.to_dot())
    elif as_json:
        click.echo(explanation.to_json())
    else:
        click.echo(str(explanation))


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}") from None
    echo(f"Wrote {path}", err=True)

"""Feeds from files, with samples for whatever is not given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import click
import numpy as np

from trt_ep.api.tool_session import ToolSession
from trt_ep.errors import InvalidArgument
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape
from trt_ep.spec.shape_text import named_shapes, parse_shape
from trt_ep.spec.wording import some

Files = Mapping[str, list[str]]
"""The paths that `--input` gives for each input."""
NamedShapes = Mapping[str, Shape]
"""What `--shape` gives: the shapes of inputs, and the sizes of named dimensions."""

_UNNAMED = ""


def _files(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Files:
    files: dict[str, list[str]] = {}
    for text in texts:
        name, _, path = text.partition("=")
        if not name or not path:
            raise click.BadParameter(f"{text!r} is not of the form NAME=FILE.npy")
        files.setdefault(name, []).append(path)
    return files


def _shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for text in texts:
        try:
            if "=" in text or ":" in text:
                shapes.update(named_shapes(text))
            else:
                shapes[_UNNAMED] = parse_shape(text)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not of the form INPUT=1x3x224x224 or DIM=8") from None
    for name, shape in shapes.items():
        if any(size < 0 for size in shape):
            raise click.BadParameter(f"{name or texts[-1]!r} has a negative size")
    return shapes


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--input` and `--shape` to a command."""
    command = click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="INPUT=AxB | DIM=N",
        help="The shape of a sample input, or the size of a named dimension.",
    )(command)
    return click.option(
        "--input", "files", multiple=True, callback=_files, metavar="NAME=FILE.npy", help="An input's values."
    )(command)


def load_feeds(session: ToolSession, files: Files, shapes: NamedShapes) -> list[dict[str, Any]]:
    """Returns a feed for each mention of the input that is named most often. Other inputs repeat their last file."""
    if _UNNAMED in shapes:
        shapes = {name or _only_free_input(session, [*files, *shapes]): shape for name, shape in shapes.items()}
    feeds = []
    for index in range(max(map(len, files.values()), default=1)):
        loaded = {name: _load(paths[min(index, len(paths) - 1)]) for name, paths in files.items()}
        feeds.append(session.sample_feed(loaded, shapes))
    return feeds


def only_feed(session: ToolSession, files: Files, shapes: NamedShapes) -> dict[str, Any]:
    """Returns the feed for a command that runs just one, and so takes each `--input` only once."""
    for name, paths in files.items():
        if len(paths) > 1:
            raise click.UsageError(f"--input gives {name!r} more than once")
    return load_feeds(session, files, shapes)[0]


def _only_free_input(session: ToolSession, given: list[str]) -> str:
    """Returns the name of the input that a `--shape` with no name is for."""
    inputs = [arg for arg in session.get_inputs() if arg.name not in given]
    with_free_sizes = [arg for arg in inputs if not all(isinstance(size, int) for size in arg.shape)]
    names = [arg.name for arg in with_free_sizes or inputs]
    if len(names) != 1:
        raise click.UsageError(
            f"--shape must say which input it is for, as NAME=SHAPE: {some(names) or 'none is left'}"
        )
    return names[0]


def _load(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file)
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}") from None
    except Exception as error:  # NumPy evaluates the header as Python, so a damaged one can raise anything.
        raise InvalidArgument(f"{path} is not a whole .npy file of numbers or text: {error}") from None

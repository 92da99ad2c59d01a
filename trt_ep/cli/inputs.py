"""Feeds from files, with samples for whatever is not given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import click
import numpy as np

from trt_ep.api.tool_session import ToolSession
from trt_ep.errors import DeviceError, InvalidArgument, OptionError, TrtEpError
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape
from trt_ep.spec.shape_text import named_shapes, parse_shape
from trt_ep.spec.wording import some


class ArrayFile(NamedTuple):
    """Where one input's values are."""

    path: str
    member: str | None = None  # It is the array's name in an .npz file, and None for an .npy file.


Files = Mapping[str, list[ArrayFile]]
"""What `--input` gives for each input, in order."""
NamedShapes = Mapping[str, Shape]
"""What `--shape` gives: the shapes of inputs, and the sizes of named dimensions."""

_UNNAMED = ""


def _files(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Files:
    files: dict[str, list[ArrayFile]] = {}
    for text in texts:
        name, _, path = text.partition("=")
        if is_feed_file(text) and (not path or Path(text).exists()):
            files = with_feed_files(files, [text])
        elif name and path:
            files.setdefault(name, []).append(ArrayFile(path))
        else:
            raise click.BadParameter(f"{text!r} is not of the form NAME=FILE.npy or FILE.npz")
    return files


def is_feed_file(path: str | Path) -> bool:
    """Whether the path names a whole feed, as `np.savez` writes one."""
    return Path(path).suffix.lower() == ".npz"


def with_feed_files(files: Files, paths: Iterable[str | Path]) -> dict[str, list[ArrayFile]]:
    """Returns `files` with one more feed for each .npz file. All of those must hold the same inputs."""
    files = {name: list(each) for name, each in files.items()}
    for path in map(str, paths):
        with _reading(path, ".npz"), ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        earlier = {name: each[0].path for name, each in files.items() if each[0].member}
        if not names:
            raise InvalidArgument(f"{path} holds no arrays")
        if earlier and earlier.keys() != set(names):
            raise InvalidArgument(f"{path} holds {some(names)}, but {min(earlier.values())} holds {some(earlier)}")
        for name in names:
            files.setdefault(name, []).append(ArrayFile(path, name))
    for name, each in files.items():
        if len({file.member for file in each}) > 1:
            raise InvalidArgument(f"The input {name!r} is given both by --input {name}=... and in an .npz file")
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
        "--input",
        "files",
        multiple=True,
        callback=_files,
        metavar="NAME=FILE.npy | FILE.npz",
        help="An input's values, or a whole feed as np.savez writes it.",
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


@contextmanager
def advising_on_samples(session: ToolSession, feed: Mapping[str, Any], given: Collection[str]) -> Iterator[None]:
    """Adds to a run's error how its sample inputs were made. `given` names the inputs and dimensions that were not."""
    try:
        yield
    except (DeviceError, OptionError):
        raise
    except TrtEpError as error:
        guessed = session.guessed_sizes(feed, given)
        if not guessed:
            raise
        advice = f"Sample inputs were made as if by --shape '{guessed}'. Give sizes that suit the model, or --input."
        raise click.ClickException(f"{str(error).rstrip('.')}. {advice}") from None


@contextmanager
def advised_feed(session: ToolSession, files: Files, shapes: NamedShapes) -> Iterator[dict[str, Any]]:
    """Yields `only_feed`, and adds to an error in the block how its sample inputs were made."""
    feed = only_feed(session, files, shapes)
    with advising_on_samples(session, feed, [*files, *shapes]):
        yield feed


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


def _load(file: ArrayFile) -> Array:
    if file.member:
        with _reading(file.path, ".npz"), ZipFile(file.path) as archive, archive.open(f"{file.member}.npy") as member:
            return np.lib.format.read_array(member)
    with _reading(file.path, ".npy"), open(file.path, "rb") as stream:
        return np.lib.format.read_array(stream)


@contextmanager
def _reading(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}") from None
    except Exception as error:  # NumPy evaluates the header as Python, so a damaged one can raise anything.
        raise InvalidArgument(f"{path} is not a whole {kind} file of numbers or text: {error}") from None

"""The flags of the commands that open sessions."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from trt_ep.cli.output import FilePath, cache_dir_option, json_option
from trt_ep.cli.verbose import verbose_option
from trt_ep.spec.profiles import Shape
from trt_ep.spec.shape_text import named_ranges, parse_shape


def _profiles(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[dict[str, Any]]:
    try:
        return [{name: _bounds(parts) for name, parts in named_ranges(text)} for text in texts]
    except ValueError as text:
        raise click.BadParameter(f"{str(text)!r} is not of the form name=min:opt:max,...") from None


def _bounds(parts: list[str]) -> tuple[int | Shape, ...]:
    """Returns min, opt and max as the keyword `profiles` takes them. One value stands for all three."""
    shapes = [parse_shape(part) for part in parts]
    if len(shapes) == 1:
        shapes *= 3
    ranks = {len(shape) for shape in shapes}
    if len(ranks) > 1 or not all(least <= usual <= most for least, usual, most in zip(*shapes, strict=True)):
        raise click.BadParameter(f"{':'.join(parts)!r} is not min:opt:max, in that order")
    return tuple(shape[0] if len(shape) == 1 else shape for shape in shapes)


def _pairs(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


_OPTIONS = (
    click.option(
        "--profile",
        "profiles",
        multiple=True,
        callback=_profiles,
        metavar="DIM=MIN:OPT:MAX,...",
        help="Ranges to build for. Repeat it for more profiles.",
    ),
    click.option("--fp16", is_flag=True, help="Convert engines to fp16."),
    click.option(
        "--keep-fp32",
        multiple=True,
        metavar="NAME,...",
        help="Node names, patterns such as '/head/*', or operator types to compute in fp32, and never in fp16.",
    ),
    click.option("--min-engine-nodes", type=click.IntRange(1), help="Keep every engine of at least this many nodes."),
    click.option("--exclude-ops", default="", metavar="OP,...", help="Operator types to keep on the fallback."),
    click.option("--strict", is_flag=True, help="Fail if any node is on the fallback."),
    click.option(
        "--verify/--no-verify",
        default=None,
        help="Check each engine against ONNX Runtime on every input given, with no bound on time or memory; or never. "
        "Default: once, within bounds.",
    ),
    click.option(
        "--save-failures",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Write there the smallest models that give wrong answers, with their inputs.",
    ),
    click.option(
        "--provider-option",
        "provider_options",
        multiple=True,
        callback=_pairs,
        metavar="NAME=VALUE",
        help="An option of ONNX Runtime's TensorRT provider.",
    ),
    click.option(
        "--device", help="cuda:N or emulator. Default: TRT_EP_DEVICE, else GPU 0, else (but for exec) the emulator."
    ),
    click.option(
        "--source",
        type=FilePath(),
        metavar="MODEL",
        help="The model that a compiled file came from, for the emulator and for comparisons with ONNX Runtime.",
    ),
    cache_dir_option,
    json_option,
    verbose_option,
)


def session_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that `Flags` holds, `--json` and `-v` to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass
class Flags:
    """The values of `session_flags`."""

    profiles: list[dict[str, Any]]
    fp16: bool
    keep_fp32: tuple[str, ...]
    min_engine_nodes: int | None
    exclude_ops: str
    strict: bool
    verify: bool | None
    save_failures: Path | None
    provider_options: dict[str, str]
    device: str | None
    cache_dir: Path | None
    source: Path | None = None

    def __post_init__(self) -> None:
        if self.save_failures and self.verify is False:
            raise click.UsageError("--save-failures cannot be used with --no-verify")

    @property
    def keywords(self) -> dict[str, Any]:
        """The flags as a ToolSession's keywords."""
        return {
            "device": self.device,
            "profiles": self.profiles or None,
            "precision": "fp16" if self.fp16 else None,
            "keep_fp32": [name.strip() for text in self.keep_fp32 for name in text.split(",") if name.strip()] or None,
            "min_engine_nodes": self.min_engine_nodes,
            "exclude_ops": re.findall(r"[^,\s]+", self.exclude_ops) or None,
            "strict": self.strict,
            "verify": self.verify,
            "repro_folder": self.save_failures,
            "cache_dir": self.cache_dir,
        }

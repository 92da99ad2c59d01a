"""Opens a session from command-line options."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from trt_ep.api.arguments import get_available_providers
from trt_ep.api.device_choice import choose_device
from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.output import FilePath, cache_dir_option, echo, json_option
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS
from trt_ep.emulator import Emulator
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.spec.shape_text import named_ranges, parse_shape


def _profiles(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[dict[str, Any]]:
    def bounds(parts: list[str]) -> tuple[Any, ...]:
        shapes = list(map(parse_shape, parts))
        ranges = zip(*shapes, strict=False)
        if len(set(map(len, shapes))) > 1 or any(list(sizes) != sorted(sizes) for sizes in ranges):
            raise click.BadParameter(f"{':'.join(parts)!r} is not min:opt:max, in that order")
        return tuple(shape[0] if len(shape) == 1 else shape for shape in shapes * (3 // len(shapes)))

    try:
        return [{name: bounds(parts) for name, parts in named_ranges(text)} for text in texts]
    except ValueError as text:
        raise click.BadParameter(f"{str(text)!r} is not of the form name=min:opt:max,...") from None


def _pairs(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if malformed := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"{malformed[0]!r} is not of the form NAME=VALUE")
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
    click.option("--min-engine-nodes", type=click.IntRange(1), help="Keep every engine of at least this many nodes."),
    click.option("--exclude-ops", default="", metavar="OP,...", help="Operator types to keep on the fallback."),
    click.option("--strict", is_flag=True, help="Fail if any node is on the fallback."),
    click.option("--verify", is_flag=True, help="Check each engine against ONNX Runtime, and mend it if it is off."),
    click.option(
        "--save-failures",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="With --verify: write there the smallest models that are off, with their inputs.",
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
)


def session_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that `Flags` holds, and `--json`, to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass
class Flags:
    """The values of `session_options`."""

    profiles: list[dict[str, Any]]
    fp16: bool
    min_engine_nodes: int | None
    exclude_ops: str
    strict: bool
    verify: bool
    save_failures: Path | None
    provider_options: dict[str, str]
    device: str | None
    cache_dir: Path | None
    source: Path | None = None

    def __post_init__(self) -> None:
        if self.save_failures and not self.verify:
            raise click.UsageError("--save-failures needs --verify")

    @property
    def keywords(self) -> dict[str, Any]:
        """The flags as a ToolSession's keywords."""
        return {
            "device": self.device,
            "profiles": self.profiles or None,
            "precision": "fp16" if self.fp16 else None,
            "min_engine_nodes": self.min_engine_nodes,
            "exclude_ops": re.findall(r"[^,\s]+", self.exclude_ops) or None,
            "strict": self.strict,
            "verify": self.verify,
            "repro_folder": self.save_failures,
            "cache_dir": self.cache_dir,
        }


@dataclass
class Opener(Flags):
    """Opens sessions as the flags ask, on the emulator if no device is named and no GPU is usable."""

    targets: tuple[str, ...] = ()
    why_emulated: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.device = self.device or os.environ.get("TRT_EP_DEVICE") or "auto"
        if self.device == "auto" and (reason := choose_device("auto", None)[1]):
            self.device, self.why_emulated = "emulator", f"{reason}. "

    @property
    def emulated(self) -> bool:
        """Whether its sessions run on the emulator."""
        return self.device == "emulator"

    def say_if_emulated(self, as_json: bool) -> None:
        """Tells the user that no GPU is used, on stderr if stdout is for JSON."""
        if self.emulated:
            notice = f"Using the emulator, not a GPU. {self.why_emulated}TensorRT builds the engines; the CPU computes."
            echo(notice, err=as_json)

    @contextmanager
    def open(self, model: Path, **keywords: Any) -> Iterator[ToolSession]:
        """A session that shows its builds' progress, and closes with the block. `keywords` win over the flags."""
        fallbacks = [name for name in (CUDA, CPU) if name in get_available_providers()]
        progress = _Progress()
        if self.emulated and self.source:
            keywords["device"] = Emulator(source=self.source)
        try:
            with ToolSession(
                model,
                providers=[(TENSORRT_PROVIDERS[0], self.provider_options), *fallbacks],
                on_progress=progress.show,
                targets=self.targets,
                **self.keywords | keywords,
            ) as session:
                yield session
        finally:
            progress.show("", "")


class _Progress:
    """On a terminal, one line that follows TensorRT's phases. Elsewhere, a line for each build."""

    def __init__(self) -> None:
        self._activity = ""
        self._bar: tqdm[Any] | None = None

    def show(self, activity: str, phase: str) -> None:
        activity = activity if phase else ""
        if activity != self._activity:
            self._activity = activity
            if self._bar is not None:
                self._bar.close()
            self._bar = None
            if activity and sys.stderr.isatty():
                self._bar = tqdm(desc=activity, bar_format="{desc} [{elapsed}{postfix}]", leave=False)
            elif activity:
                echo(f"{activity}...", err=True)
        if self._bar is not None:
            self._bar.set_postfix_str(phase)

"""Opens sessions for the commands, and shows the progress of their builds."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trt_ep.api.device_choice import choose_device
from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.flags import Flags
from trt_ep.cli.output import echo
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS
from trt_ep.compat.providers import ProvidersArgument, get_available_providers
from trt_ep.emulator import Emulator
from trt_ep.fallback.ort_model import CPU, CUDA


@dataclass
class Opener(Flags):
    """Opens sessions as the flags ask, on the emulator if no device is named and no GPU is usable."""

    targets: tuple[str, ...] = ()
    why_emulated: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.device = self.device or os.environ.get("TRT_EP_DEVICE") or "auto"
        if self.device == "auto":
            _, reason = choose_device("auto", None)
            if reason:
                self.device = "emulator"
                self.why_emulated = f"{reason}. "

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
        """Yields a session that shows its builds' progress, and then closes it. `keywords` win over the flags."""
        fallbacks = [name for name in (CUDA, CPU) if name in get_available_providers()]
        providers: ProvidersArgument = [(TENSORRT_PROVIDERS[0], self.provider_options), *fallbacks]
        keywords = {**self.keywords, "targets": self.targets, **keywords}
        if self.emulated and self.source:
            keywords["device"] = Emulator(source=self.source)
        with (
            closing(_ProgressDisplay()) as progress,
            ToolSession(model, providers=providers, on_progress=progress.show, **keywords) as session,
        ):
            yield session


class _ProgressDisplay:
    """On a terminal it keeps one line that follows TensorRT's phases. Elsewhere it prints a line for each build."""

    def __init__(self) -> None:
        self._activity = ""
        self._bar: tqdm[Any] | None = None

    def show(self, activity: str, phase: str) -> None:
        if not phase:  # The job has ended.
            self.close()
            return
        if activity != self._activity:
            self.close()
            self._activity = activity
            if activity and sys.stderr.isatty():
                self._bar = tqdm(desc=activity, bar_format="{desc} [{elapsed}{postfix}]", leave=False)
            elif activity:
                echo(f"{activity}...", err=True)
        if self._bar is not None:
            self._bar.set_postfix_str(phase)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._activity = ""

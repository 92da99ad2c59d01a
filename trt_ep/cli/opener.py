"""Opens sessions for the commands."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

    def open(self, model: Path, **keywords: Any) -> ToolSession:
        """Returns a session, which the caller closes. `keywords` win over the flags."""
        fallbacks = [name for name in (CUDA, CPU) if name in get_available_providers()]
        providers: ProvidersArgument = [(TENSORRT_PROVIDERS[0], self.provider_options), *fallbacks]
        keywords = {**self.keywords, "targets": self.targets, **keywords}
        if self.emulated and self.source:
            keywords["device"] = Emulator(source=self.source)
        return ToolSession(model, providers=providers, **keywords)

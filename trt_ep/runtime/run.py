"""The state of one call to `run`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from trt_ep.errors import Fail
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.trace import Laps

# Where a step is to leave an output. The two combine; with neither, nothing reads it.
HOST, DEVICE = 1, 2
Places = tuple[int, ...]

_NO_DESTINATIONS: Mapping[str, DeviceTensor] = MappingProxyType({})


class Run:
    feeds: Mapping[str, Any]
    on_device: frozenset[str] = frozenset()  # Outputs that the caller wants left on the GPU.
    destinations = _NO_DESTINATIONS  # The caller's own memory for some of those.
    options: Any = None
    laps: Laps | None = None
    warming = False

    def check_terminate(self) -> None:
        if self.options is not None and self.options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")

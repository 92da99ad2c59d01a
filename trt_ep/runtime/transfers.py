"""Large host tensors, which cross the bus before a run leases a slot and after it has released it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.runtime.generation import SHORTAGE_SECONDS
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.run import DEVICE, HOST, Places, Run


def upload(gpu: DeviceResources, usage: ShapeEntry, inputs: list[Any], run: Run) -> list[Any]:
    """The inputs, with the large ones on the GPU. What stays on the host is staged by the slot."""
    inputs = inputs.copy()
    if time.monotonic() >= gpu.crowded_until:
        with suppress(OutOfMemory):
            for index in usage.large:
                if type(inputs[index]) is not DeviceTensor:
                    gpu.transferring.add(run)
                    inputs[index] = gpu.clone(inputs[index])
    if run.laps:
        run.laps.lap("copy", "copy large inputs")
    return inputs


def download(
    gpu: DeviceResources, view: IoLayout, outputs: list[Any], places: Places, run: Run, release: Callable[[], None]
) -> None:
    """Fetches the outputs that the slot left on the GPU, and ends the lease: first, unless memory is short."""
    if not (is_crowded := time.monotonic() < gpu.crowded_until):
        gpu.transferring.add(run)
        release()
    outputs[:] = [_fetched(gpu, value, places[at]) for at, value in zip(view.output_positions, outputs, strict=True)]
    if is_crowded:
        release()
    if run.laps:
        run.laps.lap("copy", "copy large outputs")


def make_way(gpu: DeviceResources, run: Run) -> None:
    """For a run that lacks memory, and has dropped its own uploads. Waits until other runs' copies are gone too."""
    gpu.crowded_until = time.monotonic() + SHORTAGE_SECONDS
    gpu.transferring.discard(run)
    others = gpu.transferring.copy()
    while not others.isdisjoint(gpu.transferring):
        run.check_terminate()
        time.sleep(0.001)
    with gpu.loading:  # Another run that has waited may have taken the idle blocks, and not yet freed them.
        gpu.pool.trim()


def _fetched(gpu: DeviceResources, value: Any, place: int) -> Any:
    if not (place & HOST and type(value) is DeviceTensor and value.host is None):
        return value
    on_host = gpu.to_host(value)
    return value.with_host_copy(on_host) if place & DEVICE else on_host

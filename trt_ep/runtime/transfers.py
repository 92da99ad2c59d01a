"""Large host tensors, which cross the bus before a run leases a slot and after it has released it."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import DeviceTensor, Gpu
from trt_ep.runtime.generation import SHORTAGE_SECONDS
from trt_ep.runtime.run import DEVICE, HOST, Places, Run
from trt_ep.runtime.view import Usage, View


def upload(gpu: Gpu, usage: Usage, inputs: list[Any], run: Run) -> list[Any]:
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


def download(gpu: Gpu, view: View, outputs: list[Any], places: Places, run: Run) -> None:
    """Replaces the outputs that the slot left on the GPU, though the host wants them."""
    for index, (position, value) in enumerate(zip(view.output_positions, outputs, strict=True)):
        if places[position] & HOST and type(value) is DeviceTensor and value.host is None:
            on_host = gpu.to_host(value)
            outputs[index] = value.with_host_copy(on_host) if places[position] & DEVICE else on_host
    if run.laps:
        run.laps.lap("copy", "copy large outputs")


def make_way(gpu: Gpu, run: Run) -> None:
    """For a run that lacks memory, and has dropped its own uploads. Waits until other runs' copies are gone too."""
    gpu.crowded_until = time.monotonic() + SHORTAGE_SECONDS
    gpu.transferring.discard(run)
    others = gpu.transferring.copy()
    while not others.isdisjoint(gpu.transferring):
        run.check_terminate()
        time.sleep(0.001)
    gpu.pool.trim()

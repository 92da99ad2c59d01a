"""Copies large host tensors before a run leases a slot and after it has released it, so that others need not wait."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import AnyTensor, DeviceTensor
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import DEVICE, HOST, Places, Run
from trt_ep.spec.dtypes import Array


def upload(gpu: SessionResources, entry: ShapeEntry, inputs: list[AnyTensor], run: Run) -> list[AnyTensor]:
    """Returns the inputs with the large ones on the GPU, if there is room. The slot stages what stays on the host."""
    inputs = inputs.copy()
    if not gpu.shortage.is_active:
        with suppress(OutOfMemory):
            for index in entry.large_inputs:
                if type(inputs[index]) is not DeviceTensor:
                    gpu.transferring.add(run)
                    inputs[index] = gpu.clone(inputs[index])
    if run.laps:
        run.laps.lap("copy", "copy large inputs")
    return inputs


def download(
    gpu: SessionResources,
    layout: IoLayout,
    outputs: list[AnyTensor],
    places: Places,
    run: Run,
    release: Callable[[], None],
) -> None:
    """Replaces the outputs that the slot left on the GPU with host copies, and calls `release` to end the lease.

    The lease ends before the copies, unless memory is short.
    """
    keeps_lease = gpu.shortage.is_active
    if not keeps_lease:
        gpu.transferring.add(run)
        release()
    for index, position in enumerate(layout.output_positions):
        outputs[index] = _fetch(gpu, outputs[index], places[position])
    if keeps_lease:
        release()
    if run.laps:
        run.laps.lap("copy", "copy large outputs")


def _fetch(gpu: SessionResources, value: AnyTensor, place: int) -> AnyTensor:
    if type(value) is not DeviceTensor or value.host is not None or not place & HOST:
        return value
    on_host: Array = gpu.to_host(value)
    return value.with_host_copy(on_host) if place & DEVICE else on_host

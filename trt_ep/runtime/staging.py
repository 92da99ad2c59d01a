"""Where each tensor of a run goes: its role, which rarely changes, and its place for one set of shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT, Cuda
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.engine import Engine, Tensor
from trt_ep.runtime.io_layout import IoLayout
from trt_ep.runtime.run import HOST, Places
from trt_ep.spec.profiles import Shape


class Roles:
    """What follows from where the inputs are and where the outputs are wanted. Indices count within the view."""

    def __init__(self, engine: Engine, view: IoLayout, inputs: Sequence[Any], places: Places) -> None:
        self.host_inputs: list[tuple[int, Tensor]] = []
        self.device_inputs: list[int] = []
        self.copied_caches: list[tuple[int, int, str]] = []  # An input that TensorRT would write over, and its output.
        for index, position in enumerate(view.positions):
            tensor = engine.inputs[position]
            if tensor.alias is not None:
                self.copied_caches.append((index, view.output_positions.index(tensor.alias), tensor.name))
            elif type(inputs[index]) is DeviceTensor:
                self.device_inputs.append(index)
            elif not tensor.on_host:
                self.host_inputs.append((index, tensor))
        self.device_input_names = [engine.inputs[view.positions[index]].name for index in self.device_inputs]
        outputs = [(index, engine.outputs[at], places[at]) for index, at in enumerate(view.output_positions)]
        self.shape_outputs = [(index, tensor.name) for index, tensor, _ in outputs if tensor.on_host]
        self.outputs = [each for each in outputs if not each[1].on_host]
        self.output_names = [tensor.name for _, tensor, _ in self.outputs]
        self.reads_back = bool(self.shape_outputs) or any(place & HOST for _, _, place in outputs)


class StagingPlan:
    """Small host inputs lie side by side in pinned memory, then small host outputs, and device memory mirrors them.

    So each direction takes one copy, however many tensors there are.
    """

    def __init__(self, roles: Roles, context: Context, inputs: Sequence[Any]) -> None:
        self.roles = roles
        self.device_outputs: dict[tuple[Shape, np.dtype[Any]], dict[int, str]] = {}  # Those alike, together.
        self.collected: list[tuple[int, Tensor, bool, int]] = []  # For after the enqueue. True: the data sizes it.
        staged: list[tuple[int, Tensor, Shape, int]] = []
        self._staged, size = staged, 0
        for index, tensor in roles.host_inputs:
            staged.append((index, tensor, inputs[index].shape, size))
            size += -(-inputs[index].nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        self.upload_size, last_shape, last_dtype = size, None, None
        for (index, tensor, place), shape in zip(
            roles.outputs, context.output_shapes(roles.output_names), strict=False
        ):
            if (
                place == HOST
                and shape is not None
                and tensor.alias is None
                and (nbytes := math.prod(shape) * tensor.dtype.itemsize) < LARGE_BYTES
            ):
                staged.append((index, tensor, shape, size))
                size += -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
                continue
            if shape is not None:
                if shape != last_shape or tensor.dtype is not last_dtype:
                    last_shape, last_dtype = shape, tensor.dtype
                    alike = self.device_outputs.setdefault((shape, last_dtype), {})
                alike[index] = tensor.name
            if shape is None or place & HOST:
                self.collected.append((index, tensor, shape is None, place))
        self.size, self.download_size = size, size - self.upload_size
        self.all_staged = not (roles.device_inputs or self.device_outputs)

    def attach(self, pinned: Arena, device: Arena, cuda: Cuda, stream: int) -> None:
        """Points it at memory of at least its `size`. `upload` and `download` are then cudaMemcpyAsync's arguments."""
        views, self.names, self.addresses, start = [], [], [], device.address
        for index, tensor, shape, offset in self._staged:
            views.append((index, np.ndarray(shape, tensor.dtype, pinned.memory, offset)))
            self.names.append(tensor.name)
            self.addresses.append(start + offset)
        count = len(self.roles.host_inputs)
        self.input_views, self.output_views = views[:count], views[count:]
        self.upload = start, pinned.address, self.upload_size, cuda.to_device, stream
        offset = self.upload_size
        self.download = pinned.address + offset, start + offset, self.download_size, cuda.to_host, stream

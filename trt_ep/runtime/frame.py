"""Where each tensor of a run goes: worked out once for each set of shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trt_ep.gpu.cuda import aligned
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.engine import Engine, Tensor
from trt_ep.runtime.run import HOST, Places
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape


class Frame:
    """Host inputs lie side by side in pinned memory, then host outputs, and device memory mirrors them.

    So each direction takes one copy, however many tensors there are.
    """

    def __init__(self, engine: Engine, context: Context, inputs: Sequence[Any], places: Places) -> None:
        self.device_inputs: list[tuple[int, str]] = []
        self.unstaged_outputs: list[tuple[int, Tensor, Shape | None, int]] = []
        self._staged_inputs: list[tuple[int, Tensor, Shape, int]] = []
        self._staged_outputs: list[tuple[int, Tensor, Shape, int]] = []
        self.size = 0
        for index, (tensor, value) in enumerate(zip(engine.inputs, inputs, strict=True)):
            if type(value) is DeviceTensor:
                self.device_inputs.append((index, tensor.name))
            elif not tensor.on_host:
                self._staged_inputs.append((index, tensor, value.shape, self._append(tensor, value.shape)))
        self.upload_size = self.size
        for index, (tensor, place) in enumerate(zip(engine.outputs, places, strict=True)):
            shape = tensor.shape if tensor.on_host else context.output_shape(tensor.name)
            if place == HOST and shape is not None and not tensor.on_host:
                self._staged_outputs.append((index, tensor, shape, self._append(tensor, shape)))
            else:
                self.unstaged_outputs.append((index, tensor, shape, place))
        self.download_size = self.size - self.upload_size
        self.reads_back = any(place & HOST for place in places) or any(tensor.on_host for tensor in engine.outputs)
        self.all_staged = not (self.device_inputs or self.unstaged_outputs)

    def attach(self, pinned: Arena, device: Arena) -> None:
        def views(staged: list[tuple[int, Tensor, Shape, int]]) -> list[tuple[int, Array]]:
            return [(index, pinned.view(offset, shape, tensor.dtype)) for index, tensor, shape, offset in staged]

        self.input_views = views(self._staged_inputs)
        self.output_views = views(self._staged_outputs)
        staged = (*self._staged_inputs, *self._staged_outputs)
        self.addresses = [(tensor.name, device.address + offset) for _, tensor, _, offset in staged]
        self.upload = device.address, pinned.address, self.upload_size
        self.download = pinned.address + self.upload_size, device.address + self.upload_size, self.download_size

    def _append(self, tensor: Tensor, shape: Shape) -> int:
        offset = self.size
        self.size += aligned(math.prod(shape) * tensor.dtype.itemsize)
        return offset

"""Where each tensor of a run goes: worked out once for each set of shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.relay import LARGE_BYTES
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.engine import Engine, Tensor
from trt_ep.runtime.run import HOST, Places
from trt_ep.runtime.view import View
from trt_ep.spec.profiles import Shape


class Frame:
    """Small host inputs lie side by side in pinned memory, then small host outputs, and device memory mirrors them.

    So each direction takes one copy, however many tensors there are. Indices count within the view.
    """

    def __init__(self, engine: Engine, context: Context, view: View, inputs: Sequence[Any], places: Places) -> None:
        self.device_inputs: list[tuple[int, str]] = []
        self.unstaged_outputs: list[tuple[int, Tensor, Shape | None, int]] = []
        self.copied_caches: dict[int, tuple[int, str]] = {}  # By output: the input that TensorRT would write over.
        self.reads_back = False
        staged: list[tuple[int, Tensor, Shape, int]] = []
        size = 0
        for index, position in enumerate(view.positions):
            tensor, value = engine.inputs[position], inputs[index]
            if tensor.alias is not None:
                self.copied_caches[view.output_positions.index(tensor.alias)] = index, tensor.name
            elif type(value) is DeviceTensor:
                self.device_inputs.append((index, tensor.name))
            elif not tensor.on_host:
                staged.append((index, tensor, value.shape, size))
                size += -(-value.nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        self.upload_size, self._input_count = size, len(staged)
        for index, position in enumerate(view.output_positions):
            tensor, place = engine.outputs[position], places[position]
            shape = tensor.shape if tensor.on_host else context.output_shape(tensor.name)
            if place & HOST or tensor.on_host:
                self.reads_back = True
            if place == HOST and shape is not None and not tensor.on_host and tensor.alias is None:
                nbytes = math.prod(shape) * tensor.dtype.itemsize
                if nbytes < LARGE_BYTES:
                    staged.append((index, tensor, shape, size))
                    size += -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
                    continue
            self.unstaged_outputs.append((index, tensor, shape, place))
        self._staged, self.size, self.download_size = staged, size, size - self.upload_size
        self.all_staged = not (self.device_inputs or self.unstaged_outputs)

    def attach(self, pinned: Arena, device: Arena) -> None:
        """Points it at memory of at least its `size`."""
        views, self.addresses, start = [], [], device.address
        for index, tensor, shape, offset in self._staged:
            views.append((index, pinned.view(offset, shape, tensor.dtype)))
            self.addresses.append((tensor.name, start + offset))
        self.input_views, self.output_views = views[: self._input_count], views[self._input_count :]
        self.upload = start, pinned.address, self.upload_size
        self.download = pinned.address + self.upload_size, start + self.upload_size, self.download_size

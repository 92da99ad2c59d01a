"""Decides where each tensor of a run lies: in a slot's staging memory, or in device memory of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT, Cuda
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.gpu.tensors import AnyTensor, DeviceTensor
from trt_ep.runtime.engine import Engine, EngineTensor
from trt_ep.runtime.io_layout import IoLayout
from trt_ep.runtime.run import HOST, Places
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape, Shapes

StagedArrays = list[tuple[int, Array]]
"""Views of the pinned memory, each with the index of the tensor that it stands for."""

# A staged input's place among the staged ones, its index, shape, type and offset, and the sizes that suit its room.
_Room = tuple[int, int, Shape, np.dtype[Any], int, range]


class TensorRoles:
    """Sorts a layout's tensors by where the inputs are and where the outputs are wanted. Shapes play no part."""

    def __init__(self, engine: Engine, layout: IoLayout, inputs: Sequence[AnyTensor], places: Places) -> None:
        self.host_inputs: list[tuple[int, EngineTensor]] = []
        self.device_inputs: list[int] = []
        self.device_input_names: list[str] = []
        # TensorRT would write over these KV caches, so each is first copied to its output, whose index comes second.
        self.copied_caches: list[tuple[int, int, str]] = []
        for index, position in enumerate(layout.input_positions):
            tensor = engine.inputs[position]
            if tensor.alias is not None:
                self.copied_caches.append((index, layout.output_positions.index(tensor.alias), tensor.name))
            elif type(inputs[index]) is DeviceTensor:
                self.device_inputs.append(index)
                self.device_input_names.append(tensor.name)
            elif not tensor.on_host:
                self.host_inputs.append((index, tensor))

        outputs = [(index, engine.outputs[at], places[at]) for index, at in enumerate(layout.output_positions)]
        self.shape_outputs = [(index, tensor.name) for index, tensor, _ in outputs if tensor.on_host]
        self.outputs = [(index, tensor, place) for index, tensor, place in outputs if not tensor.on_host]
        self.output_names = [tensor.name for _, tensor, _ in self.outputs]
        self.host_reads_outputs = bool(self.shape_outputs) or any(place & HOST for _, _, place in outputs)


class StagingPlan:
    """The place of each tensor, for the sets of shapes that need the same room.

    The small host inputs lie side by side in pinned memory, followed by the small host outputs, and a block of device
    memory has the same layout. So each direction takes one copy, however many tensors there are.
    """

    def __init__(self, roles: TensorRoles, shapes: Shapes, output_shapes: Sequence[Shape | None]) -> None:
        """`output_shapes` has the shape of each of `roles.outputs`, or None where the data decides it."""
        self.roles = roles
        self.output_shapes = output_shapes
        # These outputs get device memory of their own. They are grouped by shape and type, to be allocated together.
        self.device_outputs: dict[tuple[Shape, np.dtype[Any]], dict[int, str]] = {}
        # These outputs need more work after the enqueue. The flag says that the data decides the output's size.
        self.collected: list[tuple[int, EngineTensor, bool, int]] = []
        self._staged: list[tuple[int, EngineTensor, Shape, int]] = []  # The last number is an offset.

        # The sizes are rounded up as by `aligned`, without the cost of a call for each tensor.
        size = 0
        self._rooms: list[_Room] = []
        for at, (index, tensor) in enumerate(roles.host_inputs):
            sizes = shapes[index] if tensor.needs_shape else tensor.shape  # `shapes` has a shape tensor's values.
            itemsize = tensor.dtype.itemsize
            room = -(-math.prod(sizes) * itemsize // ALIGNMENT) * ALIGNMENT or ALIGNMENT
            if tensor.needs_shape:
                counts = range((room - ALIGNMENT) // itemsize, room // itemsize + 1)
                self._rooms.append((at, index, sizes, tensor.dtype, size, counts))
            self._staged.append((index, tensor, sizes, size))
            size += room
        self.upload_size = size

        last_shape = None
        last_dtype = None
        for (index, tensor, place), shape in zip(roles.outputs, output_shapes):
            if shape is None:
                self.collected.append((index, tensor, True, place))
                continue
            if place == HOST and tensor.alias is None:
                nbytes = math.prod(shape) * tensor.dtype.itemsize
                if nbytes < LARGE_BYTES:
                    self._staged.append((index, tensor, shape, size))
                    size += -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
                    continue
            if shape != last_shape or tensor.dtype is not last_dtype:  # Equal KV caches come in a row.
                last_shape = shape
                last_dtype = tensor.dtype
                group = self.device_outputs.setdefault((shape, tensor.dtype), {})
            group[index] = tensor.name
            if place & HOST:
                self.collected.append((index, tensor, False, place))
        self.size = size
        self.download_size = size - self.upload_size
        self.is_all_staged = not (roles.device_inputs or self.device_outputs)

    def attach(self, pinned: Arena, device: Arena, cuda: Cuda, stream: int) -> None:
        """Places the plan in two arenas of at least its `size`, and works out the arguments of its two copies."""
        self._memory = pinned.memory
        self.names: list[str] = []
        self.addresses: list[int] = []
        arrays: StagedArrays = []
        for index, tensor, shape, offset in self._staged:
            arrays.append((index, np.ndarray(shape, tensor.dtype, pinned.memory, offset)))
            self.names.append(tensor.name)
            self.addresses.append(device.address + offset)
        input_count = len(self.roles.host_inputs)
        self.input_arrays = arrays[:input_count]
        self.output_arrays = arrays[input_count:]
        self.upload = (device.address, pinned.address, self.upload_size, cuda.to_device, stream)
        offset = self.upload_size
        self.download = (pinned.address + offset, device.address + offset, self.download_size, cuda.to_host, stream)

    def arrays_for(self, shapes: Shapes) -> StagedArrays | None:
        """Returns `input_arrays` in other shapes, at the same addresses, or None if an input needs another room.

        A decoder's mask grows at each token, and so needs a new plan only once in a while.
        """
        arrays = self.input_arrays.copy()
        for at, index, own_shape, dtype, offset, counts in self._rooms:
            shape = shapes[index]
            if shape != own_shape:
                if math.prod(shape) not in counts:
                    return None
                arrays[at] = (index, np.ndarray(shape, dtype, self._memory, offset))
        return arrays

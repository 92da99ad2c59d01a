"""A TensorRT execution context that is told only what has changed."""

from __future__ import annotations

from typing import Any, NoReturn

from trt_ep.errors import DeviceError, InvalidArgument
from trt_ep.gpu import vendor_log
from trt_ep.gpu.memory import Arena, aligned_host_array
from trt_ep.runtime.allocator import OutputAllocator
from trt_ep.runtime.cuda_graph import CudaGraph
from trt_ep.runtime.engine import Engine
from trt_ep.spec.profiles import Shape, Shapes


class ShapesRefused(InvalidArgument):
    """The shapes are inside a profile, but do not fit together."""


class Context:
    """Its owner calls a setter only when the last enqueue has finished."""

    def __init__(self, engine: Engine, stream: int) -> None:
        self._engine = engine
        self._cuda = engine.gpu.cuda
        self._stream = stream
        self._scratch = Arena(self._cuda)
        self._graph = CudaGraph(engine, stream) if engine.needs_capturing else None
        self._profile: int | None = None
        self._shapes: list[Shape | None] = []
        self._addresses: dict[str, int] = {}
        self._changed = True
        # TensorRT reads and writes shape tensors in host memory, and keeps no reference to it.
        self.on_host = {
            tensor.name: aligned_host_array(tensor.shape, tensor.dtype)
            for tensor in (*engine.inputs, *engine.outputs)
            if tensor.on_host
        }
        self.allocator: OutputAllocator | None = None
        self._context = engine.new_context()

    @property
    def allocated_outputs(self) -> int:
        return len(self.allocator.names) if self.allocator else 0

    def set_shapes(self, profile: int, shapes: Shapes) -> None:
        self._changed = True
        if profile != self._profile:
            self._select(profile)
        for index, tensor in enumerate(self._engine.inputs):
            shape = shapes[index]
            if shape == self._shapes[index]:
                continue
            if tensor.on_host:
                self.on_host[tensor.name].flat[:] = shape
                self._addresses.pop(tensor.name, None)  # Binding it anew tells TensorRT to read it anew.
            elif tensor.needs_shape and not self._context.set_input_shape(tensor.name, shape):
                self._fail(f"set_input_shape({tensor.name}, {shape})")
            self._shapes[index] = shape
        for name, array in self.on_host.items():
            self.set_address(name, array.ctypes.data)
        if (problem := self._infer_shapes()) is not None:
            raise ShapesRefused(f"TensorRT refuses these shapes{vendor_log.report() or problem}")
        # This call lays out the scratch memory anew, so it is needed even for shapes seen before.
        # It may say 0 for an empty input, yet an engine that ever needs scratch memory refuses a null pointer.
        self._scratch.reserve(max(self._context.update_device_memory_size_for_shapes(), 1))
        self._context.set_device_memory(self._scratch.address, self._scratch.size)

    def set_address(self, name: str, address: int) -> None:
        if self._addresses.get(name) != address:
            self._changed = True
            if not self._context.set_tensor_address(name, address):
                self._fail(f"set_tensor_address({name})")
            self._addresses[name] = address

    def output_shape(self, name: str) -> Shape | None:
        """None if the data decides it. The allocator then receives the output, from now on."""
        if self.allocator and name in self.allocator.names:
            return None
        shape: Shape = self._context.get_tensor_shape(name)[:]
        if min(shape, default=0) >= 0:
            return shape
        self.allocator = self.allocator or OutputAllocator(self._engine)
        if not self._context.set_output_allocator(name, self.allocator.callbacks):
            self._fail(f"set_output_allocator({name})")
        self.allocator.names.add(name)
        self._engine.has_data_dependent_outputs = True
        self._engine.graph_problem = "the shape of an output depends on the data"
        return None

    def enqueue(self) -> None:
        if self._graph is not None:
            changed, self._changed = self._changed, False
            if self._graph.launch(self._context, changed):
                return
        if not self._context.execute_async_v3(self._stream):
            if self.allocator:
                self.allocator.raise_any_error()
            self._fail("execute_async_v3")

    def close(self) -> None:
        """The stream must be drained."""
        if self._graph:
            self._graph.discard()
        self._context = None
        if self.allocator:
            self.allocator.reset()
        self._scratch.free()

    def _select(self, profile: int) -> None:
        if self._engine.has_profiles:
            try:
                selected = self._context.set_optimization_profile_async(profile, self._stream)
            except RuntimeError:  # The binding's way to say False.
                selected = False
            if not selected:
                self._fail(f"set_optimization_profile_async({profile})")
            # It may have queued copies, and TensorRT does not say that shapes may change under those.
            self._cuda.call("cudaStreamSynchronize", self._stream)
        self._profile = profile
        self._shapes = [None] * len(self._engine.inputs)
        self._addresses.clear()

    def _infer_shapes(self) -> str | None:
        try:
            unset: Any = self._context.infer_shapes()
        except RuntimeError as error:
            return f": {error}"
        return f": it lacks those of {unset}" if unset else None

    def _fail(self, call: str) -> NoReturn:
        reason = vendor_log.report()
        self._cuda.call("cudaStreamSynchronize", self._stream)  # If the GPU is lost, this raises and says so.
        raise DeviceError(f"TensorRT's {call} failed{reason}")

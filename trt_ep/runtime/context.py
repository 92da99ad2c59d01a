"""A TensorRT execution context that is told only what has changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from trt_ep.errors import DeviceError, InvalidArgument, OutOfMemory, TrtEpError
from trt_ep.gpu import vendor_log
from trt_ep.gpu.memory import Arena, aligned_host_array
from trt_ep.runtime.allocator import OutputAllocator
from trt_ep.runtime.cuda_graph import CudaGraph
from trt_ep.runtime.engine import KERNEL_CHECKS, Engine
from trt_ep.runtime.io_layout import ShapeEntry
from trt_ep.runtime.staging import StagedArrays, StagingPlan
from trt_ep.spec.profiles import Shape

BindingKey = tuple[ShapeEntry, tuple[object, ...]]
"""All that decides a staging plan: a run's shape entry, and then its layout, its task and the type of each input."""


class ShapesRefused(InvalidArgument):
    """The shapes are inside a profile, but do not fit together."""


class Context:
    """A context that keeps one profile for life. Its owner calls a setter only when the last enqueue has finished."""

    plan: StagingPlan
    input_arrays: StagedArrays  # These are the plan's, in the shapes that are now bound.

    def __init__(self, engine: Engine, stream: int, profile: int) -> None:
        self.bound_key: BindingKey | None = None  # The slot sets this while the context is bound as `plan` says.
        self.bound_caches: object = None  # The slot keeps here the token of the KV caches that are bound in place.
        self.has_run = False
        self.has_run_since_trim = False
        self.scratch_size = 0
        self.allocator: OutputAllocator | None = None
        # TensorRT reads and writes shape tensors in host memory, and keeps no reference to that memory.
        self.shape_tensors = {
            tensor.name: aligned_host_array(tensor.shape, tensor.dtype)
            for tensor in (*engine.inputs, *engine.outputs)
            if tensor.on_host
        }

        self._engine = engine
        self._cuda = engine.gpu.cuda
        self._stream = stream
        self._graph = CudaGraph(engine, stream) if engine.needs_capturing else None
        self._shapes: list[Shape | None] = [None] * len(engine.inputs)
        self._addresses: dict[str, int] = {}
        self._scratch: tuple[int, int] | None = None
        self._has_new_shapes = True
        self._changed_since_enqueue = True
        self._context = engine.new_context()
        try:
            if engine.has_profiles:
                self._select_profile(profile)
        except BaseException:
            self._cuda.clean_up("cudaStreamSynchronize", stream)
            del self._context
            raise

    def set_shapes(self, positions: Sequence[int], shapes: Sequence[Shape]) -> None:
        """Sets the shapes of the inputs at these positions, or a shape tensor's values. Call `resolve_shapes` next."""
        known = self._shapes
        tensors = self._engine.inputs
        for position, shape in zip(positions, shapes):
            if shape != known[position]:
                tensor = tensors[position]
                self._has_new_shapes = True
                if tensor.on_host:
                    self.shape_tensors[tensor.name].flat[:] = shape
                    self._addresses.pop(tensor.name, None)  # Binding it again makes TensorRT read it again.
                elif tensor.needs_shape and not self._context.set_input_shape(tensor.name, shape):
                    self._fail(f"set_input_shape({tensor.name}, {shape})")
                known[position] = shape

    def resolve_shapes(self) -> int:
        """Has TensorRT work out all that follows from the input shapes.

        Returns the size of the scratch memory that they need. Raises ShapesRefused if they do not fit together.
        """
        if not self._has_new_shapes:
            return self.scratch_size
        self._changed_since_enqueue = True
        self._scratch = None
        self._engine.kernel_checks_due = KERNEL_CHECKS
        if self.shape_tensors:
            self.set_addresses(self.shape_tensors, [array.ctypes.data for array in self.shape_tensors.values()])
        problem = None
        try:
            unset = self._context.infer_shapes()
            if unset:
                problem = f": it lacks those of {unset}"
        except TrtEpError:
            raise
        except RuntimeError as error:
            problem = f": {error}"
        if problem:
            raise ShapesRefused(f"TensorRT refuses these shapes{vendor_log.report() or problem}")
        # This call lays out the scratch memory anew, so it is needed even for shapes seen before.
        # It may say 0 for an empty input, yet an engine that ever needs scratch memory refuses a null pointer.
        self.scratch_size = self._context.update_device_memory_size_for_shapes() or 1
        self._has_new_shapes = False
        return self.scratch_size

    def set_scratch(self, arena: Arena) -> None:
        """Gives TensorRT its scratch memory. Call this after `resolve_shapes`, and whenever the arena has moved."""
        if self._scratch != (arena.address, arena.size):
            self._changed_since_enqueue = True
            self._scratch = (arena.address, arena.size)
            self._context.set_device_memory(arena.address, arena.size)

    def set_addresses(self, names: Iterable[str], addresses: Iterable[int]) -> None:
        """Sets the addresses of inputs and outputs, which are given by the network's names."""
        known = self._addresses
        context = self._context
        for name, address in zip(names, addresses):
            if known.get(name) != address:
                self._changed_since_enqueue = True
                if not context.set_tensor_address(name, address):
                    self._fail(f"set_tensor_address({name})")
                known[name] = address

    def output_shapes(self, names: Sequence[str]) -> Sequence[Shape | None]:
        """Returns each output's shape, or None if the data decides it. Such an output then goes to the allocator."""
        shapes = []
        is_sized_by_data = False
        for name in names:
            shape = self._context.get_tensor_shape(name)[:]
            shapes.append(shape)
            if -1 in shape:
                is_sized_by_data = True
        if is_sized_by_data or self.allocator:
            return [self._shape_unless_allocated(name, shape) for name, shape in zip(names, shapes, strict=True)]
        return shapes

    def enqueue(self) -> None:
        """Queues the engine's work on the stream."""
        self.has_run = True
        self.has_run_since_trim = True
        if self._graph is not None:
            changed = self._changed_since_enqueue
            self._changed_since_enqueue = False
            if self._graph.launch(self._context, changed):
                return
        if not self._context.execute_async_v3(self._stream):
            if self.allocator:
                self.allocator.raise_any_error()
            # TensorRT reports an allocation that fails inside an enqueue as it does any other failure.
            self._fail("execute_async_v3", OutOfMemory if self._engine.allocates_at_run_time else DeviceError)

    def close(self) -> None:
        """Destroys TensorRT's context. The stream must have been synchronized."""
        if self._graph:
            self._graph.discard()
        del self._context
        if self.allocator:
            self.allocator.reset()

    def _shape_unless_allocated(self, name: str, shape: Shape) -> Shape | None:
        if self.allocator and name in self.allocator.names:
            return None
        if -1 not in shape:
            return shape
        if self.allocator is None:
            self.allocator = OutputAllocator(self._engine, self._stream)
        if not self._context.set_output_allocator(name, self.allocator.callbacks):
            self._fail(f"set_output_allocator({name})")
        self.allocator.names.add(name)
        self._engine.has_data_dependent_outputs = True
        self._engine.graph_problem = "the shape of an output depends on the data"
        return None

    def _select_profile(self, profile: int) -> None:
        try:
            is_selected = self._context.set_optimization_profile_async(profile, self._stream)
        except RuntimeError:  # The binding raises where the C++ function returns false.
            is_selected = False
        if not is_selected:
            self._fail(f"set_optimization_profile_async({profile})")
        # The call may have queued copies, and TensorRT does not say that shapes may change while they run.
        self._cuda.call("cudaStreamSynchronize", self._stream)

    def _fail(self, call: str, error_type: type[DeviceError] = DeviceError) -> NoReturn:
        reason = vendor_log.report()
        self._cuda.call("cudaStreamSynchronize", self._stream)  # If the GPU is lost, this raises and says so.
        raise error_type(f"TensorRT's {call} failed{reason}")

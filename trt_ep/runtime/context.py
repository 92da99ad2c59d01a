"""A TensorRT execution context that is told only what has changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NoReturn

from trt_ep.errors import DeviceError, InvalidArgument, OutOfMemory, TrtEpError
from trt_ep.gpu import vendor_log
from trt_ep.gpu.memory import Arena, aligned_host_array
from trt_ep.runtime.allocator import OutputAllocator
from trt_ep.runtime.cuda_graph import CudaGraph
from trt_ep.runtime.engine import KERNEL_CHECKS, Engine
from trt_ep.spec.profiles import Shape


class ShapesRefused(InvalidArgument):
    """The shapes are inside a profile, but do not fit together."""


class Context:
    """It keeps one profile for life. Its owner calls a setter only when the last enqueue has finished."""

    def __init__(self, engine: Engine, stream: int, profile: int) -> None:
        # Its slot's notes:
        self.bound: tuple[Any, ...] | None = None  # What `frame` is for, while the context is set up for that.
        self.frame: Any = None
        self.carried: object = None  # Which caches are bound in place.
        self.has_run = self.ran_lately = False
        self.scratch_size = 0

        self._engine = engine
        self._cuda = engine.gpu.cuda
        self._stream = stream
        self._graph = CudaGraph(engine, stream) if engine.needs_capturing else None
        self._shapes: list[Shape | None] = [None] * len(engine.inputs)
        self._addresses: dict[str, int] = {}
        self._changed = self._unsettled = True
        self._scratch: tuple[int, int] | None = None
        # TensorRT reads and writes shape tensors in host memory, and keeps no reference to it.
        self.on_host = {
            tensor.name: aligned_host_array(tensor.shape, tensor.dtype)
            for tensor in (*engine.inputs, *engine.outputs)
            if tensor.on_host
        }
        self.allocator: OutputAllocator | None = None
        self._context = engine.new_context()
        try:
            if engine.has_profiles:
                self._select(profile)
        except BaseException:
            self._cuda.clean_up("cudaStreamSynchronize", stream)
            self._context = None
            raise

    def set_shapes(self, positions: Sequence[int], shapes: Sequence[Shape]) -> None:
        """For the inputs at these positions. `settle` must follow."""
        known, tensors = self._shapes, self._engine.inputs
        for position, shape in zip(positions, shapes, strict=False):
            if shape != known[position]:
                tensor, self._unsettled = tensors[position], True
                if tensor.on_host:
                    self.on_host[tensor.name].flat[:] = shape
                    self._addresses.pop(tensor.name, None)  # Binding it anew tells TensorRT to read it anew.
                elif tensor.needs_shape and not self._context.set_input_shape(tensor.name, shape):
                    self._fail(f"set_input_shape({tensor.name}, {shape})")
                known[position] = shape

    def settle(self) -> int:
        """Has TensorRT work out all that follows from the input shapes, and returns the scratch memory's size."""
        if self._unsettled:
            self._changed, self._scratch, self._engine.kernel_checks_due = True, None, KERNEL_CHECKS
            if self.on_host:
                self.set_addresses(self.on_host, [array.ctypes.data for array in self.on_host.values()])
            try:
                problem = f": it lacks those of {unset}" if (unset := self._context.infer_shapes()) else None
            except TrtEpError:
                raise
            except RuntimeError as error:
                problem = f": {error}"
            if problem:
                raise ShapesRefused(f"TensorRT refuses these shapes{vendor_log.report() or problem}")
            # This call lays out the scratch memory anew, so it is needed even for shapes seen before.
            # It may say 0 for an empty input, yet an engine that ever needs scratch memory refuses a null pointer.
            self.scratch_size = self._context.update_device_memory_size_for_shapes() or 1
            self._unsettled = False
        return self.scratch_size

    def set_scratch(self, arena: Arena) -> None:
        """After `settle`, and whenever the arena moves."""
        if self._scratch != (arena.address, arena.size):
            self._changed, self._scratch = True, (arena.address, arena.size)
            self._context.set_device_memory(arena.address, arena.size)

    def set_addresses(self, names: Iterable[str], addresses: Iterable[int]) -> None:
        """For inputs and outputs, by the network's names."""
        known, context = self._addresses, self._context
        for name, address in zip(names, addresses, strict=False):
            if known.get(name) != address:
                self._changed = True
                if not context.set_tensor_address(name, address):
                    self._fail(f"set_tensor_address({name})")
                known[name] = address

    def output_shapes(self, names: Sequence[str]) -> list[Shape | None]:
        """None where the data decides. The allocator then receives that output, from now on."""
        shapes = [dims[:] for dims in map(self._context.get_tensor_shape, names)]
        if self.allocator or -1 in chain.from_iterable(set(shapes)):
            return [self._unless_allocated(name, shape) for name, shape in zip(names, shapes, strict=True)]
        return shapes

    def _unless_allocated(self, name: str, shape: Shape) -> Shape | None:
        if self.allocator and name in self.allocator.names:
            return None
        if -1 not in shape:
            return shape
        self.allocator = self.allocator or OutputAllocator(self._engine, self._stream)
        if not self._context.set_output_allocator(name, self.allocator.callbacks):
            self._fail(f"set_output_allocator({name})")
        self.allocator.names.add(name)
        self._engine.has_data_dependent_outputs = True
        self._engine.graph_problem = "the shape of an output depends on the data"
        return None

    def enqueue(self) -> None:
        """Queues the engine's work on the stream."""
        self.has_run = self.ran_lately = True
        if self._graph is not None:
            changed, self._changed = self._changed, False
            if self._graph.launch(self._context, changed):
                return
        if not self._context.execute_async_v3(self._stream):
            if self.allocator:
                self.allocator.raise_any_error()
            # TensorRT reports an allocation that fails inside an enqueue as it does any other failure.
            self._fail("execute_async_v3", OutOfMemory if self._engine.allocates_at_run_time else DeviceError)

    def close(self) -> None:
        """The stream must be drained."""
        if self._graph:
            self._graph.discard()
        self._context = None
        if self.allocator:
            self.allocator.reset()

    def _select(self, profile: int) -> None:
        try:
            selected = self._context.set_optimization_profile_async(profile, self._stream)
        except RuntimeError:  # The binding's way to say False.
            selected = False
        if not selected:
            self._fail(f"set_optimization_profile_async({profile})")
        # It may have queued copies, and TensorRT does not say that shapes may change under those.
        self._cuda.call("cudaStreamSynchronize", self._stream)

    def _fail(self, call: str, kind: type[DeviceError] = DeviceError) -> NoReturn:
        reason = vendor_log.report()
        self._cuda.call("cudaStreamSynchronize", self._stream)  # If the GPU is lost, this raises and says so.
        raise kind(f"TensorRT's {call} failed{reason}")

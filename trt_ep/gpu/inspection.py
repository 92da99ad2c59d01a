"""Asks an engine for its tensors and ranges, for a plan that comes with no record of them."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

from trt_ep.gpu.vendor_types import ICudaEngine
from trt_ep.spec.partitioning import Network, Port
from trt_ep.spec.profiles import Profiles, Span


def inspect_engine(engine: ICudaEngine, trt: ModuleType) -> tuple[Network, Profiles]:
    """Returns an engine's inputs and outputs, and its profiles. `trt` is the module that loaded it."""
    inputs: list[Port] = []
    outputs: list[Port] = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        port = Port(
            name,
            engine.get_tensor_dtype(name).name,
            engine.get_tensor_shape(name)[:],
            engine.is_shape_inference_io(name),
        )
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            inputs.append(port)
        else:
            outputs.append(port)

    def spans(port: Port, profile: int) -> tuple[Span, ...]:
        if port.is_shape_tensor:
            return tuple(map(Span, *engine.get_tensor_profile_values(profile, port.name)))
        if -1 in port.shape:
            return tuple(map(Span, *(dims[:] for dims in engine.get_tensor_profile_shape(port.name, profile))))
        return tuple(Span(size, size, size) for size in port.shape)

    profiles = tuple(tuple(spans(port, at) for port in inputs) for at in range(engine.num_optimization_profiles))
    return Network(tuple(inputs), tuple(outputs), aliases_of(engine, inputs, outputs)), profiles


def aliases_of(engine: ICudaEngine, inputs: Sequence[Port], outputs: Sequence[Port]) -> tuple[tuple[int, int], ...]:
    """Returns the outputs that share an input's memory, as in `Network.aliases`. An older TensorRT reports none."""
    if not hasattr(engine, "get_aliased_input_tensor"):
        return ()
    positions = {port.name: at for at, port in enumerate(inputs)}
    sources = (engine.get_aliased_input_tensor(port.name) for port in outputs)
    return tuple((at, positions.get(source, -1)) for at, source in enumerate(sources) if source)

"""Checks that a stored partitioning makes sense. A checksum shows only that it is as someone wrote it."""

from __future__ import annotations

import math

from trt_ep.spec import dtypes
from trt_ep.spec.findings import MAX_MODULE_DEPTH, MAX_POWER, Module, Term
from trt_ep.spec.partitioning import Network, Partition, Partitioning
from trt_ep.spec.profiles import LARGEST_SIZE, Profiles, Ties

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, StopIteration)
"""What reading a stored record can raise."""

_METADATA = {"producer_name", "graph_name", "domain", "description", "graph_description", "version"}
_MAX_SHAPE_TENSOR_ELEMENTS = 1 << 16


def check_partitioning(partitioning: Partitioning) -> None:
    """Raises ValueError unless its partitions fit each other and the model's signature."""
    signature = partitioning.signature
    _require(signature.metadata.keys() == {*_METADATA, "custom_metadata_map"})
    given = {spec.name: spec.shape for spec in (*signature.overridable, *signature.inputs)}
    _require(len(given) == len(signature.overridable) + len(signature.inputs))
    _require(all(0 <= axis < len(given.get(name) or ()) for name, axis in partitioning.symbols.values()))
    for cause in partitioning.causes:
        _require(bool(cause.nodes) and 0 <= cause.flops < math.inf)
        _check_terms(cause.flop_terms)
    known = set(given)
    from_engines: set[str] = set()
    for index, partition in enumerate(partitioning.partitions):
        inputs, outputs = partition.boundary
        _require(known.issuperset([*inputs, *dict(partition.guard)]))
        _require(0 <= partition.nodes <= LARGEST_SIZE and 0 <= partition.flops < math.inf)
        _check_terms(partition.flop_terms)
        for spec in partition.inputs:
            _require(spec.type in dtypes.BY_NAME or spec.name not in from_engines)
            declared = given.get(spec.name)
            if spec.shape and declared:
                _require(len(spec.shape) == len(declared))
        if partition.backend == "tensorrt":
            _check_engine(partition)
            from_engines.update(outputs)
        else:
            _require(index in partitioning.fallbacks)
        known.update(outputs)
    _require(known.issuperset(spec.name for spec in signature.outputs))


def check_profiles(profiles: Profiles, network: Network, ties: Ties) -> None:
    """Raises ValueError unless each has a range for every size of every input, and the ties name such sizes."""
    _require(all(at >= 0 and 0 <= axis < len(network.inputs[at].shape) for group in ties for at, axis in group))
    _require(bool(profiles))
    for profile in profiles:
        _require([len(spans) for spans in profile] == [len(port.sizes) for port in network.inputs])


def _check_engine(partition: Partition) -> None:
    _check_modules(partition.modules, MAX_MODULE_DEPTH)
    network = partition.network
    specs = (*partition.inputs, *partition.engine_outputs)
    ports = (*network.inputs, *network.outputs)
    _require(len(partition.inputs) == len(network.inputs) and len({port.name for port in ports}) == len(specs))
    for spec, port in zip(specs, ports, strict=True):
        _require(port.dtype in dtypes.BY_TENSORRT and dtypes.tensorrt_name(spec.type) == port.dtype)
        _require(all(-1 <= size <= LARGEST_SIZE for size in port.shape))
        if port.is_shape_tensor:
            _require(-1 not in port.shape and math.prod(port.shape) <= _MAX_SHAPE_TENSOR_ELEMENTS)
    for spec, port in zip(partition.inputs, network.inputs, strict=True):
        _require(port.is_shape_tensor or -1 not in port.shape or len(spec.shape or ()) == len(port.shape))
    _require(
        all(
            condition.alternatives and all(each.terms for each in condition.alternatives)
            for condition in partition.conditions
        )
    )
    for kind, at, axis in (reading for condition in partition.conditions for reading in condition.readings):
        _require(0 <= at < len(network.inputs))
        port = network.inputs[at]
        _require(0 <= axis < len(port.shape) if kind == "size" else port.dtype in ("INT32", "INT64"))
    for result, source in network.aliases:
        _require(0 <= result < len(partition.outputs) and 0 <= source < len(network.inputs))


def _check_terms(terms: tuple[Term, ...]) -> None:
    for flops, powers in terms:
        _require(0 <= flops < math.inf and all(0 < power <= MAX_POWER for _, power in powers))


def _check_modules(modules: tuple[Module, ...], depth: int) -> None:
    for module in modules:
        _require(depth > 0 and 0 < module.nodes <= LARGEST_SIZE and 0 <= module.flops < math.inf)
        _check_modules(module.parts, depth - 1)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its parts do not fit together")

"""Works out where a binding's outputs go. That is done again only when a tensor on the GPU is bound anew."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trt_ep.api.ort_value import OrtValue, Tensor
from trt_ep.api.session_state import SessionState
from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.run import InPlace


class Arrangement:
    """Where each output of a binding is written, and which program runs.

    An engine writes straight to the caller's memory where TensorRT allows it. Any other output is copied there.
    """

    def __init__(
        self,
        state: SessionState,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any],
        targets: Mapping[str, Tensor | None],
    ) -> None:
        """`outputs` are as the caller bound them. `targets` has their memory, or None where each run allocates it."""
        device_targets = {name: target for name, target in targets.items() if type(target) is DeviceTensor}
        allocated_on_device = [name for name, bound in outputs.items() if type(bound) is str and bound == "cuda"]
        self.names = tuple(outputs)
        self.positions = {name: position for position, name in enumerate(outputs)}
        self.on_device = frozenset([*device_targets, *allocated_on_device])
        self.with_targets = {name for name, target in targets.items() if target is not None}
        self.has_device_targets = bool(device_targets)
        # `get_outputs` returns these, once a run's results have replaced each "cpu" and "cuda".
        self.values: list[Any] = [
            bound if type(bound) in (OrtValue, str) else OrtValue(targets[name], state.gpu)
            for name, bound in outputs.items()
        ]

        self.destinations, aliased = _direct_writes(feeds, device_targets)
        self.in_place = InPlace(aliased, {name: feeds[name] for name in aliased}) if aliased else None
        kv_caches = state.program.executor.partitioning.caches
        caches_in_place = [name for name in sorted(aliased) if kv_caches.get(name) == aliased[name]]
        self.program = state.program_for(feeds, tuple((name, feeds[name].shape[1:]) for name in caches_in_place))


class _BoundTensor(NamedTuple):
    tensor: DeviceTensor
    name: str
    is_output: bool


def _direct_writes(
    feeds: Mapping[str, Any], targets: Mapping[str, DeviceTensor]
) -> tuple[dict[str, DeviceTensor], dict[str, str]]:
    """Finds the outputs that an engine can write in the caller's memory, with no copy.

    Returns those that overlap no other tensor, and by the input's name those that are bound exactly over one input.
    """
    destinations: dict[str, DeviceTensor] = {}
    aliased: dict[str, str] = {}
    if not targets:
        return destinations, aliased
    inputs = [_BoundTensor(feed, name, False) for name, feed in feeds.items() if type(feed) is DeviceTensor]
    outputs = [_BoundTensor(target, name, True) for name, target in targets.items()]
    for cluster in _overlapping([*inputs, *outputs]):
        first = cluster[0]
        last = cluster[-1]
        if first.tensor.address % ALIGNMENT or not last.is_output:
            continue
        if len(cluster) == 1:
            destinations[first.name] = first.tensor
        elif len(cluster) == 2 and not first.is_output and first.tensor.is_same(last.tensor):
            aliased[first.name] = last.name
    return destinations, aliased


def _overlapping(tensors: Iterable[_BoundTensor]) -> list[list[_BoundTensor]]:
    """Groups the tensors that share memory, with inputs before outputs at one address. Empty tensors are left out."""
    clusters: list[list[_BoundTensor]] = []
    end = 0
    for bound in sorted(tensors, key=lambda bound: (bound.tensor.address, bound.is_output)):
        tensor = bound.tensor
        if not tensor.nbytes:
            continue
        if tensor.address >= end:
            clusters.append([])
        clusters[-1].append(bound)
        end = max(end, tensor.address + tensor.nbytes)
    return clusters

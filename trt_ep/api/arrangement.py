"""Where a binding's outputs go. It is worked out again only when a tensor on the GPU is bound anew."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from trt_ep.api.ort_value import OrtValue
from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.run import InPlace

if TYPE_CHECKING:
    from trt_ep.api.session_state import SessionState


class Arrangement:
    """An engine writes straight to the caller's memory where TensorRT allows it. Elsewhere a copy follows."""

    def __init__(
        self, core: SessionState, feeds: Mapping[str, Any], outputs: Mapping[str, Any], targets: Mapping[str, Any]
    ) -> None:
        """`outputs` is as the caller bound them, and `targets` has the tensors that those stand for."""
        self.names = tuple(outputs)
        on_device = {name: target for name, target in targets.items() if type(target) is DeviceTensor}
        self.on_device = frozenset(
            [*on_device, *(name for name, to in outputs.items() if type(to) is str and to == "cuda")]
        )
        self.targeted = {name for name, target in targets.items() if target is not None}
        self.has_device_targets = bool(on_device)
        self.positions = {name: position for position, name in enumerate(outputs)}
        self.values: list[Any] = [
            bound if type(bound) in (OrtValue, str) else OrtValue(targets[name], core.gpu)
            for name, bound in outputs.items()
        ]
        self.destinations: dict[str, DeviceTensor] = {}
        inputs = [(feed, False, name) for name, feed in feeds.items() if on_device and type(feed) is DeviceTensor]
        pairs = {}
        for cluster in _overlapping([*inputs, *((target, True, name) for name, target in on_device.items())]):
            (first, is_output, name), (last, last_is_output, last_name) = cluster[0], cluster[-1]
            if first.address % ALIGNMENT == 0 and last_is_output:
                if len(cluster) == 1:
                    self.destinations[name] = first
                elif len(cluster) == 2 and not is_output and first.is_same(last):
                    pairs[name] = last_name
        self.in_place = InPlace(pairs, {name: feeds[name] for name in pairs}) if pairs else None
        caches = core.program.executor.partitioning.caches
        lengths = [
            (name, feeds[name].shape[1:]) for name, output in sorted(pairs.items()) if caches.get(name) == output
        ]
        self.program = core.program_for(feeds, tuple(lengths))


_Bound = tuple[DeviceTensor, bool, str]


def _overlapping(tensors: Iterable[_Bound]) -> list[list[_Bound]]:
    """Clusters of tensors that share memory, with inputs before outputs at one address. Empty ones are in none."""
    clusters: list[list[_Bound]] = []
    end = 0
    for each in sorted((each for each in tensors if each[0].nbytes), key=lambda each: (each[0].address, each[1])):
        if each[0].address >= end:
            clusters.append([])
        clusters[-1].append(each)
        end = max(end, each[0].address + each[0].nbytes)
    return clusters

"""Asks TensorRT's own shape analysis how large a network's tensors get. It takes milliseconds, and builds nothing."""

from __future__ import annotations

import math
from types import ModuleType

from trt_ep.gpu.vendor_types import ILayer, INetworkDefinition, ITensor
from trt_ep.spec.partitioning import Port
from trt_ep.spec.profiles import Shapes

_FUSED_TYPES = ("HALF", "BF16")
_LARGEST_FUSED_HEAD = 256


class TensorSizes:
    """Fixes a parsed network's inputs to one set of shapes after another. The network cannot be built afterwards."""

    def __init__(self, trt: ModuleType, network: INetworkDefinition, ports: tuple[Port, ...]) -> None:
        self._trt = trt
        self._network = network
        self._ports = ports
        self._inputs = [network.get_input(at) for at in range(network.num_inputs)]
        self._values: list[object] = []  # TensorRT keeps no reference to a constant's array.
        # For each shape tensor, this has the layers that read it, each with the position of that operand.
        self._readers: dict[str, list[tuple[ILayer, int]]] = {port.name: [] for port in ports if port.is_shape_tensor}
        self._unfused_attention: list[tuple[ITensor, ITensor]] = []  # Each is a query and its keys.
        products: dict[str, list[ITensor]] = {}  # These are the results of matrix products, by their left operand.
        tensors = list(self._inputs)
        for layer in network:
            operands = [layer.get_input(at) for at in range(layer.num_inputs)]
            for at, operand in enumerate(operands):
                if operand is not None and operand.name in self._readers:
                    self._readers[operand.name].append((layer, at))
            if layer.type.name == "MATRIX_MULTIPLY":
                products.setdefault(operands[0].name, []).append(layer.get_output(0))
            if layer.type.name == "ATTENTION_INPUT":
                query = operands[0]
                if query.dtype.name not in _FUSED_TYPES or query.shape[-1] > _LARGEST_FUSED_HEAD:
                    self._unfused_attention.append((query, operands[1]))
            tensors += filter(None, map(layer.get_output, range(layer.num_outputs)))
        # Weights never count, since their size is fixed. TensorRT may compute narrower types in 32 bits.
        self._tensors = [(each, max(each.dtype.itemsize, 4)) for each in tensors if -1 in each.shape[:]]
        # TensorRT merges products of one operand, such as a transformer's three projections, into one wider tensor.
        self._merged = [results for results in products.values() if len(results) > 1 and -1 in results[0].shape[:]]

    def largest(self, shapes: Shapes) -> int | None:
        """Returns the bytes of the largest tensor, or None if the shapes do not suit the network."""
        for tensor, port, sizes in zip(self._inputs, self._ports, shapes, strict=True):
            if port.is_shape_tensor:
                self._fix_values(port, sizes)
            elif -1 in port.shape:
                tensor.shape = self._trt.Dims(list(sizes))
        try:
            found = [math.prod(tensor.shape[:]) * itemsize for tensor, itemsize in self._tensors]
            merged = [sum(math.prod(each.shape[:]) * each.dtype.itemsize for each in group) for group in self._merged]
            scores = [math.prod(query.shape[:][:-1]) * key.shape[2] * 4 for query, key in self._unfused_attention]
        except RuntimeError:  # The bindings raise for a shape that cannot be worked out.
            return None
        return max([0, *found, *merged, *scores])

    def _fix_values(self, port: Port, values: tuple[int, ...]) -> None:
        import numpy as np  # Most networks have no shape tensor, and the builder process starts sooner without it.

        array = np.array(values, np.int32 if port.dtype == "INT32" else np.int64)
        self._values.append(array)
        constant = self._network.add_constant(port.shape, array).get_output(0)
        for layer, at in self._readers[port.name]:
            layer.set_input(at, constant)

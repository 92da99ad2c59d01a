"""Quantized models. TensorRT has symmetric int8 pairs and symmetric int4 weights, and the rest is restated in float."""

from trt_ep.graph.lowerings.quantization import (  # noqa: F401 They add to the rules.
    carriers,
    operators,
    pairs,
    products,
    turing,
)
from trt_ep.graph.lowerings.quantization.tensors import rules as int8_rules
from trt_ep.graph.lowerings.quantization.weight_only import rules as weight_only_rules

__all__ = ["int8_rules", "weight_only_rules"]

"""Quantized models. TensorRT has symmetric int8 pairs and symmetric int4 weights, and the rest is restated in float."""

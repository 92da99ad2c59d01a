"""A strict stand-in for a GPU, behind the vendor's own API.

Plans still come from real TensorRT, but ONNX Runtime computes the results on the CPU. So the
emulator says nothing about a GPU's speed or rounding.
"""

from trt_ep.emulator.facade import Emulator

__all__ = ["Emulator"]

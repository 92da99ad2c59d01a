"""Engines and layouts on disk. Nothing here uses TensorRT, CUDA or ONNX."""

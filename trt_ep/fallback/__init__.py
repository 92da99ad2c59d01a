"""ONNX Runtime's own sessions, which run what TensorRT does not, and serve as the reference."""

"""What the host provides: POSIX calls, model files, ONNX Runtime sessions and a clean-up thread."""

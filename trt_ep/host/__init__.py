"""What the host provides: POSIX calls, threads, locks, model files and ONNX Runtime sessions."""

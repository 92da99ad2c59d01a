"""What imitates ONNX Runtime: its options, its providers, its devices, and its session's less common methods."""

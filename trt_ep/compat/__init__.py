"""What imitates ONNX Runtime: its options, its providers and its rarer methods."""

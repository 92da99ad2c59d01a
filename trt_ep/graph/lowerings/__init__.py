"""Rules that restate nodes in terms that TensorRT takes, one family to a file."""

"""Cuts a model into partitions, and prepares each for TensorRT or for the fallback."""

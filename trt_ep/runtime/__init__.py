"""Runs a partitioning on a GPU, through the vendor's own calls. Nothing here uses ONNX or the builder."""

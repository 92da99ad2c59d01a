"""Runs a plan on a GPU, through the vendor's own calls. Nothing here uses ONNX or the builder."""

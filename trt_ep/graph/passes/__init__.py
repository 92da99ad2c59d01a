"""Passes, each of which changes an onnx_ir model in place. `graph/pipeline.py` has their order."""

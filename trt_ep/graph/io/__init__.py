"""Reads model files into onnx_ir, and writes graphs out again."""

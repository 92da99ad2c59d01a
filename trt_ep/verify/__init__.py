"""Compares an engine with ONNX Runtime, and finds the nodes at fault. It keeps no state, and returns data."""

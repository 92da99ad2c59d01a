"""Compiled files: ONNX models whose EPContext nodes hold plans. docs/deploying.md describes the format."""

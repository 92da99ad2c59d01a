"""Loading, rewriting and partitioning ONNX graphs. Nothing here uses TensorRT or CUDA."""

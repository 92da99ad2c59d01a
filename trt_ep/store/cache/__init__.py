"""Plans and partitionings on disk. Nothing here uses TensorRT, CUDA or ONNX."""

"""The device: checked CUDA calls, TensorRT's two editions, memory, tensors and DLPack."""

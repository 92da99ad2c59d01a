"""`trt_ep.patch`, which makes ONNX Runtime's own InferenceSession run on TensorRT."""

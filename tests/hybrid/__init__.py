"""`--device hybrid`: the shipped runtime on real CUDA, with only TensorRT's engine and context emulated."""

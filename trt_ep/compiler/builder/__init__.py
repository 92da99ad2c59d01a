"""The only user of TensorRT's Builder and OnnxParser, which run in a process of their own."""

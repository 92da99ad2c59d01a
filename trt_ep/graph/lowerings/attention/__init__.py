"""Attention in each form that models hold it, restated so that TensorRT runs it as one kernel."""

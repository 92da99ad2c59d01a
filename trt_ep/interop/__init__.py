"""Tensors of other libraries, in and out, without copies."""

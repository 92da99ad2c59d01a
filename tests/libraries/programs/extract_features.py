"""Optimum runs MiniLM on PyTorch's tensors, plainly and through an IOBinding, and saves the model."""

import sys
import tempfile

import numpy as np
from huggingface_hub import snapshot_download
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"])
model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", file_name="model.onnx")
assert (model.providers, model.device.type) == (["CPUExecutionProvider"], "cpu")
tokenize = AutoTokenizer.from_pretrained(folder)
plain = model(**tokenize(["A cat.", "The cat sat on the mat."], padding=True, return_tensors="pt"))
model.use_io_binding = True
bound = model(**tokenize(["Interest rates rose again."], return_tensors="pt"))
with tempfile.TemporaryDirectory() as copy:
    model.save_pretrained(copy)
np.savez(sys.argv[1], plain.last_hidden_state, bound.last_hidden_state)

"""Ranks sentences by meaning with all-MiniLM-L6-v2. Needs: pip install huggingface_hub 'tokenizers>=1'"""

import numpy as np
from huggingface_hub import hf_hub_download
from machine import use_emulator_if_no_gpu
from tokenizers import Padding, Tokenizer

import trt_ep as ort

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my model answer faster?"
SENTENCES = [
    "The bakery opens at seven on weekdays.",
    "Lower precision reduces a neural network's inference latency.",
    "Penguins cannot fly, but they swim well.",
]

use_emulator_if_no_gpu()
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
session = ort.InferenceSession(
    hf_hub_download(REPOSITORY, "onnx/model.onnx"),
    providers=[("TensorrtExecutionProvider", {"trt_fp16_enable": True}), "CPUExecutionProvider"],
)

encoded = tokenizer.encode_batch([QUERY, *SENTENCES], padding=Padding())
mask = np.array([item.attention_mask for item in encoded])
ids, types = [item.ids for item in encoded], [item.type_ids for item in encoded]
(hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
vectors = (hidden * mask[..., None]).sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

print(QUERY)
for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")

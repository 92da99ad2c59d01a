"""fastembed embeds two batches. It picks the CUDA provider if that is listed, and warns unless it then gets it."""

import sys

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

folder = snapshot_download(REPOSITORY, allow_patterns=["*.json", "onnx/model.onnx"])
TextEmbedding.add_custom_model(REPOSITORY, PoolingType.MEAN, True, ModelSource(hf=REPOSITORY), dim=384)
model = TextEmbedding(REPOSITORY, specific_model_path=folder)
np.savez(sys.argv[1], *model.embed(["A cat.", "The cat sat on the mat.", "Interest rates rose again."], batch_size=2))

"""Real architectures with small random weights. `exports.py` runs this file in PyTorch's environment."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

VOCABULARY = 1000


class Architecture(NamedTuple):
    model: torch.nn.Module
    call: Callable[..., Any]  # It takes the model and the inputs, and gives the one output.
    samples: dict[str, torch.Tensor]
    free_axes: dict[str, dict[int, str]]


def _tokens() -> tuple[dict[str, torch.Tensor], dict[str, dict[int, str]]]:
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    samples = {"input_ids": torch.randint(3, VOCABULARY, (2, 9)), "attention_mask": mask}
    return samples, {name: {0: "batch", 1: "length"} for name in samples}


def bart() -> Architecture:
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 512}
    both_halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=256, max_position_embeddings=4096, **both_halves)
    samples, free_axes = _tokens()
    samples["decoder_input_ids"] = torch.randint(3, VOCABULARY, (2, 5))
    free_axes["decoder_input_ids"] = {0: "batch", 1: "target_length"}

    def call(model: Any, ids: Any, mask: Any, decoder_ids: Any) -> Any:
        return model(ids, attention_mask=mask, decoder_input_ids=decoder_ids, use_cache=False).last_hidden_state

    return Architecture(transformers.BartModel(config), call, samples, free_axes)


def qwen3() -> Architecture:
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )

    def call(model: Any, ids: Any, mask: Any) -> Any:
        return model(ids, attention_mask=mask, use_cache=False).last_hidden_state

    return Architecture(transformers.Qwen3Model(config), call, *_tokens())


def dinov2() -> Architecture:
    config = transformers.Dinov2Config(hidden_size=256, num_hidden_layers=2, num_attention_heads=4, image_size=224)
    return Architecture(
        transformers.Dinov2Model(config),
        lambda model, pixels: model(pixels).last_hidden_state,
        {"pixel_values": torch.randn(2, 3, 112, 140)},
        {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    )


def detr() -> Architecture:
    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 32, 64, 64], depths=[1, 1, 1, 1], out_features=["stage4"]
    )
    sizes = {"layers": 2, "ffn_dim": 512}
    both_halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return Architecture(
        transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **both_halves)),
        lambda model, pixels, mask: model(pixels, pixel_mask=mask).last_hidden_state,
        {"pixel_values": torch.randn(2, 3, 128, 160), "pixel_mask": torch.ones(2, 128, 160, dtype=torch.int64)},
        {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "pixel_mask": {0: "batch", 1: "height", 2: "width"}},
    )


def resnet() -> Architecture:
    return Architecture(
        transformers.ResNetModel(transformers.ResNetConfig()),
        lambda model, pixels: model(pixels).pooler_output,
        {"pixel_values": torch.randn(2, 3, 224, 224)},
        {"pixel_values": {0: "batch"}},
    )


def unet() -> Architecture:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=64,
        attention_head_dim=2,
    )
    return Architecture(
        model,
        lambda model, sample, timestep, text: model(sample, timestep, text).sample,
        {"sample": torch.randn(2, 4, 16, 24), "timestep": torch.tensor([981.0, 1.0]), "text": torch.randn(2, 7, 64)},
        {"sample": {0: "batch", 2: "height", 3: "width"}, "timestep": {0: "batch"}, "text": {0: "batch", 1: "length"}},
    )


def export(architecture: Architecture, path: Path, dynamo: bool = True) -> None:
    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = architecture.model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return architecture.call(self.model, *inputs)

    if dynamo:
        free = {"dynamic_shapes": (tuple(architecture.free_axes.values()),)}
    else:
        free = {"dynamic_axes": architecture.free_axes, "opset_version": 17}
    torch.onnx.export(
        Wrapper().eval(),
        tuple(architecture.samples.values()),
        path,
        input_names=list(architecture.samples),
        output_names=["output"],
        dynamo=dynamo,
        external_data=False,
        **free,
    )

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


def _encoder_sizes(**changes: Any) -> dict[str, Any]:
    """Returns the settings of a transformer with one small layer."""
    return {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2} | changes


def _hidden_states(model: Any, ids: Any, mask: Any) -> Any:
    return model(ids, attention_mask=mask).last_hidden_state


def wav2vec2() -> Architecture:
    """It clears the padded frames with `x[mask] = 0`."""
    convolutions = {"conv_dim": (32, 32), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=16, **convolutions, **_encoder_sizes())
    samples = {"audio": torch.randn(2, 400), "attention_mask": torch.ones(2, 400, dtype=torch.int64)}
    free_axes = {name: {0: "batch", 1: "length"} for name in samples}
    return Architecture(transformers.Wav2Vec2Model(config), _hidden_states, samples, free_axes)


def deberta() -> Architecture:
    """Its attention gathers by relative positions in logarithmic buckets."""
    config = transformers.DebertaV2Config(
        vocab_size=VOCABULARY,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        **_encoder_sizes(),
    )
    return Architecture(transformers.DebertaV2Model(config), _hidden_states, *_tokens())


def bloom() -> Architecture:
    """It has ALiBi in place of position embeddings."""
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=64, n_layer=1, n_head=2, use_cache=False)
    return Architecture(transformers.BloomModel(config), _hidden_states, *_tokens())


def mixtral() -> Architecture:
    """It routes each token to two of four experts."""
    sizes = _encoder_sizes(num_key_value_heads=1, num_local_experts=4)
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, use_cache=False, experts_implementation="batched_mm", **sizes
    )
    return Architecture(transformers.MixtralModel(config), _hidden_states, *_tokens())


def mamba() -> Architecture:
    """The exporter unrolls its scan, so the length is fixed."""
    config = transformers.MambaConfig(
        vocab_size=VOCABULARY, hidden_size=32, state_size=4, num_hidden_layers=1, use_cache=False
    )
    return Architecture(
        transformers.MambaModel(config),
        lambda model, ids: model(ids).last_hidden_state,
        {"input_ids": torch.randint(3, VOCABULARY, (2, 6))},
        {"input_ids": {0: "batch"}},
    )


def swin() -> Architecture:
    """It attends within shifted windows."""
    config = transformers.SwinConfig(
        image_size=32, embed_dim=32, depths=[2], num_heads=[2], window_size=4, attn_implementation="eager"
    )
    return Architecture(
        transformers.SwinModel(config),
        lambda model, pixels: model(pixels).pooler_output,
        {"pixel_values": torch.randn(2, 3, 32, 32)},
        {"pixel_values": {0: "batch"}},
    )


def segformer() -> Architecture:
    """It shortens its keys with a convolution, and resizes the features of each stage to one size."""
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=32,
    )
    return Architecture(
        transformers.SegformerForSemanticSegmentation(config),
        lambda model, pixels: model(pixels).logits,
        {"pixel_values": torch.randn(2, 3, 64, 96)},
        {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    )


def hifigan() -> Architecture:
    """It is a vocoder of transposed and dilated convolutions."""
    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=16,
        upsample_initial_channel=32,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        initializer_range=0.1,
    )
    return Architecture(
        transformers.SpeechT5HifiGan(config),
        lambda model, spectrogram: model(spectrogram),
        {"spectrogram": torch.randn(2, 20, 16)},
        {"spectrogram": {0: "batch", 1: "frames"}},
    )


def flux() -> Architecture:
    """It computes its rotary tables in float64."""
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=0,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    samples = {
        "patches": torch.randn(2, 12, 16),
        "text": torch.randn(2, 7, 32),
        "pooled": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "patch_ids": torch.rand(12, 3),
        "text_ids": torch.zeros(7, 3),
    }
    free_axes = {name: {0: "batch"} for name in samples} | {"patch_ids": {0: "patches"}, "text_ids": {0: "length"}}
    free_axes["patches"][1] = "patches"
    free_axes["text"][1] = "length"
    return Architecture(model, lambda model, *inputs: model(*inputs).sample, samples, free_axes)


def dlrm() -> Architecture:
    """It is a recommender, which pools bags of embeddings and multiplies them in pairs."""
    layers = torch.nn.ModuleDict(
        {
            "bottom": torch.nn.Linear(13, 32),
            "sums": torch.nn.EmbeddingBag(VOCABULARY, 32, mode="sum"),
            "means": torch.nn.EmbeddingBag(VOCABULARY, 32, mode="mean"),
            "top": torch.nn.Sequential(torch.nn.Linear(41, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)),
        }
    )

    def call(model: Any, dense: Any, ids: Any, offsets: Any) -> Any:
        bottom = model.bottom(dense).relu()
        features = torch.stack([bottom, model.sums(ids, offsets), model.means(ids, offsets)], dim=1)
        pairs = (features @ features.mT).flatten(1)
        return model.top(torch.cat([bottom, pairs], dim=1)).sigmoid()

    samples = {"dense": torch.randn(3, 13), "ids": torch.randint(VOCABULARY, (9,)), "offsets": torch.tensor([0, 2, 5])}
    return Architecture(layers, call, samples, {"dense": {0: "batch"}, "ids": {0: "count"}, "offsets": {0: "batch"}})


def llava() -> Architecture:
    """It puts an image's features in the place of its tokens with `masked_scatter`."""
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **_encoder_sizes()),
        text_config=transformers.LlamaConfig(vocab_size=VOCABULARY, **_encoder_sizes()),
    )
    samples, free_axes = _tokens()
    samples["input_ids"][:, 1:5] = 0
    samples["pixel_values"] = torch.randn(2, 3, 16, 16)
    free_axes["pixel_values"] = {0: "batch"}

    def call(model: Any, ids: Any, mask: Any, pixels: Any) -> Any:
        # The model's own `forward` counts the image tokens in a way that the exporter cannot trace.
        features = model.multi_modal_projector(model.vision_tower(pixels).last_hidden_state[:, 1:])
        embeddings = model.get_input_embeddings()(ids)
        merged = embeddings.masked_scatter((ids == 0)[..., None].expand_as(embeddings), features)
        return model.language_model(inputs_embeds=merged, attention_mask=mask, use_cache=False).last_hidden_state

    return Architecture(transformers.LlavaModel(config), call, samples, free_axes)


def crnn() -> Architecture:
    """It reads a line of text with a convolution and a bidirectional LSTM, after straightening it with GridSample."""
    layers = torch.nn.ModuleDict(
        {
            "locate": torch.nn.Linear(1, 6),
            "convolve": torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.MaxPool2d(4)),
            "read": torch.nn.LSTM(32, 16, bidirectional=True),
            "classify": torch.nn.Linear(32, 37),
        }
    )

    def call(model: Any, line: Any) -> Any:
        transform = model.locate(line.mean((2, 3))).reshape(-1, 2, 3)
        grid = torch.nn.functional.affine_grid(transform, line.shape, align_corners=False)
        straight = torch.nn.functional.grid_sample(line, grid, align_corners=False)
        columns = model.convolve(straight).flatten(1, 2).permute(2, 0, 1)
        return model.classify(model.read(columns)[0]).log_softmax(-1)

    return Architecture(layers, call, {"line": torch.randn(2, 1, 16, 32)}, {"line": {0: "batch"}})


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

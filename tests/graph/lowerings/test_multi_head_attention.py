"""Attention and MultiHeadAttention, against ONNX Runtime's kernels."""

from random import Random

import numpy as np
import pytest
from drawn_models import PRECISIONS, RANDOMS, Drawn
from hypothesis import given
from lowering_checks import assert_near, assert_one_engine, examples, unoptimized
from onnx import helper
from support import lower

from trt_ep.emulator.arithmetic import Arithmetic
from trt_ep.graph.io.serialize import from_subgraph


def draw_mask(drawn, batch, length, total, forms):
    """In half precision each query keeps its first key, since the result of one that sees nothing is not specified."""
    rows, form, keeps_first = batch[1], drawn.random.choice(forms), drawn.tolerance > 1e-4
    if form in ("by key", "by pair"):
        axes = (batch, total) if form == "by key" else (batch, length, total)
        mask = drawn.numbers.integers(0, 2, [size for _, size in axes], np.int32)
        mask[..., 0] |= keeps_first
        return drawn.input(*axes, data=mask)
    ends = drawn.numbers.integers(1, total[1] + 1, rows)
    starts = drawn.numbers.integers(0, 1 if keeps_first else ends, rows)
    numbers = {"ends": ends, "starts": [*ends, *starts], "offsets": [*ends, *range(2 * rows + 2)]}.get(form)
    return form and drawn.input(drawn.maybe_free(len(numbers), 0.7), data=np.int32(numbers))


def draw_bias(drawn, batch, heads, length, total):
    axes = drawn.random.choice([batch, 1]), drawn.random.choice([heads, 1]), length, total
    return drawn.input(*axes) if drawn.chance(0.3) else None


def draw_settings(drawn, heads):
    return {
        "num_heads": heads,
        "unidirectional": drawn.random.randint(0, 1),
        "scale": drawn.random.choice([None, 0.0, 0.4]),
        "mask_filter_value": drawn.random.choice([None, -2.0, float(np.finfo(np.float32).min)]),
    }


def add_drawn_attention(drawn):
    random = drawn.random
    heads, size, has_past = random.randint(1, 3), random.choice([6, 16, 16]), drawn.chance(0.4)
    value_size = size if has_past or drawn.chance(0.7) else 12
    batch, length, past = (drawn.free(random.randint(least, 4)) for least in (1, 1, 0))
    total = drawn.free(length[1] + past[1]) if has_past else length
    widths = [heads * size, heads * size, heads * value_size]
    inputs = [
        drawn.input(batch, length, drawn.maybe_free(10)),
        drawn.weight(10, sum(widths)),
        drawn.weight(sum(widths)),
        draw_mask(drawn, batch, length, total, [None, "ends", "starts", "offsets", "by key", "by pair"]),
        drawn.input(2, batch, heads, past, drawn.maybe_free(size)) if has_past else None,
        None if has_past else draw_bias(drawn, batch, heads, length, total),
    ]
    settings = draw_settings(drawn, heads) | {"qkv_hidden_sizes": widths if size != value_size else None}
    drawn.give(*drawn.node("com.microsoft.Attention", inputs, 1 + has_past, **settings))


def add_drawn_multi_head_attention(drawn):
    random = drawn.random
    heads, size, form = (
        random.randint(1, 3),
        random.choice([6, 16, 16]),
        random.choice(["self", "cross", "past", "split"]),
    )
    value_size = size if form in ("past", "split") or drawn.chance(0.7) else 12
    batch, length, past, other = (drawn.free(random.randint(least, 4)) for least in (1, 1, 0, 1))
    new = other if form in ("cross", "split") else length
    total = drawn.free(new[1] + past[1]) if form == "past" else new
    query = drawn.input(batch, length, drawn.maybe_free(heads * size))
    if form == "split":
        key, value = (drawn.input(batch, heads, new, drawn.maybe_free(size)) for _ in "kv")
    else:
        key = query if form == "self" and drawn.chance() else drawn.input(batch, new, drawn.maybe_free(heads * size))
        value = drawn.input(batch, new, drawn.maybe_free(heads * value_size))
    inputs = [
        *(query, key, value),
        drawn.weight(heads * (2 * size + value_size)) if drawn.chance() else None,
        draw_mask(drawn, batch, length, total, [None, None, "ends", "offsets", "by key", "by pair"]),
        draw_bias(drawn, batch, heads, length, total),
        *(drawn.input(batch, heads, past, drawn.maybe_free(size)) for _ in ("kv" if form == "past" else "")),
    ]
    settings = draw_settings(drawn, heads)
    outputs = random.choice([3, 3, 4] if form == "past" else [1, 1, 3, 4])
    drawn.give(*drawn.node("com.microsoft.MultiHeadAttention", inputs, outputs, **settings))
    drawn.graph.output[-1].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(drawn.dtype))


def test_quantized_attention_and_embedding_are_restated_with_standard_integer_operators():
    drawn = Drawn(Random(0))
    batch, length = drawn.free(2), drawn.free(3)

    def codes(*shape):
        return drawn.numbers.integers(0, 128, shape, np.uint8)

    ids = [drawn.input(batch, length, data=np.int32(codes(2, 3) % below)) for below in (9, 2)]
    tables = [drawn.constant(codes(*shape)) for shape in ((9, 8), (4, 8), (2, 8), (8,), (8,))]
    scales = [drawn.constant(np.float32(0.01 * times)) for times in range(1, 6)]
    zeros = [drawn.constant(codes()) for _ in range(5)]
    mask = drawn.input(batch, length, data=np.int32([[1, 1, 1], [1, 1, 0]]))
    embedded, ends = drawn.node("com.microsoft.QEmbedLayerNormalization", [*ids, *tables, mask, *scales, *zeros], 2)
    x, weights = drawn.input(batch, length, 8, data=codes(2, 3, 8)), drawn.constant(codes(8, 48))
    inputs = [x, weights, drawn.weight(48), scales[0], drawn.weight(48, scale=0.01), ends, *zeros[:2]]
    drawn.give(embedded, *drawn.node("com.microsoft.QAttention", inputs, num_heads=2))
    lowered = lower(drawn.model())
    assert not any(node.domain for node in lowered.model.graph)
    results = Arithmetic(from_subgraph(lowered.subgraph()), None).run(
        [drawn.feed[name] for name in lowered.input_names]
    )
    assert_near(results, unoptimized(drawn.model()).run(None, drawn.feed), drawn.tolerance)


@pytest.mark.parametrize("precision", PRECISIONS)
@examples(1)
@given(RANDOMS)
def test_every_setting_matches_the_kernel(precision, random):
    drawn = Drawn(random, precision)
    for _ in range(2):
        add_drawn_attention(drawn)
        add_drawn_multi_head_attention(drawn)
    drawn.check()


def test_one_tensor_as_query_key_and_value_is_fused_with_any_mask():
    drawn = Drawn(Random(0), "converted")
    batch, length = ("batch", 2), ("length", 5)
    x, is_kept = drawn.input(batch, length, 32), np.arange(5) < np.array([[5], [2]])
    extremes = drawn.constant(np.float32(0)), drawn.constant(np.finfo(np.float32).min)
    is_kept = drawn.input(batch, 1, length, length, data=np.tile(is_kept[:, None, None], (5, 1)))
    (bias,) = drawn.node("Where", [is_kept, *extremes])
    for inputs, is_causal in (([], 0), ([], 1), ([None, None, bias], 0)):
        drawn.give(
            *drawn.node("com.microsoft.MultiHeadAttention", [x, x, x, *inputs], num_heads=2, unidirectional=is_causal)
        )
    fused = [node for node in lower(drawn.model(), half=True).model.graph if node.op_type == "Attention"]
    assert [(node.outputs[0].dtype.name, len(node.inputs)) for node in fused] == [
        ("FLOAT16", count) for count in (3, 4, 4)
    ]
    profile = {"batch": (0, 1, 1 << 20), "length": (0, 8, 1 << 20)}
    assert_one_engine(drawn.model(), drawn.feed, tolerance=drawn.tolerance, profiles=[profile], **drawn.keywords)

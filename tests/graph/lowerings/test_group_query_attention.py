"""GroupQueryAttention, against ONNX Runtime's kernel."""

from random import Random

import numpy as np
import pytest
from drawn_models import PRECISIONS, RANDOMS, Drawn, runtime_knows
from hypothesis import given
from lowering_checks import assert_left_on_fallback, assert_near, assert_one_engine, examples, unoptimized
from support import lower

from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator.arithmetic import Arithmetic
from trt_ep.graph.context import ValueContext
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.serialize import from_subgraph
from trt_ep.graph.partition.lowered import Lowered
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Constraints, Target
from trt_ep.spec.profiles import Span

# Older kernels have a window that is one token wider, and compute padding from memory that they never wrote.
_IS_RECENT = runtime_knows("GroupQueryAttention", "query_seqlens")
_NEWER_STEPS = ("chunks", "borrowed") if _IS_RECENT else ()


def add_drawn_layer(drawn):
    random, chance = drawn.random, drawn.chance
    kv_heads = random.randint(1, 2)
    heads, size = kv_heads * random.randint(1, 3), random.choice([16, 32])
    step = random.choice(["no past", "first prompt", "token", "token", "second prompt", *_NEWER_STEPS])
    rows = 1 if step == "second prompt" else random.randint(1, 3)
    new = 1 if step == "token" or (step == "borrowed" and rows > 1) else random.randint(2, 5)
    starts = step in ("no past", "first prompt")
    before = np.zeros(rows, int) if starts else drawn.numbers.integers(1, 9, rows)
    valid = drawn.numbers.integers(0 if step == "chunks" else 1, new + 1, rows)
    if step != "chunks":
        valid[0 if starts and _IS_RECENT else slice(None)] = new
    after, total = before + valid, int(before.max()) + new
    window = random.choice([None, None, 1, 3, 6]) if _IS_RECENT else None
    evicts = window and step not in ("no past", "borrowed") and (step == "chunks" or min(valid) == new) and chance(0.4)
    capacity = window + random.randint(0, 3) if evicts else random.choice([total - new, total, total + 3])
    if step == "borrowed":
        capacity = max(capacity, total)
    batch, length, width = drawn.maybe_free(rows, 0.8), drawn.maybe_free(new, 0.8), drawn.maybe_free(size)

    if step != "borrowed" and chance():
        qkv = [drawn.input(batch, length, drawn.maybe_free((heads + 2 * kv_heads) * size)), None, None]
    else:
        kv_length = drawn.free(0) if step == "borrowed" else length
        qkv = [drawn.input(batch, length, drawn.maybe_free(heads * size))]
        qkv += [drawn.input(batch, kv_length, kv_heads * size) for _ in "kv"]
    slots = drawn.maybe_free(capacity, 0.8)
    pasts = [None if step == "no past" else drawn.input(batch, kv_heads, slots, width) for _ in "kv"]
    lengths = [
        drawn.input(batch, data=np.int32(after - 1)),
        drawn.input(data=np.int32(total)) if chance() else drawn.constant(np.int32([total])),
    ]
    pairs = random.choice([0, 8, size // 2])
    tables = [drawn.weight(24, pairs, scale=0.7) if pairs else None for _ in range(2)]
    ids = drawn.input(batch, length, data=drawn.numbers.integers(0, 16, (rows, new))) if pairs and chance(0.3) else None
    bias_axes = random.choice([batch, 1]), random.choice([heads, 1]), length, drawn.free(total)
    bias = drawn.input(*bias_axes) if chance(0.3) else None
    sink = drawn.weight(heads, scale=1) if chance(0.15) else None
    counts = drawn.input(batch, data=np.int32(valid)) if step == "chunks" else None
    scores = (
        random.choice([1, 2]) if not evicts and (after == total).all() and step != "chunks" and chance(0.3) else None
    )
    settings = {
        "do_rotary": int(pairs > 0),
        "rotary_interleaved": random.randint(0, 1),
        "local_window_size": window,
        "sliding_window_cache": 1 if evicts else None,
        "causal": 0 if _IS_RECENT and not window and step != "chunks" and chance(0.2) else None,
        "scale": random.choice([None, 0.0, 0.4, -0.2]),
        "softcap": random.choice([None, None, 0.0, 0.0, 1.5]),
        "smooth_softmax": 1 if chance(0.15) else None,
        "qk_output": scores,
    }
    inputs = [*qkv, *pasts, *lengths, *tables, ids, bias, sink, None, None, None, None, counts]
    result, *caches = drawn.node(
        "com.microsoft.GroupQueryAttention",
        inputs,
        4 if scores else 3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        **settings,
    )
    if step == "chunks" or evicts:
        result = drawn.only_where(result, (np.arange(new) < valid[:, None])[:, :, None])
        at_once = capacity - window + 1 if evicts else 1
        held = after + np.maximum(after - capacity, 0) // -at_once * at_once if evicts else after
        is_held = np.arange(capacity if evicts else max(capacity, total)) < held[:, None]
        caches = [drawn.only_where(cache, is_held[:, None, :, None]) for cache in caches]
    drawn.give(result, *caches)


@pytest.mark.parametrize("precision", PRECISIONS)
@examples(1)
@given(RANDOMS)
def test_every_setting_matches_the_kernel(precision, random):
    drawn = Drawn(random, precision)
    for _ in range(3):
        add_drawn_layer(drawn)
    drawn.check()


def two_layers(precision, capacity, pairs=16, interleaved=0):
    """As onnxruntime-genai writes them: both lengths come from the mask. With no capacity the head size is free."""
    drawn = Drawn(Random(0), precision)
    batch, one = ("batch", 2), drawn.constant([1])
    x, mask = drawn.input(batch, ("new", 5), 64), drawn.input(batch, ("total", 5), data=np.ones((2, 5), np.int64))
    (last,) = drawn.node("Sub", [*drawn.node("ReduceSum", [mask, one], keepdims=0), one])
    (width,) = drawn.node("Gather", [*drawn.node("Shape", [mask]), drawn.constant(1)])
    lengths = [drawn.node("Cast", [each], to=6)[0] for each in (last, width)]
    tables, axes = (
        [drawn.weight(24, pairs, scale=0.7) for _ in range(2)],
        (capacity, 32) if capacity else (("past", 0), ("size", 32)),
    )
    presents = []
    for _ in range(2):
        pasts = [drawn.input(batch, 1, *axes) for _ in "kv"]
        inputs = [*drawn.node("MatMul", [x, drawn.weight(64, 128, scale=0.1)]), None, None, *pasts, *lengths, *tables]
        x, *caches = drawn.node(
            "com.microsoft.GroupQueryAttention",
            inputs,
            3,
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
            rotary_interleaved=interleaved,
        )
        presents += caches
    drawn.give(x, *presents)
    return drawn


def decode(drawn, unused=0.0):
    """The feed and ONNX Runtime's results for a prompt of 5 and of 3 tokens, and for two steps after it."""
    session, (x, mask, *past_names) = unoptimized(drawn.model()), drawn.feed
    pasts, lengths = [drawn.feed[name] for name in past_names], np.array([[5], [3]])
    for new in (5, 1, 1):
        is_cached = (np.arange(pasts[0].shape[2]) < lengths - new)[:, None, :, None]
        feed = {x: drawn.floats(2, new, 64), mask: np.int64(np.arange(lengths.max()) < lengths)}
        feed |= {name: np.where(is_cached, past, unused) for name, past in zip(past_names, pasts, strict=True)}
        results = session.run(None, feed)
        yield feed, results
        pasts, lengths = results[1:], lengths + 1


@pytest.mark.skipif(not _IS_RECENT, reason="this ONNX Runtime leaves the results for padding to chance")
def test_one_engine_serves_a_growing_cache_and_a_buffer_of_garbage():
    drawn = two_layers("float16", None, pairs=8, interleaved=1)  # TensorRT fails to build its own form of this.
    feeds = [feed for feed, _ in decode(drawn)] + [feed for feed, _ in decode(two_layers("float16", 12), np.nan)]
    usual = {"batch": 1, "new": 1, "total": 9, "past": 8, "size": 32}
    profile = {name: (0, size, 1 << 20) for name, size in usual.items()}
    assert_one_engine(drawn.model(), *feeds, tolerance=drawn.tolerance, profiles=[profile])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_layers_share_a_mask_and_are_fused_in_half_precision(precision):
    graph = lower(two_layers(precision, None).model(), half=precision == "converted").model.graph
    fused = [node for node in graph if node.op_type == "Attention"]
    assert [node.outputs[0].dtype.name for node in fused] == ([] if precision == "float32" else ["FLOAT16"] * 2)
    masks = {node.inputs[3] for node in fused} or {
        node.inputs[0].producer().inputs[1] for node in graph if node.op_type == "Softmax"
    }
    assert len(masks) == 1


@pytest.mark.skipif(not _IS_RECENT, reason="this ONNX Runtime leaves the results for padding to chance")
@pytest.mark.parametrize("precision", ["float16", "converted"])
def test_marked_pasts_are_updated_in_place(precision):
    drawn = two_layers(precision, 12)
    prepared = Prepared.load(ModelFile(drawn.model()), Variant(), None, analyse=True)
    for past in prepared.model.graph.inputs[2:]:
        ValueContext(past).is_updated_in_place = True
    lowered = Lowered(prepared, prepared.nodes, Constraints(), bool(drawn.keywords), Target(has_key_value_lengths=True))
    updates = [node for node in lowered.model.graph if node.op_type == "TensorScatter"]
    assert [(node.inputs[0].is_graph_input(), node.outputs[0].is_graph_output()) for node in updates] == [
        (True, True)
    ] * 4

    arithmetic = Arithmetic(from_subgraph(lowered.subgraph()), None)
    for feed, (result, *presents) in decode(drawn):
        *got, flag = arithmetic.run([feed[name] for name in lowered.input_names])
        assert np.isfinite(flag)
        assert_near(got, [*presents[:2], result, *presents[2:]], drawn.tolerance)

    worker = Worker("tensorrt_rtx", Options(), 0, lambda _: None)
    try:
        network = worker.query(*lowered.outline()).network
        spans = [
            [Span(0, 1, 1 << 20) if size < 0 else Span(size, size, size) for size in port.shape]
            for port in network.inputs
        ]
        assert worker.build(lowered.subgraph(), (tuple(map(tuple, spans)),), ("SM89",), b"").plan
    finally:
        worker.stop()
    assert [port.shape for port in network.outputs].count((-1, 1, 12, 32)) == 4


def add_quantized_layer(drawn, kind, bits):
    scales = [
        drawn.constant(np.float32(drawn.numbers.uniform(0.01, 0.1, 1 if kind == "PER_TENSOR" else (1, 2, 1, 16))))
        for _ in "kv"
    ]
    shape, length = (1, 2, 3, 2 * bits), drawn.free(2)
    codes = [drawn.numbers.integers(-128, 128, shape).astype(np.int8 if bits == 8 else np.uint8) for _ in "kv"]
    inputs = [drawn.input(1, length, 128), None, None, *(drawn.input(*shape, data=each) for each in codes)]
    inputs += [drawn.input(1, data=np.int32([4])), drawn.constant(np.int32(5)), *[None] * 5, *scales]
    settings = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    drawn.give(*drawn.node("com.microsoft.GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **settings))


@pytest.mark.skipif(not _IS_RECENT, reason="this ONNX Runtime has no quantized cache")
def test_a_cache_of_8_bits_is_lowered_and_one_of_4_is_not():
    drawn = Drawn(Random(0))
    for kind in ("PER_TENSOR", "PER_CHANNEL"):
        add_quantized_layer(drawn, kind, 8)
    drawn.check()
    add_quantized_layer(drawn := Drawn(Random(0)), "PER_TENSOR", 4)
    assert_left_on_fallback(drawn.model(), drawn.feed, "its quantized cache is not int8")

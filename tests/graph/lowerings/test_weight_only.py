"""MatMulNBits, GatherBlockQuantized, and blocked weights behind DequantizeLinear."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from drawn_models import PRECISIONS, RANDOMS
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, examples
from quantized_models import IS_OLD, Graph, add_drawn_products, integers, plan_size, seeds
from support import assert_same, floats, lower

from trt_ep.compiler.builder.worker import Worker
from trt_ep.errors import BuildError


def scales(rng, dtype, *shape):
    """Of either sign, as the quantizer makes them."""
    return (rng.standard_normal(shape) / 20).astype(dtype)


def add_nbits(graph, rng, x, depth, columns, bits=4, block=32, zeros=None, groups=None, bias=False, dtype=np.float32):
    blocks = -(-depth // block)
    zero_points = {
        None: None,
        "packed": integers(rng, np.uint8, columns, -(-blocks * bits // 8)),
        "float": rng.uniform(0, 2**bits - 1, (columns, blocks)).astype(dtype),
    }[zeros]
    in_order = np.arange(depth, dtype=np.int32) // block
    group = {
        None: None,
        "in order": in_order,
        "shuffled": rng.permutation(in_order),
        "uneven": rng.integers(0, blocks, depth, np.int32),
    }[groups]
    data = integers(rng, np.uint8, columns, blocks, block * bits // 8)
    operands = (data, scales(rng, dtype, columns, blocks), zero_points, group)
    added = scales(rng, dtype, columns) if bias else None
    return graph.add("com.microsoft.MatMulNBits", x, *operands, added, K=depth, N=columns, bits=bits, block_size=block)


@st.composite
def products(draw):
    bits = draw(st.sampled_from([4, 8] if IS_OLD else [4, 8, 4, 2]))
    # ONNX Runtime has float zero points and g_idx only for 4 bits, and with g_idx it ignores packed zero points.
    zeros = draw(st.sampled_from([None, "packed", "float"] if bits == 4 else [None, "packed"]))
    groups = [None, "shuffled", "uneven", "in order"] if bits == 4 and zeros != "packed" else [None]
    return {
        "depth": draw(st.sampled_from([64, 40, 16, 96, 33])),
        "columns": draw(st.sampled_from([24, 1, 7])),
        "bits": bits,
        "block": draw(st.sampled_from([32, 16, 128])),
        "zeros": zeros,
        "groups": draw(st.sampled_from(groups)),
        "bias": draw(st.booleans()),
    }


@examples(3)
@given(st.lists(products(), min_size=4, max_size=4), st.sampled_from([np.float32, np.float16]), seeds)
def test_matmul_nbits(drawn, dtype, seed):
    graph, rng = Graph(), np.random.default_rng(seed)
    for rank, each in zip((3, 2, 3, 1), drawn, strict=True):
        x = graph.input(floats(*(2, 5, each["depth"])[-rank:], seed=seed).astype(dtype), free=rank - 1)
        graph.output(add_nbits(graph, rng, x, dtype=dtype, **each), dtype)
    assert_one_engine(graph.model(), graph.feed, tolerance=1e-4 if dtype == np.float32 else 1e-2)


@pytest.mark.parametrize(("dtype", "largest"), [(np.float16, 65_504), (np.float32, 1e36)], ids=["fp16", "fp32"])
@examples(1)
@given(seeds)
def test_zero_points_neither_overflow_nor_round_a_small_result(dtype, largest, seed):
    """Each weight is within a step of its zero point, which is far from the middle of its type or at it."""
    graph = Graph()
    rng = np.random.default_rng(seed)
    x = graph.input((largest * rng.uniform(0.5, 1, (2, 256))).astype(dtype), free=1)
    scale = rng.uniform(0.002, 0.004, (4, 2)).astype(dtype)
    for bits, zero in ((4, 1), (4, 14), (8, 1), (8, 128), (8, 254)):
        levels = (zero + rng.integers(-1, 2, (4, 2, 128))).astype(np.uint8)
        zeros = np.full((4, 2), zero, np.uint8)
        packed = [levels, zeros]
        if bits == 4:
            packed = [each[..., ::2] | each[..., 1::2] << 4 for each in packed]
        settings = {"K": 256, "N": 4, "bits": bits, "block_size": 128}
        graph.output(graph.add("com.microsoft.MatMulNBits", x, packed[0], scale, packed[1], **settings), dtype)
        matrix = levels.reshape(4, 256).T
        matrix[0] = 255 - zero  # A weight at the other end leaves no room to take the zero point off beforehand.
        by_column = graph.add("DequantizeLinear", matrix.copy(), scale[:, 0] / 2, zeros[:, 0])
        graph.output(graph.add("MatMul", x, by_column), dtype)
    assert_one_engine(graph.model(), graph.feed, tolerance=2e-3)


def test_large_activations_with_zero_points_in_fp16_precision():
    graph = Graph()
    rng = np.random.default_rng(0)
    x = graph.input(np.full((1, 128), 3000, np.float32), free=1)
    operands = integers(rng, np.uint8, 4, 1, 64), np.full((4, 1), 0.002, np.float32), np.uint8([[7], [9], [6], [8]])
    graph.output(graph.add("com.microsoft.MatMulNBits", x, *operands, K=128, N=4, block_size=128), np.float32)
    assert_one_engine(graph.model(), graph.feed, tolerance=1e-2, precision="fp16")


@pytest.mark.parametrize("precision", PRECISIONS)
@examples(1)
@given(RANDOMS, seeds)
def test_matrices_in_every_layout(precision, random, seed):
    dtype, keywords, tolerance = PRECISIONS[precision]
    graph = Graph()
    add_drawn_products(graph, random, np.random.default_rng(seed), dtype)
    empty = {name: value[:0] if name in graph.free_inputs else value for name, value in graph.feed.items()}
    feeds = [graph.feed] if IS_OLD else [graph.feed, empty]  # Older kernels reduce no negative axis of an empty tensor.
    assert_one_engine(graph.model(), *feeds, tolerance=tolerance, **keywords)


def test_a_product_in_bfloat16_is_not_converted_to_float16():
    graph = Graph()
    dtype = ml_dtypes.bfloat16
    x = graph.input(floats(2, 64).astype(dtype))
    graph.output(add_nbits(graph, np.random.default_rng(0), x, 64, 8, zeros="packed", dtype=dtype), dtype)
    lowered = lower(graph.model(), half=True)
    assert (lowered.unsupported_reasons, lowered.converted) == ({}, set())


def test_scales_that_do_not_fit_their_weights_are_left_to_the_fallback():
    graph = Graph()
    rng = np.random.default_rng(0)
    operands = (
        graph.input(floats(2, 96)),
        integers(rng, np.uint8, 8, 3, 32),
        floats(8, 3),
        integers(rng, np.uint8, 8, 2),
    )
    graph.output(graph.add("com.microsoft.MatMulNBits", *operands, K=96, N=8, bits=8, block_size=32), np.float32)
    assert "do not fit" in next(iter(lower(graph.model()).unsupported_reasons.values()))


def test_packed_zero_points_count_with_g_idx_too(open_session):
    graph, rng = Graph(), np.random.default_rng(0)
    x, packed = graph.input(floats(2, 64)), integers(rng, np.uint8, 8, 1)
    data, group = integers(rng, np.uint8, 8, 2, 16), rng.permutation(np.arange(64, dtype=np.int32) // 32)
    for zeros in (packed, np.hstack([packed % 16, packed // 16]).astype(np.float32)):
        result = graph.add("com.microsoft.MatMulNBits", x, data, floats(8, 2), zeros, group, K=64, N=8, block_size=32)
        graph.output(result, np.float32)
    assert_same(*open_session(graph.model(), strict=True).run(None, graph.feed))


@examples(3)
@given(st.data(), st.sampled_from([np.float32, np.float16]), seeds)
def test_gather_block_quantized(data, dtype, seed):
    graph, rng = Graph(), np.random.default_rng(seed)
    for kind in (np.uint8, ml_dtypes.int4, ml_dtypes.uint4):
        shape = data.draw(st.sampled_from([(40, 64), (5, 48), (33, 3, 20)] + [(7, 35)] * (kind != np.uint8)))
        axes = st.integers(-len(shape), len(shape) - 1)
        gathered, quantized = (0, len(shape) - 1) if kind == np.uint8 else (data.draw(axes), data.draw(axes))
        bits = data.draw(st.sampled_from([4, 8] if IS_OLD else [4, 8, 2])) if kind == np.uint8 else 4
        per_byte, block = 8 // bits if kind == np.uint8 else 1, data.draw(st.sampled_from([16, 32]))
        blocks = list(shape)
        blocks[quantized] = -(-shape[quantized] // block)
        # Older kernels do not start each row's zero points at a new byte.
        has_zeros = data.draw(st.booleans()) and not (IS_OLD and blocks[-1] % per_byte)
        result = graph.add(
            "com.microsoft.GatherBlockQuantized",
            integers(rng, kind, *shape[:-1], shape[-1] // per_byte),
            graph.input(rng.integers(-shape[gathered], shape[gathered], (2, 3), data.draw(st.sampled_from("il"))), 2),
            scales(rng, dtype, *blocks),
            integers(rng, kind, *blocks[:-1], -(-blocks[-1] // per_byte)) if has_zeros else None,
            gather_axis=gathered,
            quantize_axis=quantized,
            block_size=block,
            bits=bits,
        )
        graph.output(result, dtype)
    assert_one_engine(graph.model(), graph.feed, tolerance=0)


@examples(3)
@given(st.data(), st.sampled_from([np.float32, np.float16]), seeds)
def test_blocked_weights_behind_dequantize_linear(data, dtype, seed):
    graph, rng = Graph(), np.random.default_rng(seed)
    for kind in (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8):
        shape = data.draw(st.sampled_from([(64, 48), (40, 8), (16, 1), (33, 7), (32, 32, 6)]))
        axis, block = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.sampled_from([16, 32]))
        blocks = list(shape)
        blocks[axis] = -(-shape[axis] // block)
        zero = integers(rng, kind, *blocks) if data.draw(st.booleans()) else None
        operands = integers(rng, kind, *shape), scales(rng, dtype, *blocks), zero
        weights = graph.add("DequantizeLinear", *operands, axis=axis, block_size=block)
        graph.output(graph.add("MatMul", graph.input(floats(3, shape[-2]).astype(dtype), free=1), weights), dtype)
    assert_one_engine(graph.model(), graph.feed, tolerance=1e-4 if dtype == np.float32 else 1e-2)


def test_a_short_last_block_is_not_left_to_tensorrt():
    """It would take 40 rows with two scales for two blocks of 20. The emulator cannot show that."""
    graph, weights = Graph(), integers(np.random.default_rng(0), ml_dtypes.int4, 40, 8)
    table = graph.add("DequantizeLinear", weights, np.abs(floats(2, 8)), axis=0, block_size=32)
    graph.output(graph.add("Gather", table, graph.input(np.int64([39]))), np.float32)
    (source,) = (node for node in lower(graph.model()).model.graph if node.op_type == "DequantizeLinear")
    assert source.inputs[0].shape == (64, 8)


def tied_model(dtype=np.float32, zeros=None):
    """An embedding and a head on one weight, as onnxruntime-genai writes them."""
    graph, rng = Graph(), np.random.default_rng(0)
    data, scale = graph.constant(integers(rng, np.uint8, 4096, 16, 16)), graph.constant(scales(rng, dtype, 4096, 16))
    zero = graph.constant(integers(rng, np.uint8, 4096, 8)) if zeros else None
    table, ids = graph.add("Reshape", data, np.int64([4096, 256])), graph.input(np.int64([[5, 4000, 0]]), free=2)
    rows = graph.add("com.microsoft.GatherBlockQuantized", table, ids, scale, zero, block_size=32)
    graph.output(graph.add("com.microsoft.MatMulNBits", rows, data, scale, zero, K=512, N=4096, block_size=32), dtype)
    return graph.model(), graph.feed


def test_symmetric_weights_stay_in_4_bits_and_a_tied_table_adds_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_ep.graph.passes.fold._MAX_OPERAND_BYTES", 1 << 16)  # As for a large vocabulary.
    model, feed = tied_model(np.float16)
    widest = [dict.fromkeys(feed, ((0, 0), (1, 3), (8, 1 << 15)))]
    assert_one_engine(model, feed, tolerance=1e-2)
    assert plan_size(model, feed, tmp_path, profiles=widest) < 4096 * 512 * 0.85  # A second copy would add 0.5.


@pytest.mark.parametrize(("bits", "zeros", "bytes_each"), [(4, "packed", 1), (8, None, 1.4)])
def test_other_weights_are_not_widened_either(tmp_path, bits, zeros, bytes_each):
    graph = Graph()
    x = graph.input(floats(2, 512), free=1)
    graph.output(add_nbits(graph, np.random.default_rng(0), x, 512, 4096, bits, zeros=zeros), np.float32)
    assert plan_size(graph.model(), graph.feed, tmp_path) < 4096 * 512 * bytes_each


def test_free_axes_do_not_swell_the_plan_and_still_grow(tmp_path):
    graph = Graph()
    x = graph.input(floats(2, 1, 16), free=2)
    graph.output(add_nbits(graph, np.random.default_rng(0), x, 16, 8, block=16), np.float32)
    assert plan_size(graph.model(), graph.feed, tmp_path) < 1 << 20
    assert_one_engine(graph.model(), graph.feed, {x: floats(40_000, 1, 16)})


def test_blocks_that_the_parser_refuses_are_scaled_apart(monkeypatch):
    query = Worker.query

    def refusing_blocks(worker, model, sizes):
        for node in onnx.load_from_string(model).graph.node:
            if any(each.name == "block_size" for each in node.attribute):
                raise BuildError(f"{node.name}: Scale coefficients must all be positive")
        return query(worker, model, sizes)

    monkeypatch.setattr(Worker, "query", refusing_blocks)
    assert "a step of their own" in str(assert_one_engine(*tied_model()))


@pytest.mark.parametrize("half", [False, True])
def test_int4_weights_feed_their_product_directly(half):
    graph = Graph()
    x = graph.input(floats(2, 40), free=1)
    graph.output(add_nbits(graph, np.random.default_rng(0), x, 40, 8, zeros="float", groups="uneven"), np.float32)
    (source,) = (node for node in lower(graph.model(), half).model.graph if node.op_type == "DequantizeLinear")
    assert (source.inputs[0].dtype.name, source.outputs[0].dtype.name) == ("INT4", "FLOAT16" if half else "FLOAT")
    assert [node.op_type for node in source.outputs[0].consumers()] == ["MatMul"]


def test_a_table_and_a_product_with_zero_points_in_fp16():
    model, feed = tied_model(zeros="packed")
    assert_one_engine(model, feed, tolerance=1e-2, precision="fp16")
    graph = lower(model, half=True).model.graph
    assert {node.outputs[0].dtype.name for node in graph if node.op_type in ("DequantizeLinear", "Gather")} == {
        "FLOAT16"
    }


def test_weights_that_are_inputs_stay_on_the_fallback():
    graph, rng = Graph(), np.random.default_rng(0)
    operands = graph.input(floats(2, 32)), graph.input(integers(rng, np.uint8, 8, 1, 16)), floats(8, 1)
    graph.output(graph.add("com.microsoft.MatMulNBits", *operands, K=32, N=8, block_size=32), np.float32)
    assert_left_on_fallback(graph.model(), graph.feed, "to be constants")

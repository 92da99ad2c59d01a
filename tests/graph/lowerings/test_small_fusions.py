"""ONNX Runtime's normalizations, rotary embedding, activations and fused products, against its kernels."""

from random import Random

import numpy as np
import pytest
from drawn_models import PRECISIONS, RANDOMS, RUNTIME_VERSION, Drawn
from hypothesis import given
from lowering_checks import examples

import trt_ep
from trt_ep.emulator import Emulator

_GIVES_STATISTICS = RUNTIME_VERSION >= (1, 32)  # Older kernels may leave a skip normalization's mean unset.
LARGEST = float(np.finfo(np.float32).max)


def rows(drawn):
    return [drawn.free(drawn.random.randint(1, 4)) for _ in range(2)]


def add_skip_normalization(drawn):
    random, axes, is_centered = drawn.random, [*rows(drawn), drawn.maybe_free(8)], drawn.chance()
    skip_axes = random.choice([axes, axes[1:], [1, *axes[1:]]])
    inputs = [drawn.input(*(axes[1:] if len(skip_axes) == 2 and drawn.chance() else axes)), drawn.input(*skip_axes)]
    inputs += [drawn.weight(8), *(drawn.weight(8) if drawn.chance() else None for _ in range(1 + is_centered))]
    op = f"com.microsoft.Skip{'' if is_centered else 'Simplified'}LayerNormalization"
    outputs = [True, *[_GIVES_STATISTICS and drawn.chance(0.3)] * 2, drawn.chance()]
    drawn.give(*drawn.node(op, inputs, outputs, epsilon=random.choice([None, 0.5])))


def add_simplified_normalization(drawn):
    axis = drawn.random.choice([None, -1, -2, 1, 2])
    scale = drawn.floats(*((3, 8) if axis in (-2, 1) else (8,)))
    inputs = [drawn.input(drawn.free(2), 3, drawn.maybe_free(8)), drawn.constant(scale)]
    settings = {"axis": axis, "epsilon": drawn.random.choice([None, 0.5])}
    drawn.give(*drawn.node("SimplifiedLayerNormalization", inputs, drawn.random.randint(1, 2), **settings))


def add_embedding(drawn):
    batch, length = rows(drawn)

    def ids(below, first=batch):
        return drawn.input(first, length, data=drawn.numbers.integers(0, below, (first[1], length[1]), np.int32))

    segments = [ids(2), drawn.weight(2, 8)] if drawn.chance() else [None, None]
    inputs = [
        ids(9),
        segments[0],
        drawn.weight(9, 8),
        drawn.weight(6, 8),
        segments[1],
        drawn.weight(8),
        drawn.weight(8),
    ]
    inputs += [ids(2) if drawn.chance(0.7) else None, drawn.random.choice([None, ids(6), ids(6, drawn.free(1))])]
    settings = {"epsilon": drawn.random.choice([None, 0.5])}
    drawn.give(*drawn.node("com.microsoft.EmbedLayerNormalization", inputs, drawn.random.randint(2, 3), **settings))


def add_rotary_embedding(drawn):
    random, (batch, length), rotated = drawn.random, rows(drawn), drawn.random.choice([None, 4, 8])
    axes = (
        [batch, drawn.maybe_free(3), length, drawn.maybe_free(8)]
        if drawn.chance()
        else [batch, length, drawn.maybe_free(24)]
    )
    if drawn.chance():
        positions = drawn.input(batch, length, data=drawn.numbers.integers(0, 9, (batch[1], length[1])))
    else:
        positions = drawn.input(1, data=[random.randint(0, 5)])
    pairs = (rotated or 8) // 2
    tables = [
        drawn.input(drawn.free(9), drawn.free(pairs)) if rotated and drawn.chance() else drawn.weight(9, pairs)
        for _ in range(2)
    ]
    settings = {"num_heads": 3 if rotated or drawn.chance() else None, "interleaved": random.randint(0, 1)}
    inputs = [drawn.input(*axes), positions, *tables]
    drawn.give(*drawn.node("com.microsoft.RotaryEmbedding", inputs, rotary_embedding_dim=rotated, **settings))


def add_gelus(drawn):
    x, bias = drawn.input(*rows(drawn), drawn.maybe_free(8)), drawn.weight(8)
    for op, inputs in (("Gelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x, bias if drawn.chance() else None])):
        drawn.give(*drawn.node(f"com.microsoft.{op}", inputs))
    drawn.give(*drawn.node("com.microsoft.QuickGelu", [x], alpha=drawn.random.choice([None, 1.0, -0.5])))


def add_fused_conv(drawn):
    random = drawn.random
    rank, group, stride = (random.randint(1, 2) for _ in range(3))
    activation, parameters = random.choice(
        [
            *((kind, None) for kind in (None, "Relu", "Tanh", "Sigmoid")),
            *(("LeakyRelu", [0.3]), ("HardSigmoid", [0.4, 0.3]), ("Clip", [-0.5, 1.0]), ("Clip", [-LARGEST, 0.5])),
        ]
    )
    padding = random.choice(
        [{"pads": [1] * 2 * rank}, {"auto_pad": "SAME_UPPER"}, {"pads": [2] * 2 * rank, "dilations": [2] * rank}]
    )
    batch = drawn.free(2)
    inputs = [drawn.input(batch, 4, *[drawn.maybe_free(6)] * rank), drawn.weight(6, 4 // group, *[3] * rank)]
    inputs += [
        drawn.weight(6) if drawn.chance() else None,
        drawn.input(batch, 6, *[6 // stride] * rank) if drawn.chance() else None,
    ]
    settings = {"group": group, "strides": [stride] * rank, "activation": activation, "activation_params": parameters}
    drawn.give(*drawn.node("com.microsoft.FusedConv", inputs, **settings, **padding))


def add_fused_gemm(drawn):
    random = drawn.random
    activation, *names = random.choice(
        [
            *([kind] for kind in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
            *([kind, "alpha"] for kind in ("LeakyRelu", "Elu", "ThresholdedRelu")),
            *([kind, "alpha", "beta"] for kind in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
            ["Selu", "alpha", "gamma"],
        ]
    )
    settings = {f"activation_{name}": random.uniform(0.2, 0.9) for name in names}
    settings |= {name: random.randint(0, 1) for name in ("transA", "transB")}
    settings |= {name: random.choice([None, 0.5]) for name in ("alpha", "beta")}
    left, right = [drawn.free(3), 8][:: 1 - 2 * settings["transA"]], [8, 5][:: 1 - 2 * settings["transB"]]
    inputs = [drawn.input(*left), drawn.weight(*right), drawn.weight(5) if drawn.chance() else None]
    drawn.give(*drawn.node("com.microsoft.FusedGemm", inputs, activation=activation, **settings))


def add_fused_matmul(drawn):
    random, inputs = drawn.random, []
    batch, settings = [2, 6][: random.randint(0, 2)], {"alpha": random.choice([None, 0.125, -3.0])}
    for side, matrix in (("A", [drawn.free(3), 4]), ("B", [4, 5])):
        if drawn.chance():
            matrix, settings[f"trans{side}"] = matrix[::-1], 1
        axes = [*batch, *matrix]
        if batch and drawn.chance():
            axes, settings[f"transBatch{side}"] = [matrix[0], *batch, matrix[1]], 1
        # Beside a vector, the kernel reads a transposed A as if it were not.
        if not batch and (side == "A" or "transA" not in settings) and drawn.chance(0.3):
            axes = [4]
        inputs.append(drawn.weight(*axes) if side == "B" and drawn.chance() else drawn.input(*axes))
    drawn.give(*drawn.node("com.microsoft.FusedMatMul", inputs, **settings))


@pytest.mark.parametrize("precision", PRECISIONS)
@examples(1)
@given(RANDOMS)
def test_every_setting_matches_the_kernel(precision, random):
    drawn = Drawn(random, precision, opset=random.choice([11, 17]))
    for add in (
        *(add_skip_normalization, add_simplified_normalization, add_embedding, add_rotary_embedding),
        *(add_gelus, add_fused_conv, add_fused_gemm, add_fused_matmul),
    ):
        add(drawn)
    drawn.check()


def near_the_limit(drawn, *shape):
    """Values of either sign, any two of which add up to more than float16 holds if their signs agree."""
    return (drawn.numbers.uniform(33_000, 65_504, shape) * drawn.numbers.choice([-1, 1], shape)).astype(np.float16)


def add_large_sums(drawn):
    x, skip = (drawn.input(2, 3, 8, data=near_the_limit(drawn, 2, 3, 8)) for _ in range(2))
    bias, words, positions = (drawn.constant(near_the_limit(drawn, *shape)) for shape in ([8], [9, 8], [4, 8]))
    gamma = drawn.weight(8)
    ids = drawn.input(1, 4, data=np.int32([[0, 8, 3, 3]]))
    small = drawn.input(2, 3, 8)
    level = drawn.input(2, 3, 8, data=np.full((2, 3, 8), 64, np.float16))
    for op, inputs in (
        ("SkipLayerNormalization", [x, skip, gamma, None, bias]),
        ("SkipLayerNormalization", [level, small, gamma]),  # In float16 this sum would lose most of `small`.
        ("SkipSimplifiedLayerNormalization", [x, skip, gamma]),
        ("BiasGelu", [x, bias]),
        ("FastGelu", [x, bias]),
        ("QuickGelu", [x]),
    ):
        drawn.give(*drawn.node(f"com.microsoft.{op}", inputs))
    inputs = [ids, None, words, positions, None, gamma, gamma]
    drawn.give(drawn.node("com.microsoft.EmbedLayerNormalization", inputs, 2)[0])


def add_large_products(drawn):
    x = drawn.input(4, 4, data=near_the_limit(drawn, 4, 4))
    doubling = drawn.constant(2 * np.eye(4, dtype=np.float16))
    for activation, settings in {
        **{kind: {} for kind in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
        **{kind: {"alpha": 0.1} for kind in ("LeakyRelu", "Elu", "ThresholdedRelu")},
        "HardSigmoid": {"alpha": 1e-6, "beta": 0.5},
        **{kind: {"alpha": 0.5, "beta": 1e-5} for kind in ("ScaledTanh", "ParametricSoftplus")},
        "Selu": {"alpha": 1.0, "gamma": 0.1},
    }.items():
        named = {f"activation_{name}": value for name, value in settings.items()}
        drawn.give(*drawn.node("com.microsoft.FusedGemm", [x, doubling], activation=activation, **named))
    tiny = drawn.input(4, 4, data=drawn.floats(4, 4, scale=1e-2))
    for inputs, alpha in (([x, doubling], 0.125), ([doubling, x], 0.125), ([tiny, x], 1e-6), ([tiny, tiny], 1e5)):
        drawn.give(*drawn.node("com.microsoft.FusedMatMul", inputs, alpha=alpha))
    image, addend = (drawn.input(1, 1, 4, 4, data=near_the_limit(drawn, 1, 1, 4, 4)) for _ in range(2))
    kernel = drawn.constant(np.full((1, 1, 1, 1), 2, np.float16))
    drawn.give(*drawn.node("com.microsoft.FusedConv", [image, kernel, None, addend], activation="Relu"))
    for kind, parameters in (("LeakyRelu", [0.1]), ("Clip", [-LARGEST, 6.0])):
        settings = {"activation": kind, "activation_params": parameters}
        drawn.give(*drawn.node("com.microsoft.FusedConv", [image, kernel], **settings))


@examples(1)
@given(RANDOMS)
def test_float16_overflows_only_where_the_kernel_does(random):
    drawn = Drawn(random, "float16")
    add_large_sums(drawn)
    add_large_products(drawn)
    drawn.check()


def test_a_row_of_scores_that_is_masked_throughout():
    drawn = Drawn(Random(0), "float16")
    scores = drawn.input(1, 4, data=np.float16([[-20, -21, -22, -30]]))
    mask = drawn.input(1, 4, data=np.full((1, 4), -65504, np.float16))
    drawn.give(*drawn.node("com.microsoft.BiasSoftmax", [scores, mask], axis=1, is_inner_broadcast=1))
    with trt_ep.InferenceSession(drawn.model(), device=Emulator(), strict=True) as session:
        (shares,) = session.run(None, drawn.feed)
    powers = np.exp(drawn.feed[scores].astype(np.float64))
    np.testing.assert_allclose(shares, powers / powers.sum(), atol=1e-3)

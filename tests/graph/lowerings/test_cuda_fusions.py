"""What the optimizer writes only for CUDA. With no CPU kernel, each is held to the nodes that it stands for."""

import numpy as np
from drawn_models import assert_same_as_twin

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def one(drawn, op, *inputs, **attributes):
    return drawn.node(op, inputs, **attributes)[0]


def write_group_norm(drawn, fused, skip_axes):
    batch = drawn.free(2)
    x, gamma, beta, bias = drawn.input(batch, 3, 5, 8), drawn.weight(8), drawn.weight(8), drawn.weight(8)
    skip, settings = drawn.input(batch, *skip_axes), {"groups": 2, "activation": 1, "epsilon": 0.1}
    if fused:
        return drawn.give(*drawn.node("com.microsoft.SkipGroupNorm", [x, gamma, beta, skip, bias], 2, **settings))
    skip = one(drawn, "Reshape", skip, drawn.constant([2, *[1, 1, *skip_axes][-3:]]))
    total = one(drawn, "Sum", x, skip, bias)
    groups = one(drawn, "Reshape", one(drawn, "Transpose", total, perm=TO_CHANNELS_FIRST), drawn.constant([2, 2, -1]))
    plain = [drawn.constant(np.float32([each] * 2)) for each in (1, 0)]
    normalized = one(drawn, "InstanceNormalization", groups, *plain, epsilon=0.1)
    back = one(
        drawn, "Transpose", one(drawn, "Reshape", normalized, drawn.constant([2, 8, 3, 5])), perm=TO_CHANNELS_LAST
    )
    y = one(drawn, "Add", one(drawn, "Mul", back, gamma), beta)
    return drawn.give(one(drawn, "Mul", y, one(drawn, "Sigmoid", y)), total)


def write_diffusion_fusions(drawn, fused):
    image, kernel, bias = drawn.input(drawn.free(2), 5, 6, 3), drawn.weight(8, 3, 2, 3), drawn.weight(8)
    x, skip, weights = drawn.input(2, 3, 8), drawn.input(2, 3, 8), drawn.weight(8, 8)
    first, gamma, beta, mask = drawn.input(2, 8, 3, 5), drawn.weight(8), drawn.weight(8), drawn.input(2, 1, 8)
    if fused:
        results = [
            one(drawn, "com.microsoft.NhwcConv", image, kernel, bias, strides=[2, 1]),
            one(drawn, "com.microsoft.BiasAdd", x, bias, skip),
            one(drawn, "com.microsoft.BiasSplitGelu", x, bias),
            one(drawn, "com.microsoft.GemmFastGelu", x, weights, bias),
            one(drawn, "com.microsoft.GroupNorm", first, gamma, beta, groups=8, activation=0, channels_last=0),
            one(drawn, "com.microsoft.BiasSoftmax", x, mask, axis=2, is_inner_broadcast=1),
        ]
    else:
        operands = (one(drawn, "Transpose", each, perm=TO_CHANNELS_FIRST) for each in (image, kernel))
        linear, gate = drawn.node("Split", [one(drawn, "Add", x, bias)], 2, axis=-1)
        results = [
            one(drawn, "Transpose", one(drawn, "Conv", *operands, bias, strides=[2, 1]), perm=TO_CHANNELS_LAST),
            one(drawn, "Sum", x, bias, skip),
            one(drawn, "Mul", linear, one(drawn, "com.microsoft.Gelu", gate)),
            one(drawn, "com.microsoft.FastGelu", one(drawn, "MatMul", x, weights), bias),
            one(drawn, "InstanceNormalization", first, gamma, beta),
            one(drawn, "Softmax", one(drawn, "Add", x, mask)),
        ]
    drawn.give(*results)
    for skip_axes in ([8], [3, 5, 8]):
        write_group_norm(drawn, fused, skip_axes)


def write_attention_forms(drawn, fused):
    batch, length, parts, bias = drawn.free(2), drawn.free(3), drawn.floats(2, 3, 2, 3, 8), drawn.weight(48)
    apart = [drawn.input(batch, length, 16, data=parts[:, :, :, at].reshape(2, 3, 16)) for at in range(3)]
    all_packed = [drawn.input(batch, length, 2, 3, 8, data=parts), None, None] if fused else apart
    two_packed = [apart[0], drawn.input(batch, length, 2, 2, 8, data=parts[:, :, :, 1:].copy())] if fused else apart
    for inputs in ([*all_packed, bias], two_packed):
        drawn.give(one(drawn, "com.microsoft.MultiHeadAttention", *inputs, num_heads=2))
    square = drawn.numbers.integers(0, 2, (2, 1, 7, 7), np.int32)
    mask = drawn.constant(square if fused else square[:, 0, 2:5, :5])
    inputs = [apart[0], drawn.weight(16, 48), bias, mask, drawn.input(2, batch, 2, drawn.free(2), 8)]
    drawn.give(*drawn.node("com.microsoft.Attention", inputs, 2, num_heads=2))


def write_normalized_heads(drawn, fused):
    length = drawn.free(3)
    qkv, gains = [drawn.input(1, length, width) for width in (32, 16, 16)], [drawn.weight(16, scale=1) for _ in "qk"]
    rest = [
        None,
        None,
        drawn.constant(np.int32([2])),
        drawn.constant(np.int32(3)),
        drawn.weight(4, 8),
        drawn.weight(4, 8),
    ]
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    if fused:
        rest += [*[None] * 5, *gains]
        settings |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}
    for at, epsilon in () if fused else enumerate((0.5, 2.0)):
        heads = one(drawn, "Reshape", qkv[at], drawn.constant([1, 3, -1, 16]))
        heads = one(drawn, "SimplifiedLayerNormalization", heads, gains[at], epsilon=epsilon)
        qkv[at] = one(drawn, "Reshape", heads, drawn.constant([1, 3, -1]))
    drawn.give(*drawn.node("com.microsoft.GroupQueryAttention", [*qkv, *rest], 3, **settings))


def test_each_matches_the_nodes_that_it_stands_for():
    def write(drawn, fused):
        for part in (write_diffusion_fusions, write_attention_forms, write_normalized_heads):
            part(drawn, fused)

    assert_same_as_twin(write)

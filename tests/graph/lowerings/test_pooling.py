"""Dilated pooling, and norms other than L1 and L2."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, examples, is_older, side_by_side, widest
from quantized_models import assert_same_bits
from support import floats


@st.composite
def pools(draw, rank):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, kind = each(1, 3), draw(st.sampled_from(["MaxPool", "AveragePool", "LpPool"]))
    settings = {"kernel_shape": kernel, "strides": each(1, 3), "dilations": [draw(st.integers(2, 3)), *each(1, 2)[1:]]}
    settings["pads"] = [draw(st.integers(0, width - 1)) for width in kernel * 2]
    settings["ceil_mode"] = draw(st.integers(0, 1))
    if kind != "MaxPool":
        settings |= (
            {"p": draw(st.integers(1, 3))} if kind == "LpPool" else {"count_include_pad": draw(st.integers(0, 1))}
        )
    if rank == 3 and is_older(onnxruntime, 1, 32):
        settings.pop("count_include_pad", None)  # Its kernel miscounts the padding there.
    return f"y@ = {kind}<{', '.join(f'{name}={value}' for name, value in settings.items())}>(x)"


@pytest.mark.parametrize("rank", [1, 2, 3])
@examples(2)
@given(st.data())
def test_windows(rank, data):
    lines, sizes = data.draw(st.lists(pools(rank), min_size=4, max_size=4)), (9, 7, 8)[:rank]
    declared = data.draw(st.sampled_from([sizes, "DHW"[:rank]]))
    model = side_by_side(f"float[N,2,{','.join(map(str, declared))}] x", lines, 22)
    assert_one_engine(model, {"x": floats(2, 2, *sizes)})


def test_a_float16_mean_does_not_overflow_and_any_size_builds():
    window = 'kernel_shape=[3,3], dilations=[2,2], auto_pad="VALID"'
    model = side_by_side("float16[N,1,H,W] x", [f"y@ = {kind}<{window}>(x)" for kind in ("AveragePool", "MaxPool")], 19)
    feed = {"x": (floats(1, 1, 6, 7) * 1000 + 30_000).astype(np.float16)}
    assert_one_engine(model, feed, tolerance=2e-3, profiles=widest(x=(None, 1, None, None)))


@pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="older kernels give the least finite float for -inf")
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_infinities_and_negative_zeros_beside_the_padding(name, dtype):
    lines = [f"y@ = {kind}<kernel_shape=[2], dilations=[2], pads=[1,1]>(x)" for kind in ("MaxPool", "AveragePool")]
    x = np.array([[[-np.inf] * 5, [-0.0] * 5, [np.finfo(dtype).min] * 5]], dtype)
    assert_same_bits(side_by_side(f"{name}[1,3,5] x", lines, 19), {"x": x})


def test_automatic_padding_stays_on_the_fallback():
    model = side_by_side("float[1,1,9] x", ['y@ = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)'])
    assert_left_on_fallback(model, {"x": floats(1, 1, 9)}, "explicit pads")

"""A ConvTranspose with both strides and dilations, and kernels whose size is free."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, assert_refused_alike, examples, side_by_side
from support import floats, lower, make_model
from systems import crashes_under_wine

import trt_ep


def written(settings):
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in settings.items())


@st.composite
def transposed(draw, sizes, are_fixed):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in sizes]

    kernel = each(1, 4)
    strides = [draw(st.integers(2, 4)), *each(1, 3)[1:]]
    dilations = [*each(1, 3)[1:], draw(st.integers(2, 4))]
    groups = draw(st.sampled_from([1, 2]))
    settings = {"strides": strides, "dilations": dilations, "group": groups}
    padding = draw(st.sampled_from(["pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER", *["shape"] * are_fixed]))
    if not padding.startswith("SAME"):
        settings["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in strides]
    if padding == "pads":
        settings["pads"] = each(0, 2) + each(0, 2)
    elif padding == "shape":  # ONNX infers a wrong rank for a result that is smaller than the input.
        settings["output_shape"] = [
            max(size, (size - 1) * stride - draw(st.integers(0, 2)))
            for size, stride in zip(sizes, strides, strict=True)
        ]
    else:
        settings["auto_pad"] = padding
    line = f"y@ = ConvTranspose<{written(settings)}>(x, w@{draw(st.sampled_from(['', ', bias']))})"
    return line, floats(4, 2 // groups, *kernel)


@pytest.mark.parametrize("rank", [1, 2, 3])
@examples(2)
@given(st.data())
def test_strides_with_dilations(rank, data):
    sizes = (7, 5, 6)[:rank]
    are_fixed = data.draw(st.booleans())
    lines, weights = zip(
        *data.draw(st.lists(transposed(sizes, are_fixed), min_size=5 - rank, max_size=5 - rank)), strict=True
    )
    declared = ",".join(map(str, sizes if are_fixed else "DHW"[:rank]))
    constants = {f"w{count}": weight for count, weight in enumerate(weights)}
    assert_one_engine(
        side_by_side(f"float[N,4,{declared}] x", lines, bias=floats(2), **constants), {"x": floats(2, 4, *sizes)}
    )


def test_the_phases_have_no_more_taps_than_the_kernel(open_session):
    line = "y@ = ConvTranspose<strides=[2,4], dilations=[15,6]>(x, w)"
    model = side_by_side("float[1,4,H,W] x", [line], w=floats(4, 2, 3, 3))
    kernels = [node.inputs[1].const_value for node in lower(model).model.graph if node.op_type == "ConvTranspose"]
    assert sum(kernel.size for kernel in kernels) == 4 * 2 * 3 * 3
    session = open_session(model, precision="fp16")
    session.run(None, {"x": floats(1, 4, 5, 5)})
    assert (session.stats().failed_builds, session.stats().fallback_runs) == (0, 0)


@st.composite
def correlations(draw, rank):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    settings = {"strides": each(1, 3)}
    padding = draw(st.sampled_from(["pads", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if padding == "pads":
        settings |= {"pads": each(0, 2) + each(0, 2), "dilations": each(1, 2)}
    else:
        settings["auto_pad"] = padding
    groups, operands = draw(st.sampled_from([(2, "paired"), (2, "paired, bias"), (4, "single")]))
    return f"y@ = Conv<{written(settings)}, group={groups}>(x, {operands})"


@pytest.mark.parametrize("rank", [1, 2, 3])
@examples(2)
@given(st.data())
def test_a_kernel_of_free_size(rank, data):
    lines = data.draw(st.lists(correlations(rank), min_size=2, max_size=2))
    image, kernel = ",".join("DHW"[:rank]), ",".join("dhw"[:rank])
    inputs = f"float[N,4,{image}] x, float[6,2,{kernel}] paired, float[4,1,{kernel}] single"
    feeds = [
        {"x": floats(2, 4, *sizes[:rank]), "paired": floats(6, 2, *taps[:rank]), "single": floats(4, 1, *taps[:rank])}
        for sizes, taps in (((9, 8, 7), (3, 2, 4)), ((8, 11, 5), (4, 1, 2)))
    ]
    assert_one_engine(side_by_side(inputs, lines, bias=floats(6)), *feeds)


FREE = "(float[1,2,H,W] x, float[3,C,h,w] k) => (y)"
USUAL = {"x": floats(1, 2, 6, 6), "k": floats(3, 2, 3, 3)}


def test_a_free_kernel_in_fp16_says_how_it_runs():
    report = assert_one_engine(make_model(f"{FREE} {{ y = Conv(x, k) }}"), USUAL, precision="fp16", tolerance=1e-2)
    assert "one tap at a time" in " ".join(report.partitions[0].notes)


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ("", (3, 2, 7, 3), "a kernel that fits into its input"),
        ("", (3, 1, 3, 3), "a kernel for the channels of its input"),
        ("<kernel_shape=[3,3]>", (3, 2, 1, 9), "a kernel of the size that kernel_shape gives"),
    ],
)
def test_a_kernel_that_does_not_fit_is_refused(settings, shape, message):
    model = make_model(f"{FREE} {{ y = Conv{settings}(x, k) }}")
    assert_refused_alike(model, USUAL, [{"k": floats(*shape)}], message)


def test_a_computed_kernel_that_is_too_large_gives_no_empty_result(open_session):
    session = open_session(make_model(f"{FREE} {{ twice = Concat<axis=2>(k, k) y = Conv<strides=[2,2]>(x, twice) }}"))
    session.run(None, USUAL)
    with pytest.raises(trt_ep.errors.TrtEpError):
        session.run(None, USUAL | {"x": floats(1, 2, 5, 6)})


def test_a_size_that_the_node_states_needs_no_loop():
    model = make_model("(float[1,3,H,W] x, float[C,2,h,w] k) => (y) { y = ConvTranspose<kernel_shape=[3,3]>(x, k) }")
    report = assert_one_engine(model, {"x": floats(1, 3, 4, 4), "k": floats(3, 2, 3, 3)})
    assert not report.partitions[0].notes


@crashes_under_wine
def test_a_transposed_kernel_of_free_size_stays_on_the_fallback():
    model = make_model("(float[1,3,H,W] x, float[3,2,h,w] k) => (y) { y = ConvTranspose(x, k) }")
    assert_left_on_fallback(model, {"x": floats(1, 3, 4, 4), "k": floats(3, 2, 3, 3)}, "the kernel's size")

"""A running sum between two flips."""

from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_one_engine, examples, side_by_side
from support import floats

CONSTANTS = {"back": [-1], "far": [-(2**63)], "near": [-3], "first": [0], "last": [1], "ten": [10], "axis": -1}


@st.composite
def flipped_sums(draw):
    """Some flip another axis, or only a part of one, and must stay as they are."""
    inner, outer = (draw(st.sampled_from(["far, last", "far, back", "far, first", "near, last"])) for _ in range(2))
    settings = f"exclusive={draw(st.integers(0, 1))}, reverse={draw(st.integers(0, 1))}"
    return f"a@ = Slice(x, back, {inner}, back) b@ = CumSum<{settings}>(a@, axis) y@ = Slice(b@, back, {outer}, back)"


@examples(2)
@given(st.lists(flipped_sums(), min_size=8, max_size=8))
def test_flips_around_a_running_sum(lines):
    assert_one_engine(side_by_side("float[B,T] x", lines, **CONSTANTS), {"x": floats(3, 5)})


def test_an_axis_whose_size_is_computed_builds():
    line = """batch = Shape<end=1>(x) length = Shape<start=1>(x) tenth = Div(length, ten) frames = Add(back, tenth)
        shape = Concat<axis=0>(batch, frames) mean = ReduceMean(x) wide = Expand(mean, shape)
        a = Slice(wide, back, far, back, back) b = CumSum(a, axis) y@ = Slice(b, back, far, back, back)"""
    report = assert_one_engine(side_by_side("float[B,T] x", [line], **CONSTANTS), {"x": floats(2, 600)})
    assert len(report.partitions) == 1

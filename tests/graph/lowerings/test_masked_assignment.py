"""`x[mask] = value` and `masked_scatter`, in the forms that PyTorch's exporters write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lowering_checks import assert_left_on_fallback, assert_one_engine, assert_refused_alike, examples, side_by_side
from support import floats, make_model

CONSTANTS = {"half": np.float32(0.5), "first": [0], "last": [-1], "flat": [-1], "width": [4], "row": floats(4)}
INPUTS = "float[B,T,4] x, bool[R,S] mask, float[K,4] values"
# `rows` has the positions of the mask's true entries, and `elements` those of all that lies behind them.
ROWS = "found = NonZero(mask) rows = Transpose(found)"
POSITIONS = f"""{ROWS} count = Shape<end=1>(rows) column = Unsqueeze(mask, last)
    shape = Shape(x) wide = Expand(column, shape) all_found = NonZero(wide) elements = Transpose<perm=[1,0]>(all_found)
    ones = Cast<to=7>(mask) line = Reshape(ones, flat) sum = ReduceSum(line) counted = Concat<axis=0>(sum, width)
    measured = Concat<axis=0>(count, width) size = Shape<end=1>(elements)"""
FORMS = {
    "scalar": "u@ = Expand(half, counted) v@ = Reshape(u@, flat) y@ = ScatterND(x, elements, v@)",
    "zeros": "u@ = ConstantOfShape(measured) y@ = ScatterND(x, rows, u@)",
    "one row": "u@ = Expand(row, counted) v@ = Reshape(u@, flat) y@ = ScatterND(x, elements, v@)",
    "one row, by rows": "u@ = Expand(row, measured) y@ = ScatterND(x, rows, u@)",
    "a row each": "y@ = ScatterND(x, rows, values)",
    "broadcast": "u@ = Expand(values, counted) v@ = Reshape(u@, flat) y@ = ScatterND(x, elements, v@)",
    "masked_scatter": "u@ = Reshape(values, flat) v@ = Slice(u@, first, size, first) y@ = ScatterND(x, elements, v@)",
    "in place": """s@ = GatherND(x, rows) t@ = Mul(s@, row) w@ = Add(t@, s@) u@ = Expand(w@, counted)
        v@ = Reshape(u@, flat) y@ = ScatterND(x, elements, v@)""",
    "from another mask": """m@ = Transpose(mask) f@ = NonZero(m@) p@ = Transpose(f@) z@ = Transpose<perm=[1,0,2]>(x)
        s@ = GatherND(z@, p@) y@ = ScatterND(x, rows, s@)""",
}


def assigning(*forms):
    first, *others = (FORMS[form] for form in forms)
    return side_by_side(INPUTS, [f"{POSITIONS} {first}", *others], 18, **CONSTANTS)


def feed(mask, shape=None, count=None):
    mask = np.array(mask, bool)
    return {"x": floats(*(shape or mask.shape), 4), "mask": mask, "values": floats(count or mask.sum(), 4)}


USUAL = feed([[1, 0, 1], [0, 0, 1]])


@examples(2)
@given(st.lists(arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 5))), min_size=6, max_size=6))
def test_each_form_with_any_mask(masks):
    assert_one_engine(assigning(*FORMS), USUAL, *map(feed, [*masks, [[0, 0]], [[1, 1]]]), tolerance=1e-6)


def test_in_fp16():
    model = make_model(
        f"({INPUTS}) => (y) {{ {POSITIONS} {FORMS['in place'].replace('@', '0')} y = MatMul(y0, w) }}",
        18,
        w=floats(4, 4),
        **CONSTANTS,
    )
    assert_one_engine(model, USUAL, precision="fp16", tolerance=1e-2)


def test_one_given_row_is_repeated_and_spare_ones_are_left():
    assert_one_engine(assigning("broadcast"), feed(USUAL["mask"], count=1), tolerance=0)
    assert_one_engine(assigning("masked_scatter"), feed(USUAL["mask"], count=5), tolerance=0)


def test_a_mask_of_another_shape_is_not_broadcast():
    feeds = feed([[1], [0]], (2, 3)), feed([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]], (2, 3))
    assert_one_engine(side_by_side(INPUTS, [f"{ROWS} {FORMS['a row each']}"], 18), *feeds, tolerance=0)


def test_a_true_entry_outside_the_tensor_is_refused():
    bad = [{"mask": np.array(mask, bool)} for mask in ([[0, 0, 0, 1]], [[0], [0], [1]])]
    model = side_by_side(
        INPUTS, [f"{ROWS} n = Shape<end=1>(rows) measured = Concat<axis=0>(n, width) {FORMS['zeros']}"], 18, **CONSTANTS
    )
    assert_refused_alike(model, USUAL, bad, "a mask that lies within its tensor")


@pytest.mark.parametrize(("form", "counts"), [("a row each", (1, 4)), ("broadcast", (2, 4)), ("masked_scatter", (2,))])
def test_a_wrong_number_of_updates_is_refused(form, counts):
    bad = [{"values": floats(count, 4)} for count in counts]
    assert_refused_alike(assigning(form), USUAL, bad, "an update for each true entry")


@examples(2)
@given(st.lists(arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 5))), min_size=6, max_size=6))
def test_a_selection_that_is_reduced(masks):
    lines = [
        f"{ROWS} s = GatherND(x, rows) y@ = ReduceSum(s, first)",
        "y@ = ReduceMax<keepdims=0>(s, first)",
        "y@ = ReduceMin(s)",
        "y@ = ReduceMean(s, first)",
        "square = Mul(s, s) y@ = ReduceMean<keepdims=0>(square)",
    ]
    feeds = [USUAL, *map(feed, [*masks, [[0, 0]]])]
    for each in feeds:
        each["x"] = np.where(each["mask"][..., None], each["x"], np.float32(np.nan))
    assert_one_engine(side_by_side(INPUTS, lines, 18, **CONSTANTS), *feeds)


def test_a_selection_that_is_not_put_back_stays_on_the_fallback():
    model = side_by_side(INPUTS, [f"{POSITIONS} y@ = GatherND(x, rows)"], 18, **CONSTANTS)
    assert_left_on_fallback(model, USUAL, "not implemented")

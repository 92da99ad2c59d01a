"""Sequences whose elements can be traced to tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, examples, side_by_side, widest
from support import assert_runs_right, floats, make_model, ops_on

NUMBERS = {f"n{str(value).replace('-', '_')}": np.int64(value) for value in range(-8, 9)}


def number(value):
    return f"n{value}".replace("-", "_")


@st.composite
def splits(draw):
    """Nodes that split x, of shape [5,6,4] or [N,6,4], into s@, and then read it."""
    axis = draw(st.integers(-3, 2))
    size, form = (5, 6, 4)[axis], draw(st.sampled_from(["unbind", "torch unbind", "ones", "chunks", "lengths"]))
    step = draw(st.integers(1, 4)) if form == "chunks" else 1
    operand = {"torch unbind": ", n1", "chunks": f", n{step}", "lengths": f", lengths{size}"}.get(form, "")
    count = 2 if form == "lengths" else -(-size // step)
    readers = [f"SequenceAt(s@, {number(draw(st.integers(-count, count - 1)))})", "SequenceLength(s@)"]
    if "unbind" in form:
        readers += [f"ConcatFromSequence<axis={draw(st.integers(-2, 1))}, new_axis={new}>(s@)" for new in (0, 1)]
    else:
        readers.append(f"ConcatFromSequence<axis={axis}>(s@)")
    split = f"SplitToSequence<axis={axis}, keepdims={int('unbind' not in form)}>(x{operand})"
    return f"s@ = {split} y@ = {draw(st.sampled_from(readers))}"


@examples(3)
@given(st.lists(splits(), min_size=10, max_size=10), st.sampled_from(["5", "N"]))
def test_splits(lines, batch):
    lengths = {f"lengths{size}": [1, size - 1] for size in (4, 5, 6)}
    model = side_by_side(f"float[{batch},6,4] x", ["y@ = Neg(x)", *lines], **NUMBERS, **lengths)
    assert_one_engine(model, {"x": floats(5, 6, 4)}, tolerance=0)


@examples(2)
@given(st.data())
def test_lists_that_are_edited(data):
    lines, count = ["s0 = SplitToSequence(x) e = SequenceEmpty() c = SequenceConstruct(z, z) y@ = SequenceLength(e)"], 3
    for at in range(1, 9):
        grows = count < 2 or (count < 7 and data.draw(st.booleans()))
        position = data.draw(st.sampled_from(["", *(f", {number(p)}" for p in range(-count, count + grows))]))
        edit = f"SequenceInsert(s{at - 1}, t@{position})" if grows else f"SequenceErase(s{at - 1}{position})"
        count += 1 if grows else -1
        joining = f"axis={data.draw(st.integers(-2, 1))}, new_axis={data.draw(st.integers(0, 1))}"
        lines.append(f"k@ = Cast<to=1>(n@) t@ = Add(z, k@) s@ = {edit} y@ = ConcatFromSequence<{joining}>(s@)")
    lines += ["y@ = SequenceAt(s8, n_1)", "i = Identity(c) y@ = ConcatFromSequence<axis=0>(i)"]
    model = side_by_side("float[3,2] x, float[1,2] z", lines, **NUMBERS)
    assert_one_engine(model, {"x": floats(3, 2), "z": floats(1, 2)}, tolerance=0)


def test_chunks_of_a_computed_length():
    lines = [
        "shape = Shape(x) n = Gather(shape, n0) m = Add(n, n1) half = Div(m, n2) s = SplitToSequence(x, half)"
        " y@ = SequenceAt(s, n0)",
        "y@ = SequenceAt(s, n_1)",
    ]
    feeds = [{"x": floats(rows, 2)} for rows in (7, 2)]
    assert_one_engine(side_by_side("float[N,2] x", lines, **NUMBERS), *feeds, profiles=widest(x=(None, 2)))


@pytest.mark.small_engines
def test_a_sequence_that_is_an_output_stays_on_the_fallback(open_session):
    model = make_model(
        "(float[4,2] x) => (seq(float[1,2]) s, y) { s = SplitToSequence(x) a = SequenceAt(s, n1) y = Neg(a) }",
        **NUMBERS,
    )
    assert_runs_right(session := open_session(model), model, {"x": floats(4, 2)})
    assert ops_on(session, "tensorrt") == {"Neg"}


def test_a_position_that_the_data_decides_in_a_list_stays_on_the_fallback():
    graph = "(float[2] x, float[3] z, int64 i) => (float[?] y) { s = SequenceConstruct(x, z) y = SequenceAt(s, i) }"
    assert_left_on_fallback(make_model(graph), {"x": floats(2), "z": floats(3), "i": np.array(1)}, "no type for seq")


@pytest.mark.small_engines
def test_a_cut_elsewhere_does_not_part_a_sequence_from_its_readers(open_session):
    model = make_model(
        """(float[2,3,3] x) => (float[3,3] y) { t = Tanh(x) s = SplitToSequence<keepdims=0>(t) a = SequenceAt(s, n0)
        d = Det(a) b = SequenceAt(s, n1) y = Mul(b, d) }""",
        **NUMBERS,
    )
    assert_runs_right(session := open_session(model), model, {"x": floats(2, 3, 3)})
    assert ops_on(session, "fallback") == {"Det"}

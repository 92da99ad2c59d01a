"""Counted loops with scan outputs, in the forms that exporters write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, examples, side_by_side, widest
from support import assert_runs_right, floats, make_model, ops_on

CONSTANTS = {"w": floats(4, 4) / 2, "yes": True, "endless": 2**63 - 1, "zero": 0, "one": 1, "axis": [1]}
STEP = "r = MatMul(h, w) a = Add(row, r) state = Tanh(a)"
HEAD = "(float[T,B,4] x, float[B,4] h0) => (all, last) { shape = Shape(x) length = Gather(shape, zero)"
RECURRENT = {
    "keras": f"""t = Cast<to=6>(length) start = Cast<to=6>(zero) step = Cast<to=6>(one) begins = Less(start, t)
        c, at, n, last, all = Loop(length, begins, start, start, t, h0) <body = b (int64 i, bool go, int32 count,
        int32 time, int32 most, float[?,4] h) => (bool more, int32 count2, int32 time2, int32 most2, float[?,4] state,
        float[?,4] out) {{ row = Gather(x, time) {STEP} out = Identity(state) count2 = Add(count, step)
        time2 = Add(step, time) most2 = Identity(most) p = Less(count2, most2) q = Less(time2, t)
        more = And(p, q) }}>""",
    "torch for": f"""none = SequenceEmpty() last, list = Loop(length, yes, h0, none) <body = b (int64 i, bool go,
        float[?,4] h, seq(float[?,?]) so_far) => (bool more, float[?,?] state, seq(float[?,?]) longer) {{
        row = Gather(x, i) {STEP} longer = SequenceInsert(so_far, state) more = Identity(yes) }}>
        all = ConcatFromSequence<axis=1, new_axis=1>(list)""",
    "torch unbind": f"""rows = SplitToSequence<keepdims=0>(x, one) n = SequenceLength(rows) none = SequenceEmpty()
        list, last = Loop(n, yes, none, h0) <body = b (int64 i, bool go, seq(float[?,?,?]) so_far, float[?,4] h) =>
        (bool more, seq(float[?,?,?]) longer, float[?,?,?] state) {{ row = SequenceAt(rows, i) {STEP}
        longer = SequenceInsert(so_far, state) more = Identity(yes) }}>
        all = ConcatFromSequence<axis=0, new_axis=1>(list)""",
    "torch while": f"""first = Unsqueeze(h0, axis) begun = SequenceConstruct(first) begins = Less(zero, length)
        last, at, list = Loop(endless, begins, h0, zero, begun) <body = b (int64 i, bool go, float[?,4] h, int64 t,
        seq(float[?,1,4]) so_far) => (bool more, float[?,?] state, int64 t2, seq(float[?,1,4]) longer) {{
        row = Gather(x, t) {STEP} u = Unsqueeze(state, axis) longer = SequenceInsert(so_far, u) t2 = Add(t, one)
        again = Shape(x) size = Gather(again, zero) more = Less(t2, size) }}> all = ConcatFromSequence<axis=1>(list)""",
}


@pytest.mark.parametrize(("form", "precision"), [*((form, None) for form in RECURRENT), ("torch for", "fp16")])
def test_recurrent_layers_over_a_free_length(form, precision):
    model = make_model(f"{HEAD} {RECURRENT[form]} }}", **CONSTANTS)
    feeds = [{"x": floats(length, 2, 4), "h0": floats(2, 4)} for length in (5, 1)]
    profiles = widest(x=(None, None, 4), h0=(None, 4))
    assert_one_engine(model, *feeds, profiles=profiles, precision=precision, tolerance=1e-2 if precision else 1e-4)


@st.composite
def counted_loops(draw):
    step, counter = draw(st.sampled_from([1, 2, 3, -1, -2])), draw(st.sampled_from(["at@", "next@", "i@"]))
    test, operands = "Less" if step > 0 or counter == "i@" else "Greater", f"{counter}, limit@"
    if draw(st.booleans()):
        test, operands = "Less" if test == "Greater" else "Greater", f"limit@, {counter}"
    test += draw(st.sampled_from(["", "OrEqual"]))
    numbers = {"start": draw(st.integers(-3, 3)), "limit": draw(st.integers(-9, 9)), "step": abs(step)}
    numbers["most"] = draw(st.sampled_from([1, 4, 2**63 - 1]))
    most, begins = draw(st.sampled_from([("most@", "yes"), ("", "yes"), ("most@", "")]))
    return " ".join(f"{name}@ = Constant<value_int={value}>()" for name, value in numbers.items()) + (
        f""" end@, last@, y@ = Loop({most}, {begins}, start@, x) <body = b (int64 i@, bool go@, int64 at@, float[2] v@)
        => (bool more@, int64 next@, float[2] v2@, float[2] out@) {{ next@ = {"Add" if step > 0 else "Sub"}(at@, step@)
        more@ = {test}({operands}) f@ = Cast<to=1>(at@) v2@ = Add(v@, f@) out@ = Neg(v2@) }}>"""
    )


@examples(2)
@given(st.lists(counted_loops(), min_size=5, max_size=5))
def test_the_count_follows_from_the_condition(lines):
    assert_one_engine(side_by_side("float[2] x", lines, yes=True), {"x": floats(2)})


def test_a_counter_whose_step_the_data_decides_stays_on_the_fallback():
    model = make_model(
        """(int64 x) => (int64[?] y) { end, y = Loop(endless, yes, zero) <body = b (int64 i, bool go, int64 at) =>
        (bool more, int64 next, int64 out) { next = Add(at, x) more = Less(next, nine) out = Neg(at) }> }""",
        nine=9,
        **CONSTANTS,
    )
    assert_left_on_fallback(model, {"x": np.array(2)}, "may exit early")


def test_a_list_of_unequal_tensors_stays_on_the_fallback(open_session):
    model = make_model(
        """(float[4,2] x) => (float[?,2] y) { none = SequenceEmpty() list = Loop(three, yes, none) <body = b (int64 i,
        bool go, seq(float[?,2]) so_far) => (bool more, seq(float[?,2]) longer) { from = Unsqueeze(i, first)
        rest = Slice(x, from, end, first) longer = SequenceInsert(so_far, rest) more = Identity(go) }>
        y = ConcatFromSequence<axis=0>(list) }""",
        three=3,
        first=[0],
        end=[4],
        yes=True,
    )
    assert_runs_right(session := open_session(model), model, {"x": floats(4, 2)})
    assert "Loop" in ops_on(session, "fallback")

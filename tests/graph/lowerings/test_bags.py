"""EmbeddingBag, in the loops that PyTorch's two exporters write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, assert_refused_alike, examples
from support import floats, make_model

CONSTANTS = {"yes": True, "zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "flat": [-1], "far": [2**63 - 1]}
TABLE = floats(20, 4)


def traced(reduction, weighted=False, has_last_offset=False, table=TABLE):
    bounds = "Identity(offsets)" if has_last_offset else "Concat<axis=0>(offsets, count)"
    weigh = "part = Slice(weights, start, end, first) column = Unsqueeze(part, second) rows = Mul(found, column)"
    reduce = (
        "ReduceSum<keepdims=0>(rows, first)" if reduction == "Sum" else f"Reduce{reduction}<keepdims=0, axes=[0]>(rows)"
    )
    return make_model(
        f"""(int64[N] ids, int64[B] offsets, float[W] weights) => (y) {{ count = Shape(ids) bounds = {bounds}
        ends = Slice(bounds, second, far, first) shape = Shape(ends) bags = Gather(shape, zero)
        y = Loop(bags, yes) <body = b (int64 i, bool go) => (bool more, row) {{ a = Gather(bounds, i)
        b = Gather(ends, i) start = Unsqueeze(a, first) end = Unsqueeze(b, first) bag = Slice(ids, start, end, first)
        found = Gather(table, bag) {weigh if weighted else "rows = Identity(found)"} row = {reduce}
        more = Cast<to=9>(yes) }}> }}""",
        table=table,
        **CONSTANTS,
    )


IS_LAST = "before = Sub(bags, one) is_last = Equal(i, before)"
POOLINGS = {
    "sum": "part = Slice(rows, start, end) pooled = ReduceSum(part, first)",
    "max": f"""{IS_LAST} part = If(is_last) <then_branch = t () => (rest) {{ rest = Slice(rows, start, count) }},
        else_branch = e () => (some) {{ some = Slice(rows, start, end) }}> pooled = ReduceMax(part, first)""",
    "mean": f"""part = Slice(rows, start, end) {IS_LAST} pooled = If(is_last) <then_branch = t () => (of_last) {{
        total = ReduceSum(part, first) length = Sub(count, start) none = CastLike(zero, length)
        has_any = Greater(length, none) of_last = If(has_any) <then_branch = t () => (share) {{
        divisor = Cast<to=1>(length) share = Div(total, divisor) }}, else_branch = e () => (same) {{
        same = Identity(total) }}> }}, else_branch = e () => (mean) {{ mean = ReduceMean(part, first) }}>""",
}


def from_dynamo(pooling):
    return make_model(
        f"""(int64[N] ids, int64[B] offsets, float[N] weights) => (y) {{ found = Gather(table, ids)
        column = Unsqueeze(weights, second) rows = Mul(found, column) count = Shape(ids) bags = Size(offsets)
        bounds = Concat<axis=0>(offsets, count) empty = SequenceEmpty() begins = Less(zero, bags)
        list, last = Loop("", begins, empty, zero) <body = b (int64 trip, bool go, so_far, i) => (more, longer, next) {{
        at = Reshape(i, flat) step = CastLike(one, at) after = Add(at, step) steps = CastLike(two, at)
        beyond = Add(at, steps) start = Slice(bounds, at, after) end = Slice(bounds, after, beyond)
        is_empty = Equal(start, end) row = If(is_empty) <then_branch = t () => (blank) {{ blank = Identity(zeros) }},
        else_branch = e () => (pooled) {{ {pooling} }}> longer = SequenceInsert(so_far, row) unit = CastLike(one, i)
        next = Add(i, unit) more = Less(next, bags) }}> joined = ConcatFromSequence<axis=0>(list) y = Neg(joined) }}""",
        opset=18,
        table=TABLE,
        zeros=np.zeros((1, 4), np.float32),
        **CONSTANTS,
    )


def feed(ids, offsets):
    return {"ids": np.array(ids, np.int64), "offsets": np.array(offsets, np.int64), "weights": floats(len(ids))}


@st.composite
def feeds(draw):
    """ONNX Runtime also takes offsets that fall, are negative or pass the end."""
    ids = draw(st.lists(st.integers(-20, 19), min_size=1, max_size=40))
    offsets = draw(st.lists(st.integers(-3, len(ids) + 2), min_size=2, max_size=7))
    return feed(ids, sorted(map(abs, offsets)) if draw(st.booleans()) else offsets)


MODELS = {
    **{f"dynamo {name}": from_dynamo(pooling) for name, pooling in POOLINGS.items()},
    "traced sum with weights": traced("Sum", weighted=True),
    "traced mean with a last offset": traced("Mean", has_last_offset=True),
    "traced max": traced("Max"),
}
USUAL = feed(np.arange(40) % 20, [0, 1, 1, 8, 40])


@pytest.mark.parametrize("name", MODELS)
@examples(2)
@given(st.lists(feeds(), min_size=8, max_size=8))
def test_bags_of_any_length(name, drawn):
    assert_one_engine(MODELS[name], USUAL, *drawn)


@pytest.mark.parametrize("name", ["dynamo mean", "traced sum with weights"])
def test_in_fp16(name):
    assert_one_engine(MODELS[name], USUAL, precision="fp16", tolerance=1e-2)


def test_a_huge_or_undefined_row_touches_no_other_bag(open_session):
    table = np.float32([[1e30], [np.nan], [np.inf], [1e-30]])
    session = open_session(traced("Sum", table=table), verify=False)
    (sums,) = session.run(None, feed([0, 1, 2, 3, 3], [0, 1, 2, 3]))
    np.testing.assert_array_equal(sums, np.float32([[1e30], [np.nan], [np.inf], [2e-30]]))
    assert session.stats().fallback_runs == 0


def test_a_long_bag_in_float16_is_summed_in_float32(open_session):
    session = open_session(traced("Mean", table=np.float16([[1000]])), verify=False)
    assert session.run(None, feed([0] * 500, [0]))[0].tolist() == [[1000]]
    assert session.stats().fallback_runs == 0


@pytest.mark.parametrize("name", ["dynamo sum", "traced max"])
def test_an_id_beyond_the_table_is_refused(name):
    bad = [{"ids": np.array([1, 20, 3])}, {"ids": np.array([1, 2, -21])}]
    assert_refused_alike(MODELS[name], feed([1, 19, -20], [0, 2]), bad, "'ids'.* needs indices from -20 to 19")


def test_an_id_that_is_in_no_bag_may_be_anything():
    assert_one_engine(MODELS["traced mean with a last offset"], feed([99, 1, 2, 3, 99], [1, 2, 4]))


def test_a_list_of_no_bags_is_refused():
    bad = [{"offsets": np.array([], np.int64)}]
    assert_refused_alike(MODELS["dynamo sum"], USUAL, bad, "at least one tensor to join")


def test_a_body_that_does_more_stays_on_the_fallback():
    model = from_dynamo(
        "part = Slice(rows, start, end) shares = Softmax<axis=0>(part) pooled = ReduceMax(shares, first)"
    )
    assert_left_on_fallback(model, USUAL, "TensorRT")

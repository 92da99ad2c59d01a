"""Einsum in capitals, and on integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_one_engine, examples, side_by_side, widest
from support import assert_same

import trt_ep
from trt_ep.emulator import Emulator

SIZES = {"a": 2, "A": 3, "b": 4, "Z": 2}


@st.composite
def equations(draw):
    ellipsis = draw(st.sampled_from(["", "..."]))
    terms = draw(st.lists(st.text(list(SIZES), min_size=1, max_size=3), min_size=1, max_size=3))
    result = draw(st.lists(st.sampled_from(sorted(set("".join(terms)))), unique=True))
    shapes = [[3] * bool(ellipsis) + [SIZES[letter] for letter in term] for term in terms]
    equation = ", ".join(ellipsis + term for term in terms)
    is_implicit = equation.islower() and draw(st.booleans())  # ONNX Runtime fails on an implicit result with capitals.
    return equation if is_implicit else f"{equation}->{ellipsis}{''.join(result)}", shapes


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int32", np.int32), ("int64", np.int64)])
@examples(2)
@given(st.lists(equations(), min_size=4, max_size=4))
def test_equations(name, dtype, drawn):
    rng, feed, lines = np.random.default_rng(0), {}, []
    largest = {"float": 5, "int32": 200, "int64": 50_000}[name]  # Sums of integers pass what float32 holds exactly.
    for equation, shapes in drawn:
        operands = {
            f"x{len(feed) + at}": rng.integers(1, largest, shape).astype(dtype) for at, shape in enumerate(shapes)
        }
        lines.append(f'y@ = Einsum<equation="{equation}">({", ".join(operands)})')
        feed |= operands
    inputs = ", ".join(f"{name}{list(value.shape)} {key}" for key, value in feed.items())
    assert_one_engine(side_by_side(inputs, lines), feed)


@pytest.mark.parametrize("name", ["int32", "int64"])
def test_products_of_integers_wrap_around(name):
    limits = np.iinfo(name)
    x, w = np.random.default_rng(0).integers(limits.min, limits.max, (2, 5, 5), name, endpoint=True)
    x[0] = limits.max
    x[1] = limits.min
    w[:, 0] = 1
    lines = ["y@ = MatMul(x, w)", 'y@ = Einsum<equation="ij,kj->ik">(x, w)']
    with trt_ep.InferenceSession(side_by_side(f"{name}[5,5] x", lines, w=w), device=Emulator(), strict=True) as session:
        assert_same(session.run(None, {"x": x}), [x @ w, x @ w.T])


def test_integers_with_free_axes():
    lines = ['y@ = Einsum<equation="...i,...ij->...j">(x, w)', 'y@ = Einsum<equation="bti,bti->b">(x, x)']
    lines += ["y@ = MatMul(x, w)", "y@ = MatMul(x, v)"]
    model = side_by_side("int64[B,T,3] x", lines, v=[1, 5, 9], w=np.arange(6).reshape(1, 1, 3, 2))
    assert_one_engine(model, {"x": np.arange(30).reshape(2, 5, 3)}, profiles=widest(x=(None, None, 3)))

"""TensorRT's Einsum takes only small letters, and its products only floats. Integers are multiplied and summed.

So are the small products that turn positions into angles, since a GPU rounds a float32 product's operands to TF32.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.nodes import attribute
from trt_ep.graph.passes.positions import is_narrow
from trt_ep.graph.rewrite import OPSET, Results, Rules, Unsupported, Writer

_HIGH_WORD = 1 << 32

rules = Rules()


@rules.on("Einsum")
def _einsum(op: Writer, node: ir.Node) -> Results:
    equation = "".join(attribute(node, "equation").split())
    terms, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." * ("..." in terms) + "".join(once)
    if _must_be_exact(node):
        return _multiply_and_sum(op, [value for value in node.inputs if value], terms.split(","), result)
    if not (capitals := sorted(set(equation) & set(string.ascii_uppercase))):
        return None
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    if len(free) < len(capitals):
        raise Unsupported("TensorRT's Einsum has only 26 letters")
    renamed = f"{terms}->{result}".translate(str.maketrans(dict(zip(capitals, free, strict=False))))
    return op.node("Einsum", node.inputs, {"equation": renamed}, version=node.version or OPSET).outputs


@rules.on("MatMul")
def _exact_matmul(op: Writer, node: ir.Node) -> Results:
    a, b = node.inputs
    if not (a and b and a.shape and b.shape and _must_be_exact(node)):
        return None
    rows = "i" * (len(a.shape) > 1)
    columns = "k" * (len(b.shape) > 1)
    return _multiply_and_sum(op, [a, b], [f"...{rows}j", f"...j{columns}"], f"...{rows}{columns}")


def _must_be_exact(product: ir.Node) -> bool:
    dtype = product.inputs[0].dtype if product.inputs[0] else None
    if dtype == ir.DataType.FLOAT:
        return NodeContext(product).computes_positions and is_narrow(product)
    if product.op_type == "MatMul":
        return dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return dtype is not None and dtype.is_integer()


def _multiply_and_sum(op: Writer, values: Sequence[ir.Value], terms: Sequence[str], result: str) -> ir.Value | None:
    if any(value.shape is None for value in values):
        return None
    # The axes under an ellipsis get digits for letters, counted from the right as broadcasting does.
    spans = [len(value.shape or ()) - len(term.replace("...", "")) for value, term in zip(values, terms, strict=True)]
    terms = [term.replace("...", string.digits[:span][::-1]) for term, span in zip(terms, spans, strict=True)]
    result = result.replace("...", string.digits[: max(spans)][::-1])
    product = values[0]
    held = ""
    for at, (value, term) in enumerate(zip(values, terms, strict=True)):
        value, term = _diagonal(op, value, term)
        joint = "".join(dict.fromkeys(held + term))
        product = op.Mul(_aligned(op, product, held, joint), _aligned(op, value, term, joint)) if at else value
        held = "".join(letter for letter in joint if letter in result + "".join(terms[at + 1 :]))
        if summed := [axis for axis, letter in enumerate(joint) if letter not in held]:
            wraps = at > 0 and product.dtype != ir.DataType.FLOAT
            product = _wrapping_sum(op, product, summed) if wraps else op.ReduceSum(product, summed, keepdims=0)
    return _aligned(op, product, held, result)


def _wrapping_sum(op: Writer, terms: ir.Value, axes: list[int]) -> ir.Value:
    """Sums in parts that stay within int64, since a product's sums wrap around and ReduceSum's may not."""
    if terms.dtype != ir.DataType.INT64:
        return op.Cast(op.ReduceSum(op.Cast(terms, to=ir.DataType.INT64), axes, keepdims=0), to=terms.dtype)
    high = op.Div(terms, _HIGH_WORD)
    low = op.Sub(terms, op.Mul(high, _HIGH_WORD))
    high_sum = op.ReduceSum(high, axes, keepdims=0)
    return op.Add(op.Mul(high_sum, _HIGH_WORD), op.ReduceSum(low, axes, keepdims=0))


def _diagonal(op: Writer, value: ir.Value, term: str) -> tuple[ir.Value, str]:
    """Returns the operand with one axis for each of its letters."""
    while repeated := next((letter for letter in term if term.count(letter) > 1), None):
        first = term.index(repeated)
        last = term.rindex(repeated)
        steps = op.Range(np.int64(0), op.Gather(op.Shape(value), first), 1)
        same = op.cast(op.Equal(op.Unsqueeze(steps, [1]), steps), value.dtype)
        mask = op.Unsqueeze(same, others) if (others := sorted({*range(len(term))} - {first, last})) else same
        value = op.ReduceSum(op.Mul(value, mask), [last], keepdims=0)
        term = term[:last] + term[last + 1 :]
    return value, term


def _aligned(op: Writer, value: ir.Value, term: str, wanted: str) -> ir.Value:
    """Returns the operand with its axes in the order of `wanted`, and of length 1 where it lacks a letter."""
    order = [term.index(letter) for letter in wanted if letter in term]
    value = value if order == sorted(order) else op.Transpose(value, perm=order)
    missing = [axis for axis, letter in enumerate(wanted) if letter not in term]
    return op.Unsqueeze(value, missing) if missing else value

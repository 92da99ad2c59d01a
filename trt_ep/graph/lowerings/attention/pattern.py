"""Finds attention that an exporter has written out as two products with a Softmax between them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, made_by, op_of, scalar

PASSING = ("Cast", "Identity", "Reshape")
"""The operators that pass scores or weights on without arithmetic."""

# ONNX Runtime's optimizer writes this. The rules see it lowered, but `lacks_shapes` looks at the model's own nodes.
_FUSED_PRODUCT = "com.microsoft.FusedMatMul"
_LONGEST_PATH = 12
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Max", *PASSING)
_ON_WEIGHTS = ("Mul", "Where", "Dropout", *PASSING)
_DATA_POSITIONS = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}  # Other operators have their data first.
_SCORES_EQUATION = re.compile(r"(.*)(.)(.),\1(.)\3->\1\2\4")
_RESULT_EQUATION = re.compile(r"(.*)(.)(.),\1\3(.)->\1\2\4")


@dataclass
class Pattern:
    """The nodes of one attention, in the order in which they run."""

    first_product: ir.Node
    steps: list[tuple[ir.Node, int]]
    """The nodes before the Softmax, each with the position of the scores among its inputs."""
    softmax: ir.Node
    after_softmax: list[ir.Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[ir.Node]:
        """All nodes but the second product."""
        return [self.first_product, *(node for node, _ in self.steps), self.softmax, *self.after_softmax]

    @property
    def zeroes_nan(self) -> bool:
        """Whether a query that sees no key gets zeros, as in PyTorch's scaled_dot_product_attention."""
        return bool(self.nan_guard)

    @property
    def nan_guard(self) -> list[ir.Node]:
        """The IsNaN and the Where that give such a query its zeros."""
        return [node for node in self.after_softmax if node.op_type == "IsNaN" or _nan_test(node)]

    def obstacle(self, second_product: ir.Node) -> str | None:
        """Returns why these nodes cannot become one kernel, or None if they can."""
        if op_of(self.first_product) == _FUSED_PRODUCT:
            return "its FusedMatMul has not been lowered"
        for node, position in self.steps:
            if op_of(node) not in _ON_SCORES:
                return f"it has a {node.op_type} between its products"
            if node.op_type == "Where" and not _is_one_number(node.inputs[3 - position]):
                return "it replaces some scores with those of another tensor"
        for node in self.after_softmax:
            if node.op_type not in (*PASSING, "IsNaN") and _nan_test(node) is None:
                return f"it has a {node.op_type} after its Softmax"
        inside = {*self.nodes, second_product}
        for node in self.nodes:
            readers = (reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape")
            if node.outputs[0].is_graph_output() or not inside.issuperset(readers):
                return "its scores or weights are used elsewhere too"
        return None


def find(second_product: ir.Node) -> Pattern | None:
    """Returns the attention that ends in this MatMul or Einsum, or None if there is none."""
    if not _is_product(second_product, _RESULT_EQUATION):
        return None
    return _from_weights(second_product.inputs[0], _LONGEST_PATH)


def _from_weights(weights: ir.Value | None, steps_left: int) -> Pattern | None:
    """Searches back from the weights to a Softmax, and returns the attention up to the weights."""
    node = made_by(weights, "Softmax", *_ON_WEIGHTS)
    if node is None or not steps_left:
        return None
    if node.op_type == "Softmax":
        return _from_scores(node.inputs[0], node, _LONGEST_PATH)
    for position in _DATA_POSITIONS.get(node.op_type, (0,)):
        pattern = _from_weights(node.inputs[position], steps_left - 1)
        if pattern is not None:
            test = _nan_test(node)
            if test is not None:
                pattern.after_softmax.append(test)
            pattern.after_softmax.append(node)
            return pattern
    return None


def _from_scores(scores: ir.Value | None, softmax: ir.Node, steps_left: int) -> Pattern | None:
    """Searches back from the scores to a product of two activations, and returns the attention up to the scores."""
    node = scores.producer() if scores is not None else None
    if node is None or not node.inputs or not steps_left:
        return None
    if _is_product(node, _SCORES_EQUATION):
        keys = node.inputs[1]
        if keys is None or keys.const_value is not None:
            return None
        return Pattern(node, [], softmax)
    for position in _DATA_POSITIONS.get(op_of(node), (0,)):
        pattern = _from_scores(node.inputs[position], softmax, steps_left - 1)
        if pattern is not None:
            pattern.steps.append((node, position))
            return pattern
    return None


def _nan_test(node: ir.Node) -> ir.Node | None:
    """Returns the IsNaN if the node is `Where(IsNaN(x), 0, x)`, or else None."""
    if node.op_type != "Where" or scalar(node.inputs[1]) != 0:
        return None
    test = made_by(node.inputs[0], "IsNaN")
    if test is None or test.inputs[0] is not node.inputs[2]:
        return None
    return test


def _is_one_number(value: ir.Value | None) -> bool:
    """Returns whether the value is a constant of one element, perhaps expanded or cast."""
    while node := made_by(value, "Expand", "Cast", "Identity"):
        value = node.inputs[0]
    return scalar(value) is not None


def _is_product(node: ir.Node, equation: re.Pattern[str]) -> bool:
    """Returns whether the node is a matrix product, or an Einsum whose equation has this form."""
    if op_of(node) != "Einsum":
        return op_of(node) in ("MatMul", _FUSED_PRODUCT)
    match = equation.fullmatch("".join(attribute(node, "equation").split()))
    if match is None:
        return False
    letters = "".join(match.groups())
    return letters.isalpha() and len(set(letters)) == len(letters)

"""Finds attention that an exporter has written out as two products with a Softmax between them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, made_by, op_of, scalar

_LONGEST_PATH = 12
_PASSING = ("Cast", "Identity", "Reshape")
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Max", *_PASSING)
_SCORES_EQUATION = re.compile(r"(.*)(.)(.),\1(.)\3->\1\2\4")
_RESULT_EQUATION = re.compile(r"(.*)(.)(.),\1\3(.)->\1\2\4")


@dataclass
class Pattern:
    """The nodes of one attention, in the order in which they run."""

    first_product: ir.Node
    steps: list[tuple[ir.Node, int]]  # The nodes before the Softmax, each with the position of the scores' operand.
    softmax: ir.Node
    after_softmax: list[ir.Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[ir.Node]:
        """All but the second product."""
        return [self.first_product, *(node for node, _ in self.steps), self.softmax, *self.after_softmax]

    @property
    def zeroes_nan(self) -> bool:
        """Whether a query that sees no key gets zeros, as in PyTorch's scaled_dot_product_attention."""
        return any(node.op_type == "IsNaN" for node in self.after_softmax)

    def obstacle(self, second_product: ir.Node) -> str | None:
        """Returns why these nodes cannot become one, or None if they can."""
        for node, _ in self.steps:
            if op_of(node) not in _ON_SCORES:
                return f"it has a {node.op_type} between its products"
        inside = {*self.nodes, second_product}
        for node in self.nodes:
            readers = (reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape")
            if node.outputs[0].is_graph_output() or not inside.issuperset(readers):
                return "its scores or weights are used elsewhere too"
        return None


def find(second_product: ir.Node) -> Pattern | None:
    """Returns the attention that ends in this MatMul or Einsum, if there is one."""
    if not _is_product(second_product, _RESULT_EQUATION):
        return None
    weights = second_product.inputs[0]
    after_softmax: list[ir.Node] = []
    while node := made_by(weights, "Where", *_PASSING):
        after_softmax.insert(0, node)
        weights = node.inputs[0]
        if node.op_type == "Where":
            test = made_by(node.inputs[0], "IsNaN")
            weights = node.inputs[2]
            if test is None or test.inputs[0] is not weights or scalar(node.inputs[1]) != 0:
                return None
            after_softmax.insert(0, test)

    softmax = made_by(weights, "Softmax")
    pattern = _from_scores(softmax.inputs[0], softmax, _LONGEST_PATH) if softmax else None
    if pattern:
        pattern.after_softmax = after_softmax
    return pattern


def _from_scores(scores: ir.Value | None, softmax: ir.Node, steps_left: int) -> Pattern | None:
    node = scores.producer() if scores is not None else None
    if node is None or not steps_left:
        return None
    if _is_product(node, _SCORES_EQUATION):
        is_with_weights = node.inputs[1] is None or node.inputs[1].const_value is not None
        return None if is_with_weights else Pattern(node, [], softmax)
    for position in {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}.get(op_of(node), (0,)):
        pattern = _from_scores(node.inputs[position], softmax, steps_left - 1) if node.inputs else None
        if pattern:
            pattern.steps.append((node, position))
            return pattern
    return None


def _is_product(node: ir.Node, equation: re.Pattern[str]) -> bool:
    if op_of(node) != "Einsum":
        return op_of(node) == "MatMul"
    text = "".join(attribute(node, "equation").split())
    match = equation.fullmatch(text)
    letters = "".join(match.groups()) if match else ""
    return letters.isalpha() and len(set(letters)) == len(letters)

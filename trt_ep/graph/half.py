"""Converts a partition to float16. Its inputs, its outputs and sensitive operators stay float32.

ONNX Runtime's converter casts down and up again between two float32 nodes, which loses the range
that they were kept for, and it needs all weights inside the protobuf message.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx

from trt_ep.graph.extract import Piece
from trt_ep.graph.model import Constant, Node

# Worth a cast to reach.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
# Safe in float16, and done so when an operand already is. Everything else sums, squares or exponentiates,
# or may hold coordinates, and stays float32.
_FOLLOWING = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Where", "Clip", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "DepthToSpace", "SpaceToDepth"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Identity", "Shape"),
}
_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)


def to_half(piece: Piece, floats: Collection[str]) -> Piece | str:
    """`floats` names the float32 tensors. Returns the reason instead, if nothing can be converted."""
    if any(node.op_type.endswith("uantizeLinear") for node in piece.model.graph.node):
        return "its quantization nodes set its precision"
    converter = _Converter(piece, floats)
    for node in piece.model.graph.node:
        converter.add(node)
    return converter.finish() if converter.converted else "none of its float32 operators is safe and faster in fp16"


class _Converter:
    def __init__(self, piece: Piece, floats: Collection[str]) -> None:
        self._piece = piece
        self._floats = floats
        self._constants = dict(piece.constants)
        self._nodes: list[onnx.NodeProto] = []
        self._born_half: set[str] = set()
        self._has_half: set[str] = set()
        self._restored: set[str] = set()
        # Attention masks and the like, and what is computed from them until a sensitive operator tames it.
        self._extreme = {name for name, c in piece.constants.items() if name in floats and _out_of_range(c)}
        self.converted = False

    def add(self, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        operands = [name for name in node.input if name in self._floats]
        filled = [Constant.of(a.t) for a in node.attribute if a.t.data_type == onnx.TensorProto.FLOAT]
        if not self._extreme.isdisjoint(operands) or any(map(_out_of_range, filled)):
            if node.op_type in _FOLLOWING or filled:
                self._extreme.update(node.output)
        elif operands and self._wants_half(node, operands):
            self.converted = True
            node.input[:] = [self._half(name) if name in self._floats else name for name in original.input]
            results = [name for name in node.output if name in self._floats]
            self._born_half.update(results)
            self._has_half.update(results)
            node.output[:] = [f"{name}_half" if name in results else name for name in original.output]
            self._nodes.append(node)
            return
        for name in Node(node).inputs:
            self._restore(name)
        self._nodes.append(node)

    def finish(self) -> Piece:
        for value in self._piece.model.graph.output:
            self._restore(value.name)
        model = onnx.ModelProto()
        model.CopyFrom(self._piece.model)
        del model.graph.node[:]
        model.graph.node.extend(self._nodes)
        read = {name for node in self._nodes for name in Node(node).inputs}
        return Piece(model, {name: constant for name, constant in self._constants.items() if name in read})

    def _wants_half(self, node: onnx.NodeProto, operands: list[str]) -> bool:
        if not all(name in self._floats for name in node.output[:1] if name) and node.op_type != "Shape":
            return False
        table = self._constants.get(operands[0]) if node.op_type == "Gather" else None
        if node.op_type in _HEAVY or (table and table.data is not None):
            return True
        return node.op_type in _FOLLOWING and not self._born_half.isdisjoint(operands)

    def _half(self, name: str) -> str:
        if name not in self._has_half:
            self._has_half.add(name)
            if name in self._constants:
                self._constants[f"{name}_half"] = Constant.from_array(self._constants[name].array().astype(np.float16))
            else:
                self._cast(name, f"{name}_half", onnx.TensorProto.FLOAT16)
        return f"{name}_half"

    def _restore(self, name: str) -> None:
        if name in self._born_half and name not in self._restored:
            self._restored.add(name)
            self._cast(f"{name}_half", name, onnx.TensorProto.FLOAT)

    def _cast(self, source: str, result: str, to: int) -> None:
        self._nodes.append(onnx.helper.make_node("Cast", [source], [result], f"cast_{result}", to=to))


def _out_of_range(constant: Constant) -> bool:
    values = constant.array()
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return largest > _LARGEST or 0 < largest < _SMALLEST

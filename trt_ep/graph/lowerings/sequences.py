"""TensorRT has no sequences, so whatever reads one reads the tensors that it was made from.

The nodes that make a sequence only note its parts, in a `_SequenceContext`, and are dropped once nothing reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.context import Fact, MetaView
from trt_ep.graph.nodes import attribute, constant, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.graph.types import static_sizes

_MAX_LISTED = 4096

rules = Rules()


class _Split(NamedTuple):
    """The elements that SplitToSequence makes, however many they are."""

    whole: ir.Value
    rank: int
    axis: int
    step: int | ir.Value | None  # The length of every element but the last, unless `lengths` has each one's.
    lengths: ir.Value | None
    squeezed: bool

    @property
    def known_count(self) -> int | None:
        if self.lengths is not None:
            return (static_sizes(self.lengths) or [None])[0]
        size = (static_sizes(self.whole) or [])[self.axis]
        return -(-size // self.step) if size is not None and isinstance(self.step, int) else None

    def length(self, op: Writer) -> ir.Value:
        if self.known_count is not None:
            return op.constant(self.known_count, ir.DataType.INT64)
        size = op.Gather(op.Shape(self.whole), self.axis)
        step = self._step(op)
        return op.Div(op.Add(size, op.Sub(step, 1)), step)

    def element(self, op: Writer, position: ir.Value) -> ir.Value | None:
        if self.lengths is not None:
            if (at := constant(position)) is None or not self.known_count:
                return None
            lengths = op.cast(self.lengths, ir.DataType.INT64)
            pieces = op.node("Split", [self.whole, lengths], {"axis": self.axis}, self.known_count).outputs
            return pieces[int(at.item())]
        position = op.cast(op.Squeeze(position) if position.shape else position, ir.DataType.INT64)
        if self.step == 1:
            return op.Gather(self.whole, position if self.squeezed else op.Unsqueeze(position, [0]), axis=self.axis)
        if (at := constant(position)) is None or at < 0:
            position = op.Mod(position, op.Max(self.length(op), 1))
        start = op.Unsqueeze(op.Mul(position, self._step(op)), [0])
        return op.Slice(self.whole, start, op.Add(start, self._step(op)), [self.axis])

    def joined(self, op: Writer, axis: int, new_axis: bool) -> ir.Value | None:
        """Returns all its elements, concatenated or stacked, or None if that would need a list of them."""
        axis %= self.rank - self.squeezed + new_axis
        if not self.squeezed:
            return self.whole if axis == self.axis and not new_axis else None
        order = [each for each in range(self.rank) if each != self.axis]
        order.insert(axis, self.axis)
        stacked = self.whole if axis == self.axis else op.Transpose(self.whole, perm=order)
        if new_axis:
            return stacked
        sizes = [op.Shape(stacked, start=at, end=at + 1) for at in range(self.rank)]
        sizes[axis : axis + 2] = [op.Mul(*sizes[axis : axis + 2])]
        return op.Reshape(stacked, op.Concat(*sizes, axis=0), allowzero=1)

    def _step(self, op: Writer) -> ir.Value:
        if isinstance(self.step, ir.Value):
            return op.cast(self.step, ir.DataType.INT64)
        return op.constant(self.step, ir.DataType.INT64)


class _Piece(NamedTuple):
    split: _Split
    position: int


_Part = ir.Value | _Piece | _Split


class _SequenceContext(MetaView):
    parts = Fact[list[_Part] | None](None)
    """What the sequence was made from, or None if that is unknown."""


@rules.on("SequenceEmpty", "SequenceConstruct")
def _construct(op: Writer, node: ir.Node) -> None:
    _set_parts(node, required(node, len(node.inputs)))


@rules.on("SplitToSequence")
def _split(op: Writer, node: ir.Node) -> None:
    whole, split = operands(node, 2)
    if whole is None or whole.shape is None or (split is not None and split.shape is None):
        return
    rank = len(whole.shape)
    squeezed = not attribute(node, "keepdims", 1)
    axis = range(rank)[attribute(node, "axis", 0)]
    if split is None:
        _set_parts(node, [_Split(whole, rank, axis, 1, None, squeezed)])
    elif split.shape:
        if split.shape.is_static():
            _set_parts(node, [_Split(whole, rank, axis, None, split, False)])
    elif not squeezed:  # ONNX ignores keepdims beside a given length, and ONNX Runtime does not.
        known = constant(split)
        step = split if known is None else int(known)
        _set_parts(node, [_Split(whole, rank, axis, step, None, False)])


@rules.on("Identity")
def _copy(op: Writer, node: ir.Node) -> None:
    parts = _parts(node)
    if parts is not None:
        _set_parts(node, parts)


@rules.on("SequenceInsert")
def _insert(op: Writer, node: ir.Node) -> None:
    _, tensor, position = operands(node, 3)
    parts = _parts(node)
    if parts is None or tensor is None:
        return
    at = constant(position)
    if position is None:
        _set_parts(node, [*parts, tensor])
    elif at == 0:
        _set_parts(node, [tensor, *parts])
    elif at is not None and (listed := _listed(parts)) is not None and abs(at.item()) <= len(listed):
        listed.insert(at.item(), tensor)
        _set_parts(node, listed)


@rules.on("SequenceErase")
def _erase(op: Writer, node: ir.Node) -> None:
    _, position = operands(node, 2)
    listed = _listed(_parts(node))
    at = constant(position)
    if listed and (position is None or at is not None):
        del listed[-1 if at is None else at.item()]
        _set_parts(node, listed)


@rules.on("SequenceAt")
def _at(op: Writer, node: ir.Node) -> Results:
    position = node.inputs[1]
    parts = _parts(node)
    listed = _listed(parts)
    at = constant(position)
    if listed is not None and at is not None:
        return _tensor(op, listed[at.item()])
    if position is not None and parts and len(parts) == 1 and isinstance(parts[0], _Split):
        return parts[0].element(op, position)
    return None


@rules.on("SequenceLength")
def _length(op: Writer, node: ir.Node) -> Results:
    if (parts := _parts(node)) is None:
        return None
    length = op.constant(sum(not isinstance(part, _Split) for part in parts), ir.DataType.INT64)
    for split in (part for part in parts if isinstance(part, _Split)):
        length = op.Add(length, split.length(op))
    return length


@rules.on("ConcatFromSequence")
def _concatenate(op: Writer, node: ir.Node) -> Results:
    axis = attribute(node, "axis")
    new_axis = bool(attribute(node, "new_axis"))
    tensors = []
    for part in _parts(node) or ():
        if isinstance(part, _Split) and (joined := part.joined(op, axis, new_axis)):
            tensors.append(joined)
        elif (listed := _listed([part])) is not None:
            tensors += [op.Unsqueeze(_tensor(op, each), [axis]) if new_axis else _tensor(op, each) for each in listed]
        else:
            return None
    return op.Concat(*tensors, axis=axis) if tensors else None


def _parts(node: ir.Node) -> list[_Part] | None:
    """Returns the parts of the sequence that the node reads, or None if they are unknown."""
    return _SequenceContext(node.inputs[0]).parts if node.inputs[0] else None


def _set_parts(node: ir.Node, parts: Sequence[_Part]) -> None:
    """Records the parts of the sequence that the node makes."""
    _SequenceContext(node.outputs[0]).parts = list(parts)


def _listed(parts: Sequence[_Part] | None) -> list[ir.Value | _Piece] | None:
    """Returns one entry for each element, or None if their number is unknown."""
    listed: list[ir.Value | _Piece] = []
    for part in parts or ():
        if not isinstance(part, _Split):
            listed.append(part)
        elif part.known_count is None or part.known_count > _MAX_LISTED:
            return None
        else:
            listed += [_Piece(part, position) for position in range(part.known_count)]
    return None if parts is None else listed


def _tensor(op: Writer, entry: ir.Value | _Piece) -> ir.Value:
    tensor = entry.split.element(op, op.constant(entry.position)) if isinstance(entry, _Piece) else entry
    assert tensor is not None
    return tensor

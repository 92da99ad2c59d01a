"""What the passes know of a model, a node or a value, beyond what ONNX can express.

Each context is a typed view of one object's `meta`, which onnx_ir carries along when it copies a graph:

    if NodeContext(node).wants_fp16:
        NodeContext(node).is_converted = True
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import onnx
import onnx_ir as ir

from trt_ep.spec.partitioning import Dim, Target

_Contents = TypeVar("_Contents")


class MetaView:
    """The base of the typed views. A lowering may derive a private one, for facts that only it reads."""

    def __init__(self, owner: ir.Model | ir.Node | ir.Value) -> None:
        self.meta = owner.meta.data  # The plain dict is several times as fast as onnx_ir's wrapper.


class Fact(Generic[_Contents]):
    """One attribute of a context. It has the default until it is set, and is stored under its own name."""

    def __init__(self, default: _Contents) -> None:
        self._default = default

    def __set_name__(self, owner: type[MetaView], name: str) -> None:
        self._key = name

    def __get__(self, context: MetaView, owner: type[MetaView]) -> _Contents:
        contents: _Contents = context.meta.get(self._key, self._default)
        return contents

    def __set__(self, context: MetaView, contents: _Contents) -> None:
        context.meta[self._key] = contents


class MutableFact(Fact[_Contents]):
    """An attribute that is changed in place, so each owner gets its own from `make` when it is first read."""

    def __init__(self, make: Callable[[], _Contents]) -> None:
        super().__init__(make())
        self._make = make

    def __get__(self, context: MetaView, owner: type[MetaView]) -> _Contents:
        if self._key not in context.meta:
            self.__set__(context, self._make())
        return super().__get__(context, owner)


class ModelContext(MetaView):
    """What is known of a whole model."""

    target = Fact(Target())
    """What the engine is built for."""
    asks_for_fp16 = Fact(False)
    """Whether the user has asked for precision="fp16"."""
    broadcasts = Fact[tuple[tuple[str, str], ...]](())
    """Pairs of a formula that symbolic inference kept, and one that it was broadcast with."""
    notes = MutableFact[dict[str, set[int]]](dict)
    """What `explain()` should say, each with the origins of the nodes that it concerns."""
    operators = Fact[frozenset[str] | None](None)
    """The operators in the graph, or None if a pass has run since they were collected."""
    has_quantizers = Fact[bool | None](None)
    """Whether the graph quantizes or dequantizes anything, or None until a rule has asked."""
    has_overflow_flag = Fact(False)
    """Whether the graph's last output is the flag of `passes/overflow_flag.py`."""
    constant_count = Fact(0)
    """How many constants have been added. It makes their names unique."""
    value_count = Fact(0)
    """How many values rules have named. It makes their names unique."""
    shared_values = MutableFact[dict[Hashable, Sequence[ir.Value | None]]](dict)
    """Values that one layer's lowering wrote, and that later layers may reuse."""
    attention_keys = MutableFact[Counter[Hashable]](Counter)
    """How many fused attentions have read each set of keys."""

    def add_note(self, note: str, node: ir.Node) -> None:
        """Has `explain()` say this of the user's node that `node` stands for."""
        self.notes.setdefault(note, set()).add(NodeContext(node).origin)


class NodeContext(MetaView):
    """What is known of a node. The nodes that a rule writes inherit all this from the node that they replace."""

    origin = Fact(0)
    """The position, in its partition, of the user's node that this one stands for."""
    unsupported_reason = Fact[str | None](None)
    """Why a pass has decided that TensorRT must not get the node."""
    wants_fp16 = Fact(False)
    """Whether the fp16 pass may convert the node."""
    wants_fp32 = Fact(False)
    """Whether the node must compute in fp32 even if the model has it in fp16."""
    is_converted = Fact(False)
    """Whether the node computes in fp16 here, and in fp32 in the user's model."""
    computes_positions = Fact(False)
    """Whether the node computes angles, positions, indices or sizes, which must not be rounded."""
    is_fused = Fact(False)
    """Whether the node is part of an attention that TensorRT should fuse, and so must be in 16 bits."""
    has_lengths = Fact(False)
    """Whether the builder passes this Attention's key lengths to TensorRT, whose parser would ignore them."""
    sums_for_flag = Fact(False)
    """Whether the node was added to compute the overflow flag."""
    levels_to_expand = Fact(0)
    """How many levels of ONNX's function bodies are to be written out in place of the node."""
    expansion_level = Fact(0)
    """How many levels of function bodies were written out to make the node."""

    def inherit(self, source: ir.Node) -> None:
        """Takes from another node each fact that has not been set for this one."""
        for key, contents in source.meta.items():
            self.meta.setdefault(key, contents)


class ValueContext(MetaView):
    """What is known of a value."""

    is_updated_in_place = Fact(False)
    """Whether the value is a KV cache that the caller binds as both an input and an output."""
    declared_type = Fact[onnx.TypeProto | None](None)
    """The type and shape that the file gives a computed value, which may be wrong."""
    name_for_operator = Fact[str | None](None)
    """The file's name for an input or output of a body, by which an operator such as BeamSearch looks for it."""
    protobuf_type = Fact[onnx.TypeProto | None](None)
    """The type of a map or a sparse tensor, which onnx_ir cannot hold."""
    declared_axis_names = Fact[Mapping[int, str]]({})
    """The file's own names for an input's free axes."""
    element_formulas = Fact[tuple[Dim, ...] | None](None)
    """The elements of a shape tensor, as formulas over the model's input dimensions."""

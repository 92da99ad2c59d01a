"""A partitioned model as plain data: what the layers hand to each other, and what the cache keeps."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from trt_ep.spec.conditions import Condition
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.findings import Cause, Module, Term
from trt_ep.spec.profiles import LARGEST_SIZE, Profile, Shape, Shapes, Ties
from trt_ep.spec.wording import counted

if TYPE_CHECKING:
    from trt_ep.spec.dtypes import Array

RULES = 3
"""The version of trt_ep's own rules: all that decides where a node runs and what TensorRT gets for it."""

Dim = int | str | None
"""A size, a formula over the model's input dimensions, or None where only a run can tell."""
Guard = tuple[tuple[str, bool], ...]
"""The conditions of the Ifs whose branches hold a partition, outermost first, with the value that each must have."""


@dataclass(frozen=True)
class TensorSpec:
    """What is known of a tensor before a run."""

    name: str
    type: str  # As ONNX Runtime writes it: "tensor(float)", "seq(tensor(int64))". Empty if unknown.
    shape: tuple[Dim, ...] | None = None
    values: tuple[Dim, ...] | None = None  # A small integer tensor that is computed from shapes has known values.


OVERFLOW_FLAG = TensorSpec("trt_ep/overflow_flag", "tensor(float)", ())
"""The last output of an engine in fp16. It is finite unless the engine has overflowed."""


@dataclass(frozen=True)
class Port:
    """An input or output of a network, as TensorRT's parser made it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_shape_tensor: bool = False
    saturates: bool = False  # Whether its values are only the bounds of slices, so that huge ones can be clamped.

    def values_in(self, array: Array) -> Shape:
        """Returns a shape tensor's values as TensorRT is given them. A profile holds only those of 32 bits."""
        values = array.ravel().tolist()
        if self.saturates:
            values = [max(min(value, LARGEST_SIZE), -LARGEST_SIZE) for value in values]
        return tuple(values)

    @property
    def sizes(self) -> tuple[int, ...]:
        """What a profile gives ranges for: the dimensions or, of a shape tensor, the elements. A free one is -1."""
        if not self.is_shape_tensor:
            return self.shape
        return (-1,) * math.prod(self.shape)


@dataclass(frozen=True)
class Network:
    """The boundary of a parsed partition, in the order of the partition's own inputs and outputs."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # Positions of an output, and of the input that TensorRT writes it over.
    is_quantized: bool = False
    has_overflow_flag: bool = False  # Whether it has one output more than its partition, which is OVERFLOW_FLAG.

    @property
    def is_dynamic(self) -> bool:
        """Whether its engine needs a profile."""
        return any(-1 in port.sizes for port in self.inputs)

    def sizes_of(self, arrays: Sequence[Any]) -> Shapes:
        """Returns what a profile must hold for these inputs: each one's shape or, for a shape tensor, its values."""
        pairs = zip(arrays, self.inputs, strict=True)
        return tuple(port.values_in(array) if port.is_shape_tensor else array.shape for array, port in pairs)


@dataclass(frozen=True)
class Subgraph:
    """A serialized ONNX model. Its external initializers are in `weights` by name; the k-th has location "k"."""

    model: bytes
    weights: Mapping[str, Bytes] = field(default_factory=dict)

    def digests(self) -> tuple[str, str]:
        """Returns the hashes of the graph and of the weights."""
        return digest(self.model), digest(*self.weights.values())


def lengths_name(attention: str) -> str:
    """Returns the name of an Attention node's `nonpad_kv_seqlen`. The parser ignores it, so the builder looks it up."""
    return f"lengths_of_{attention}"


@dataclass(frozen=True)
class ProfileMemory:
    """What the builder says of one profile's activations."""

    scratch_bytes: int  # It is what the profile's largest shapes need.
    allocates_at_run_time: bool  # Whether TensorRT allocates more, inside every enqueue.


@dataclass(frozen=True)
class BuildRecord:
    """What the builder process gave to TensorRT, and a digest of the plan that came back."""

    digests: tuple[str, str]
    profiles: tuple[Profile, ...]
    plan: str
    streamable_bytes: int = 0  # The bytes of weights that can be streamed, if the build allowed streaming.
    ties: Ties = ()
    memory: tuple[ProfileMemory, ...] = ()  # There is one for each profile, and none in an older plan's record.


@dataclass(frozen=True)
class Partition:
    """Nodes that run together. They are known by the names of the tensors on their boundary."""

    backend: Literal["tensorrt", "fallback"]
    nodes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    op_types: Mapping[str, int]
    flops: float
    reasons: Mapping[str, list[str]]  # Why nodes are on the fallback, or an engine starts here, with node names.
    digests: tuple[str, str] = ("", "")  # The hashes of the graph and the weights that TensorRT gets.
    network: Network = Network()
    notes: Mapping[str, list[str]] = field(default_factory=dict)  # What changed on the way to TensorRT.
    not_in_fp16: str | None = None  # Why nothing was converted to fp16, if fp16 was asked for.
    guard: Guard = ()
    conditions: tuple[Condition, ...] = ()
    flop_terms: tuple[Term, ...] = ()  # They give `flops` for other sizes of the free dimensions.
    modules: tuple[Module, ...] = ()  # Only an engine has these, and none in an older release's record.

    @property
    def extent(self) -> str:
        """Its size as a message gives it, such as "3 nodes"."""
        return counted(self.nodes, "node")

    @property
    def boundary(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the inputs, and of the outputs."""
        return tuple(spec.name for spec in self.inputs), tuple(spec.name for spec in self.outputs)

    @property
    def engine_outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs, and after them the overflow flag if the engine has one."""
        return (*self.outputs, OVERFLOW_FLAG) if self.network.has_overflow_flag else self.outputs

    @property
    def identity(self) -> object:
        """A value that is equal for the same partition in two partitionings of one model, and for no other."""
        return self.backend, self.boundary, self.guard, self.digests

    def is_reached(self, values: Mapping[str, Any]) -> bool:
        """Whether a run with these host tensors takes its branch."""
        return all(name in values and bool(values[name].all()) == wanted for name, wanted in self.guard)


@dataclass
class Constraints:
    """What TensorRT's failures and the model's runs have shown, by name. Each later partitioning starts from them."""

    rejected: dict[str, str] = field(default_factory=dict)  # Nodes that go to the fallback, with the reason.
    in_fp32: dict[str, str] = field(default_factory=dict)  # Nodes that are not converted to fp16, with the reason.
    expanded: dict[str, int] = field(default_factory=dict)  # Nodes replaced by ONNX's function body, with the depth.
    opened: dict[str, str] = field(default_factory=dict)  # Ifs whose branches are partitioned apart, with the reason.
    cuts: list[tuple[str, str, str]] = field(default_factory=list)  # Two nodes that cannot share an engine, and why.
    ranks: dict[str, int] = field(default_factory=dict)  # Tensors whose rank only a run has shown.
    free_axes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Axes to which inference gives a wrong size.

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


@dataclass(frozen=True)
class Signature:
    """The model as its caller sees it."""

    inputs: tuple[TensorSpec, ...]
    overridable: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    """What the rules must know of the TensorRT and the GPUs that engines are built for."""

    is_turing: bool = False  # Whether TensorRT-RTX builds for sm75, where it has no float32 matrix products.
    has_key_value_lengths: bool = False  # Whether attention can be told how much of a cache is filled.
    trusts_causal_flag: bool = False


@dataclass(frozen=True)
class Partitioning:
    """All of a model's partitions, in run order."""

    signature: Signature
    symbols: Mapping[str, tuple[str, int]]  # The input and axis that each name in a formula stands for.
    partitions: tuple[Partition, ...]
    constraints: Constraints = field(default_factory=Constraints)
    refined: bool = False  # Whether it was made from the graph with symbolic shapes.
    broadcasts: tuple[tuple[str, str], ...] = ()  # A formula that inference kept, and one that it was broadcast with.
    caches: Mapping[str, str] = field(default_factory=dict)  # Inputs that an output could update in place.
    target: Target = Target()
    rules: int = RULES
    awaits_ranks: bool = False  # Whether nodes are on the fallback for want of a rank that a run would show.
    is_as_written: bool = False  # Whether its one partition is the user's own file, which trt_ep cannot read.
    causes: tuple[Cause, ...] = ()  # An older release's record has none, whatever is on the fallback.
    fallbacks: dict[int, Subgraph] = field(default_factory=dict)  # The key is the partition's position.

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The model's inputs, with the sizes that its nodes fix though the file leaves them free."""
        found = {spec.name: spec.shape for each in self.partitions for spec in each.inputs}

        def merged(spec: TensorSpec) -> TensorSpec:
            pairs = zip(spec.shape or (), found.get(spec.name) or spec.shape or (), strict=True)
            return replace(spec, shape=tuple(known if isinstance(known, int) else size for size, known in pairs))

        return tuple(merged(spec) if spec.shape else spec for spec in self.signature.inputs)

    def as_declared(self, spec: TensorSpec) -> TensorSpec:
        """Returns the tensor with the model's own names for its dimensions.

        Formulas use a separate symbol for each input axis, because two axes with one name need not be equal.
        """
        if not spec.shape:
            return spec
        sizes: list[Dim] = []
        for size in spec.shape:
            if isinstance(size, str):
                size = re.sub(r"\w+", self._declared_name, size)
            sizes.append(None if size == "?" else size)
        return replace(spec, shape=tuple(sizes))

    def _declared_name(self, word: re.Match[str]) -> str:
        """Returns the model's name for a symbol, or "?" if it has none. Any other word of a formula stays as it is."""
        if word[0] not in self.symbols:
            return word[0]
        name, axis = self.symbols[word[0]]
        return str(self._declared_sizes.get((name, axis)) or "?")

    @cached_property
    def _declared_sizes(self) -> dict[tuple[str, int], Dim]:
        inputs = (*self.signature.inputs, *self.signature.overridable)
        return {(spec.name, axis): size for spec in inputs for axis, size in enumerate(spec.shape or ())}

"""Decides what runs where, by asking TensorRT."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trt_ep.compiler.bisection import Failure, least_failures, quote
from trt_ep.compiler.builder.messages import Outcome
from trt_ep.compiler.source import Source
from trt_ep.errors import BuildError
from trt_ep.graph.lowerings.attention.exported import lacks_shapes
from trt_ep.graph.nodes import label, op_of, walk
from trt_ep.graph.partition import cost
from trt_ep.graph.partition.branches import branches_need_other_shapes, is_decided_on_host
from trt_ep.graph.partition.grouping import Group, Reasons, bad_crossings, group_nodes, narrowest_cut
from trt_ep.graph.partition.kv_caches import caches_of_free_length
from trt_ep.graph.partition.lowered import Lowered, named_in
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Constraints, Network, Partition, Partitioning, Target

_DEEPEST_EXPANSION = 3

Query = Callable[[Lowered], Outcome]


class Parsed(NamedTuple):
    """Nodes that the parser took, and read as ONNX means them."""

    lowered: Lowered
    network: Network


Test = Callable[[Parsed], object]
"""Raises BuildError for nodes that parse, and yet are at fault."""


class Partitioner:
    """Turns TensorRT's failures into constraints on nodes, until every engine that is left parses."""

    def __init__(
        self, source: Source, options: Options, target: Target, query: Query, earlier: Constraints | None = None
    ) -> None:
        """With `earlier`, it goes on from the constraints of a partitioning that has failed."""
        self._source = source
        self._placement = options.placement
        self._half = bool(options.engine.precision)
        self._target = target
        self._query = query
        self._refined = earlier is not None
        self.constraints = copy.deepcopy(earlier) if earlier else Constraints()
        self.prepared = source.prepared(refined=self._refined).opening(self.constraints.opened)
        self._answers: dict[object, Parsed | Failure] = {}
        self._last_lowered: tuple[object, Lowered] | None = None
        self._asked_alone: set[object] = set()

    def partition(self) -> Partitioning:
        """Places every node. Most models stay whole, and are spared the slow symbolic inference that cuts need."""
        if (
            not self._refined
            and self.prepared.nodes
            and (self._ifs_to_open() or self._excluded() or self._lacks_shapes() or self._trial(self.prepared.nodes))
        ):
            self._refined, self.prepared = True, self._source.prepared(refined=True)
        prepared, kept_off = None, {}
        while True:
            self.constraints.opened |= self._ifs_to_open()
            if prepared is not (opened := self.prepared.opening(self.constraints.opened)):
                self.prepared = prepared = opened
                kept_off = self._screened()
                continue
            rejected = {node: why for node in prepared.nodes if (why := self.constraints.rejected.get(node.name or ""))}
            groups, reasons = group_nodes(prepared, rejected | kept_off, self.constraints.cuts)
            engines = [group.nodes for group in groups if group.on_tensorrt]
            if refusals := [failure for nodes in engines if (failure := self._trial(nodes))]:
                for failure in refusals:
                    self._blame_refusal(failure)
            elif dropped := {n: why for nodes in engines if (why := self._why_drop(nodes, reasons)) for n in nodes}:
                kept_off |= dropped
            else:
                break
        parsed = {nodes: answer for nodes in engines if isinstance(answer := self._parse(nodes, self._half), Parsed)}
        partitioning = describe(prepared, groups, reasons, parsed, self.constraints, self._half, self._refined)
        on_tensorrt = (each.digests for each in partitioning.partitions if each.backend == "tensorrt")
        self._source.lowered = dict(zip(on_tensorrt, (each.lowered for each in parsed.values()), strict=True))
        return dataclasses.replace(partitioning, target=self._target)

    def blame(self, failure: Failure, verb: str, test: Test | None = None, may_rewrite: bool = True) -> list[Failure]:
        """Finds the least parts of `failure` that fail too, passes a verdict on each, and returns them."""
        before, cuts = len(self.constraints), []
        found = list(least_failures(self.prepared, failure, lambda part: self._trial(part, test)))
        for least in found:
            nodes, why = least.nodes, quote(least.message)
            converted = self._lower(nodes, True).converted if self._half else ()
            if converted and not self._trial(nodes, test, half=False):
                self.constraints.in_fp32 |= {node.name or "": f"{verb} it in fp16: {why}" for node in converted}
            elif len(nodes) == 1:
                if may_rewrite and is_decided_on_host(nodes[0]):
                    self.constraints.opened[nodes[0].name or ""] = f"{verb} it whole: {why}"
                elif not (may_rewrite and self._expands(nodes, test)):
                    self.constraints.rejected[nodes[0].name or ""] = f"{verb} it: {why}"
            else:
                at = narrowest_cut(self.prepared, nodes)
                reason = f"{verb} it in one engine with what comes before: {why}"
                cuts.append((nodes[at - 1].name or "", nodes[at].name or "", reason))
        if len(self.constraints) == before:  # Otherwise the cuts may be needless, and the next attempt will tell.
            self.constraints.cuts += cuts
        return found

    def _expands(self, alone: Nodes, test: Test | None) -> bool:
        """Offers ONNX's function body in place of a refused node, and then the bodies of the nodes in that."""
        name, expanded = alone[0].name or "", self.constraints.expanded
        for depth in range(expanded.get(name, 0) + 1, _DEEPEST_EXPANSION + 1):
            expanded[name] = depth
            if self._lower(alone, False).expansion_depth < depth:
                break
            if not self._trial(alone, test):
                return True
        expanded.pop(name, None)
        return False

    def _blame_refusal(self, failure: Failure) -> None:
        if objections := self._lower(failure.nodes, self._half).objections if not failure.suspects else {}:
            self.constraints.rejected |= {node.name or "": why for node, why in objections.items()}
            return
        culprit = failure.suspects[0] if failure.suspects else None
        self.blame(Failure((culprit,), failure.message) if culprit else failure, "TensorRT refuses")
        # The parser stops at its first error. Asking now about nodes of the same kind, each alone,
        # keeps the number of rounds from growing with the model.
        for node in failure.nodes if culprit else ():
            if culprit and node is not culprit and op_of(node) == op_of(culprit) and node not in self._asked_alone:
                self._asked_alone.add(node)
                if (alone := self._trial((node,))) and _gist(alone.message) == _gist(failure.message):
                    self.blame(alone, "TensorRT refuses")

    def _trial(self, nodes: Nodes, test: Test | None = None, half: bool = True) -> Failure | None:
        answer = self._parse(nodes, half and self._half)
        if isinstance(answer, Failure):
            return answer
        try:
            if test:
                test(answer)
        except BuildError as error:
            return Failure(nodes, str(error), named_in(nodes, str(error)))
        return None

    def _parse(self, nodes: Nodes, half: bool) -> Parsed | Failure:
        key = self._key(nodes, half)
        if key not in self._answers:
            self._answers[key] = self._ask(self._lower(nodes, half))
        return self._answers[key]

    def _ask(self, lowered: Lowered) -> Parsed | Failure:
        if known := lowered.objections or bad_crossings(self.prepared, lowered.nodes):
            return Failure(lowered.nodes, next(iter(known.values())))
        try:
            outcome = self._query(lowered)
            message = lowered.disagreement(outcome.network, outcome.inner_shapes)
        except BuildError as error:
            message = str(error)
        return (
            Failure(lowered.nodes, message, named_in(lowered.nodes, message))
            if message
            else Parsed(lowered, lowered.with_saturation(outcome.network))
        )

    def _lower(self, nodes: Nodes, half: bool) -> Lowered:
        """The last result is kept, since screening and parsing often ask for the same nodes in turn."""
        key = self._key(nodes, half)
        if self._last_lowered is None or self._last_lowered[0] != key:
            self._last_lowered = key, Lowered(self.prepared, nodes, self.constraints, half, self._target)
        return self._last_lowered[1]

    def _key(self, nodes: Nodes, half: bool) -> object:
        """Returns all that decides what TensorRT gets for these nodes."""
        in_fp32, expanded = self.constraints.in_fp32, self.constraints.expanded
        return nodes, *((half and node.name not in in_fp32, expanded.get(node.name or "")) for node in nodes)

    def _lacks_shapes(self) -> bool:
        return any(lacks_shapes(node, self._half) for node in self.prepared.model.graph.all_nodes())

    def _ifs_to_open(self) -> dict[str, str]:
        ifs = (
            node for node in self.prepared.nodes if is_decided_on_host(node) and "If" not in self._placement.exclude_ops
        )
        return {
            node.name or "": "its branches read different tensors" for node in ifs if branches_need_other_shapes(node)
        }

    def _screened(self) -> Reasons:
        """What is known to be amiss without asking. A model that is not refined has already passed whole."""
        branches = (
            tuple(nodes) for _, nodes in itertools.groupby(self.prepared.nodes, self.prepared.guards.__getitem__)
        )
        objections = (self._lower(nodes, self._half).objections for nodes in branches if self._refined)
        return {node: why for each in objections for node, why in each.items()} | self._excluded()

    def _excluded(self) -> Reasons:
        listed = self._placement.exclude_ops
        inner = ((outer, node) for outer in (self.prepared.nodes if listed else ()) for node in walk(outer))
        return {
            outer: f"exclude_ops lists {n.op_type}" for outer, n in inner if n.op_type in listed or op_of(n) in listed
        }

    def _why_drop(self, nodes: Nodes, on_fallback: Reasons) -> str | None:
        least = self._placement.min_engine_nodes
        if least is not None:
            return f"its engine would have fewer nodes than min_engine_nodes={least}" if len(nodes) < least else None
        if on_fallback and not cost.pays(self.prepared, nodes, on_fallback):
            return "its engine would save less than its transfers cost; min_engine_nodes=1 keeps it"
        return None


def without_tensorrt(prepared: Prepared, reason: str) -> Partitioning:
    """The whole model as one partition on the fallback."""
    groups = [Group(False, prepared.nodes)] if prepared.nodes else []
    return describe(prepared, groups, dict.fromkeys(prepared.nodes, reason), {}, Constraints(), False, False)


def describe(
    prepared: Prepared,
    groups: Sequence[Group],
    reasons: Reasons,
    parsed: Mapping[Nodes, Parsed],
    constraints: Constraints,
    half: bool,
    refined: bool,
) -> Partitioning:
    """The groups as plain data. Outputs that are constants come from a first partition that has no nodes."""
    partitions: list[Partition] = []
    fallbacks = {}
    cut_reasons = {after: why for _, after, why in constraints.cuts}
    constants = [value for value in prepared.model.graph.outputs if value.is_initializer()]
    for _, nodes in [Group(False, ()), *groups] if constants else groups:
        inputs, outputs = (
            tuple(map(prepared.spec, side)) for side in (prepared.boundary(nodes) if nodes else ([], constants))
        )
        named: dict[str, list[str]] = {}
        for node in nodes:
            if why := reasons.get(node) or (node is nodes[0] and cut_reasons.get(node.name or "")):
                named.setdefault(why, []).append(label(node))
        op_types = dict(Counter(node.op_type for node in nodes).most_common())
        common = (len(nodes), inputs, outputs, op_types, cost.flops(nodes), named)
        guard = prepared.guards[nodes[0]] if nodes else ()
        if nodes in parsed:
            lowered, network = parsed[nodes]
            not_in_fp16 = lowered.why_not_in_fp16 if half else None
            digests = lowered.subgraph().digests()
            engine = (digests, network, lowered.notes, not_in_fp16, guard, lowered.conditions)
            partitions.append(Partition("tensorrt", *common, *engine))
        else:
            fallbacks[len(partitions)] = prepared.for_fallback(nodes, inputs, [spec.name for spec in outputs])
            partitions.append(Partition("fallback", *common, guard=guard))
    facts = prepared.model.meta.get("broadcasts", ()), caches_of_free_length(prepared.model) if parsed else {}
    return Partitioning(
        prepared.signature, prepared.symbols, tuple(partitions), constraints, refined, *facts, fallbacks=fallbacks
    )


def _gist(message: str) -> str:
    return re.sub(r"(input|output|tensor|node)_\d+|\d+", "", message)

"""Decides which nodes run on TensorRT and which on the fallback, by asking TensorRT's parser."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.compiler.bisection import Failure, least_failures
from trt_ep.compiler.builder.messages import Outcome
from trt_ep.compiler.refusals import why_refused
from trt_ep.compiler.source import Source
from trt_ep.errors import BuildError
from trt_ep.graph.conditions.operators import needs_symbolic_sizes
from trt_ep.graph.context import ModelContext
from trt_ep.graph.known_bugs import UNKNOWN_RANK, why_cannot_cross
from trt_ep.graph.lowerings.attention.exported import lacks_shapes
from trt_ep.graph.nodes import all_nodes, label, op_of, walk
from trt_ep.graph.partition import cost, kept_nodes
from trt_ep.graph.partition.branches import branches_need_other_shapes, is_decided_on_host
from trt_ep.graph.partition.causes import find_causes
from trt_ep.graph.partition.grouping import Group, Reasons, bad_crossings, group_nodes, narrowest_cut
from trt_ep.graph.partition.kv_caches import caches_of_free_length
from trt_ep.graph.partition.lowered import Lowered, named_in
from trt_ep.graph.partition.modules import modules_of
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.graph.partition.work import Work, terms_of, work_of
from trt_ep.host.collector import collector_paused
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Constraints, Network, Partition, Partitioning, Target

_MAX_EXPANSION_DEPTH = 3
_REFUSES = "TensorRT refuses"
_DOES_NOT_PAY = "its engine would save less than its transfers cost; min_engine_nodes=1 keeps it"

Query = Callable[[Lowered], Outcome]
"""Has TensorRT parse a partition. Raises BuildError if the parser refuses it."""


class Parsed(NamedTuple):
    """Nodes that the parser accepted, and whose network agrees with ONNX's types and shapes."""

    lowered: Lowered
    network: Network


Test = Callable[[Parsed], object]
"""A further test of nodes that parse, such as a build. It raises BuildError if they fail."""


class Partitioner:
    """Turns TensorRT's failures into constraints on nodes, until every engine that is left parses."""

    def __init__(
        self, source: Source, options: Options, target: Target, query: Query, earlier: Constraints | None = None
    ) -> None:
        """Starts with no constraints, or with the `earlier` ones of a partitioning that has failed."""
        self._source = source
        self._placement = options.placement
        self._fp16 = bool(options.engine.precision)
        self._target = target
        self._query = query
        self._is_refined = earlier is not None
        self.constraints = copy.deepcopy(earlier) if earlier else Constraints()
        self.prepared = source.prepared(refined_under=self.constraints if self._is_refined else None)
        if not earlier:
            self._keep_fp32(options.placement.keep_fp32)
        self._answers: dict[Hashable, Parsed | Failure] = {}
        self._last_lowered: tuple[Hashable, Lowered] | None = None
        self._asked_alone: set[ir.Node] = set()

    def partition(self) -> Partitioning:
        """Places every node, and returns the partitioning."""
        if not self._is_refined and self._needs_symbolic_shapes():
            self._is_refined = True
            self.prepared = self._source.prepared(refined_under=self.constraints)
        groups, reasons = self._find_groups()

        parsed = {}
        for nodes in _engines_in(groups):
            answer = self._parse(nodes, self._fp16)
            assert isinstance(answer, Parsed)
            parsed[nodes] = answer
        partitioning = describe(self.prepared, groups, reasons, parsed, self.constraints, self._fp16, self._is_refined)
        digests = [each.digests for each in partitioning.partitions if each.backend == "tensorrt"]
        self._source.lowered = dict(zip(digests, (each.lowered for each in parsed.values()), strict=True))
        return dataclasses.replace(partitioning, target=self._target, awaits_ranks=self._awaits_ranks(reasons))

    def blame(self, failure: Failure, verb: str, test: Test | None = None, may_rewrite: bool = True) -> list[Failure]:
        """Finds the smallest parts of `failure` that fail too, adds a constraint for each, and returns them.

        Args:
            failure: The nodes that failed together.
            verb: The start of each reason, such as "TensorRT refuses".
            test: What a part must pass besides parsing.
            may_rewrite: Whether a single node may be tried in another form before it goes to the fallback.
        """
        earlier_count = len(self.constraints)
        cuts = []
        smallest = list(least_failures(self.prepared, failure, lambda part: self._trial(part, test)))
        for part in smallest:
            nodes = part.nodes
            why = why_refused(nodes, part.message)
            converted = self._lower(nodes, fp16=True).converted if self._fp16 else set()
            if converted and not self._trial(nodes, test, may_use_fp16=False):
                self.constraints.in_fp32 |= {_name(node): f"{verb} it in fp16: {why}" for node in converted}
            elif len(nodes) > 1:
                at = narrowest_cut(self.prepared, nodes)
                reason = f"{verb} it in one engine with what comes before: {why}"
                cuts.append((_name(nodes[at - 1]), _name(nodes[at]), reason))
            elif may_rewrite and is_decided_on_host(nodes[0]):
                self.constraints.opened[_name(nodes[0])] = f"{verb} it whole: {why}"
            elif not (may_rewrite and self._try_function_body(nodes[0], test)):
                self.constraints.rejected[_name(nodes[0])] = f"{verb} it: {why}"
        # Any other new constraint may make the cuts needless, so they wait for the next attempt.
        if len(self.constraints) == earlier_count:
            self.constraints.cuts += cuts
        return smallest

    def _awaits_ranks(self, on_fallback: Reasons) -> bool:
        """Returns whether a run could show a rank that keeps a node on the fallback. It shows none inside a branch."""
        kept_off = (node for node, reason in on_fallback.items() if UNKNOWN_RANK in reason)
        read = (value for node in kept_off for value in self.prepared.reads[node])
        graph = self.prepared.model.graph
        return any(value.graph is graph and why_cannot_cross(value, entering=True) == UNKNOWN_RANK for value in read)

    def _keep_fp32(self, entries: Sequence[str]) -> None:
        graph = self.prepared.model.graph
        missing = kept_nodes.unmatched(graph, entries)
        if missing:  # They may name nodes that have been folded into constants.
            kept_nodes.check_all_match(self._source.prepared(analysed=False).model.graph, missing)
        self.constraints.in_fp32 |= kept_nodes.kept_in_fp32(graph, entries)

    def _needs_symbolic_shapes(self) -> bool:
        """Returns whether the slow symbolic inference must run. Most models parse whole, and do without it."""
        nodes = self.prepared.nodes
        if not nodes:
            return False
        if self._ifs_to_open() or self._excluded():
            return True
        if needs_symbolic_sizes(self.prepared.model):
            return True
        if any(lacks_shapes(node, self._fp16) for node in all_nodes(self.prepared.model.graph)):
            return True
        return self._trial(nodes) is not None

    def _find_groups(self) -> tuple[list[Group], Reasons]:
        """Groups the nodes and adds constraints, until every engine parses and is worth keeping."""
        self._open_ifs()
        kept_off = self._known_unsupported()
        while True:
            groups, reasons = group_nodes(self.prepared, self._rejected() | kept_off, self.constraints.cuts)
            engines = _engines_in(groups)
            refusals = [failure for failure in map(self._trial, engines) if failure]
            if refusals:
                for failure in refusals:
                    self._blame_refusal(failure)
                if self._open_ifs():
                    kept_off = self._known_unsupported()
                continue
            dropped = self._not_worth_an_engine(engines, reasons)
            if not dropped:
                return groups, reasons
            kept_off |= dropped

    def _open_ifs(self) -> bool:
        """Opens the Ifs that the host should decide, and then those inside them. Returns whether it opened any."""
        before = self.prepared
        while True:
            self.constraints.opened |= self._ifs_to_open()
            opened = self.prepared.opening(self.constraints.opened)
            if opened is self.prepared:
                return opened is not before
            self.prepared = opened

    def _try_function_body(self, node: ir.Node, test: Test | None) -> bool:
        """Tries ONNX's function body in place of a refused node, one level deeper each time.

        Returns whether some depth passed, which then stays in the constraints.
        """
        name = _name(node)
        expanded = self.constraints.expanded
        for depth in range(expanded.get(name, 0) + 1, _MAX_EXPANSION_DEPTH + 1):
            expanded[name] = depth
            if self._lower((node,), fp16=False).expansion_depth < depth:
                break
            if not self._trial((node,), test):
                return True
        expanded.pop(name, None)
        return False

    def _blame_refusal(self, failure: Failure) -> None:
        """Adds constraints for nodes that did not parse."""
        if not failure.suspects:
            reasons = self._lower(failure.nodes, self._fp16).unsupported_reasons
            if reasons:
                self.constraints.rejected |= {_name(node): reason for node, reason in reasons.items()}
            else:
                self.blame(failure, _REFUSES)
            return
        culprit = failure.suspects[0]
        self.blame(Failure((culprit,), failure.message), _REFUSES)
        # The parser stops at its first error. Asking now about nodes of the same kind, each alone,
        # keeps the number of rounds from growing with the model.
        for node in failure.nodes:
            if node is culprit or op_of(node) != op_of(culprit) or node in self._asked_alone:
                continue
            self._asked_alone.add(node)
            alone = self._trial((node,))
            if alone and _without_numbers(alone.message) == _without_numbers(failure.message):
                self.blame(alone, _REFUSES)

    def _trial(self, nodes: Nodes, test: Test | None = None, may_use_fp16: bool = True) -> Failure | None:
        """Parses the nodes and applies the test. Returns the failure, or None if they pass."""
        answer = self._parse(nodes, may_use_fp16 and self._fp16)
        if isinstance(answer, Failure):
            return answer
        try:
            if test:
                test(answer)
        except BuildError as error:
            return _failure(nodes, str(error))
        return None

    def _parse(self, nodes: Nodes, fp16: bool) -> Parsed | Failure:
        """Returns the parser's answer for these nodes, and asks it only once."""
        key = self._key(nodes, fp16)
        if key not in self._answers:
            self._answers[key] = self._ask(self._lower(nodes, fp16))
        return self._answers[key]

    def _ask(self, lowered: Lowered) -> Parsed | Failure:
        reasons = lowered.unsupported_reasons or bad_crossings(self.prepared, lowered.nodes)
        if reasons:
            return Failure(lowered.nodes, next(iter(reasons.values())))
        try:
            outcome = self._query(lowered)
        except BuildError as error:
            return _failure(lowered.nodes, str(error))
        disagreement = lowered.disagreement(outcome.network, outcome.inner_shapes)
        if disagreement:
            return _failure(lowered.nodes, disagreement)
        return Parsed(lowered, lowered.annotated(outcome.network))

    def _lower(self, nodes: Nodes, fp16: bool) -> Lowered:
        """Runs the passes on these nodes. It keeps the last result, since the same nodes are often wanted twice."""
        key = self._key(nodes, fp16)
        if self._last_lowered is None or self._last_lowered[0] != key:
            self._last_lowered = (key, Lowered(self.prepared, nodes, self.constraints, fp16, self._target))
        return self._last_lowered[1]

    def _key(self, nodes: Nodes, fp16: bool) -> Hashable:
        """Returns all that decides what TensorRT gets for these nodes."""
        in_fp32 = tuple(node.name in self.constraints.in_fp32 for node in nodes)
        depths = tuple(self.constraints.expanded.get(_name(node)) for node in nodes)
        return nodes, fp16, in_fp32, depths

    def _ifs_to_open(self) -> dict[str, str]:
        """Returns the name of each If that cannot work inside one engine, with the reason."""
        if "If" in self._placement.exclude_ops:
            return {}
        ifs = [node for node in self.prepared.nodes if is_decided_on_host(node) and branches_need_other_shapes(node)]
        return {_name(node): "its branches read different tensors" for node in ifs}

    def _rejected(self) -> Reasons:
        rejected = self.constraints.rejected
        return {node: rejected[_name(node)] for node in self.prepared.nodes if rejected.get(_name(node))}

    def _known_unsupported(self) -> Reasons:
        """Returns the nodes that go to the fallback whatever the parser would say."""
        reasons: Reasons = {}
        if self._is_refined:  # Otherwise the whole model has already passed its trial.
            for nodes in self.prepared.branches():
                reasons |= self._lower(nodes, self._fp16).unsupported_reasons
        return reasons | self._excluded()

    def _excluded(self) -> Reasons:
        """Returns the nodes whose operator the user has excluded, or that have such a node in a body."""
        listed = self._placement.exclude_ops
        if not listed:
            return {}
        reasons = {}
        for outer in self.prepared.nodes:
            for node in walk(outer):
                if node.op_type in listed or op_of(node) in listed:
                    reasons[outer] = f"exclude_ops lists {node.op_type}"
        return reasons

    def _not_worth_an_engine(self, engines: Sequence[Nodes], on_fallback: Reasons) -> Reasons:
        """Returns the nodes of those engines that are too small to keep."""
        min_nodes = self._placement.min_engine_nodes
        reasons: Reasons = {}
        for nodes in engines:
            if min_nodes is not None and len(nodes) < min_nodes:
                reasons |= dict.fromkeys(nodes, f"its engine would have fewer nodes than min_engine_nodes={min_nodes}")
            elif min_nodes is None and on_fallback and not cost.pays(self.prepared, nodes, on_fallback):
                reasons |= dict.fromkeys(nodes, _DOES_NOT_PAY)
        return reasons


def without_tensorrt(prepared: Prepared, reason: str) -> Partitioning:
    """Returns the whole model as one partition on the fallback."""
    groups = [Group(False, prepared.nodes)] if prepared.nodes else []
    reasons = dict.fromkeys(prepared.nodes, reason)
    return describe(prepared, groups, reasons, {}, Constraints(), fp16=False, refined=False)


@collector_paused()
def describe(
    prepared: Prepared,
    groups: Sequence[Group],
    reasons: Reasons,
    parsed: Mapping[Nodes, Parsed],
    constraints: Constraints,
    fp16: bool,
    refined: bool,
) -> Partitioning:
    """Returns the groups as plain data. Outputs that are constants come from a first partition that has no nodes."""
    if _constant_outputs(prepared):
        groups = [Group(False, ()), *groups]
    cut_reasons = {after: reason for _, after, reason in constraints.cuts}
    work = work_of(prepared, with_powers=bool(parsed) and len(groups) > 1)
    partitions = []
    fallbacks = {}
    for position, (_, nodes) in enumerate(groups):
        partition = _on_fallback(prepared, nodes, _labels_by_reason(nodes, reasons, cut_reasons), work)
        if nodes in parsed:
            partition = _on_tensorrt(partition, parsed[nodes], fp16, work)
        else:
            output_names = [spec.name for spec in partition.outputs]
            fallbacks[position] = prepared.for_fallback(nodes, partition.inputs, output_names)
        partitions.append(partition)
    return Partitioning(
        signature=prepared.signature,
        symbols=prepared.symbols,
        partitions=tuple(partitions),
        constraints=constraints,
        refined=refined,
        broadcasts=ModelContext(prepared.model).broadcasts,
        caches=caches_of_free_length(prepared.model) if parsed else {},
        causes=find_causes(prepared, groups, reasons, work),
        fallbacks=fallbacks,
    )


def _on_fallback(
    prepared: Prepared, nodes: Nodes, reasons: Mapping[str, list[str]], work: Mapping[ir.Node, Work]
) -> Partition:
    """Describes the nodes as a partition on the fallback. With no nodes, it gives the model's constant outputs."""
    if nodes:
        inputs, outputs = prepared.boundary(nodes)
    else:
        inputs = []
        outputs = _constant_outputs(prepared)
    return Partition(
        backend="fallback",
        nodes=len(nodes),
        inputs=tuple(map(prepared.spec, inputs)),
        outputs=tuple(map(prepared.spec, outputs)),
        op_types=dict(Counter(node.op_type for node in nodes).most_common()),
        flops=float(sum(work[node].flops for node in nodes)),
        flop_terms=terms_of(work[node] for node in nodes),
        reasons=reasons,
        guard=prepared.guards[nodes[0]] if nodes else (),
    )


def _on_tensorrt(partition: Partition, parsed: Parsed, fp16: bool, work: Mapping[ir.Node, Work]) -> Partition:
    """Returns the same partition as an engine."""
    lowered = parsed.lowered
    return dataclasses.replace(
        partition,
        backend="tensorrt",
        digests=lowered.subgraph().digests(),
        network=parsed.network,
        notes=lowered.notes,
        not_in_fp16=lowered.why_not_in_fp16 if fp16 else None,
        conditions=lowered.conditions,
        modules=modules_of(lowered, work),
    )


def _labels_by_reason(nodes: Nodes, reasons: Reasons, cut_reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns why the nodes are on the fallback, or why a cut comes before the first, with the nodes concerned."""
    labels: dict[str, list[str]] = {}
    for node in nodes:
        reason = reasons.get(node)
        if not reason and node is nodes[0]:
            reason = cut_reasons.get(_name(node))
        if reason:
            labels.setdefault(reason, []).append(label(node))
    return labels


def _constant_outputs(prepared: Prepared) -> list[ir.Value]:
    return [value for value in prepared.model.graph.outputs if value.is_initializer()]


def _engines_in(groups: Sequence[Group]) -> list[Nodes]:
    return [group.nodes for group in groups if group.on_tensorrt]


def _failure(nodes: Nodes, message: str) -> Failure:
    """Returns a failure whose suspects are the nodes that TensorRT's message names."""
    return Failure(nodes, message, named_in(nodes, message))


def _name(node: ir.Node) -> str:
    return node.name or ""


def _without_numbers(message: str) -> str:
    """Returns the message without generated names and numbers, so that errors of one kind compare equal."""
    return re.sub(r"(input|output|tensor|node)_\d+|\d+", "", message)

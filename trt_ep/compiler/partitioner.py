"""Decides what runs where, by asking TensorRT."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from trt_ep.compiler.bisection import Verdicts, assign_blame
from trt_ep.compiler.builder.messages import Outcome
from trt_ep.compiler.builder.worker import Worker
from trt_ep.errors import BuildError
from trt_ep.graph import cost
from trt_ep.graph.extract import boundary, extract, extract_canonical, named_positions
from trt_ep.graph.infer import refine
from trt_ep.graph.model import Graph
from trt_ep.graph.partition import Group, bad_crossings, partition
from trt_ep.graph.probe import Observed
from trt_ep.graph.screen import screen
from trt_ep.spec import dtypes
from trt_ep.spec.options import PlacementOptions
from trt_ep.spec.partitioning import Layout, Network, StepSpec
from trt_ep.spec.profiles import Profile, Shapes, exactly

log = logging.getLogger("trt_ep")

Nodes = tuple[int, ...]


class Planner:
    def __init__(self, graph: Graph, options: PlacementOptions, worker: Worker, earlier: Layout | None) -> None:
        """Starts from what `earlier`, a layout of the same graph, had found out."""
        self._graph = graph
        self._options = options
        self._worker = worker
        self._verdicts = Verdicts(dict(earlier.rejected), dict(earlier.cuts)) if earlier else Verdicts()
        self._networks: dict[Nodes, Network | BuildError] = {}
        self._asked_alone: set[int] = set()
        self.met_passing_fault = False

    def plan(self) -> Layout:
        """A layout whose every engine parses as the model means it."""
        everything = tuple(range(len(self._graph.nodes)))
        screened = screen(self._graph, self._options.exclude_ops)
        if screened or self._verdicts != Verdicts() or (everything and self._parse_error(everything)):
            refine(self._graph)
            screened = screen(self._graph, self._options.exclude_ops)
        unwanted: dict[int, str] = {}
        while True:
            groups, reasons = partition(self._graph, screened | self._verdicts.rejected | unwanted, self._verdicts.cuts)
            engines = [group.nodes for group in groups if group.on_tensorrt]
            if refused := [(nodes, error) for nodes in engines if (error := self._parse_error(nodes))]:
                for nodes, error in refused:
                    self._blame_parser_error(nodes, error)
            elif dropped := {i: why for nodes in engines if (why := self._why_drop(nodes, reasons)) for i in nodes}:
                unwanted |= dropped
            else:
                networks = {nodes: found for nodes, found in self._networks.items() if isinstance(found, Network)}
                return lay_out(self._graph, groups, reasons, self._verdicts, networks)

    def blame_build(
        self, nodes: Nodes, error: BuildError, observed: Observed, build: Callable[[Nodes, Profile], object]
    ) -> None:
        """Finds, by trial builds, the least part of a failed engine to leave out or to split at."""

        refine(self._graph)

        def trial(part: Nodes) -> BuildError | None:
            network = self._parse(part)
            if isinstance(network, BuildError):
                return network
            try:
                build(part, exactly(observed_shapes(boundary(self._graph, part)[0], network, observed)))
            except BuildError as failure:
                return self._noted(failure)
            return None

        self._verdicts.merge(assign_blame(self._graph, nodes, self._noted(error), trial, "TensorRT fails to build"))

    def _why_drop(self, nodes: Nodes, on_fallback: Mapping[int, str]) -> str | None:
        least = self._options.min_engine_nodes
        if least is not None:
            return f"its engine would have fewer nodes than min_engine_nodes={least}" if len(nodes) < least else None
        if on_fallback and not cost.pays(self._graph, nodes, on_fallback):
            return "its engine would save less than its transfers cost; min_engine_nodes=1 keeps it"
        return None

    def _blame_parser_error(self, nodes: Nodes, error: BuildError) -> None:
        named = named_positions(str(error))
        if not named:
            self._verdicts.merge(assign_blame(self._graph, nodes, error, self._parse_error, "TensorRT refuses"))
            return
        culprit = nodes[named[0]]
        self._verdicts.reject(culprit, "TensorRT refuses", error)
        # The parser stops at its first error. Asking now about nodes of the same kind, each alone,
        # keeps the number of rounds from growing with the model.
        for index in nodes:
            if self._graph.nodes[index].op == self._graph.nodes[culprit].op and index not in self._asked_alone:
                self._asked_alone.add(index)
                if index != culprit and (alone := self._parse_error((index,))) and _gist(alone) == _gist(error):
                    self._verdicts.reject(index, "TensorRT refuses", alone)

    def _parse_error(self, nodes: Nodes) -> BuildError | None:
        result = self._parse(nodes)
        return result if isinstance(result, BuildError) else None

    def _parse(self, nodes: Nodes) -> Network | BuildError:
        if nodes not in self._networks:
            try:
                if blocked := bad_crossings(self._graph, nodes):
                    raise BuildError(next(iter(blocked.values())))
                piece, names = extract_canonical(self._graph, nodes)
                self._networks[nodes] = self._compare(nodes, names, self._worker.query(piece.for_tensorrt()))
            except BuildError as error:
                self._networks[nodes] = self._noted(error)
        return self._networks[nodes]

    def _compare(self, nodes: Nodes, names: Mapping[str, str], outcome: Outcome) -> Network:
        """The parsed network, if its types and shapes are those that ONNX gives."""
        network = outcome.network
        assert network
        inputs, outputs = boundary(self._graph, nodes)
        if [port.name for port in (*network.inputs, *network.outputs)] != [names[n] for n in (*inputs, *outputs)]:
            raise BuildError("it merges or drops an input or an output")
        ports = {port.name: port for port in (*network.inputs, *network.outputs)}
        shapes = {**outcome.inner_shapes, **{name: port.shape for name, port in ports.items()}}
        for name in inputs:
            port, spec = ports[names[name]], self._graph.spec(name)
            if port.dtype != dtypes.tensorrt_name(spec.type) or len(port.shape) != len(spec.shape or ()):
                raise BuildError(f"it changes the type or rank of a {spec.type} input")
            if port.is_shape_tensor and (spec.type not in dtypes.INDEX_TYPES or -1 in port.shape):
                raise BuildError(f"it needs a {spec.type} input as a shape, which takes integers of fixed length")
        for position, index in enumerate(nodes):
            for name in self._graph.nodes[index].outputs:
                spec, shape, output = self._graph.spec(name), shapes.get(names[name]), ports.get(names[name])
                if output and output.dtype != dtypes.tensorrt_name(spec.type):
                    raise BuildError(f"node_{position}_0: it computes {output.dtype} where ONNX has {spec.type}")
                if shape is not None and spec.shape is not None and not _agree(shape, spec.shape):
                    raise BuildError(f"node_{position}_0: it computes shape {shape} where ONNX has {spec.shape}")
        return network

    def _noted(self, error: BuildError) -> BuildError:
        self.met_passing_fault |= error.passing
        return error.with_traceback(None)  # Its frames would hold the session in a cycle.


def observed_shapes(inputs: Sequence[str], network: Network, observed: Observed) -> Shapes:
    return tuple(
        observed.values.get(name, ()) if port.is_shape_tensor else observed.shapes[name]
        for name, port in zip(inputs, network.inputs, strict=True)
    )


def lay_out(
    graph: Graph,
    groups: Sequence[Group],
    reasons: Mapping[int, str],
    verdicts: Verdicts,
    networks: Mapping[Nodes, Network],
) -> Layout:
    steps: list[StepSpec] = []
    fallbacks = {}
    cut_reasons = {after: why for (_, after), why in verdicts.cuts.items()}
    constant_outputs = [name for name in graph.outputs if name in graph.constants]
    for group in [Group(False, ()), *groups] if constant_outputs else groups:
        inputs, outputs = boundary(graph, group.nodes) if group.nodes else ([], constant_outputs)
        named: dict[str, list[str]] = {}
        for index in group.nodes:
            if why := reasons.get(index) or (index == group.nodes[0] and cut_reasons.get(index)):
                named.setdefault(why, []).append(graph.nodes[index].label)
        digests = extract_canonical(graph, group.nodes)[0].digests() if group.on_tensorrt else ("", "")
        if not group.on_tensorrt:
            fallbacks[len(steps)] = extract(graph, group.nodes, inputs, outputs).for_onnxruntime()
        steps.append(
            StepSpec(
                "tensorrt" if group.on_tensorrt else "fallback",
                group.nodes,
                tuple(map(graph.spec, inputs)),
                tuple(map(graph.spec, outputs)),
                dict(Counter(graph.nodes[index].proto.op_type for index in group.nodes).most_common()),
                cost.flops(graph, group.nodes),
                named,
                *digests,
                network=networks[group.nodes] if group.on_tensorrt else None,
            )
        )
    found = dict(verdicts.rejected), dict(verdicts.cuts)
    return Layout(graph.signature, graph.symbols, tuple(steps), graph.fingerprint(), *found, fallbacks)


def without_tensorrt(graph: Graph, reason: str) -> Layout:
    nodes = tuple(range(len(graph.nodes)))
    return lay_out(graph, [Group(False, nodes)] if nodes else [], dict.fromkeys(nodes, reason), Verdicts(), {})


def _agree(parsed: Sequence[int], inferred: Sequence[object]) -> bool:
    return len(parsed) == len(inferred) and all(
        ours == theirs or theirs < 0 or not isinstance(ours, int) for theirs, ours in zip(parsed, inferred, strict=True)
    )


def _gist(error: BuildError) -> str:
    return re.sub(r"(input|output|tensor|node)_\d+|\d+", "", str(error))

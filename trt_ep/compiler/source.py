"""The prepared graph, loaded only when something needs it: a warm start never does."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trt_ep.errors import Fail
from trt_ep.host.model_file import ModelFile
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Layout, StepSpec, Subgraph

if TYPE_CHECKING:
    from trt_ep.graph.extract import Piece
    from trt_ep.graph.model import Graph


class GraphSource:
    def __init__(self, file: ModelFile, overridden: Sequence[str], session_options: Any) -> None:
        self.file = file
        self.overridden = overridden
        self._session_options = session_options
        self._graph: Graph | None = None
        self._lock = threading.Lock()

    def graph(self) -> Graph:
        from trt_ep.graph.prepare import prepare

        with self._lock:
            self.file.check_unchanged()
            if self._graph is None:
                self._graph = prepare(self.file, self.overridden, self._session_options)
            return self._graph

    def close(self) -> None:
        self._graph = None

    def still_yields(self, layout: Layout, step: StepSpec) -> bool:
        """False if the layout came from another version of trt_ep or onnx, which prepared the graph differently."""
        return self.graph().fingerprint() == layout.fingerprint and self.canonical(step.nodes)[0].digests() == (
            step.graph_digest,
            step.weights_digest,
        )

    def canonical(self, nodes: Sequence[int], half: bool = False) -> tuple[Piece, str | None]:
        """The nodes as TensorRT gets them, and the reason if they were wanted in fp16 and are not."""
        from trt_ep.graph.extract import extract_canonical
        from trt_ep.graph.half import to_half
        from trt_ep.graph.infer import refine

        graph = self.graph()
        if len(nodes) < len(graph.nodes):
            refine(graph)
        piece, names = extract_canonical(graph, nodes)
        if not half:
            return piece, None
        types = {new: graph.spec(old).type for old, new in names.items()}
        converted = to_half(piece, {name for name, kind in types.items() if kind == dtypes.FLOAT})
        if isinstance(converted, str) and "tensor(float16)" in types.values():
            return piece, None  # Its author has already chosen what is in fp16.
        return (piece, converted) if isinstance(converted, str) else (converted, None)

    def as_built(self, fingerprint: str, step: StepSpec, half: bool) -> Subgraph:
        self._check(fingerprint)
        return self.canonical(step.nodes, half)[0].for_onnxruntime()

    def as_written(self, fingerprint: str, step: StepSpec) -> Subgraph:
        from trt_ep.graph.extract import extract

        self._check(fingerprint)
        inputs, outputs = ([spec.name for spec in side] for side in (step.inputs, step.outputs))
        return extract(self.graph(), step.nodes, inputs, outputs).for_onnxruntime()

    def _check(self, fingerprint: str) -> None:
        if self.graph().fingerprint() != fingerprint:
            raise Fail("The cached layout comes from other versions of trt_ep or onnx. Run trt-ep build again.")

"""The model's graph, loaded only when something needs it: a warm start never does."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trt_ep.errors import Fail
from trt_ep.host.model_file import ModelFile
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition, Partitioning, Subgraph

if TYPE_CHECKING:
    from trt_ep.graph.lowered import Lowered
    from trt_ep.graph.prepared import Nodes, Prepared


class Source:
    """Finds a partition's nodes by its boundary, and gives them as they were written or as TensorRT gets them."""

    def __init__(self, file: ModelFile, overridden: Sequence[str], options: Options) -> None:
        self.file = file
        self.overridden = overridden
        self.lowered: dict[tuple[str, str], Lowered] = {}  # By digests. Partitioning leaves them here for the builds.
        self._options = options
        self._prepared: dict[bool, Prepared] = {}
        self._lock = threading.Lock()

    def prepared(self, analysed: bool = True, refined: bool = False) -> Prepared:
        """The model as loaded, or also folded and typed, or also with symbolic shapes."""
        from trt_ep.graph.prepared import Prepared

        with self._lock:
            self.file.check_unchanged()
            if analysed not in self._prepared:
                session_options = self._options.session_options
                self._prepared[analysed] = Prepared.load(self.file, self.overridden, session_options, analysed)
            return self._prepared[analysed].refined if refined else self._prepared[analysed]

    def original(self, partition: Partition) -> Subgraph:
        """An engine's twin for ONNX Runtime: the user's own nodes, untouched by any rule of any version."""
        prepared = self.prepared(analysed=False)
        return prepared.for_fallback(self.nodes_of(prepared, partition), partition.inputs, partition.boundary[1])

    def as_built(self, partitioning: Partitioning, partition: Partition) -> Subgraph:
        """What TensorRT gets for the partition under the present rules."""
        from trt_ep.graph.lowered import Lowered

        self.file.check_unchanged()
        if not (lowered := self.lowered.get(partition.digests)):
            prepared, half = self.prepared(refined=partitioning.refined), bool(self._options.engine.precision)
            lowered = Lowered(prepared, self.nodes_of(prepared, partition), partitioning.verdicts, half)
        return lowered.subgraph()

    def nodes_of(self, prepared: Prepared, partition: Partition) -> Nodes:
        """The nodes inside the partition's boundary."""
        try:
            return prepared.between(*map(prepared.find, partition.boundary))
        except KeyError as name:
            raise Fail(f"{self.file.label} has no tensor {name}, which a stored engine needs") from None

    def close(self) -> None:
        """Lets the graph go."""
        self._prepared, self.lowered = {}, {}

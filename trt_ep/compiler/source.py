"""The model's graph, loaded only when something needs it: a warm start never does."""

from __future__ import annotations

import gc
import threading
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from trt_ep.errors import Fail, OptionError
from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Constraints, Partition, Partitioning, Subgraph

if TYPE_CHECKING:
    import onnx_ir as ir

    from trt_ep.graph.partition.lowered import Lowered
    from trt_ep.graph.partition.prepared import Nodes, Prepared

_MIN_BYTES_TO_RELEASE = 1 << 24


class Source:
    """Finds a partition's nodes by its boundary, and gives them as they were written or as TensorRT gets them."""

    def __init__(self, file: ModelFile, variant: Variant, options: Options) -> None:
        self.file = file
        self.variant = variant
        # The partitioner leaves each engine's graph here, by its digests, so that the build need not lower it again.
        self.lowered: dict[tuple[str, str], Lowered] = {}
        self.options = options
        self._prepared: dict[bool, Prepared] = {}
        self._lock = threading.RLock()

    def prepared(self, analysed: bool = True, refined_under: Constraints | None = None) -> Prepared:
        """Returns the model's graph, which is folded and typed if `analysed`.

        With constraints it has symbolic shapes too, and their Ifs are opened.
        """
        from trt_ep.graph.io.validity import blaming_model
        from trt_ep.graph.partition.prepared import Prepared

        with self._lock, blaming_model(self.file.label):
            self.file.check_unchanged()
            if analysed not in self._prepared:
                options = self.options
                self._prepared[analysed] = Prepared.load(
                    self.file, self.variant, options.session_options, analysed, options.fixed_sizes
                )
            prepared = self._prepared[analysed]
            if refined_under is None:
                return prepared
            return prepared.refined_under(refined_under).opening(refined_under.opened)

    @property
    def is_loaded(self) -> bool:
        """Whether the graph has been needed, which it is not on a warm start."""
        return bool(self._prepared)

    def nodes_of(self, prepared: Prepared, partition: Partition) -> Nodes:
        """Returns the nodes inside the partition's boundary."""
        try:
            return prepared.between(*partition.boundary, partition.guard)
        except KeyError as name:
            raise Fail(f"{self.file.label} has no tensor {name}, which a stored engine needs") from None

    def run_reference(
        self, partitioning: Partitioning, feeds: Mapping[str, Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        """Computes the wanted tensors on ONNX Runtime alone, but for any in a branch that is not taken."""
        needed = set(wanted)
        steps = []
        for index, partition in reversed(list(enumerate(partitioning.partitions))):
            inputs, outputs = partition.boundary
            if not needed.isdisjoint(outputs):
                steps.append((index, partition))
                needed.update(inputs, dict(partition.guard))

        values = dict(feeds)
        for index, partition in reversed(steps):
            if partition.is_reached(values):
                inputs, outputs = partition.boundary
                subgraph = (
                    partitioning.fallbacks.get(index) or PartitionSource(self, partitioning, partition).original()
                )
                model = one_off(subgraph, self.options.session_options)
                results = model.run(outputs, {name: values[name] for name in inputs})
                values.update(zip(outputs, results, strict=True))
        return values

    def inputs_of(
        self, partitioning: Partitioning, partition: Partition, feeds: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Returns the inputs that these feeds give a partition, or None if its branch is not taken."""
        values = self.run_reference(partitioning, feeds, [*partition.boundary[0], *dict(partition.guard)])
        return {name: values[name] for name in partition.boundary[0]} if partition.is_reached(values) else None

    def release_if_large(self) -> None:
        """Frees the graph of a large model, since it may hold copies of the weights: folded, or converted to fp16."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            is_released = self.is_loaded and self.file.size >= _MIN_BYTES_TO_RELEASE
            if is_released:
                self.close()
        finally:
            self._lock.release()
        if is_released:
            gc.collect()  # A graph is full of cycles.

    def close(self) -> None:
        """Frees the graph."""
        self._prepared = {}
        self.lowered = {}


class PartitionSource:
    """One partition's nodes, as the model has them and as TensorRT gets them."""

    def __init__(self, source: Source, partitioning: Partitioning, partition: Partition) -> None:
        """It keeps only those facts of the partitioning that the partition was made under."""
        self.partition = partition
        self._source = source
        self._constraints = partitioning.constraints
        self._is_refined = partitioning.refined
        self._target = partitioning.target

    @property
    def is_fresh(self) -> bool:
        """Whether this process made the partition, so that its digests are sure to match its graph."""
        return self.partition.digests in self._source.lowered

    def original_model(self, analysed: bool = False) -> ir.Model:
        """Returns a copy of the user's own nodes. Unless `analysed`, no rule of any version has touched them."""
        partition = self.partition
        prepared = self._source.prepared(analysed).opening(self._constraints.opened)
        return prepared.cut_out(self._source.nodes_of(prepared, partition), partition.inputs, partition.boundary[1])

    def original(self) -> Subgraph:
        """Returns the user's own nodes, serialized for ONNX Runtime."""
        from trt_ep.graph.io.serialize import for_onnxruntime

        return for_onnxruntime(self.original_model())

    def as_built(self) -> Subgraph:
        """Returns what TensorRT gets for the partition under the present rules."""
        from trt_ep.graph.partition.lowered import Lowered

        source = self._source
        source.file.check_unchanged()
        lowered = source.lowered.get(self.partition.digests)
        if lowered is None:
            prepared = source.prepared(refined_under=self._constraints if self._is_refined else None)
            nodes = source.nodes_of(prepared, self.partition)
            lowered = Lowered(prepared, nodes, self._constraints, bool(source.options.engine.precision), self._target)
        return lowered.subgraph()


class AbsentSource(Source):
    """The source of a compiled file, which only the emulator and a dump would need."""

    def prepared(self, analysed: bool = True, refined_under: Constraints | None = None) -> Prepared:
        """Always raises."""
        raise OptionError(
            f"{self.file.label} is a compiled file, and holds plans in place of its nodes. The emulator cannot compute "
            "a plan: give it the source model, as Emulator(source=MODEL) or --source MODEL."
        )

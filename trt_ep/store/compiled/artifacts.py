"""A compiled file in the place of the cache."""

from __future__ import annotations

from collections.abc import Callable

from trt_ep.errors import DeviceError, NewShapeError, TrtEpError
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import Profiles, Ties, describe
from trt_ep.store.artifacts import Artifacts, StoredPlan
from trt_ep.store.compiled.reader import ADVICE, Contents


class CompiledArtifacts(Artifacts):
    """The partitioning and the plans are the file's. The cache keeps only the kernels that this GPU compiles."""

    def __init__(self, file: ModelFile, contents: Contents, options: Options, device: Device) -> None:
        super().__init__(file, Variant(), options, device)
        self._contents = contents

    def load_partitioning(self) -> Partitioning:
        """The partitioning that the file holds."""
        return self._contents.partitioning

    def load_plan(self, partition: Partition, serves: Callable[[Profiles, Ties], bool]) -> StoredPlan | None:
        """The file's one plan for the partition, if its profiles will do."""
        plan, profiles, record = self._contents.plans[partition.identity]
        stored = StoredPlan(self.plan_key(partition, profiles), plan, profiles, record)
        return stored if serves(profiles, stored.ties) else None

    def no_plan(self, partition: Partition, asked: Profiles | None, present: Profiles) -> TrtEpError:
        """Says which shapes the file holds, and how to build one that holds more."""
        held, wanted = ("; ".join(describe(partition.boundary[0], p) for p in side or ()) for side in (present, asked))
        return NewShapeError(
            f"{self._file.label} was compiled for {held}, and cannot take {wanted}. "
            f"Build it again with ranges that hold these shapes: {ADVICE} --profile DIM=MIN:OPT:MAX"
        )

    def refusal(self, stored: StoredPlan, error: Exception) -> TrtEpError:
        """The error for a plan in the file that TensorRT refuses, which says what to run."""
        return DeviceError(f"An engine of {self._file.label} does not load: {error}. Build it again with: {ADVICE}")

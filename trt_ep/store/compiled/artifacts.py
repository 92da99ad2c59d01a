"""A compiled file in the place of the cache."""

from __future__ import annotations

import dataclasses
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

    def __init__(self, file: ModelFile, variant: Variant, contents: Contents, options: Options, device: Device) -> None:
        super().__init__(file, variant, options, device)
        self._contents = contents

    def load_partitioning(self) -> Partitioning:
        """Returns the partitioning that the file holds."""
        return self._contents.partitioning

    def load_plan(self, partition: Partition, serves: Callable[[Profiles, Ties], bool]) -> StoredPlan | None:
        """Returns the file's one plan for the partition, if `serves` accepts its profiles and ties."""
        plan, profiles, record = self._contents.plans[partition.identity]
        stored = StoredPlan(self.keys.plan(partition, profiles), plan, profiles, record)
        return stored if serves(profiles, stored.ties) else None

    def no_plan(self, partition: Partition, asked: Profiles | None, present: Profiles) -> TrtEpError:
        """Returns an error that says which shapes the file holds, and how to build one that holds more."""
        names = [spec.name for spec in partition.inputs]
        held = "; ".join(describe(names, profile) for profile in present)
        wanted = "; ".join(describe(names, profile) for profile in asked or ())
        return NewShapeError(
            f"{self._file.label} was compiled for {held}, and cannot take {wanted}. "
            f"Build it again with ranges that hold these shapes: {ADVICE} --profile DIM=MIN:OPT:MAX"
        )

    def refusal(self, stored: StoredPlan, error: Exception) -> TrtEpError:
        """Returns the error for a plan in the file that TensorRT refuses, which says what to run."""
        return DeviceError(f"An engine of {self._file.label} does not load: {error}. Build it again with: {ADVICE}")

    def close(self) -> None:
        """Lets go of the plans, which may keep their files mapped."""
        self._contents = dataclasses.replace(self._contents, plans={})

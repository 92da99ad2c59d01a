"""Finds the shapes with which feeds reach a partition, by running the model on ONNX Runtime as far as that."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from trt_ep.compiler.source import Source
from trt_ep.errors import DeviceError, OptionError, SessionClosed, StrictError, TrtEpError
from trt_ep.shapes.samples import sample_feeds
from trt_ep.shapes.user_profiles import UserProfile
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import Shapes

log = logging.getLogger("trt_ep")


class Sample(NamedTuple):
    """Inputs that an engine is built for: a real run's, or made-up ones."""

    shapes: Shapes  # Those of the engine's inputs.
    feeds: Mapping[str, object]  # The model's inputs, on the host.
    outputs: tuple[str, ...] = ()  # The model's outputs that a real run asked for.
    inputs: Mapping[str, Array] | None = None  # The engine's own inputs, if `verify` will check it on them.


def sample_from(
    source: Source, partitioning: Partitioning, partition: Partition, feeds: Mapping[str, object]
) -> Sample | None:
    """Returns the sample that these feeds give the partition, or None if they do not take its branch."""
    inputs = source.inputs_of(partitioning, partition, feeds)
    if inputs is None:
        return None
    return Sample(partition.network.sizes_of(list(inputs.values())), feeds)


def made_up_sample(
    source: Source, partitioning: Partitioning, partition: Partition, profiles: Sequence[UserProfile]
) -> Sample | None:
    """Returns a sample at the first profile's usual shapes, or None if no such inputs reach the partition."""
    # A merged decoder takes one branch at its first step, and the other from then on.
    for first_step in (False, True) if partition.guard else (False,):
        with tolerating_unfit_samples():
            feeds = sample_feeds(partitioning.inputs, profiles, {}, {}, first_step)
            sample = sample_from(source, partitioning, partition, feeds)
            if sample:
                return sample
    return None


@contextmanager
def tolerating_unfit_samples() -> Iterator[None]:
    """Logs and swallows an error that made-up inputs can cause, since a real run may yet succeed."""
    try:
        yield
    except (SessionClosed, DeviceError, OptionError, StrictError):
        raise
    except TrtEpError as error:
        log.info("An engine waits for a run, since sample inputs gave: %s", error)

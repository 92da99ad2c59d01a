"""Joins the requests of one of Ray's batches along their first axis, and splits the results."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from trt_ep.api.session import InferenceSession
from trt_ep.errors import OptionError, TrtEpError
from trt_ep.spec.dtypes import Array

Tensors = Mapping[str, Array]
Outcome = list[Array] | TrtEpError
"""One request's outputs, or its error."""


def check_batchable(session: InferenceSession) -> None:
    """Raises OptionError unless the model's requests can be joined along their first axis."""
    for arg in (*session.get_inputs(), *session.get_outputs()):
        if not arg.shape or isinstance(arg.shape[0], int):
            raise OptionError(f"max_batch_size needs a free first dimension on every tensor, and {arg.name!r} has none")
    if session.get_overridable_initializers():
        raise OptionError("max_batch_size cannot be used with a model whose initializers can be overridden")


async def run_batch(session: InferenceSession, requests: Sequence[Tensors]) -> list[Outcome]:
    """Returns each request's outcome. An error is returned, because raising it would fail the whole batch."""
    groups = _joinable_groups(requests)
    runs = [_run_joined(session, [requests[position] for position in group]) for group in groups]
    outcomes: dict[int, Outcome] = {}
    for group, results in zip(groups, await asyncio.gather(*runs), strict=True):
        outcomes.update(zip(group, results, strict=True))
    return [outcomes[position] for position in range(len(requests))]


def _joinable_groups(requests: Sequence[Tensors]) -> list[list[int]]:
    """Returns the positions of the requests, grouped by all their sizes after the first. Nothing is padded."""
    groups: dict[object, list[int]] = {}
    for position, feeds in enumerate(requests):
        row_counts = {len(value) for value in feeds.values()}
        if len(row_counts) == 1:
            shapes = tuple(sorted((name, value.shape[1:]) for name, value in feeds.items()))
            groups.setdefault(shapes, []).append(position)
        else:  # Its inputs differ in their first size, so its share of a joint result would be unknown.
            groups[position] = [position]
    return list(groups.values())


async def _run_joined(session: InferenceSession, requests: Sequence[Tensors]) -> list[Outcome]:
    """Runs the requests as one. If that fails, each runs alone, so that only the one at fault gets the error."""
    if len(requests) > 1:
        row_counts = [len(next(iter(feeds.values()))) for feeds in requests]
        *boundaries, total = itertools.accumulate(row_counts)
        with suppress(TrtEpError):
            joined = {name: np.concatenate([feeds[name] for feeds in requests]) for name in requests[0]}
            outputs = await session.arun(None, joined)
            if all(output.shape[:1] == (total,) for output in outputs):
                pieces = [np.split(output, boundaries) for output in outputs]
                return [list(of_one_request) for of_one_request in zip(*pieces, strict=True)]
    outcomes: list[Outcome] = []
    for feeds in requests:
        try:
            outcomes.append(await session.arun(None, feeds))
        except TrtEpError as error:
            outcomes.append(error)
    return outcomes

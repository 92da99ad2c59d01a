"""Joins the requests of one of Ray's batches along their first axis, and splits the results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trt_ep.api.session import InferenceSession
from trt_ep.errors import OptionError, TrtEpError

Tensors = Mapping[str, Any]


def check_batchable(session: InferenceSession) -> None:
    """Raises OptionError unless the model's requests can be joined along their first axis."""
    for arg in (*session.get_inputs(), *session.get_outputs()):
        if not arg.shape or isinstance(arg.shape[0], int):
            raise OptionError(f"max_batch_size needs a free first dimension on every tensor, and {arg.name!r} has none")
    if session.get_overridable_initializers():
        raise OptionError("max_batch_size cannot be used with a model whose initializers can be overridden")


def group(requests: Sequence[Tensors]) -> list[list[int]]:
    """The positions of requests that can be joined. Nothing is padded."""
    groups: dict[object, list[int]] = {}
    for position, feeds in enumerate(requests):
        has_rows = len({len(value) for value in feeds.values()}) == 1
        key = tuple(sorted((name, value.shape[1:]) for name, value in feeds.items())) if has_rows else position
        groups.setdefault(key, []).append(position)
    return list(groups.values())


async def run_together(session: InferenceSession, requests: Sequence[Tensors]) -> list[Any]:
    """Each request's outputs, or its error. If the joint run fails, each runs alone to find whose fault that is."""
    if len(requests) > 1:
        ends = list(itertools.accumulate(len(next(iter(feeds.values()))) for feeds in requests))
        with suppress(TrtEpError):
            joined = {name: np.concatenate([feeds[name] for feeds in requests]) for name in requests[0]}
            outputs = await session.arun(None, joined)
            if all(output.shape[:1] == (ends[-1],) for output in outputs):
                return [list(parts) for parts in zip(*(np.split(output, ends[:-1]) for output in outputs), strict=True)]
    results: list[Any] = []
    for feeds in requests:
        try:
            results.append(await session.arun(None, feeds))
        except TrtEpError as error:
            results.append(error)
    return results

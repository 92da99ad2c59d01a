"""A partitioning as the payloads of a cache entry: JSON, and then each fallback partition's model and weights."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from trt_ep.spec.digest import Bytes
from trt_ep.spec.partitioning import Partitioning, Subgraph
from trt_ep.store import schemas
from trt_ep.store.consistency import check_partitioning


def encode(partitioning: Partitioning) -> list[Bytes]:
    """A partitioning's payloads, in the form of the present rules."""
    fields = schemas.PARTITIONING.encode(partitioning)
    fields["fallbacks"] = [(index, list(each.weights)) for index, each in partitioning.fallbacks.items()]
    blobs = (blob for each in partitioning.fallbacks.values() for blob in (each.model, *each.weights.values()))
    return [json.dumps(fields).encode(), *blobs]


def decode(payloads: Sequence[memoryview], rules: int) -> Partitioning:
    """The partitioning in payloads that this version of the rules wrote. Raises one of MALFORMED."""
    blobs = iter(payloads)
    fields = json.loads(bytes(next(blobs)))
    fallbacks = {
        index: Subgraph(bytes(next(blobs)), {name: next(blobs) for name in weights})
        for index, weights in fields.pop("fallbacks")
    }
    partitioning = schemas.PARTITIONING.decode(fields if rules > 1 else _migrate_layout(fields))
    check_partitioning(partitioning := dataclasses.replace(partitioning, fallbacks=fallbacks))
    return partitioning


def _migrate_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew nodes by position. That is dropped: its partitionings are served, and never built from."""
    for step in layout["steps"]:
        step["nodes"], step["network"] = len(step["nodes"]), step["network"] or {}
        step["digests"] = [step.pop("graph_digest"), step.pop("weights_digest")]
    return {"signature": layout["signature"], "symbols": layout["symbols"], "partitions": layout["steps"], "rules": 1}

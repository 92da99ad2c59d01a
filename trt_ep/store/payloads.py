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
    """Returns a partitioning's payloads, in the form of the present rules."""
    fields = schemas.PARTITIONING.encode(partitioning)
    fields["fallbacks"] = [(index, list(each.weights)) for index, each in partitioning.fallbacks.items()]
    blobs = (blob for each in partitioning.fallbacks.values() for blob in (each.model, *each.weights.values()))
    return [json.dumps(fields).encode(), *blobs]


def decode(payloads: Sequence[memoryview], rules: int) -> Partitioning:
    """Returns the partitioning in payloads that were written under this version of the rules.

    Raises one of MALFORMED if they hold none.
    """
    blobs = iter(payloads)
    fields = json.loads(bytes(next(blobs)))
    fallbacks = {
        index: Subgraph(bytes(next(blobs)), {name: next(blobs) for name in weights})
        for index, weights in fields.pop("fallbacks")
    }
    if rules == 1:
        fields = _migrate_layout(fields)
    partitioning = dataclasses.replace(schemas.PARTITIONING.decode(fields), fallbacks=fallbacks)
    check_partitioning(partitioning)
    return partitioning


def _migrate_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """Converts a "layout", which is what version 1 of the rules stored, to the fields of a partitioning.

    A layout lists each step's nodes by position. Only their number is kept, since no engine is built from a layout.
    """
    for step in layout["steps"]:
        step["nodes"] = len(step["nodes"])
        step["network"] = step["network"] or {}
        step["digests"] = [step.pop("graph_digest"), step.pop("weights_digest")]
    return {"signature": layout["signature"], "symbols": layout["symbols"], "partitions": layout["steps"], "rules": 1}

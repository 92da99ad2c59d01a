"""The passes that every model goes through before it is partitioned, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from trt_ep.graph.fold import fold_constants, lift_constants
from trt_ep.graph.infer import infer
from trt_ep.graph.load import load
from trt_ep.graph.model import Graph
from trt_ep.graph.rewrites.add_zeros import drop_added_zeros
from trt_ep.host.model_file import ModelFile


def prepare(file: ModelFile, overridden: Collection[str], session_options: Any) -> Graph:
    graph = load(file, overridden)
    lift_constants(graph)
    fold_constants(graph)
    drop_added_zeros(graph)
    infer(graph, session_options)

    # Callers see the outputs as declared, with gaps filled in.
    outputs = tuple(
        dataclasses.replace(
            spec,
            type=spec.type or graph.spec(spec.name).type,
            shape=graph.spec(spec.name).shape if spec.shape is None else spec.shape,
        )
        for spec in graph.signature.outputs
    )
    graph.signature = dataclasses.replace(graph.signature, outputs=outputs)
    return graph


def prepare_for_fallback(file: ModelFile, overridden: Collection[str]) -> Graph:
    """For a model that goes to ONNX Runtime whole, which has passes of its own."""
    graph = load(file, overridden)
    signature = graph.signature
    graph.specs = {spec.name: spec for spec in (*signature.inputs, *signature.overridable, *signature.outputs)}
    return graph

"""Learns from one run on ONNX Runtime the ranks that inference cannot find, and the sizes that it gets wrong."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from trt_ep.compiler.source import Source
from trt_ep.graph.known_bugs import UNKNOWN_RANK
from trt_ep.graph.partition.probe import probe
from trt_ep.graph.shapes.learned import learn, with_varying_rank
from trt_ep.spec.partitioning import Constraints


def learned_from(source: Source, earlier: Constraints, feeds: Mapping[str, object], is_real: bool) -> Constraints:
    """Returns the constraints with what these feeds show. Raises ONNX Runtime's error if they do not suit the model.

    Only a real run's feeds tell a rank that may vary.
    """
    observed = probe(source.prepared().refined.copy(), feeds, source.options.session_options)
    constraints = copy.deepcopy(earlier)
    learn(source.prepared(refined_under=earlier).model.graph, observed.shapes, constraints)
    if not is_real:
        constraints.ranks = without_varying_ranks(source, constraints).ranks | earlier.ranks
    if constraints.ranks != earlier.ranks:
        constraints.rejected = {name: why for name, why in earlier.rejected.items() if UNKNOWN_RANK not in why}
    return constraints


def without_varying_ranks(source: Source, earlier: Constraints) -> Constraints:
    """Returns the constraints for a compiled file, which has no fallback for a run that gives a tensor another rank."""
    varying = with_varying_rank(source.prepared().refined.model.graph)
    constraints = copy.deepcopy(earlier)
    constraints.ranks = {name: rank for name, rank in earlier.ranks.items() if name not in varying}
    return constraints

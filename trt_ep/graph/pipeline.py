"""The passes between a partition's own nodes and what TensorRT gets, in order. A new rewrite is one line here."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from trt_ep.graph.lowerings import (
    activations,
    add_zeros,
    clip,
    einsum,
    feature_scaling,
    fused_products,
    log_sum_exp,
    loops,
    narrow_integers,
    normalization,
    pooling,
    quantization,
    resize,
    rotary,
    sequences,
    slices,
    tensor_scatter,
    unused_outputs,
    vectors,
)
from trt_ep.graph.lowerings.attention import exported, group_query_attention, multi_head_attention, standard
from trt_ep.graph.nodes import op_of
from trt_ep.graph.passes import expand, float_sizes, fold, fp16, opset
from trt_ep.graph.rewrite import Rules

PASSES: tuple[Callable[[ir.Model], None], ...] = (
    unused_outputs.rules,
    standard.rules,
    expand.expand_functions,
    loops.rules,
    sequences.rules,
    add_zeros.rules,
    activations.rules,
    fused_products.rules,
    exported.rules,
    group_query_attention.rules,
    multi_head_attention.rules,
    rotary.rules,
    normalization.rules,
    quantization.weight_only_rules,
    quantization.int8_rules,
    tensor_scatter.rules,
    einsum.rules,
    feature_scaling.rules,
    log_sum_exp.rules,
    pooling.rules,
    resize.rules,
    narrow_integers.rules,
    clip.rules,
    vectors.rules,
    slices.rules,
    fold.fold_constants,
    float_sizes.keep_on_host,
    opset.raise_opset,
    fp16.to_fp16,
)


def run_passes(model: ir.Model) -> None:
    """Applies each pass in turn, but spares the graph a walk for each set of rules that has nothing to do in it."""
    ops: set[str] = set()
    for each in PASSES:
        if isinstance(each, Rules):
            ops = ops or set(map(op_of, model.graph.all_nodes()))
            if not each.concerns(ops):
                continue
        each(model)
        ops = set()

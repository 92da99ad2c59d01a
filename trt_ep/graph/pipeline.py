"""The passes between a partition's own nodes and what TensorRT gets, in order. A new rewrite is one line here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from trt_ep.graph.context import ModelContext
from trt_ep.graph.lowerings import (
    activations,
    add_zeros,
    bags,
    clip,
    einsum,
    feature_scaling,
    free_kernels,
    fused_products,
    log_sum_exp,
    loops,
    masked_assignment,
    narrow_integers,
    normalization,
    pooling,
    quantization,
    resize,
    reversed_sums,
    rotary,
    selections,
    sequences,
    slices,
    tensor_scatter,
    transposed_convolution,
    unused_outputs,
    vectors,
)
from trt_ep.graph.lowerings.attention import exported, group_query_attention, multi_head_attention, quantized, standard
from trt_ep.graph.nodes import all_nodes, op_of
from trt_ep.graph.passes import expand, float64, float_sizes, fold, fp16, opset, overflow_flag, widen
from trt_ep.graph.rewrite import Rules

log = logging.getLogger("trt_ep")


@dataclass(frozen=True)
class Pass:
    """One named step, which changes a model in place."""

    name: str
    run: Callable[[ir.Model], None]

    def __call__(self, model: ir.Model) -> None:
        """Runs the step, unless it is a set of rules for operators that the model lacks."""
        context = ModelContext(model)
        if isinstance(self.run, Rules):
            if context.operators is None:
                context.operators = frozenset(map(op_of, all_nodes(model.graph)))
            if not self.run.concerns(context.operators):
                return
        self.run(model)
        context.operators = None
        log.debug("After the pass %r, the graph has %d nodes", self.name, len(model.graph))


PASSES = (
    Pass("float32 in a float16 model", widen.widen),
    Pass("float64 under fp16", float64.to_float32),
    Pass("unused outputs", unused_outputs.rules),
    Pass("standard attention", standard.rules),
    Pass("function bodies", expand.expand_functions),
    Pass("embedding bags", bags.rules),
    Pass("loops", loops.rules),
    Pass("sequences", sequences.rules),
    Pass("added zeros", add_zeros.rules),
    Pass("activations", activations.rules),
    Pass("fused products", fused_products.rules),
    Pass("exported attention", exported.rules),
    Pass("quantized attention", quantized.rules),
    Pass("group query attention", group_query_attention.rules),
    Pass("multi-head attention", multi_head_attention.rules),
    Pass("rotary embeddings", rotary.rules),
    Pass("normalization", normalization.rules),
    Pass("quantized weights", quantization.weight_only_rules),
    Pass("int8", quantization.int8_rules),
    Pass("tensor scatter", tensor_scatter.rules),
    Pass("masked assignment", masked_assignment.rules),
    Pass("reduced selections", selections.rules),
    Pass("transposed convolution", transposed_convolution.rules),
    Pass("free kernels", free_kernels.rules),
    Pass("einsum", einsum.rules),
    Pass("feature scaling", feature_scaling.rules),
    Pass("log-sum-exp", log_sum_exp.rules),
    Pass("pooling", pooling.rules),
    Pass("resize", resize.rules),
    Pass("narrow integers", narrow_integers.rules),
    Pass("clip", clip.rules),
    Pass("vectors", vectors.rules),
    Pass("reversed sums", reversed_sums.rules),
    Pass("slices", slices.rules),
    Pass("constant folding", fold.fold_constants),
    Pass("sizes from floats", float_sizes.keep_on_host),
    Pass("opset", opset.raise_opset),
    Pass("fp16", fp16.to_fp16),
    Pass("overflow flag", overflow_flag.add_overflow_flag),
)


def run_passes(model: ir.Model) -> None:
    """Applies each pass to the model in turn."""
    for each in PASSES:
        each(model)

"""Cuts a set of nodes out as a model of its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trt_ep.graph.nodes import add_constant, all_nodes, attribute, constant, op_of, operands, reads


def copy_of(
    model: ir.Model, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """Returns the nodes as a new model, which can be changed freely.

    The copy shares its weights with the original. It keeps the names, so that errors refer to the user's own.
    """
    used = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    constants = [value for value in used if value.is_initializer() and value not in inputs]
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=constants, opset_imports=model.opset_imports)
    copy = ir.Model(view.clone(), ir_version=model.ir_version)
    copy.meta.update(model.meta)
    return copy


def show_lengths_of_sizes(model: ir.Model) -> None:
    """Lets ONNX Runtime infer the length of each Resize's computed `sizes`, which a cut may have hidden from it.

    ONNX Runtime refuses a Resize if it knows the input's rank but not that length.
    """
    for resize in all_nodes(model.graph):
        if op_of(resize) != "Resize":
            continue
        x, _, scales, sizes = operands(resize, 4)
        given_scales = constant(scales)
        has_scales = scales is not None and (given_scales is None or given_scales.size > 0)
        if sizes is None or sizes.const_value is not None or has_scales:
            continue
        axes = attribute(resize, "axes")
        length = add_constant(model, ir.Tensor(np.array([len(axes) if axes else -1], np.int64)))
        sizes = _insert_before(resize, "Reshape", sizes, length)
        if not axes:  # Broadcasting against one zero for each axis gives the length, whatever the rank is.
            shape = _insert_before(resize, "Shape", x)
            sizes = _insert_before(resize, "Add", sizes, _insert_before(resize, "Sub", shape, shape))
        resize.replace_input_with(3, sizes)


def _insert_before(reader: ir.Node, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    result = ir.Value(name=f"{reader.name}/{op_type} for its sizes")
    reader.prepend(ir.node(op_type, inputs, outputs=[result], name=result.name))
    return result

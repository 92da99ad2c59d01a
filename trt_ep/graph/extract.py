"""Cuts a set of nodes out as a model of its own."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trt_ep.graph.nodes import reads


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

"""Corrects the rules of onnx-shape-inference that guess at a free axis.

It takes `x[:512]` to have exactly 512 elements, and a Squeeze without axes never to drop a free one.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from trt_ep.graph.nodes import constant, op_of, operands

_DOMAIN = "trt_ep"  # The library's registry serves the whole process, so its own rules stay as they are.


def correct_rules(outline: ir.Model) -> None:
    """Has the library use the rules below, in a model that serves only inference."""
    opset = outline.opset_imports.get("", 0)
    outline.opset_imports[_DOMAIN] = opset
    for node in outline.graph.all_nodes():
        if op_of(node) == "Squeeze" or (op_of(node) == "Slice" and opset >= 10):
            node.domain = _DOMAIN


def restore_domains(outline: ir.Model) -> None:
    """Undoes `correct_rules`."""
    for node in outline.graph.all_nodes():
        if node.domain == _DOMAIN:
            node.domain = ""


@registry.register(_DOMAIN, "Squeeze", since_version=1)  # type: ignore[untyped-decorator]
def _infer_squeeze(context: ShapeInferenceContext, node: ir.Node) -> None:
    data, axes = operands(node, 2)
    assert data is not None
    has_known_axes = "axes" in node.attributes or (
        axes is not None and ir.convenience.get_const_tensor(axes) is not None
    )
    if has_known_axes or (axes is None and data.shape is not None and data.shape.is_static()):
        registry.get("", "Squeeze", context.opset)(context, node)


@registry.register(_DOMAIN, "Slice", since_version=10)  # type: ignore[untyped-decorator]
def _infer_slice(context: ShapeInferenceContext, node: ir.Node) -> None:
    result = node.outputs[0]
    known = result.shape
    result.shape = None
    registry.get("", "Slice", context.opset)(context, node)
    found: ir.Shape | None = result.shape
    result.shape = known
    if found is not None:
        context.set_shape(result, ir.Shape(_corrected(context, node, list(found))))


def _corrected(
    context: ShapeInferenceContext, node: ir.Node, sizes: list[int | ir.SymbolicDim]
) -> list[int | ir.SymbolicDim]:
    data, *given = operands(node, 5)
    assert data is not None
    assert data.shape is not None
    starts, _, axes, steps = (_integers(context, value) for value in given)
    # The library takes axes and steps that it cannot read for the default ones.
    if starts is None or (given[2] is not None and axes is None) or (given[3] is not None and steps is None):
        sliced = range(len(sizes)) if axes is None else [axis % len(sizes) for axis in axes]
        return [context.new_symbolic_dim() if axis in sliced else size for axis, size in enumerate(data.shape)]
    for start, axis, step in zip(starts, axes or range(len(starts)), steps or [1] * len(starts), strict=False):
        whole = data.shape[axis]
        most = sizes[axis]
        if not isinstance(whole, ir.SymbolicDim) or not isinstance(most, int) or most == 0:
            continue
        if str(whole.value).isdigit():  # The library leaves a formula that has come out as a number symbolic.
            sizes[axis] = min(most, len(range(start, int(str(whole.value)), step)))
        else:
            left = f"Max(0, floor((({whole.value}) - {start - step + 1}) / {step}))"
            sizes[axis] = ir.SymbolicDim(f"Min({most}, {whole.value if (start, step) == (0, 1) else left})")
    return sizes


def _integers(context: ShapeInferenceContext, value: ir.Value | None) -> list[int] | None:
    """Returns the elements of a vector, or None unless they are all known."""
    contents = constant(value)
    if contents is not None:
        return list(map(int, contents.ravel()))
    elements = None if value is None else context.get_symbolic_value(value)
    return list(elements) if elements is not None and all(isinstance(each, int) for each in elements) else None

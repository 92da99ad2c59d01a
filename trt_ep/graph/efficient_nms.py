"""EfficientNMS_TRT, the TensorRT plugin with which detectors end: its types, and its meaning in standard operators.

Editions that have the plugin get the node as it is. ONNX Runtime has no kernel for it, and gets a function.
"""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.errors import InvalidGraph
from trt_ep.graph.context import Fact, MetaView, ValueContext
from trt_ep.graph.nodes import attribute, label

OPERATOR = "EfficientNMS_TRT"
_DOMAIN = "trt.plugins"
_CANDIDATES = 5000  # The plugin considers only this many of an image's best scores.
_OLDEST_OPSET = 11
_DEFAULTS = {"score_threshold": 0.5, "iou_threshold": 0.5, "max_output_boxes": 100, "background_class": -1}
_NUMBERS: dict[str, object] = {"zero": [0], "one": [1], "two": [2], "four": [4], "image_and_box": [0, 2]}
_NUMBERS |= {"scalar_zero": 0, "scalar_one": 1, "scalar_two": 2, "half": np.float32(0.5), "lowest": np.float32("-inf")}

# These use only operators that mean the same in every opset from 11 on, since a function shares its model's opset.
# Empty inputs take a branch of their own, since TopK crashes older ONNX Runtimes on them.
_FRAME = """
    shape = Shape(scores)  batch = Gather(shape, zero)  elements = Size(scores)  is_empty = Equal(elements, scalar_zero)
    out_table = Concat<axis=0>(batch, most)  zeros = ConstantOfShape(out_table)
    out_quads = Concat<axis=0>(batch, most, four)  no_boxes = ConstantOfShape(out_quads)
    is_found, found_boxes, found_scores, found_classes = If(is_empty) <
        then_branch = nothing () => (none_0, none_1, none_2, none_3) {{
            none_0 = Identity(zeros)  none_1 = Identity(no_boxes)  none_2 = Identity(zeros)  none_3 = Identity(zeros)
        }},
        else_branch = search () => (kept, out_boxes, out_scores, out_classes) {{ {search} }}>
    running = CumSum(is_found, scalar_one)  total = Gather<axis=1>(running, last)  num_detections = Cast<to=6>(total)
    detection_boxes = Cast<to={dtype}>(found_boxes)  detection_scores = Cast<to={dtype}>(found_scores)
    detection_classes = Cast<to=6>(found_classes)
"""
_CHOOSE_CANDIDATES = """
    anchor_count = Gather(shape, one)  class_count = Gather(shape, two)  class_total = Gather(shape, scalar_two)
    all_classes = Range(scalar_zero, class_total, scalar_one)  every = Mul(anchor_count, class_count)
    few = Less(every, most_candidates)  count = Where(few, every, most_candidates)
    wide_scores = Cast<to=1>(scores)  cube = Concat<axis=0>(batch, anchor_count, class_count)
    by_class = Reshape(wide_scores, cube)  is_background = Equal(all_classes, background)
    foreground = Where(is_background, lowest, by_class)  flat_scores = Flatten<axis=1>(foreground)
    best, place = TopK(flat_scores, count)  anchor = Div(place, class_count)  class = Mod(place, class_count)
    column = Concat<axis=0>(batch, count, one)  quads = Concat<axis=0>(batch, count, four)
    best_column = Reshape(best, column)  best_row = Transpose<perm=[0, 2, 1]>(best_column)
    box_shape = Shape(boxes)  box_third = Gather(box_shape, two)  box_rank = Shape(box_shape)
    has_class_axis = Equal(box_rank, four)  per_anchor = Where(has_class_axis, box_third, one)
    box_count = Mul(anchor_count, per_anchor)  box_rows = Concat<axis=0>(batch, box_count, four)
    wide_boxes = Cast<to=1>(boxes)  flat_boxes = Reshape(wide_boxes, box_rows)
    shared = Equal(per_anchor, one)  box_place = Where(shared, anchor, place)
    box_column = Reshape(box_place, column)  box_index = Expand(box_column, quads)
    coded = GatherElements<axis=1>(flat_boxes, box_index)
    coded_first = Slice(coded, zero, two, two)  coded_second = Slice(coded, two, four, two)
"""
_CHOOSE_ANCHORS = """
    wide_anchors = Cast<to=1>(anchors)  anchor_rows = Concat<axis=0>(batch, anchor_count, four)
    all_anchors = Expand(wide_anchors, anchor_rows)  anchor_column = Reshape(anchor, column)
    anchor_index = Expand(anchor_column, quads)  prior = GatherElements<axis=1>(all_anchors, anchor_index)
    prior_first = Slice(prior, zero, two, two)  prior_second = Slice(prior, two, four, two)
"""
_CENTRES_TO_CORNERS = "reach = Mul(size, half)  first = Sub(centre, reach)  second = Add(centre, reach)"
# The key says whether boxes are given as centres and sizes, and whether there are anchors.
_DECODE = {
    (False, False): "first = Identity(coded_first)  second = Identity(coded_second)",
    (False, True): """
        coded_low = Min(coded_first, coded_second)  prior_low = Min(prior_first, prior_second)
        coded_high = Max(coded_first, coded_second)  prior_high = Max(prior_first, prior_second)
        first = Add(coded_low, prior_low)  second = Add(coded_high, prior_high)""",
    (True, False): f"centre = Identity(coded_first)  size = Identity(coded_second)  {_CENTRES_TO_CORNERS}",
    (True, True): f"""
        shift = Mul(coded_first, prior_second)  centre = Add(shift, prior_first)
        growth = Exp(coded_second)  size = Mul(growth, prior_second)  {_CENTRES_TO_CORNERS}""",
}
_ALL_CLASSES_COMPETE = "competing = Identity(best_row)"
_EACH_CLASS_ALONE = """
    class_column = Reshape(class, column)  class_row = Transpose<perm=[0, 2, 1]>(class_column)
    each_class = Flatten<axis=1>(all_classes)  is_own = Equal(class_row, each_class)
    competing = Where(is_own, best_row, lowest)
"""
# Each kept candidate gets a rank of 1 or more. Rows of zeros follow with a rank of one half, and fill what is left.
_SUPPRESS_AND_PAD = """
    corners = Concat<axis=2>(first, second)
    chosen = NonMaxSuppression(corners, competing, most, overlap, least)
    chosen_at = Gather<axis=1>(chosen, image_and_box)  chosen_box = Gather<axis=1>(chosen, scalar_two)
    from_last = Sub(count, chosen_box)  chosen_rank = Cast<to=1>(from_last)
    table = Concat<axis=0>(batch, count)  no_ranks = ConstantOfShape(table)
    ranks = ScatterND(no_ranks, chosen_at, chosen_rank)
    halves = Add(zeros, half)  all_ranks = Concat<axis=1>(ranks, halves)
    rank, order = TopK(all_ranks, most)  is_kept = Greater(rank, half)  kept = Cast<to=1>(is_kept)
    padded_scores = Concat<axis=1>(confidence, zeros)  out_scores = GatherElements<axis=1>(padded_scores, order)
    float_class = Cast<to=1>(class)  padded_classes = Concat<axis=1>(float_class, zeros)
    out_classes = GatherElements<axis=1>(padded_classes, order)  padded_boxes = Concat<axis=1>(corners, no_boxes)
    out_column = Concat<axis=0>(batch, most, one)  order_column = Reshape(order, out_column)
    order_index = Expand(order_column, out_quads)  out_boxes = GatherElements<axis=1>(padded_boxes, order_index)
"""


class _PluginContext(MetaView):
    is_typed = Fact(False)


def normalize_nodes(model: ir.Model) -> None:
    """Moves each of the plugin's nodes to one domain, since exporters give it any. Raises ValueError for a bad node."""
    for node in _nodes(model):
        if len(list(filter(None, node.inputs))) not in (2, 3) or None in node.inputs[:2] or len(node.outputs) != 4:
            raise ValueError(f"{label(node)} needs boxes, scores and optionally anchors, and has four outputs")
        if attribute(node, "max_output_boxes", 1) < 1:
            raise ValueError(f"{label(node)} needs a max_output_boxes of 1 or more")
        node.domain = _DOMAIN
        model.opset_imports.setdefault(_DOMAIN, 1)


def type_outputs(model: ir.Model) -> bool:
    """Types the results of each node whose boxes have a type by now. Returns whether it typed any."""
    untyped = (node for node in _nodes(model) if not _PluginContext(node).is_typed)
    ready = [node for node in untyped if node.inputs[0] and node.inputs[0].dtype]
    for node in ready:
        boxes = node.inputs[0]
        assert boxes is not None
        assert boxes.dtype is not None
        batch = boxes.shape[0] if boxes.shape else None
        most = attribute(node, "max_output_boxes", _DEFAULTS["max_output_boxes"])
        dtypes = (ir.DataType.INT32, boxes.dtype, boxes.dtype, ir.DataType.INT32)
        for value, dtype, sizes in zip(node.outputs, dtypes, ([1], [most, 4], [most], [most]), strict=True):
            value.type = ir.TensorType(dtype)
            value.shape = ir.Shape([batch, *sizes])
        _PluginContext(node).is_typed = True
    return bool(ready)


def functions_for(model: ir.Model) -> list[onnx.FunctionProto]:
    """Gives each node an operator name of its own, and returns the functions that define those."""
    functions = []
    for count, node in enumerate(_nodes(model)):
        opset = model.opset_imports.setdefault("", _OLDEST_OPSET)
        if opset < _OLDEST_OPSET:
            raise InvalidGraph(
                f"{label(node)} needs TensorRT's plugin of that name, which TensorRT-RTX lacks. "
                f"To run without the plugin, export the model with opset {_OLDEST_OPSET} or later"
            )
        node.op_type = f"{OPERATOR}_{count}"
        functions.append(_function(node, opset))
        node.attributes.clear()
    return functions


def _nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type == OPERATOR]


def _function(node: ir.Node, opset: int) -> onnx.FunctionProto:
    has_anchors = len(node.inputs) > 2 and node.inputs[2] is not None
    sigmoid = attribute(node, "score_activation")
    steps = (
        _CHOOSE_CANDIDATES,
        _CHOOSE_ANCHORS if has_anchors else "",
        _DECODE[bool(attribute(node, "box_coding")), has_anchors],
        _ALL_CLASSES_COMPETE if attribute(node, "class_agnostic") else _EACH_CLASS_ALONE,
        f"confidence = {'Sigmoid' if sigmoid else 'Identity'}(best)",
        _SUPPRESS_AND_PAD,
    )
    body = _FRAME.format(search=" ".join(steps), dtype=int(_float_type(node)))
    function = onnx.parser.parse_function(
        f'<domain: "{_DOMAIN}", opset_import: ["": {opset}]> {node.op_type} (boxes, scores, anchors)'
        f" => (num_detections, detection_boxes, detection_scores, detection_classes) {{ {body} }}"
    )
    del function.input[len(node.inputs) :]
    for name, value in _constants(node).items():
        tensor = onnx.numpy_helper.from_array(np.asarray(value))
        function.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
    return function


def _constants(node: ir.Node) -> dict[str, object]:
    least, overlap, most, background = (attribute(node, name, default) for name, default in _DEFAULTS.items())
    if attribute(node, "score_activation"):
        least = _logit(least)
    # The plugin's two thresholds are inclusive, and those of NonMaxSuppression are not.
    least, overlap = np.nextafter(np.array([least, overlap], np.float32), np.float32(-np.inf))
    counts = {"most": [most], "last": [most - 1], "most_candidates": [_CANDIDATES], "background": background}
    return _NUMBERS | counts | {"least": [least], "overlap": np.clip([overlap], 0, 1)}


def _logit(probability: float) -> float:
    if probability <= 0:
        return -math.inf
    if probability >= 1:
        return math.inf
    return math.log(probability / (1 - probability))


def _float_type(node: ir.Node) -> ir.DataType:
    """Returns the type of the boxes and scores. In a model that was not analysed, only the file declares it."""
    for value in filter(None, (*node.inputs[:2], *node.outputs[1:3])):
        if value.dtype:
            return value.dtype
        declared = ValueContext(value).declared_type
        if declared is not None and declared.tensor_type.elem_type:
            return ir.DataType(declared.tensor_type.elem_type)
    return ir.DataType.FLOAT

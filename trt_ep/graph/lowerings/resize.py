"""`tf_half_pixel_for_nn` is `half_pixel` plus one half, which a nearest neighbour's rounding can take in."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute
from trt_ep.graph.rewrite import OPSET, Results, Rules, Unsupported, Writer

_ROUNDING_AFTER_THE_SHIFT = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}

rules = Rules()


@rules.on("Resize")
def _tensorflow_nearest(op: Writer, node: ir.Node) -> Results:
    if attribute(node, "coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return None
    rounding = _ROUNDING_AFTER_THE_SHIFT.get(attribute(node, "nearest_mode", "round_prefer_floor"))
    if attribute(node, "mode", "nearest") != "nearest" or not rounding:
        raise Unsupported("TensorRT has tf_half_pixel_for_nn only as TensorFlow does; export with half_pixel")
    attributes = {**node.attributes, "coordinate_transformation_mode": "half_pixel", "nearest_mode": rounding}
    return op.node("Resize", node.inputs, attributes, version=node.version or OPSET).outputs

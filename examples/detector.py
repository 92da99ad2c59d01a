"""A small detector with random weights: convolutions, then NonMaxSuppression, then a classifier for each box.

python examples/detector.py detector.onnx
"""

from __future__ import annotations

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
detector (float[1, 3, height, width] image) => (float[found, 4] boxes, float[found, 10] classes) {
    c1 = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(image, stem)
    r1 = Relu(c1)
    c2 = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(r1, trunk)
    r2 = Relu(c2)
    grid = Reshape(r2, by_cell)
    cells = Transpose<perm=[0, 2, 1]>(grid)
    raw_boxes = MatMul(cells, box_head)
    candidates = Sigmoid(raw_boxes)
    raw_scores = MatMul(score_head, grid)
    scores = Sigmoid(raw_scores)
    kept = NonMaxSuppression<center_point_box=1>(candidates, scores, most, overlap)
    chosen = Gather<axis=1>(kept, box_column)
    picked_boxes = Gather<axis=1>(candidates, chosen)
    boxes = Squeeze(picked_boxes, first_axis)
    picked = Gather<axis=1>(cells, chosen)
    features = Squeeze(picked, first_axis)
    hidden = MatMul(features, widen)
    active = Relu(hidden)
    logits = MatMul(active, classify)
    classes = Softmax(logits)
}
"""


def make_detector() -> bytes:
    random = np.random.default_rng(0)
    shapes = {"stem": (32, 3, 3, 3), "trunk": (64, 32, 3, 3), "box_head": (64, 4), "score_head": (1, 64)}
    shapes |= {"widen": (64, 512), "classify": (512, 10)}
    constants = {name: random.normal(0, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
    constants |= {"by_cell": np.array([1, 64, -1]), "most": np.array([20]), "overlap": np.array([0.3], np.float32)}
    constants |= {"box_column": np.array(2), "first_axis": np.array([0])}
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model.SerializeToString()


def make_image(size: int, seed: int = 0) -> dict[str, np.ndarray]:
    return {"image": np.random.default_rng(seed).standard_normal((1, 3, size, size), np.float32)}


def assert_same_detections(
    boxes: np.ndarray, classes: np.ndarray, right_boxes: np.ndarray, right_classes: np.ndarray
) -> None:
    """A GPU rounds products to TF32, so boxes with nearly equal scores swap, and one may then suppress another."""
    found, right = np.hstack([boxes, classes]), np.hstack([right_boxes, right_classes])
    has_twin = np.abs(found[:, None] - right[None]).max(axis=2, initial=0).min(axis=1, initial=np.inf) < 2e-2
    if has_twin.sum() < 0.75 * max(len(found), len(right)):
        raise AssertionError(f"Only {has_twin.sum()} of {len(found)} boxes are among ONNX Runtime's {len(right)}")


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        file.write(make_detector())

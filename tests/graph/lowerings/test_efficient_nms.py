"""EfficientNMS_TRT, held to the algorithm that NVIDIA documents, since ONNX Runtime has no kernel to compare with."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_near, examples
from support import floats, lower, make_model, ops_on, run_python

import trt_ep

SETTINGS = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_output_boxes": 6, "background_class": -1}
SETTINGS |= {"score_activation": 0, "box_coding": 0, "class_agnostic": 0}


def detector(domain="TRT", opset=12, name="float", box_shape="B,N,4", imported=True, constants=None, **settings):
    attributes = ", ".join(f"{key}={value}" for key, value in (SETTINGS | settings).items())
    model = make_model(
        f"""({name}[{box_shape}] b, {name}[B,N,C] s) =>
        (int32[B,1] count, {name}[B,?,4] boxes, {name}[B,?] scores, int32[B,?] classes) {{ same = Identity(s)
        count, boxes, scores, classes = EfficientNMS_TRT<{attributes}>(b, same{", anchors" * bool(constants)}) }}""",
        opset,
        f', "{domain}": 1' if domain and imported else "",
        **constants or {},
    )
    model.graph.node[-1].domain = domain
    return model


def ordered(boxes):
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def overlap(one, other):
    one, other = ordered(one), ordered(other)
    common = np.prod(np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0))
    return common and common / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - common)


def expected(b, s, anchors=None, **settings):
    settings = SETTINGS | settings
    b = np.broadcast_to(b if b.ndim == 4 else b[:, :, None], (*s.shape, 4))
    if anchors is not None and settings["box_coding"]:
        centre, size = anchors[:, :, None, :2], anchors[:, :, None, 2:]
        b = np.concatenate([b[..., :2] * size + centre, np.exp(b[..., 2:]) * size], -1)
    elif anchors is not None:
        b = ordered(b) + ordered(anchors[:, :, None])
    if settings["box_coding"]:
        b = np.concatenate([b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2], -1)
    s, table = 1 / (1 + np.exp(-s)) if settings["score_activation"] else s, (len(s), settings["max_output_boxes"])
    count, boxes = np.zeros((len(s), 1), np.int32), np.zeros((*table, 4), b.dtype)
    scores, classes = np.zeros(table, s.dtype), np.zeros(table, np.int32)
    for image in range(len(s)):
        for anchor, kind in sorted(np.ndindex(s.shape[1:]), key=lambda at: -s[image][at]):
            box, score, n = b[image, anchor, kind], s[image, anchor, kind], count[image, 0]
            rivals = [boxes[image, i] for i in range(n) if settings["class_agnostic"] or classes[image, i] == kind]
            wanted = n < table[1] and score >= settings["score_threshold"] and kind != settings["background_class"]
            if wanted and all(overlap(box, rival) < settings["iou_threshold"] for rival in rivals):
                boxes[image, n], scores[image, n], classes[image, n], count[image] = box, score, kind, n + 1
    return count, boxes, scores, classes


DRAWN_SETTINGS = st.fixed_dictionaries(
    {name: st.integers(0, 1) for name in ("score_activation", "box_coding", "class_agnostic")}
    | {"score_threshold": st.sampled_from([0.0, 0.4, 0.9]), "iou_threshold": st.sampled_from([0.05, 0.3, 1.0])}
    | {"max_output_boxes": st.sampled_from([1, 7, 50]), "background_class": st.integers(-1, 2)}
)


@examples(25)
@given(DRAWN_SETTINGS, st.sampled_from([(), (1,), (3,)]), st.sampled_from([0, 1, 2]), st.sampled_from([11, 13, 18, 21]))
def test_every_setting_and_layout(settings, class_axis, anchor_images, opset):
    feed = {"b": floats(2, 12, *class_axis, 4), "s": floats(2, 12, 3)}
    constants = {"anchors": floats(anchor_images, 12, 4, seed=1)} if anchor_images else {}
    box_shape = f"B,N,{'?,' * len(class_axis)}4"
    model = detector(opset=opset, box_shape=box_shape, constants=constants, **settings)
    with trt_ep.InferenceSession(model, providers=["CPUExecutionProvider"]) as session:
        assert_near(session.run(None, feed), expected(**feed, **constants, **settings), 1e-5)


@pytest.mark.parametrize(
    ("domain", "imported"), [("", True), ("TRT", True), ("trt", False), ("trt.plugins", True), ("mmdeploy", True)]
)
@pytest.mark.small_engines
def test_without_the_plugin_only_that_node_is_on_the_fallback(open_emulated, domain, imported):
    session = open_emulated(detector(domain, imported=imported))
    for batch, boxes in ((2, 9), (1, 1), (1, 0), (0, 3))[: 4 if domain == "TRT" else 1]:
        feed = {"b": floats(batch, boxes, 4), "s": floats(batch, boxes, 2)}
        assert_near(session.run(None, feed), expected(**feed), 0)
    assert ops_on(session, "fallback") == {"EfficientNMS_TRT"}


@pytest.mark.small_engines
def test_thresholds_are_inclusive_and_float16_stays_float16(open_emulated):
    feed = {"b": np.float16([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]), "s": np.float16([[[0.9], [0.8], [0.25]]])}
    results = open_emulated(detector(name="float16")).run(None, feed)
    assert_near(results, expected(**feed), 0)
    assert results[2][0, :3].tolist() == [np.float16(0.9), 0.25, 0]


@pytest.mark.small_engines
def test_nodes_after_it_are_typed_and_on_tensorrt(open_emulated):
    model = make_model(
        """(float[1,9,4] b, float[1,9,2] s) => (y) { count, boxes, scores, classes =
        EfficientNMS_TRT<score_threshold=0.25, max_output_boxes=6>(b, s) y = Neg(boxes) }"""
    )
    session, feed = open_emulated(model), {"b": floats(1, 9, 4), "s": floats(1, 9, 2)}
    assert_near(session.run(None, feed), [-expected(**feed)[1]], 0)
    assert (ops_on(session, "tensorrt"), session.get_outputs()[0].shape) == ({"Neg"}, [1, 6, 4])


def test_the_node_reaches_the_plugin_registry_with_its_attributes(tmp_path):
    """TensorRT-RTX cannot add a plugin to a network, so this follows the parser only as far as the plugin's creator."""
    pytest.importorskip("tensorrt_rtx")
    code = """
    import os, sys, numpy as np, tensorrt_rtx as trt

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self):
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = "EfficientNMS_TRT", "1", ""
            self.most = trt.PluginField("max_output_boxes", np.int32([0]), trt.PluginFieldType.INT32)
            self.field_names = trt.PluginFieldCollection([self.most])

        def create_plugin(self, name, fields, phase):
            print(fields[0].name, fields[0].data[0], flush=True)
            os._exit(0)

    builder = trt.Builder(logger := trt.Logger(trt.Logger.INTERNAL_ERROR))
    trt.get_plugin_registry().register_creator(creator := Creator(), "")
    trt.OnnxParser(network := builder.create_network(0), logger).parse_from_file(sys.argv[1])
    """
    lowered = lower(detector())
    assert lowered.unsupported_reasons == {}
    assert [value.dtype.name for value in lowered.model.graph.outputs] == ["INT32", "FLOAT", "FLOAT", "INT32"]
    (tmp_path / "engine.onnx").write_bytes(lowered.subgraph().model)
    assert run_python(code, tmp_path / "engine.onnx", CUDA_VISIBLE_DEVICES="") == "max_output_boxes 6"


def test_what_cannot_run_says_why(open_emulated):
    with pytest.raises(trt_ep.TrtEpError, match=r"needs TensorRT's plugin of that name.*opset 11 or later"):
        open_emulated(detector(opset=10))
    with pytest.raises(trt_ep.TrtEpError, match="max_output_boxes of 1 or more"):
        open_emulated(detector(max_output_boxes=0))
    with pytest.raises(trt_ep.TrtEpError, match="needs boxes, scores and optionally anchors, and has four outputs"):
        open_emulated(make_model("(float[1,2,4] b) => (y) { y = EfficientNMS_TRT(b) }"))


@pytest.mark.parametrize(
    ("classes", "boxes", "kept_off"), [(1, 5000, False), (1, 5001, True), (2, 2501, True), (1, "N", True)]
)
def test_nonmaxsuppression_with_more_boxes_than_tensorrt_sees_is_kept_off(classes, boxes, kept_off):
    graph = f"(float[B,{boxes},4] b, float[B,{classes},{boxes}] s) => (y) {{ y = NonMaxSuppression(b, s, most) }}"
    reasons = lower(make_model(graph, most=[9])).unsupported_reasons.values()
    assert ["more than 5,000 boxes" in reason for reason in reasons] == [True] * kept_off

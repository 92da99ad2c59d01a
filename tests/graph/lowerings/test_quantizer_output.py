"""What ONNX Runtime's quantizer writes: where int8 is kept, what `explain()` says, and precision="fp16"."""

import numpy as np
import onnx
import pytest
from lowering_checks import assert_one_engine
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from quantized_models import IS_OLD, Graph, plan_size
from support import floats, lower, make_model

FEED = {"x": floats(2, 8, 8, 8)}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}
OPERATORS = {"quant_format": QuantFormat.QOperator}
UNSIGNED = {"activation_type": QuantType.QUInt8}
IN_INT8 = {"QDQ": SYMMETRIC | {"per_channel": True}, "uint8": SYMMETRIC | UNSIGNED, "QOperator": SYMMETRIC | OPERATORS}
IN_FLOAT = {"QDQ": {}, "QOperator": OPERATORS | UNSIGNED, "dynamic": None}


def quantized(folder, options, columns=16):
    """Statically with these options, or dynamically with None."""
    model = make_model(
        """(float[N,8,8,8] x) => (float[N,?] y) { c = Conv<pads=[1,1,1,1]>(x, u, b) r = Relu(c) s = Add(r, x)
        p = MaxPool<kernel_shape=[2,2]>(s) f = Reshape(p, flat) y = MatMul(f, w) }""",
        u=floats(8, 8, 3, 3) / 8,
        b=floats(8),
        flat=[-1, 392],
        w=floats(392, columns) / 20,
    )

    class Feeds(quantization.CalibrationDataReader):
        left = iter([FEED])

        def get_next(self):
            return next(self.left, None)

    source, target = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    if options is None:
        quantization.quantize_dynamic(source, target, reduce_range=True, weight_type=QuantType.QUInt8)
    else:
        quantization.quantize_static(source, target, Feeds(), reduce_range=True, **options)
    return onnx.load(target)


def products(model, half):
    return [node for node in lower(model, half).model.graph if node.op_type in ("Conv", "MatMul")]


@pytest.mark.parametrize("form", IN_INT8)
def test_symmetric_products_read_int8_pairs_in_any_precision(tmp_path, form):
    if IS_OLD and form == "uint8":
        pytest.skip("older quantizers centre uint8 on 127")
    model = quantized(tmp_path, IN_INT8[form])
    assert "in float" not in str(assert_one_engine(model, FEED, tolerance=0.02))
    for half in (False, True):
        sources = [value.producer() for node in products(model, half) for value in node.inputs[:2]]
        assert [(node.op_type, node.inputs[0].dtype.name) for node in sources] == [("DequantizeLinear", "INT8")] * 4


@pytest.mark.parametrize("form", IN_FLOAT)
def test_float_arithmetic_is_explained_and_its_weights_stay_int8(tmp_path, form):
    model = quantized(tmp_path, IN_FLOAT[form], columns=8192)
    providers = [("TensorrtExecutionProvider", {"trt_int8_enable": True})]
    assert "ActivationSymmetric" in str(assert_one_engine(model, FEED, tolerance=1e-6, providers=providers))
    widest = [{"x": ((0, 8, 8, 8), (2, 8, 8, 8), (1 << 16, 8, 8, 8))}]
    assert plan_size(model, FEED, tmp_path / "cache", profiles=widest) < 392 * 8192 * 1.5


@pytest.mark.parametrize("form", IN_FLOAT)
def test_in_fp16_the_products_are_converted_and_the_rounding_is_not(tmp_path, form):
    model = quantized(tmp_path, IN_FLOAT[form])
    assert_one_engine(model, FEED, tolerance=0.02, precision="fp16")
    convolution, product = products(model, half=True)
    assert {node.outputs[0].dtype.name for node in (convolution, product)} == {"FLOAT16"}
    assert product.inputs[1].producer().op_type != "Cast"
    graph = lower(model, half=True).model.graph
    assert {node.outputs[0].dtype.name for node in graph if node.op_type in ("Div", "Round", "Clip")} == {"FLOAT"}


def test_in_fp16_no_cast_follows_a_pair_through_a_transpose():
    graph, parameters = Graph(), (np.float32(0.1), np.int8(0))
    x = graph.input(floats(8, 8))
    pair = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *parameters), *parameters)
    weights = graph.add("Transpose", graph.add("DequantizeLinear", np.ones((8, 8), np.int8), *parameters))
    in_int8 = graph.add("MatMul", graph.add("Transpose", pair), weights)
    graph.output(graph.add("MatMul", in_int8, floats(8, 8)), np.float32)
    assert [node.outputs[0].dtype.name for node in products(graph.model(), half=True)] == ["FLOAT", "FLOAT16"]
    assert sum(node.op_type == "Cast" for node in lower(graph.model(), half=True).model.graph) == 2


@pytest.mark.parametrize("scale", [[1e-9, 1], [1e3, 1]], ids=["vanishing", "overflowing"])
def test_in_fp16_weights_that_it_cannot_hold_stay_in_fp32(scale):
    graph = Graph()
    weights = graph.add("DequantizeLinear", np.full((8, 2), 127, np.int8), np.float32(scale))
    graph.output(graph.add("MatMul", graph.input(floats(3, 8)), weights), np.float32)
    assert_one_engine(graph.model(), graph.feed, tolerance=1e-6, precision="fp16")

"""Models of many unrelated nodes with drawn settings, so that one build tries them all."""

from random import Random

import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st
from lowering_checks import assert_near, assert_one_engine, unoptimized

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.types import spec_of
from trt_ep.spec.formulas import span_of
from trt_ep.spec.options import Variant
from trt_ep.spec.profiles import Span

RANDOMS = st.randoms(use_true_random=True)
RUNTIME_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
# The type of the model, the session's keywords and the tolerance.
PRECISIONS = {
    "float32": (np.float32, {}, 1e-4),
    "float16": (np.float16, {}, 1e-2),
    "converted": (np.float32, {"precision": "fp16"}, 1e-2),
}


def runtime_knows(op_type, name):
    """Whether this ONNX Runtime's operator has an input or an attribute."""
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    schema = next(each for each in schemas if (each.domain, each.name) == ("com.microsoft", op_type))
    return name in schema.attributes or name in [each.name for each in schema.inputs]


class Drawn:
    """A model and its feed. An axis is a size, or a (name, size) that is left free."""

    def __init__(self, random, precision="float32", opset=17):
        self.random, self.opset = Random(f"{precision} {random.random()}"), opset  # Each precision tries other nodes.
        self.dtype, self.keywords, self.tolerance = PRECISIONS[precision]
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.graph, self.feed, self._count = onnx.GraphProto(name="drawn"), {}, 0

    def name(self):
        self._count += 1
        return f"v{self._count}"

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def free(self, size):
        return self.name(), size

    def maybe_free(self, size, probability=0.2):
        return self.free(size) if self.chance(probability) else size

    def floats(self, *axes, scale=1.0):
        return (self.numbers.standard_normal(sizes(axes)) * scale).astype(self.dtype)

    def input(self, *axes, data=None):
        name = self.name()
        self.feed[name] = data = self.floats(*axes) if data is None else np.asarray(data)
        shape = [axis[0] if isinstance(axis, tuple) else axis for axis in axes]
        element = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        self.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, data):
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name := self.name()))
        return name

    def weight(self, *shape, scale=0.3):
        return self.constant(self.floats(*shape, scale=scale))

    def node(self, op, inputs, outputs=1, **attributes):
        """`op` has its domain. `outputs` is a count, or says of each whether it is wanted. None leaves a thing out."""
        domain, _, op_type = op.rpartition(".")
        names = [self.name() if wanted else "" for wanted in ([True] * outputs if type(outputs) is int else outputs)]
        inputs = [name or "" for name in inputs]
        for each in (inputs, names):
            while not each[-1]:
                each.pop()
        self.graph.node.append(onnx.helper.make_node(op_type, inputs, names, domain=domain, **attributes))
        return names

    def give(self, *names):
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name)

    def only_where(self, name, is_specified):
        """The value with zeros where the kernel may leave anything."""
        return self.node("Where", [self.constant(is_specified), name, self.constant(self.dtype(0))])[0]

    def model(self):
        opsets = [onnx.helper.make_opsetid("", self.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
        return onnx.helper.make_model(self.graph, opset_imports=opsets, ir_version=10)

    def check(self):
        """It is one engine with ONNX Runtime's answers, and nothing untrue is inferred about them."""
        model = self.model()
        assert_inferred_truly(model, self.feed, unoptimized(model).run(None, self.feed))
        assert_one_engine(model, self.feed, tolerance=self.tolerance, **self.keywords)


def assert_same_as_twin(write):
    """For what only CUDA's kernels take. `write(drawn, False)` restates it, with the same data, for the CPU."""
    fused, twin = Drawn(Random(0)), Drawn(Random(0))
    write(fused, True)
    write(twin, False)
    expected = unoptimized(twin.model()).run(None, twin.feed)
    assert_inferred_truly(fused.model(), fused.feed, expected)
    with trt_ep.InferenceSession(fused.model(), device=Emulator(), cache=False, strict=True) as session:
        assert_near(session.run(None, fused.feed), expected, fused.tolerance)


def sizes(axes):
    return [axis[1] if isinstance(axis, tuple) else axis for axis in axes]


def assert_inferred_truly(model, feed, results):
    plain = Prepared.load(ModelFile(model), Variant(), None, analyse=True)
    symbols = {symbol: Span(*[feed[name].shape[axis]] * 3) for symbol, (name, axis) in plain.symbols.items()}
    for prepared in (plain, plain.refined):
        for value, result in zip(prepared.model.graph.outputs, results, strict=True):
            claimed = [span_of(size, symbols).opt if isinstance(size, str) else size for size in spec_of(value).shape]
            assert (value.dtype.numpy(), len(claimed)) == (result.dtype, result.ndim), value.producer()
            assert all(size in (None, true) for size, true in zip(claimed, result.shape, strict=True)), value.producer()

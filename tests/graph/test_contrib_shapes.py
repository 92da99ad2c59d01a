"""What is inferred around ONNX Runtime's own operators. The lowerings' tests check each operator's rule."""

import numpy as np
from drawn_models import assert_inferred_truly
from lowering_checks import unoptimized
from support import floats, make_model

from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.types import spec_of
from trt_ep.spec.options import Variant

MICROSOFT = ', "com.microsoft": 1'


def test_a_cache_gets_no_length_also_where_onnxruntime_is_asked():
    model = make_model(
        """(float[1,3,64,1] x, float[1,1,4,16] past, int32[1] last, int32 total) => (y, k, later) {
            unknown = com.microsoft.Trilu(x)  q = Squeeze(unknown, axis)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, , , past, past, last, total)
            later = Neg(v) }""",
        domains=MICROSOFT,
        axis=[3],
    )
    for total in (3, 7):
        feed = {"x": floats(1, 3, 64, 1), "past": floats(1, 1, 4, 16), "last": np.int32([total - 1])}
        feed["total"] = np.array(total, np.int32)
        assert_inferred_truly(model, feed, unoptimized(model).run(None, feed))


def test_sizes_and_names_pass_through_nodes_whose_declared_shapes_are_wrong():
    model = make_model(
        """(int64[batch,length] ids) => (float[1,1,1] y) <float[1,1,1] rows, float[1,1,1] wide> {
            rows = com.microsoft.GatherBlockQuantized<block_size=32, bits=4>(table, ids, table_scales)
            wide = com.microsoft.MatMulNBits<K=32, N=48, bits=4, block_size=32>(rows, packed, scales)
            active = Relu(wide)  y = com.microsoft.Gelu(active) }""",
        domains=MICROSOFT,
        table=np.ones((9, 16), np.uint8),
        table_scales=floats(9, 1),
        packed=np.ones((48, 1, 16), np.uint8),
        scales=floats(48),
    )
    nodes = Prepared.load(ModelFile(model), Variant(), None, analyse=True).nodes
    assert [spec_of(node.outputs[0]).shape for node in nodes] == [
        ("batch", "length", size) for size in (32, 48, 48, 48)
    ]

"""Small language models, and a loop that decodes with their caches in place."""

import numpy as np
from support import assert_same, floats, make_model, reference

import trt_ep

LENGTH, HEAD, VOCABULARY = 24, 16, 50
ATTENTION = """q{n} = MatMul(x{n}, w{n}) a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
    <num_heads=2, kv_num_heads=1, do_rotary=1>(q{n}, , , past_k{n}, past_v{n}, last, total, cos, sin)
    x{next} = Add(x{n}, a{n})"""
SCATTER = """q{n} = MatMul(x{n}, w{n}) k{n}, v{n}, r{n}, s{n} = Split<axis=2, num_outputs=4>(q{n})
    kk{n} = Unsqueeze(k{n}, one) present_k{n} = TensorScatter<axis=2>(past_k{n}, kk{n}, start)
    vv{n} = Unsqueeze(v{n}, one) present_v{n} = TensorScatter<axis=2>(past_v{n}, vv{n}, start)
    both{n} = Concat<axis=3>(present_k{n}, present_v{n}) a{n} = ReduceMean<keepdims=0>(both{n}, two)
    x{next} = Add(x{n}, a{n})"""


def decoder(layer, layers, vocabulary=VOCABULARY):
    names = [f"{kind}{n}" for n in range(layers) for kind in "kv"]
    pasts = "".join(f", float[batch,1,past_length,{HEAD}] past_{name}" for name in names)
    presents = "".join(f", float[batch,1,total_length,{HEAD}] present_{name}" for name in names)
    angles = np.arange(LENGTH * 4, dtype=np.float32)[:, None] / np.arange(1, 9, dtype=np.float32)
    return make_model(
        f"""(int64[batch,new] input_ids, int64[batch,total_length] attention_mask{pasts})
        => (float[batch,new,{vocabulary}] logits{presents}) {{
            seen = ReduceSum<keepdims=0>(attention_mask, one)  index = Sub(seen, one)  last = Cast<to=6>(index)
            width = Shape<start=1>(attention_mask)  total = Cast<to=6>(width)
            count = Shape<start=1>(input_ids)  start = Sub(seen, count)  x0 = Gather(table, input_ids)
            {" ".join(layer.format(n=n, next=n + 1) for n in range(layers))}  logits = MatMul(x{layers}, head) }}""",
        24 if layer is SCATTER else 21,
        ', "com.microsoft": 1',
        table=floats(vocabulary, 2 * HEAD),
        head=floats(2 * HEAD, vocabulary),
        one=[1],
        two=[2],
        cos=np.cos(angles),
        sin=np.sin(angles),
        **{f"w{n}": floats(2 * HEAD, 4 * HEAD, seed=n) / 6 for n in range(layers)},
    )


class Decoding:
    """Feeds a session and ONNX Runtime the same tokens. The mask grows, or has the cache's length."""

    def __init__(self, session, model, device, fixed_mask=False, length=LENGTH):
        self.session, self.binding, self.seen, self.fixed_mask = session, session.io_binding(), 0, fixed_mask
        self.expected, self.length, shape = reference(model), length, (1, 1, length, HEAD)
        self.pasts = {arg.name: np.zeros(shape, np.float32) for arg in session.get_inputs()[2:]}
        place = "cuda" if isinstance(device, str) else device
        self.buffers = {
            name: trt_ep.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, place) for name in self.pasts
        }
        self.binding.bind_output("logits")
        for name, buffer in self.buffers.items():
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(name.replace("past", "present"), buffer)

    def step(self, count=1):
        """A step that raises can be taken again."""
        seen = self.seen + count
        ids = np.random.default_rng(seen).integers(0, VOCABULARY, (1, count))
        mask = (np.arange(self.length if self.fixed_mask else seen) < seen).astype(np.int64)[None]
        self.binding.bind_cpu_input("input_ids", ids)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.session.run_with_iobinding(self.binding)
        self.seen = seen
        feed = {"input_ids": ids, "attention_mask": mask[:, : self.seen]}
        logits, *presents = self.expected.run(None, feed | self.pasts)
        self.pasts = dict(zip(self.pasts, presents, strict=True))
        assert_same(self.binding.get_outputs()[0].numpy(), logits, 1e-3)

    def assert_caches_are_right(self):
        for name, buffer in self.buffers.items():
            assert_same(buffer.numpy()[:, :, : self.seen], self.pasts[name][:, :, : self.seen], 1e-3)

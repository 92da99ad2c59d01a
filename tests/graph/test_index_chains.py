"""Input checks against ONNX Runtime, on seeded random chains of the operators that they follow."""

import json
import os
import random
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from lowering_checks import is_older, unoptimized
from support import floats, make_model

from trt_ep.errors import InvalidArgument
from trt_ep.graph.conditions.operators import conditions_of
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.runtime.input_checks import InputChecks
from trt_ep.spec.options import Variant
from trt_ep.store.schemas import CONDITION

CHAINS = 300 * int(os.environ.get("TRT_EP_TEST_EXAMPLES", "1"))
TYPES = {"int64": np.int64, "int32": np.int32, "uint8": np.uint8, "int8": np.int8, "float": np.float32, "bool": bool}
LARGE = (2**31 - 1, 2**31 + 1, 2**32 + 1, -(2**32) + 2, 2**62 + 1, 2**63 - 1, -(2**63))
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "minus": -1, "first": [0], "second": [1], "back": [-1], "both": [0, 1]}
CONSTANTS |= {"column": [-1, 1], "same_rows": [0, -1], "scale": np.float32(1.5), "codes": [3, -9, 0, 8, 7, 1, -2, 5]}
CONSTANTS |= {"table": floats(8, 2), "grid": floats(9, 4)}
# Each link makes an int64 matrix $out from the matrix $in. $a and $b are small random scalars, $u and $v are vectors
# of one random element, and $step is a vector of one element that is not zero. @ makes a name unique.
LINKS = [
    *(f"$out = {op}($in, $a)" for op in ("Add", "Sub", "Mul", "Min", "Max")),
    *(f"$out = {op}($in, $step)" for op in ("Div", "Mod")),
    *(f"$out = {op}($in, other)" for op in ("Add", "Sub", "Mul", "Max")),
    *(f"$out = {op}($in)" for op in ("Neg", "Abs", "Identity", "Transpose", "Flatten<axis=0>", "Flatten<axis=-1>")),
    *(f"c@ = Cast<to={code}>($in) $out = Cast<to=7>(c@)" for code in (1, 2, 3, 5, 6, 9)),
    *(f"f@ = Cast<to=1>($in) m@ = Mul(f@, scale) r@ = {op}(m@) $out = Cast<to=7>(r@)" for op in ("Floor", "Round")),
    "f@ = Cast<to=1>($in) m@ = Sub(f@, scale) r@ = Ceil(m@) $out = Cast<to=7>(r@)",
    *(f"c@ = {op}($in, $a) $out = Where(c@, $b, $in)" for op in ("Equal", "Less", "Greater", "LessOrEqual")),
    "c@ = GreaterOrEqual($in, $a) d@ = Less($in, $b) e@ = And(c@, d@) n@ = Not(e@) $out = Where(n@, $in, other)",
    "c@ = Equal($in, $a) d@ = Less($in, $b) e@ = Or(c@, d@) m@ = Cast<to=7>(e@) $out = Mul(m@, $in)",
    "$out = Sub($a, $in)",
    "$out = Clip($in, $a, $b)",
    "$out = Clip($in, $a)",
    "$out = Clip($in, , $a)",
    "$out = Slice($in, $u, $v)",
    "$out = Slice($in, $u, $v, back, $step)",
    "$out = Slice($in, $u, $far, second, $step)",
    "$out = Gather<axis=1>($in, back)",
    "c@ = Gather($in, zero) $out = Unsqueeze(c@, second)",
    "$out = Gather(codes, $in)",
    "u@, $out = Split<axis=1, num_outputs=2>($in)",
    "$out, u@ = Split<axis=-2, num_outputs=2>($in)",
    "p@ = Concat<axis=0>(second, second) u@, $out = Split<axis=1>($in, p@)",
    "a@ = Flatten<axis=0>($in) b@ = Flatten<axis=0>(other) $out = Concat<axis=1>(a@, b@)",
    "s@ = Shape($in) k@ = ConstantOfShape<value=int64[1]{7}>(s@) $out = Concat<axis=-1>(k@, $in)",
    "n@ = Abs($u) r@ = Concat<axis=0>(second, n@) $out = Tile($in, r@)",
    "s@ = Shape(x) c@ = Reshape($in, column) n@ = Slice(s@, first, second) $out = Expand(c@, n@)",
    "$out = Reshape($in, same_rows)",
    "u@ = Unsqueeze($in, both) $out = Squeeze(u@, both)",
    *(f"$out = CumSum<exclusive={e}, reverse={r}>($in, minus)" for e in (0, 1) for r in (0, 1)),
    *(f"$out = ReduceSum($in{axes})" for axes in ("", ", first", ", back")),
    "t@ = Tanh(x) s@ = Shape(t@) n@ = Gather(s@, zero) $out = Add($in, n@)",
    "s@ = Shape($in) n@ = Gather(s@, minus) r@ = Range($a, n@, one) $out = Unsqueeze(r@, first)",
    "s@ = Shape<start=1>($in) $out = Unsqueeze(s@, first)",
    "e@ = Gather($in, zero) n@ = Gather(e@, zero) k@ = Mod(n@, $twenty) d@ = Squeeze($step) r@ = Range(k@, $a, d@)"
    " $out = Unsqueeze(r@, second)",
]
ENDS = [
    "y = Gather(table, $in)",
    "y = Gather(x, $in)",
    "c = Cast<to=6>($in) y = Gather<axis=1>(grid, c)",
    "c = Reshape($in, column) n = Neg(c) t = Concat<axis=1>(c, n) y = GatherND(grid, t)",
    "c = Concat<axis=1>($in, $in) t = Slice(c, first, $pair, second) p = Reshape(t, $pairs) y = GatherND(grid, p)",
]


def draw_model(rng):
    """Returns a model, and the type of its input `ids`."""
    constants = dict(CONSTANTS)
    lines = [*rng.choices(LINKS, k=rng.randint(0, 4)), rng.choice(ENDS)]
    body = "v0 = Cast<to=7>(ids)"
    for count, line in enumerate(lines):
        drawn = {
            "a": rng.randint(-4, 9),
            "b": rng.randint(-4, 9),
            "u": [rng.randint(-5, 3)],
            "v": [rng.randint(-3, 5)],
            "step": [rng.choice((1, 1, 2, 3, -2, -3))],
            "far": [rng.choice(LARGE)],
            "twenty": 20,
            "pairs": [-1, 2],
            "pair": [2],
        }
        for name, value in drawn.items():
            if f"${name}" in line:
                constants[f"{name}_{count}"] = value
                line = line.replace(f"${name}", f"{name}_{count}")
        body += " " + line.replace("$in", f"v{count}").replace("$out", f"v{count + 1}").replace("@", str(count))
    kind = rng.choice(["int64"] * 5 + list(TYPES))
    return make_model(f"({kind}[B,S] ids, int64[C,T] other, float[N] x) => (y) {{ {body} }}", 18, **constants), kind


def draw_feed(rng, kind):
    """Returns a feed, and whether its numbers are small enough for every check to apply."""
    shape = [rng.choice((0, 1, 1, 2, 2, 2, 3, 4)) for _ in range(2)]
    reach = rng.choice((2, 4, 9, 12))
    ids, other = np.random.default_rng(rng.getrandbits(32)).integers(-reach // 2, reach, (2, *shape))
    is_large = ids.size > 0 and rng.random() < 0.2
    if is_large:
        ids.flat[rng.randrange(ids.size)] = rng.choice(LARGE)
    ids = ids + 0.75 if kind == "float" else ids
    feed = {"ids": ids.astype(TYPES[kind]), "other": other, "x": floats(rng.choice((0, 1, 3, 8, 20)))}
    return feed, not is_large and ids.size > 0


def stored_checks(prepared):
    """The model's checks, after their conditions have been written as JSON and read back."""
    stored = json.loads(json.dumps([CONDITION.encode(each) for each in conditions_of(prepared.model)]))
    return InputChecks([CONDITION.decode(each) for each in stored], ["ids", "other", "x"])


def refusal(checks, feed):
    try:
        checks.check_shapes(feed)
        checks.check_values(feed)
    except InvalidArgument as error:
        return str(error)
    return None


def error_from(session, feed):
    try:
        session.run(None, feed)
    except Exception as error:
        return str(error)
    return None


@pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="older releases read out of bounds, or crash on empty tensors")
def test_the_checks_refuse_exactly_the_indices_that_onnx_runtime_refuses():
    outcomes = Counter()
    for seed in range(CHAINS):
        rng = random.Random(seed)
        model, kind = draw_model(rng)
        model.graph.node[-1].name = "lookup"
        expected = unoptimized(model)
        prepared = Prepared.load(ModelFile(model), Variant(), None, analyse=True)
        checks = stored_checks(prepared.refined if seed % 3 == 0 else prepared)
        for _ in range(20):
            feed, is_ordinary = draw_feed(rng, kind)
            refused = refusal(checks, feed)
            error = error_from(expected, feed)
            if error is None:
                assert not refused, (seed, feed)
                outcomes["accepted"] += 1
            elif is_ordinary and "Name:'lookup'" in error:
                assert refused, (seed, feed, error)
                outcomes["refused"] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) > 2 * CHAINS

"""Real models from ONNX Runtime's optimizer and from onnxruntime-genai."""

import numpy as np
import pytest
from lowering_checks import assert_near, assert_one_engine, unoptimized

pytest.importorskip("huggingface_hub")
from exports import exported
from real_models import MINILM

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(("keywords", "tolerance"), [({}, 1e-4), ({"precision": "fp16"}, 1e-2)], ids=["fp32", "fp16"])
def test_optimized_minilm_is_one_engine(keywords, tolerance):
    feed = MINILM.make_feed(24, batch=3)
    feed["attention_mask"][0, 5:] = feed["attention_mask"][1, 17:] = 0
    assert_one_engine(exported("minilm-optimized"), feed, tolerance=tolerance, **keywords)


def generate(session, prompt, count):
    """The logits of each greedy step."""
    names = [each.name for each in session.get_outputs()]
    pasts = {each.name: np.zeros((1, 3, 0, 64), np.float16) for each in session.get_inputs()[2:]}
    ids, steps = np.array([prompt]), []
    for length in range(len(prompt), len(prompt) + count):
        feed = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64), **pasts}
        results = dict(zip(names, session.run(None, feed), strict=True))
        pasts = {name: results[name.replace("past_key_values", "present")] for name in pasts}
        steps.append(results["logits"][0, -1])
        ids = steps[-1].argmax().reshape(1, 1)
    return np.array(steps)


def test_smollm2_is_one_engine_with_the_same_greedy_tokens(open_session):
    path, prompt = exported("smollm2-fp16"), [504, 3575, 282, 4649, 314]
    session = open_session(path, min_engine_nodes=None)
    got, want = generate(session, prompt, 8), generate(unoptimized(path), prompt, 8)
    assert got.argmax(-1).tolist() == want.argmax(-1).tolist()
    assert_near([got], [want], 2e-2)
    assert (session.stats().engine_runs, session.stats().fallback_runs) == (8, 0)

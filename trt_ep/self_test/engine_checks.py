"""Checks of TensorRT's engines and contexts. Each builds a small model, and compares it with ONNX Runtime."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from trt_ep.api.tool_session import ToolSession
from trt_ep.fallback.ort_model import CUDA
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.slot import Slot
from trt_ep.self_test import models
from trt_ep.self_test.models import DENSE, NEEDS_SCRATCH, floats, rows
from trt_ep.self_test.rig import NotApplicable, Rig, expect, in_threads, profile_manager_of, reference_outputs
from trt_ep.spec.dtypes import Array
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import NOT_FUSED
from trt_ep.verify.measure import FP16_TOLERANCE

_WIDE = [{"N": (1, 8, 256)}]
_THREADS = 8
_SMALL_SCRATCH_BYTES = 1 << 26  # The builder's floor is 8.2 MB. The largest shapes here need at least 1 << 29.


def builder_works_beside(rig: Rig) -> None:
    """Builds for a new shape while the first engine is loaded."""
    session = rig.open(DENSE, profiles=[{"N": (1, 2, 4)}])
    rig.expect_right(session, DENSE, rows(2), rows(100))
    _expect_builds(session, 2)


def one_dynamic_profile(rig: Rig) -> None:
    """Runs a context on each of several threads, with other shapes on each."""
    session = rig.open(DENSE, profiles=_WIDE, contexts="per_thread")
    _run_from_threads(rig, session, DENSE, (1, 200, 8, 64, 3) * 10)
    _expect_builds(session, 1)


def changes_shapes(rig: Rig) -> None:
    """Runs one context on shapes that grow and shrink."""
    session = rig.open(NEEDS_SCRATCH, profiles=_WIDE)
    rig.expect_right(session, NEEDS_SCRATCH, *map(rows, (2, 200, 8, 1, 256, 2)))
    _expect_builds(session, 1)
    expect(session.stats().contexts == 1, "more than one context was needed")


def one_scratch_block(rig: Rig) -> None:
    """Alternates between two profiles, whose contexts share a slot."""
    session = rig.open(NEEDS_SCRATCH, profiles=[{"N": (1, 2, 8)}, {"N": (100, 150, 200)}])
    rig.expect_right(session, NEEDS_SCRATCH, *(rows(count, seed) for seed in range(4) for count in (200, 2)))
    first, second = _slot_of(session).contexts.values()
    expect(first._scratch == second._scratch, "the contexts did not share their scratch memory")


def scratch_memory(rig: Rig) -> None:
    """Runs small shapes on a profile whose largest would need half a gigabyte."""
    session = rig.open(NEEDS_SCRATCH, profiles=[{"N": (1, 8, 1 << 18)}])
    rig.expect_right(session, NEEDS_SCRATCH, rows(2), rows(64), rows(2))
    _expect_small_scratch(session)


def generous_ranges(rig: Rig) -> None:
    """Runs attention on the default ranges, in which its scores could take gigabytes."""
    if not rig.gpu.cuda.device.edition.is_rtx:
        raise NotApplicable("the full edition starts with narrow ranges")
    model = models.PLAIN_ATTENTION
    session = rig.open(model)
    rig.expect_right(session, model, *({"x": floats(*shape, 8)} for shape in ((2, 5), (1, 300), (40, 1))))
    batch, length, _ = _engine_of(session).profiles[-1][0]
    expect(batch.max * length.max**2 > 1 << 29, f"the ranges end at {batch.max} rows of {length.max}")
    _expect_builds(session, 1)
    _expect_small_scratch(session)


def key_value_cache(rig: Rig) -> None:
    """Updates a cache that is bound in place, and then expects a plain run to spare it."""
    session = rig.open(models.CACHE_UPDATE)
    expect(_engine_of(session).outputs[0].alias is not None, "the output is not aliased to the cache")
    expected = floats(1, 2, 16, 8)
    row = floats(1, 2, 1, 8)
    cache = session.on_gpu(expected)
    binding = session.io_binding()
    binding.bind_cpu_input("x", row)
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("y", cache)
    for at in (3, 4, 15):
        binding.bind_cpu_input("at", np.array([at]))
        session.run_with_iobinding(binding)
        expected[:, :, at : at + 1] = -row
        rig.expect_close("the cache", cache.numpy(), expected)
    (result,) = session.run(None, {"past": cache, "x": row, "at": np.array([0])})
    rig.expect_close("a cache that was only an input", cache.numpy(), expected)
    rig.expect_close("y", result, np.concatenate([-row, expected[:, :, 1:]], axis=2))


def fused_attention(rig: Rig) -> None:
    """Fills 1,001 of a cache's 1,024 places. The rest hold NaN, which would reach the result if they were read."""
    model = models.CACHED_ATTENTION
    feed: dict[str, Array] = {
        "q": floats(1, 1001, 64).astype(np.float16),
        "k": floats(1, 1001, 32).astype(np.float16),
        "last": np.array([1000], np.int32),
        "total": np.array(1001, np.int32),
    }
    clean = np.zeros((1, 2, 1024, 16), np.float16)
    session = rig.open(model)
    binding = session.io_binding()
    binding.bind_output("y")
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    for side in "kv":
        cache = session.on_gpu(np.full_like(clean, np.nan))
        binding.bind_ortvalue_input(f"past_{side}", cache)
        binding.bind_ortvalue_output(f"present_{side}", cache)
    session.run_with_iobinding(binding)
    (expected,) = reference_outputs(model, feed | {"past_k": clean, "past_v": clean})
    rig.expect_close("y", binding.get_outputs()[0].numpy(), expected[0], FP16_TOLERANCE)


def causal_attention(rig: Rig) -> None:
    """Runs fused causal attention in fp16 at length 1,024."""
    model = models.CAUSAL_ATTENTION
    session = rig.open(model, precision="fp16")
    feed = {name: floats(1, 4, 1024, 64, seed=seed) for seed, name in enumerate("qkv")}
    rig.expect_right(session, model, feed, tolerance=FP16_TOLERANCE)
    _expect_fp16(session)
    expect(not any(NOT_FUSED in note for note in _notes_of(session)), "the attention is not fused")


def may_be_empty(rig: Rig) -> None:
    """Runs tensors that are staged side by side, with none, one or both of them empty."""
    session = rig.open(models.JOINED, profiles=[{"N": (0, 2, 8), "M": (0, 2, 8)}])
    sizes = ((3, 5), (0, 1), (2, 0), (0, 0))
    rig.expect_right(session, models.JOINED, *({"a": floats(first), "b": floats(second)} for first, second in sizes))


def shape_tensors(rig: Rig) -> None:
    """Changes the values of an input that decides the output's shape."""
    model = models.SIZED_BY_INPUT
    session = rig.open(model, profiles=[{"size": ((1, 1), (2, 2), (8, 8))}])
    rig.expect_right(session, model, *({"x": floats(1), "size": np.array(size)} for size in ((2, 3), (8, 1), (2, 3))))


def data_dependent(rig: Rig) -> None:
    """Runs an engine whose output has a length that the data decides."""
    model = models.SIZED_BY_DATA
    session = rig.open(model)
    rig.expect_right(session, model, *({"x": np.array(x, np.float32)} for x in ([1, 0], [0, 0], [400, 3])))
    expect(_engine_of(session).has_data_dependent_outputs, "the output did not come through an allocator")


def one_kernel_cache(rig: Rig) -> None:
    """Runs a pool of contexts, and then again from the cache."""
    for builds in (1, 0):
        with rig.open(DENSE, profiles=_WIDE, contexts=_THREADS) as session:
            _run_from_threads(rig, session, DENSE, (1, 250, 17))
            _expect_builds(session, builds)


def serialized_between(rig: Rig) -> None:
    """Saves the kernels in each pause between concurrent runs, and then loads them."""
    session = rig.open(DENSE, profiles=_WIDE, contexts=4)
    manager = profile_manager_of(session)
    done = threading.Event()

    def keep_saving(_: object) -> None:
        while not done.wait(0.001):
            manager.save_kernels()

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(session._state.perform, keep_saving, None)
        try:
            _run_from_threads(rig, session, DENSE, range(1, 250, 25))
        finally:
            done.set()
    saving.result()
    # The threads may have left no pause, so one is made here.
    expect(session._state.perform(lambda _: manager.save_kernels(), None), "an idle engine's kernels were not saved")
    rig.expect_right(session, DENSE, rows(9))
    session.close()
    rig.expect_right(rig.open(DENSE, build=False), DENSE, rows(26), rows(7))


def fp16_kernels(rig: Rig) -> None:
    """Runs two products and a normalization in fp16."""
    session = rig.open(models.NORMALIZED, precision="fp16")
    rig.expect_right(session, models.NORMALIZED, rows(32), tolerance=1e-2)
    _expect_fp16(session)


def cuda_provider(rig: Rig) -> None:
    """Passes tensors on the GPU from an engine to ONNX Runtime's CUDA provider, and on to another engine."""
    rig.require_cuda_provider()
    session = rig.open(NEEDS_SCRATCH, CUDA, strict=False, profiles=_WIDE, exclude_ops=["Softmax"], min_engine_nodes=1)
    _run_from_threads(rig, session, NEEDS_SCRATCH, (3, 250, 40))
    stats = session.stats()
    expect(stats.engine_runs == 2 * stats.fallback_runs > 0, "the fallback did not run between two engines")


def _run_from_threads(rig: Rig, session: ToolSession, model: onnx.ModelProto, lengths: Sequence[int]) -> None:
    """Has every thread run data of its own, at about these lengths. The threads do nothing else meanwhile."""
    feeds = [
        [rows(length + thread % 4, seed=100 * thread + turn) for turn, length in enumerate(lengths)]
        for thread in range(_THREADS)
    ]
    results = in_threads(_THREADS, lambda thread: [session.run(None, feed) for feed in feeds[thread]])
    for own_feeds, own_results in zip(feeds, results, strict=True):
        for (result,), (expected,) in zip(own_results, reference_outputs(model, *own_feeds), strict=True):
            rig.expect_close("y", result, expected)


def _expect_builds(session: ToolSession, count: int) -> None:
    builds = session.stats().engine_builds
    expect(builds == count, f"it took {builds} builds, not {count}")


def _expect_small_scratch(session: ToolSession) -> None:
    scratch = _slot_of(session)._scratch
    size = scratch.size if scratch else 0
    expect(size < _SMALL_SCRATCH_BYTES, f"small shapes took {format_size(size)} of scratch memory")


def _expect_fp16(session: ToolSession) -> None:
    expect("in fp16" in _notes_of(session), "the engine is not in fp16")


def _notes_of(session: ToolSession) -> list[str]:
    return session.explain().partitions[0].notes


def _engine_of(session: ToolSession) -> Engine:
    engine = profile_manager_of(session).engine
    assert engine
    return engine


def _slot_of(session: ToolSession) -> Slot:
    generation = profile_manager_of(session)._current
    assert generation
    (slot,) = generation.slots
    return slot

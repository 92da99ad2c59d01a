"""Partitions a detector, builds it, runs it from 8 threads, checks it, and opens it again from the cache."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

from detector import assert_same_detections, make_detector, make_image
from machine import use_emulator_if_no_gpu

import trt_ep

# isort: split
import onnxruntime  # It comes after trt_ep, which turns its telemetry off.

use_emulator_if_no_gpu()
model = make_detector()
images = [make_image(size, seed) for seed, size in enumerate([64, 96, 48, 128] * 8)]
reference = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

with tempfile.TemporaryDirectory() as cache:
    with trt_ep.InferenceSession(model, contexts="per_thread", cache_dir=cache) as session:
        print("Building...")
        session.warmup(images[0])
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda image: session.run(None, image), images))
        print(f"\n{session.explain()}\n")
        print(f"First session: {session.stats().engine_builds} engines built.")

    for image, (boxes, classes) in zip(images, results, strict=True):
        assert_same_detections(boxes, classes, *reference.run(None, image))
    print(f"{len(images)} runs from 8 threads match ONNX Runtime.")

    with trt_ep.InferenceSession(model, cache_dir=cache) as session:
        session.run(None, images[0])
        print(f"Reopened: {session.stats().engine_builds} engines built, {session.stats().cache_hits} cache hits.")

"""Serves the detector from two replicas on a local Ray cluster, and checks their answers. Needs the extra "ray"."""

import os

import ray
from detector import assert_same_detections, make_detector, make_image
from machine import use_emulator_if_no_gpu

import trt_ep.serve

# isort: split
import onnxruntime  # It comes after trt_ep, which turns its telemetry off.

use_emulator_if_no_gpu()
gpu_share = 0 if os.environ.get("TRT_EP_DEVICE") == "emulator" else 0.5
model, images = make_detector(), [make_image(64, seed) for seed in range(32)]
reference = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

try:
    replicas = trt_ep.serve.Model.options(num_replicas=2, ray_actor_options={"num_gpus": gpu_share, "num_cpus": 0.5})
    handle = trt_ep.serve.start(replicas.bind(model, name="detector", warmup=images[:1], contexts=2))
    pending = [handle.infer.remote(image) for image in images]
    for image, answer in zip(images, pending, strict=True):
        assert_same_detections(*answer.result().values(), *reference.run(None, image))
    print(f"2 replicas answered {len(images)} concurrent requests, and all match ONNX Runtime.")
finally:
    ray.serve.shutdown()
    ray.shutdown()

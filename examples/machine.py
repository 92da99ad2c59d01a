"""Lets the examples run on any machine."""

import os

import trt_ep


def use_emulator_if_no_gpu() -> None:
    if trt_ep.get_device() == "CPU":
        os.environ["TRT_EP_DEVICE"] = "emulator"
    if os.environ.get("TRT_EP_DEVICE") == "emulator":
        print("Using the emulator, not a GPU: TensorRT builds the engines, and the CPU computes.")

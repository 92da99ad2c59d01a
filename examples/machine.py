"""Lets the examples run on any machine."""

import os

import trt_ep


def use_emulator_if_no_gpu() -> None:
    """A GPU that the installed TensorRT does not support counts as none."""
    if not any("TensorRT" in each.ep_name for each in trt_ep.get_ep_devices()):
        os.environ["TRT_EP_DEVICE"] = "emulator"
    if os.environ.get("TRT_EP_DEVICE") == "emulator":
        print("Using the emulator, not a GPU: TensorRT builds the engines, and the CPU computes.")

"""Tries the assumptions of docs/hardware.md on a device, for `trt-ep doctor --self-test` and the hardware tests."""

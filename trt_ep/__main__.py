"""Runs the `trt-ep` command for `python -m trt_ep`."""

from trt_ep.cli import main

main()

"""Writes the compiled file that a session's options ask for."""

from __future__ import annotations

import dataclasses

from trt_ep.api.device_choice import choose_device
from trt_ep.api.in_place_builds import build_in_place
from trt_ep.api.session_state import SessionState
from trt_ep.compat.ep_context import check_destination
from trt_ep.engines.compiled import lay_out, plans_of
from trt_ep.fallback.ort_model import CPU
from trt_ep.spec.digest import Bytes


def write_compiled(state: SessionState) -> list[Bytes]:
    """Builds the engines that are missing, writes the compiled file, and returns its bytes in chunks."""
    output = state.options.output
    assert output
    check_destination(output, state.file)  # The first check could not know the model's external data files.
    if not state.options.without_tensorrt:
        plain = plans_of(state.program)
        return lay_out(state.program, plain, build_in_place(state, plans_of), output).chunks

    # TensorRT-RTX builds with no GPU, but a program needs a device, so a second one is opened on the emulator.
    options = dataclasses.replace(
        state.options, without_tensorrt=None, fallback_providers=((CPU, {}),), user_stream=None
    )
    emulator, _ = choose_device("emulator", None)
    emulated = SessionState(state.file, options, emulator)
    try:
        return write_compiled(emulated)
    finally:
        emulated.close(abort=True)

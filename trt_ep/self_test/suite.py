"""Lists the checks, and turns what each raises into a result."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from trt_ep.api.device_choice import DeviceArgument
from trt_ep.errors import DeviceLost
from trt_ep.self_test import cuda_checks, engine_checks
from trt_ep.self_test.rig import Broken, NotApplicable, Rig


class Check(NamedTuple):
    """One row of docs/hardware.md, which names the function in its column Test."""

    function: Callable[[Rig], None]
    assumption: str
    remedy: str = ""

    @property
    def name(self) -> str:
        """The name that the table and the manual give it."""
        return self.function.__name__


class Result(NamedTuple):
    """What one check found."""

    check: Check
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


CHECKS = (
    Check(cuda_checks.order_of_an_event, "A wait on an event holds after the event is destroyed"),
    Check(cuda_checks.had_no_context, "A thread that had no CUDA context can be left with none"),
    Check(cuda_checks.tells_device_memory, "CUDA tells host memory from the GPU's"),
    Check(engine_checks.builder_works_beside, "The builder works beside a session on the GPU", "Build ahead"),
    Check(engine_checks.one_dynamic_profile, "Contexts run at once on one profile", "Give exclusive_profiles=True"),
    Check(engine_checks.changes_shapes, "An idle context changes shapes"),
    Check(engine_checks.one_scratch_block, "Contexts take turns on one block of scratch memory", "Give one profile"),
    Check(engine_checks.scratch_memory, "Scratch memory need only suit the shapes that are set"),
    Check(engine_checks.generous_ranges, "The default ranges cost only what is run", "Give profiles"),
    Check(engine_checks.key_value_cache, "A key-value cache is updated in place", "Bind its output to another buffer"),
    Check(engine_checks.fused_attention, "Fused attention stops at a row's length", "Clear caches between requests"),
    Check(engine_checks.causal_attention, "Causal fp16 attention is right at length 1,024", "Stay in fp32"),
    Check(engine_checks.may_be_empty, "Tensors may be empty, or 256 bytes apart"),
    Check(engine_checks.shape_tensors, "Shape tensors are read anew in each run"),
    Check(engine_checks.data_dependent, "The data may decide an output's shape", "List that operator in exclude_ops"),
    Check(engine_checks.one_kernel_cache, "Contexts share one kernel cache", 'Give contexts="shared"'),
    Check(engine_checks.serialized_between, "Kernels are saved between runs, and load again"),
    Check(engine_checks.fp16_kernels, "fp16 kernels round about as expected", "Stay in fp32"),
    Check(engine_checks.cuda_provider, "The CUDA provider has finished when it returns", "List only the CPU provider"),
)


def run_checks(device: DeviceArgument, checks: Sequence[Check] = CHECKS) -> Iterator[Result]:
    """Yields each check's result as soon as it is known. It leaves nothing in the user's cache."""
    is_lost = False
    for check in checks:
        if is_lost:
            yield Result(check, "skipped", "an earlier check lost the GPU")
            continue
        try:
            with tempfile.TemporaryDirectory(prefix="trt_ep-self-test-") as folder, Rig(device, Path(folder)) as rig:
                check.function(rig)
        except NotApplicable as reason:
            result = Result(check, "skipped", str(reason))
        except Broken as finding:
            result = Result(check, "failed", str(finding))
        except Exception as error:  # A broken assumption can surface as any error, and the other checks still count.
            is_lost = isinstance(error, DeviceLost)
            result = Result(check, "failed", f"{type(error).__name__}: {error}")
        else:
            result = Result(check, "passed")
        yield result

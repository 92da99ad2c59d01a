"""Each check of `trt-ep doctor --self-test` fails on an emulator that breaks its assumption.

tests/gpu/test_hardware.py shows that each passes on one that does not.
"""

from types import SimpleNamespace

import pytest
from cuda.bindings import runtime as cudart
from support import fail_builds
from tampering import tampered, wrong

from trt_ep.emulator import Emulator, arithmetic
from trt_ep.emulator.context import ExecutionContext
from trt_ep.emulator.cudart import CudaRuntime
from trt_ep.emulator.driver import CudaDriver
from trt_ep.emulator.engine import CudaEngine
from trt_ep.emulator.streams import Work
from trt_ep.errors import BuildError
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.self_test.rig import Rig
from trt_ep.self_test.suite import CHECKS, run_checks

SUCCESS = cudart.cudaError_t.cudaSuccess
WRONG = "has an error of"
FAULTS = {}


def breaks(name, finding):
    """Registers a fault for a check. It takes `monkeypatch`, and may return the emulator to use."""
    return lambda fault: FAULTS.setdefault(name, (fault, finding))


def spoil_runs(monkeypatch, when):
    """Has each enqueue for which `when(context)` holds succeed, and leave zeros in its outputs."""
    enqueue = ExecutionContext._enqueue

    def enqueue_and_spoil(context, stream, handle):
        enqueue(context, stream, handle)
        if when(context):
            shapes = context._output_shapes(context._sizes())
            outputs = [context._bound(port, shapes[port.name]) for port in context._network.outputs]
            stream.enqueue(Work("a fault", lambda: [output.write(bytes(output.size)) for output in outputs]))

    monkeypatch.setattr(ExecutionContext, "_enqueue", enqueue_and_spoil)


def first(owner, name, value):
    """The value that this was first called with, for the owner and the name."""
    return vars(owner).setdefault(f"first {name}", value)


@breaks("order_of_an_event", "the waiting stream ran first")
def waits_are_dropped(monkeypatch):
    monkeypatch.setattr(CudaRuntime, "cudaStreamWaitEvent", lambda *arguments: (SUCCESS,))


@breaks("had_no_context", "the thread keeps its context")
def contexts_stay_current(monkeypatch):
    monkeypatch.setattr(CudaDriver, "cuCtxSetCurrent", lambda *arguments: (0,))


@breaks("tells_device_memory", "host memory is taken for the GPU's")
def all_memory_is_managed(monkeypatch):
    managed = SimpleNamespace(type=cudart.cudaMemoryType.cudaMemoryTypeManaged)
    monkeypatch.setattr(CudaRuntime, "cudaPointerGetAttributes", lambda *arguments: (SUCCESS, managed))


@breaks("builder_works_beside", "the device is busy")
def the_gpu_takes_one_process(monkeypatch):
    device = Emulator()
    fail_builds(monkeypatch, lambda *_: device.calls["deserialize_cuda_engine"], BuildError("the device is busy"))
    return device


@breaks("one_dynamic_profile", "set_optimization_profile_async")
def profiles_are_exclusive(monkeypatch):
    return Emulator(exclusive_profiles=True)


@breaks("changes_shapes", WRONG)
def contexts_suit_only_their_first_shapes(monkeypatch):
    spoil_runs(monkeypatch, lambda context: first(context, "sizes", context._sizes()) != context._sizes())


@breaks("one_scratch_block", WRONG)
def contexts_keep_state_in_scratch_memory(monkeypatch):
    owners = {}
    spoil_runs(monkeypatch, lambda context: owners.setdefault(context._scratch, id(context)) != id(context))


@breaks("scratch_memory", WRONG)
def kernels_use_the_largest_shapes_scratch(monkeypatch):
    def is_too_small(context):
        (profile,) = context._plan.plan_info.profiles
        return context._scratch[1] < context._scratch_needed([[span.max for span in spans] for spans in profile])

    spoil_runs(monkeypatch, is_too_small)


@breaks("generous_ranges", "small shapes took")
def wide_ranges_take_much_scratch(monkeypatch):
    monkeypatch.setattr(ExecutionContext, "_scratch_needed", lambda *arguments: 1 << 27)


@breaks("key_value_cache", "shares memory in a way that the parser did not show")
def nothing_is_aliased(monkeypatch):
    monkeypatch.setattr(CudaEngine, "get_aliased_input_tensor", lambda *arguments: None)


@breaks("fused_attention", "has an error of inf")
def attention_reads_whole_caches(monkeypatch):
    monkeypatch.setattr(arithmetic, "cleared_from", lambda op, cache, lengths: cache)


@breaks("causal_attention", WRONG)
def attention_sees_later_keys(monkeypatch):
    def unmask(node):
        if node.op_type == "Attention":
            node.attributes.pop("is_causal", None)
            node.resize_inputs(3)

    return tampered(unmask)


@breaks("may_be_empty", WRONG)
def empty_inputs_spoil_the_run(monkeypatch):
    spoil_runs(monkeypatch, lambda context: any(0 in shape for shape in context._sizes()))


@breaks("shape_tensors", "cudaErrorUnknown")
def shape_tensors_are_read_once(monkeypatch):
    size_of = ExecutionContext._size_of
    monkeypatch.setattr(ExecutionContext, "_size_of", lambda self, port: first(self, port.name, size_of(self, port)))


@breaks("data_dependent", "y has shape [1], not [0]")
def the_allocator_is_told_an_old_shape(monkeypatch):
    give = ExecutionContext.set_output_allocator

    def give_stale(context, name, allocator):
        stale = SimpleNamespace(reallocate_output_async=allocator.reallocate_output_async)
        stale.notify_shape = lambda name, shape: allocator.notify_shape(name, first(allocator, name, shape))
        return give(context, name, stale)

    monkeypatch.setattr(ExecutionContext, "set_output_allocator", give_stale)


@breaks("one_kernel_cache", WRONG)
def loaded_kernels_are_wrong(monkeypatch):
    spoil_runs(monkeypatch, lambda context: context._machine.calls["deserialize"])


@breaks("serialized_between", WRONG)
def serializing_damages_living_contexts(monkeypatch):
    device = Emulator()
    calls = device.calls
    spoil_runs(monkeypatch, lambda context: calls["serialize"] and not calls["deserialize"])
    return device


@breaks("fp16_kernels", WRONG)
def products_are_wrong(monkeypatch):
    return tampered(wrong("MatMul"))


@breaks("cuda_provider", WRONG)
def the_provider_returns_before_it_has_written(monkeypatch):
    """The CPU provider stands in for it."""
    run = FallbackStep.run

    def return_early(step, values, *arguments):
        run(step, values, *arguments)
        values.update({name: 0 * values[name] for name in step.outputs})

    monkeypatch.setattr(Rig, "require_cuda_provider", lambda rig: None)
    (result,) = run_checks(Emulator(), [check for check in CHECKS if check.name == "cuda_provider"])
    assert result.status == "passed", result.detail  # No other test runs this check without a GPU.
    monkeypatch.setattr(FallbackStep, "run", return_early)


@pytest.mark.filterwarnings("ignore:The provider CUDAExecutionProvider")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_a_check_fails_where_its_assumption_does_not_hold(check, monkeypatch):
    fault, finding = FAULTS[check.name]
    (result,) = run_checks(fault(monkeypatch) or Emulator(), [check])
    assert result.status == "failed"
    assert finding in result.detail


def test_the_checks_after_a_lost_gpu_are_skipped():
    device = Emulator()
    device.fail_next("cudaMemsetAsync", 700)
    lost, *later = run_checks(device)
    assert (lost.status, "restart the process" in lost.detail) == ("failed", True)
    assert {result.status for result in later} == {"skipped"}

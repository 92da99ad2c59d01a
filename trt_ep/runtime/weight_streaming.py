"""Decides how much of an engine's weights stays on the GPU. TensorRT copies the rest from the host in every run."""

from __future__ import annotations

from trt_ep.errors import OutOfMemory
from trt_ep.gpu import vendor_log
from trt_ep.gpu.cuda import Cuda
from trt_ep.gpu.vendor_types import ICudaEngine
from trt_ep.spec.budget import Budget

_RESIDENT_SHARE = 0.75  # The rest of the free memory is left for activations, and for the weights in transit.
_RESERVED_BYTES = 1 << 28
_ADVICE_TO_STREAM = ". If its weights do not fit, stream them with the provider option nv_weight_streaming_budget"
_ADVICE_TO_STREAM_MORE = ". A lower nv_weight_streaming_budget keeps fewer of its weights on the GPU"


def advice(budget: Budget | None) -> str:
    """Returns the sentence that ends the error for an engine which does not fit under this budget."""
    return _ADVICE_TO_STREAM_MORE if budget else _ADVICE_TO_STREAM


def set_budget(engine: ICudaEngine, budget: Budget, cuda: Cuda) -> bool:
    """Sets the budget, which TensorRT allows only while the engine has no context.

    Returns whether any weights are then streamed. Raises OutOfMemory if the others do not fit.
    """
    streamable = engine.streamable_weights_size
    if streamable <= 0:
        return False
    if budget.unit == "automatic":
        wanted: float = _automatic_budget(engine, cuda)
    elif budget.unit == "percent":
        wanted = budget.amount * streamable / 100
    else:
        wanted = budget.amount
    resident = int(min(wanted, streamable))
    engine.weight_streaming_budget_v2 = resident
    if engine.weight_streaming_budget_v2 != resident:  # The binding does not report that the setter has failed.
        raise OutOfMemory(f"The GPU has no room for {resident:,} bytes of weights{vendor_log.report()}{advice(budget)}")
    return resident < streamable


def _automatic_budget(engine: ICudaEngine, cuda: Cuda) -> int:
    # TensorRT's Python binding returns its own choice as an int32, which wraps for weights of 2 GiB or more.
    if engine.streamable_weights_size < 2**31:
        return engine.get_weight_streaming_automatic_budget()
    status, free, _ = cuda.api.cudaMemGetInfo()
    if status:
        raise cuda.error("cudaMemGetInfo", status)
    return max(int(free * _RESIDENT_SHARE) - _RESERVED_BYTES, 0)

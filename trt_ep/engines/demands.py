"""What the options demand of a layout."""

from __future__ import annotations

from trt_ep.errors import (
    Fail,
    OptionError,
)
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Layout


def check_demands(layout: Layout, options: Options) -> None:
    reasons = [item for step in layout.steps if step.backend == "fallback" for item in step.reasons.items()]
    if options.strict and reasons:
        lines = (f"  {', '.join(nodes[:8])}{', ...' * (len(nodes) > 8)}: {why}" for why, nodes in reasons[:40])
        raise Fail("strict=True, and these nodes cannot run on TensorRT:\n" + "\n".join(lines))
    if options.expects_int8 and not any("DequantizeLinear" in step.op_types for step in layout.steps):
        raise OptionError(
            "trt_int8_enable needs a model with QuantizeLinear and DequantizeLinear nodes, and this one has none. "
            "Quantize it first, for example with onnxruntime.quantization in its QDQ format."
        )

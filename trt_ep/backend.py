"""ONNX's backend interface, through which ONNX's own test runner can drive trt_ep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend import base

from trt_ep.api.device_choice import DeviceArgument, get_device
from trt_ep.api.session import InferenceSession
from trt_ep.compat.model_info import ModelArgument
from trt_ep.errors import InvalidArgument
from trt_ep.spec.wording import counted

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a mapping, a list in the model's order, or one array. Returns a named tuple."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [arg.name for arg in self.session.get_inputs()]
            if len(values) > len(names):
                raise InvalidArgument(f"The model takes {counted(len(names), 'input')}, but was given {len(values)}")
            inputs = dict(zip(names, values, strict=False))
        outputs = base.namedtupledict("Outputs", [arg.name for arg in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    """ONNX's backend. Keywords go to InferenceSession. "CPU", ONNX's default device, lets the session choose."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.startswith("CUDA") and get_device() == "GPU")

    @classmethod
    def prepare(cls, model: ModelArgument, device: DeviceArgument = "CPU", **kwargs: Any) -> _PreparedModel:
        if device in ("CPU", "CUDA"):
            device = None
        elif isinstance(device, str):
            device = device.lower()
        # ONNX's test runner passes its own tolerances among the keywords.
        keywords = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return _PreparedModel(InferenceSession(model, device=device, **keywords))

    @classmethod
    def run_model(
        cls, model: ModelArgument, inputs: Any, device: DeviceArgument = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: DeviceArgument = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), inputs, strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [
                onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                for name, value in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.pop("opset_version", None) or onnx.defs.get_schema(node.op_type, node.domain).since_version
        model = onnx.helper.make_model_gen_version(
            graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)]
        )
        return cls.run_model(model, feeds, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

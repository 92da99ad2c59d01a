"""Two models in a row, with the tensor between them left on the GPU. Only the import differs from ONNX Runtime."""

import numpy as np
import onnx
from machine import use_emulator_if_no_gpu

import trt_ep as ort


def open_model(operator: str) -> ort.InferenceSession:
    graph = f"g (float[2, 3] x) => (float[2, 3] y) {{ y = {operator}(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    return ort.InferenceSession(model.SerializeToString(), providers=["TensorrtExecutionProvider"])


use_emulator_if_no_gpu()
first, second = open_model("Abs"), open_model("Sqrt")

binding = first.io_binding()
binding.bind_cpu_input("x", np.array([[-1, 4, -9], [16, -25, 36]], np.float32))
binding.bind_output("y", "cuda")
first.run_with_iobinding(binding)
(between,) = binding.get_outputs()  # torch.from_dlpack(between) would share it.

result = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda")
binding = second.io_binding()
binding.bind_ortvalue_input("x", between)
binding.bind_ortvalue_output("y", result)
second.run_with_iobinding(binding)
print(f"On {between.device_name()} throughout:", result.numpy().tolist())

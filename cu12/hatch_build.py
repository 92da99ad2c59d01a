"""Gives trt-ep-cu12 the metadata of trt-ep, with the CUDA 12 build of each dependency."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

_RENAMED = ("tensorrt", "tensorrt-rtx", "trt-ep")
_FIRST_FOR_CUDA_13 = {"cuda-bindings": "13", "onnxruntime-gpu": "1.27"}


class Cuda12Metadata(MetadataHookInterface):
    """Fills in the fields that pyproject.toml, beside this file, calls dynamic."""

    def update(self, metadata: dict[str, Any]) -> None:
        main = tomllib.loads(Path(self.root, "..", "pyproject.toml").read_text("utf-8"))["project"]
        metadata.update({field: main[field] for field in ("requires-python", "classifiers", "scripts")})
        metadata["dependencies"] = list(map(_for_cuda_12, main["dependencies"]))
        metadata["optional-dependencies"] = {
            extra: list(map(_for_cuda_12, texts)) for extra, texts in main["optional-dependencies"].items()
        }


def _for_cuda_12(text: str) -> str:
    requirement = Requirement(text)
    if requirement.name in _FIRST_FOR_CUDA_13:
        requirement.specifier &= f"<{_FIRST_FOR_CUDA_13[requirement.name]}"
    if requirement.name in _RENAMED:
        requirement.name += "-cu12"
    return str(requirement)

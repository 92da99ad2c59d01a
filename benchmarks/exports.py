"""Real models that have to be exported or converted first: `python benchmarks/exports.py [NAME ...]`.

Each is made on first use, in `.models/` or the folder that TRT_EP_TEST_MODELS names. Delete a folder there to have it
made anew. The exporters need PyTorch's CPU build, which PyPI lacks: unless pip finds it already, set
PIP_EXTRA_INDEX_URL to the CPU index that PyTorch's install page gives.
"""

# The exporters' environments run this file too, so each recipe imports its own tools.
from __future__ import annotations

import argparse
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

# Read at import, since the tests clear TRT_EP_ variables.
ROOT = Path(os.environ.get("TRT_EP_TEST_MODELS") or Path(__file__).resolve().parents[1] / ".models").resolve()
MODEL_FILE = "model.onnx"
# architectures.py defines these.
ARCHITECTURES = ("resnet", "bart", "dinov2", "qwen3", "detr", "unet")
SMALL_ARCHITECTURES = (
    *("bloom", "crnn", "deberta", "dlrm", "flux", "hifigan"),
    *("llava", "mamba", "mixtral", "segformer", "swin", "wav2vec2"),
)

# "+cpu" keeps pip from taking a CUDA build of several gigabytes.
SHARED_PACKAGES = ["torch==2.13.0+cpu", "numpy==2.4.6", "onnx==1.24.0", "onnx-ir==1.2.0", "onnxruntime==1.32.0"]
# No version of transformers suits both exporters.
EXPORTER_PACKAGES = {
    "genai": ["onnxruntime-genai==0.18.0", "transformers==5.27.1", "onnxscript==0.7.2", "diffusers==0.43.0"],
    "optimum": ["optimum==1.23.3", "transformers==4.46.3"],
}


def _minilm() -> Any:
    """Loaded, not a path: the quantizers would write scratch files beside the download, which workers share."""
    import onnx
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _optimize_minilm(folder: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(_minilm(), model_type="bert", num_heads=12, hidden_size=384)
    fusions = ("Attention", "SkipLayerNormalization", "EmbedLayerNormalization", "BiasGelu")
    if missing := [fusion for fusion in fusions if not model.get_nodes_by_op_type(fusion)]:
        raise RuntimeError(f"ONNX Runtime's optimizer made no {', '.join(missing)}")
    model.save_model_to_file(str(folder / MODEL_FILE))


def _quantize_minilm_dynamically(folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_minilm(), folder / MODEL_FILE)


def _quantize_minilm_statically(quant_format: str, folder: Path) -> None:
    import numpy as np
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

    class Feeds(CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter(np.random.default_rng(0).integers(1000, 30_000, (8, 2, 32)))

        def get_next(self) -> dict[str, Any] | None:
            if (ids := next(self.batches, None)) is None:
                return None
            ids[:, 0], ids[:, -1] = 101, 102  # [CLS] and [SEP] give the largest activations.
            return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    # On AVX2, ONNX Runtime's integer kernels saturate with full-range weights.
    quantize_static(_minilm(), folder / MODEL_FILE, Feeds(), QuantFormat[quant_format], reduce_range=True)


def _quantize_minilm_to_4_bits(folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(_minilm())
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / MODEL_FILE))


def _build_smollm2(precision: str, folder: Path) -> None:
    """Built for CUDA, which takes no GPU: for the CPU, the builder writes no GroupQueryAttention in fp16."""
    from huggingface_hub.constants import HF_HUB_CACHE

    sys.argv[1:] = [
        "--model_name=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"--precision={precision}",
        "--execution_provider=cuda",
        f"--output={folder}",
        f"--cache_dir={HF_HUB_CACHE}",
        "--extra_options=hf_token=false",
    ]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def _export_whisper(folder: Path) -> None:
    import torch

    torch.onnx.export = partial(torch.onnx.export, dynamo=False)  # Optimum expects the tracing exporter.
    from optimum.exporters.onnx import main_export

    main_export("openai/whisper-tiny", folder, task="automatic-speech-recognition-with-past", do_validation=False)
    for merged_part in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (folder / merged_part).unlink()


def _export_t5_encoder(folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer, T5EncoderModel

    repository = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.save_pretrained(folder)
    sample = tokenizer(["A sample to trace.", "Another."], padding=True, return_tensors="pt")
    inputs, outputs = ["input_ids", "attention_mask"], ["last_hidden_state"]
    torch.onnx.export(
        T5EncoderModel.from_pretrained(repository),
        tuple(sample[name] for name in inputs),
        folder / MODEL_FILE,
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "batch_size", 1: "sequence_length"} for name in inputs + outputs},
        opset_version=17,
        dynamo=False,
    )


def _export_architecture(name: str, dynamo: bool, folder: Path, file: str = MODEL_FILE) -> None:
    import torch

    architectures = runpy.run_path(str(Path(__file__).with_name("architectures.py")))
    torch.manual_seed(0)
    architectures["export"](architectures[name](), folder / file, dynamo)


def _export_small_architectures(folder: Path) -> None:
    """They share one process, since importing the exporter takes longer than exporting one of them."""
    for name in SMALL_ARCHITECTURES:
        _export_architecture(name, True, folder, f"{name}.onnx")


class _Recipe(NamedTuple):
    write: Callable[[Path], None]
    exporter: str | None = None  # None: the project's own environment has the tools.
    result: str = MODEL_FILE


_RECIPES = {
    "minilm-optimized": _Recipe(_optimize_minilm, "genai"),  # The optimizer imports PyTorch.
    "minilm-dynamic": _Recipe(_quantize_minilm_dynamically),
    "minilm-qdq": _Recipe(partial(_quantize_minilm_statically, "QDQ")),
    "minilm-qoperator": _Recipe(partial(_quantize_minilm_statically, "QOperator")),
    "minilm-4bit": _Recipe(_quantize_minilm_to_4_bits),
    "smollm2-fp16": _Recipe(partial(_build_smollm2, "fp16"), "genai"),
    "smollm2-int4": _Recipe(partial(_build_smollm2, "int4"), "genai"),
    "whisper-tiny": _Recipe(_export_whisper, "optimum", result="."),
    "t5-small-encoder": _Recipe(_export_t5_encoder, "optimum"),
    **{name: _Recipe(partial(_export_architecture, name, True), "genai") for name in ARCHITECTURES},
    "small-architectures": _Recipe(_export_small_architectures, "genai", result="."),
    **{f"{name}-traced": _Recipe(partial(_export_architecture, name, False), "genai") for name in ("bart", "qwen3")},
}
NAMES = tuple(_RECIPES)


def exported(name: str) -> Path:
    """The model's .onnx file, or a folder of several, made on first use. Tokenizers and configs lie beside it."""
    if name not in _RECIPES:
        raise ValueError(f"No model is called {name!r}. Choose from: {', '.join(NAMES)}")
    recipe = _RECIPES[name]

    def write(folder: Path) -> None:
        # The tools get a process of their own even in the project's environment, as they reconfigure logging.
        python = exporter_python(recipe.exporter) if recipe.exporter else Path(sys.executable)
        code = (
            "import pathlib, runpy, sys; _, module, name, folder = sys.argv;"
            "runpy.run_path(module)['_RECIPES'][name].write(pathlib.Path(folder))"
        )
        _run(python, "-c", code, __file__, name, folder, failure=f"Could not make {name}")

    return _make_once(ROOT / name, write) / recipe.result


def exporter_python(exporter: str) -> Path:
    """The Python that has this exporter and PyTorch, which are installed on first use."""
    return _python(_exporter_environment(exporter))


def _make_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """Has one process write the folder, which appears whole or not at all."""
    if not folder.exists():
        ROOT.mkdir(parents=True, exist_ok=True)
        with FileLock(ROOT / f".{folder.name}.lock"):
            if not folder.exists():
                with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=ROOT) as scratch:
                    draft = Path(scratch, folder.name)
                    draft.mkdir()
                    write(draft)
                    draft.rename(folder)
    return folder


def _exporter_environment(exporter: str) -> Path:
    """A virtual environment with the exporter's packages, which borrows pip and PyTorch from a shared one."""

    def write_shared(folder: Path) -> None:
        venv.create(folder, symlinks=os.name != "nt", with_pip=True)
        _install(folder, SHARED_PACKAGES)

    def write(folder: Path) -> None:
        shared = _make_once(ROOT / "venv-shared", write_shared)
        venv.create(folder, symlinks=os.name != "nt")
        (_venv_path(folder, "purelib") / "shared.pth").write_text(f"{_venv_path(shared, 'purelib')}\n")
        _install(folder, SHARED_PACKAGES + EXPORTER_PACKAGES[exporter])

    return _make_once(ROOT / f"venv-{exporter}", write)


def _venv_path(environment: Path, kind: str) -> Path:
    return Path(sysconfig.get_path(kind, "venv", {"base": str(environment)}))


def _python(environment: Path) -> Path:
    return _venv_path(environment, "scripts") / "python"


def _install(environment: Path, packages: list[str]) -> None:
    failure = f"Could not install {' '.join(packages)}. For torch, PIP_EXTRA_INDEX_URL must name PyTorch's CPU index"
    _run(_python(environment), "-m", "pip", "install", "--quiet", "--no-compile", *packages, failure=failure)


def _run(python: Path, *arguments: str | Path, failure: str) -> None:
    """Runs Python without the caller's PYTHONPATH and working folder, which could shadow a pinned package."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        [python, "-P", *arguments],
        env=variables | {"PYTHONHASHSEED": "0"},  # Optimum's merged decoder depends on the order of a set.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(f"{failure} (exit status {done.returncode}):\n{done.stdout[-4000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"no model is called {unknown[0]!r}. Choose from: {', '.join(NAMES)}")
    for name in names or NAMES:
        print(exported(name), flush=True)


if __name__ == "__main__":
    main()

"""Streams a reply from a model that onnxruntime-genai built, with its key-value cache in place on the GPU.

python examples/chat.py FOLDER "What is the capital of France?"      Needs: pip install jinja2 'tokenizers>=1'
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jinja2.sandbox import SandboxedEnvironment
from machine import use_emulator_if_no_gpu
from tokenizers import Tokenizer

import trt_ep


def generate(folder: Path, prompt: list[int], most_tokens: int) -> Iterator[int]:
    """Greedy decoding. Only the ids, the mask and the logits cross to or from the GPU."""
    config = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]
    decoder = config["decoder"]
    session = trt_ep.InferenceSession(folder / decoder["filename"], cuda_graph=True)
    types = {arg.name: arg.type for arg in session.get_inputs()}
    binding = session.io_binding()
    binding.bind_output("logits")

    # An engine is built for one length of cache, so it is rounded up to suit many prompts.
    length = -(len(prompt) + most_tokens) // 1024 * -1024
    shape = (1, decoder["num_key_value_heads"], length, decoder["head_size"])
    for layer in range(decoder["num_hidden_layers"]):
        for kind in ("key", "value"):
            past = decoder["inputs"][f"past_{kind}_names"] % layer
            dtype = np.float16 if types[past] == "tensor(float16)" else np.float32
            cache = trt_ep.OrtValue.ortvalue_from_shape_and_type(shape, dtype, "cuda")
            binding.bind_ortvalue_input(past, cache)  # One buffer as both past and present is updated in place.
            binding.bind_ortvalue_output(decoder["outputs"][f"present_{kind}_names"] % layer, cache)

    # A mask of fixed length keeps every shape the same from token to token, so that a CUDA graph can be replayed.
    mask, ids, seen = np.zeros((1, length), np.int64), prompt, 0
    for _ in range(most_tokens):
        mask[0, : seen + len(ids)] = 1
        binding.bind_cpu_input("input_ids", np.array([ids]))
        binding.bind_cpu_input("attention_mask", mask)
        if "position_ids" in types:
            binding.bind_cpu_input("position_ids", np.arange(seen, seen + len(ids))[None])
        session.run_with_iobinding(binding)
        seen, ids = seen + len(ids), [int(binding.get_outputs()[0].numpy()[0, -1].argmax())]
        if ids[0] in np.atleast_1d(config["eos_token_id"]):
            return
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="The longest reply.")
    arguments = parser.parse_args()
    use_emulator_if_no_gpu()

    text, template = arguments.question, arguments.folder / "chat_template.jinja"
    if template.exists():
        renderer = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template.read_text("utf-8"))
        text = renderer.render(messages=[{"role": "user", "content": text}], add_generation_prompt=True)
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).compile()
    reply, shown = [], 0
    for token in generate(arguments.folder, list(tokenizer.encode(text).ids), arguments.tokens):
        reply.append(token)
        text = tokenizer.decode(reply).rstrip("\ufffd")  # A character may need several tokens.
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()


if __name__ == "__main__":
    main()

"""Transcribes a WAV file of English speech with a Whisper model that Optimum exported. The caches stay on the GPU.

python examples/transcribe.py FOLDER speech.wav      Needs: pip install 'tokenizers>=1'
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from machine import use_emulator_if_no_gpu
from tokenizers import Tokenizer

import trt_ep

RATE, WINDOW, HOP, FRAMES = 16_000, 400, 160, 3000  # Whisper hears 30 seconds at a time.


def read_audio(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16-bit samples")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        count = len(samples) * RATE // file.getframerate()
    return np.fft.irfft(np.fft.rfft(samples.mean(axis=1) / 2**15), count) * count / len(samples)


def log_mel(audio: np.ndarray, bands: int) -> np.ndarray:
    """On Slaney's mel scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = [np.interp(hertz, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(bands)]
    padded = np.pad(np.pad(audio, (0, FRAMES * HOP - len(audio))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    decibels = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
    return ((np.maximum(decibels, decibels.max() - 8) + 4) / 4).astype(np.float32)[None]


class Whisper:
    def __init__(self, folder: Path) -> None:
        self.encoder = trt_ep.InferenceSession(folder / "encoder_model.onnx")
        self.decoder = trt_ep.InferenceSession(folder / "decoder_model_merged.onnx")
        self.config = json.loads((folder / "generation_config.json").read_text("utf-8"))
        self.bands = json.loads((folder / "preprocessor_config.json").read_text("utf-8"))["feature_size"]

    def transcribe(self, audio: np.ndarray) -> list[int]:
        """The tokens of up to 30 seconds."""
        config, encoding = self.config, self.encoder.io_binding()
        encoding.bind_cpu_input("input_features", log_mel(audio, self.bands))
        encoding.bind_output("last_hidden_state", "cuda")
        self.encoder.run_with_iobinding(encoding)

        binding, inputs = self.decoder.io_binding(), {arg.name: arg for arg in self.decoder.get_inputs()}
        binding.bind_ortvalue_input("encoder_hidden_states", encoding.get_outputs()[0])
        pasts = [name for name in inputs if name.startswith("past_key_values")]
        for name in pasts:
            _, heads, _, width = inputs[name].shape
            binding.bind_cpu_input(name, np.zeros((1, heads, 0, width), np.float32))
        task = [config["lang_to_id"]["<|en|>"], config["task_to_id"]["transcribe"]] if config["is_multilingual"] else []
        prompt = [config["decoder_start_token_id"], *task, config["no_timestamps_token_id"]]
        tokens, seen = list(prompt), 0
        while tokens[-1] != config["eos_token_id"] and len(tokens) < config["max_length"]:
            binding.bind_cpu_input("input_ids", np.array([tokens[seen:]]))
            binding.bind_cpu_input("use_cache_branch", np.array([seen > 0]))
            if "cache_position" in inputs:
                binding.bind_cpu_input("cache_position", np.arange(seen, len(tokens)))
            binding.clear_binding_outputs()
            binding.bind_output("logits")
            for name in pasts:
                binding.bind_output(name.replace("past_key_values", "present"), "cuda")
            self.decoder.run_with_iobinding(binding)
            logits, *presents = binding.get_outputs()
            for name, present in zip(pasts, presents, strict=True):
                binding.bind_ortvalue_input(name, present)
            pasts = [name for name in pasts if ".decoder." in name]  # The encoder's are computed only once.
            scores = logits.numpy()[0, -1]
            scores[config["suppress_tokens"] + config["begin_suppress_tokens"] * (not seen)] = -np.inf
            seen = len(tokens)
            tokens.append(int(scores.argmax()))
        return [token for token in tokens[len(prompt) :] if token != config["eos_token_id"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("audio", type=Path)
    arguments = parser.parse_args()
    use_emulator_if_no_gpu()

    whisper, audio = Whisper(arguments.folder), read_audio(arguments.audio)
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).compile()
    for start in range(0, len(audio), FRAMES * HOP):
        print(tokenizer.decode(whisper.transcribe(audio[start : start + FRAMES * HOP])).strip())
    print(f"Engines built: {whisper.encoder.stats().engine_builds + whisper.decoder.stats().engine_builds}.")


if __name__ == "__main__":
    main()

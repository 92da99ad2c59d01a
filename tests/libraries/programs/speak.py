"""Piper speaks two sentences, with its noise turned off."""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (FILE, f"{FILE}.json")))
chunks = voice.synthesize("Good morning. The train leaves at nine.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
np.savez(sys.argv[1], *(chunk.audio_float_array for chunk in chunks))

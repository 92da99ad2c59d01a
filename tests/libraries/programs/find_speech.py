"""faster-whisper's voice activity detector, Silero, listens to a buzz between two silences."""

import sys

import numpy as np
from faster_whisper.vad import get_speech_timestamps, get_vad_model

time = np.arange(512 * 64) / 16_000
pitch = 2 * np.pi * np.cumsum(120 + 25 * np.sin(9 * time)) / 16_000
vowel = sum(np.sin(k * pitch) / (1 + ((120 * k - at) / 120) ** 2) for k in range(1, 30) for at in (700, 1200, 2600))
silence = np.zeros(512 * 32)
audio = (0.1 * np.concatenate([silence, vowel * np.sin(10 * time) ** 2, silence])).astype(np.float32)
spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio.copy())]
np.savez(sys.argv[1], spans=spans, chances=get_vad_model()(audio[: 512 * 100].copy()))

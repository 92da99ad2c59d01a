"""Times a language model's prompt and tokens, for `trt-ep bench --decode`."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import onnxruntime

from trt_ep.api.session import InferenceSession
from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.decoder_names import DecoderNames
from trt_ep.spec import dtypes


class Decoder:
    """Decodes with a language model.

    `feed` is a sample input. It gives the prompt, the number and width of each KV cache's heads, and any fixed inputs.
    """

    def __init__(self, session: ToolSession, feed: dict[str, Any], names: DecoderNames, tokens: int) -> None:
        self._names = names
        self._logits = names.logits
        self._caches = names.caches
        self._feed = feed
        self._tokens = tokens
        self._on_gpu = session.on_gpu
        self._rows, self._prompt_length = feed[names.ids].shape
        changing = self._step_inputs(feed[names.ids], self._prompt_length, self._prompt_length)
        changing |= {name: feed[name][:, :, :0] for name in names.caches}
        self._fixed = {name: value for name, value in feed.items() if name not in changing}
        self.first_feed = feed | changing
        self.can_stay_in_place = session.kv_caches == names.caches and not session.is_compiled

    def measure(
        self, session: InferenceSession | onnxruntime.InferenceSession, device: tuple[str, int], in_place: bool = False
    ) -> dict[str, float]:
        """Times the second of two passes, since the first builds. Only trt_ep's sessions are measured in place."""
        self._decode(session, device, in_place)
        first, *rest = self._decode(session, device, in_place)
        percentiles = {f"p{rank}_ms": float(np.percentile(rest, rank)) * 1000 for rank in (50, 90, 99)}
        return {"prompt_ms": first * 1000, **percentiles, "tokens_per_second": self._rows * len(rest) / sum(rest)}

    def _decode(
        self, session: InferenceSession | onnxruntime.InferenceSession, device: tuple[str, int], in_place: bool
    ) -> list[float]:
        """Returns the seconds that the prompt took, and then those of each token."""
        binding = session.io_binding()
        ids = self._feed[self._names.ids]
        longest = self._prompt_length + self._tokens
        binding.bind_output(self._logits)
        for name, value in self._fixed.items():
            binding.bind_cpu_input(name, value)
        for past, present in self._caches.items():
            _, heads, _, width = self._feed[past].shape
            length = longest if in_place else 0
            zeros = np.zeros((self._rows, heads, length, width), self._feed[past].dtype)
            if in_place:
                cache = self._on_gpu(zeros)
                binding.bind_ortvalue_input(past, cache)
                binding.bind_ortvalue_output(present, cache)
            else:
                binding.bind_cpu_input(past, zeros)
        stamps = [time.perf_counter()]
        for total in range(self._prompt_length, longest + 1):
            for name, array in self._step_inputs(ids, total, longest if in_place else total).items():
                binding.bind_cpu_input(name, array)
            if not in_place:
                binding.clear_binding_outputs()
                binding.bind_output(self._logits)
                for present in self._caches.values():
                    binding.bind_output(present, *device)
            session.run_with_iobinding(binding)
            outputs = binding.get_outputs()
            if not in_place:
                for past, grown in zip(self._caches, outputs[1:], strict=True):
                    binding.bind_ortvalue_input(past, grown)
            logits = outputs[0].numpy()
            by_position = logits.reshape(self._rows, -1, logits.shape[-1])  # Some models give only the last position.
            ids = by_position[:, -1:].argmax(-1).astype(ids.dtype)
            stamps.append(time.perf_counter())
        return list(np.diff(stamps))

    def _step_inputs(self, ids: dtypes.Array, total: int, width: int) -> dict[str, dtypes.Array]:
        """Returns one step's inputs besides the caches. `total` counts all tokens so far, and `width` is the mask's."""
        names = self._names
        rows: dict[str, dtypes.Array] = dict.fromkeys(names.positions, np.arange(total - ids.shape[1], total))
        if names.mask:
            rows[names.mask] = np.arange(width) < total
        inputs = {names.ids: ids}
        for name, row in rows.items():
            sample = self._feed[name]
            repeats = (self._rows, 1) if sample.ndim == 2 else (1,)
            inputs[name] = np.tile(row, repeats).astype(sample.dtype)
        return inputs

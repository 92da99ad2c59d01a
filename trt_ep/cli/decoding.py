"""Times a language model's prompt and tokens, for `trt-ep bench --decode`."""

from __future__ import annotations

import time
from typing import Any

import click
import numpy as np
import onnxruntime

from trt_ep.api.session import InferenceSession
from trt_ep.api.tool_session import ToolSession
from trt_ep.spec import dtypes

_STEP_INPUTS = {"input_ids", "attention_mask", "position_ids"}


class Decoder:
    """Decodes with a language model whose inputs have the usual names.

    `feed` is a sample input. It gives the prompt, and the number and width of each KV cache's heads.
    """

    def __init__(self, session: ToolSession, feed: dict[str, Any], tokens: int) -> None:
        pasts = [name for name in feed if name not in _STEP_INPUTS]
        self._logits, *presents = (arg.name for arg in session.get_outputs())
        if "input_ids" not in feed or len(pasts) != len(presents) or {feed[name].ndim for name in pasts} != {4}:
            raise click.UsageError(
                "--decode needs a decoder that takes input_ids, perhaps attention_mask and position_ids, and its "
                "caches, and that gives its logits and then the same caches"
            )
        self._caches = dict(zip(pasts, presents, strict=True))
        self._feed = feed
        self._tokens = tokens
        self._on_gpu = session.on_gpu
        self._rows, self._prompt_length = feed["input_ids"].shape
        self.first_feed = self._step_inputs(feed["input_ids"], self._prompt_length, self._prompt_length)
        self.first_feed |= {name: feed[name][:, :, :0] for name in pasts}
        self.can_stay_in_place = session.kv_caches == self._caches and not session.is_compiled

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
        ids = self._feed["input_ids"]
        longest = self._prompt_length + self._tokens
        binding.bind_output(self._logits)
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
            ids = outputs[0].numpy()[:, -1:].argmax(-1).astype(ids.dtype)
            stamps.append(time.perf_counter())
        return list(np.diff(stamps))

    def _step_inputs(self, ids: dtypes.Array, total: int, width: int) -> dict[str, dtypes.Array]:
        """Returns one step's inputs besides the caches. `total` counts all tokens so far, and `width` is the mask's."""
        rows = {"attention_mask": np.arange(width) < total, "position_ids": np.arange(total - ids.shape[1], total)}
        given = {name: row for name, row in rows.items() if name in self._feed}
        tiled = {name: np.tile(row, (self._rows, 1)).astype(self._feed[name].dtype) for name, row in given.items()}
        return {"input_ids": ids, **tiled}

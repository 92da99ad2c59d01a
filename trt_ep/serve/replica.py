"""One replica: a warm session behind a handle and HTTP."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from trt_ep.api.stats import Stats
from trt_ep.api.tool_session import ToolSession
from trt_ep.compat.model_info import ModelArgument
from trt_ep.errors import DeviceLost, InvalidArgument, OptionError, suggest
from trt_ep.explaining.phrases import unbuilt_engines
from trt_ep.serve import batching, routes
from trt_ep.serve.batching import Tensors


class Replica:
    """The class that `Model` deploys. docs/serving.md describes its arguments."""

    def __init__(
        self,
        model: ModelArgument,
        *,
        name: str | None = None,
        warmup: Sequence[Tensors] = (),
        max_batch_size: int = 1,
        batch_wait_timeout_s: float = 0.005,
        max_request_bytes: int = 64 << 20,
        **session_options: Any,
    ) -> None:
        for keyword, number, least in (
            ("max_batch_size", max_batch_size, 0),
            ("batch_wait_timeout_s", batch_wait_timeout_s, 0),
            ("max_request_bytes", max_request_bytes, 1),
        ):
            if not (isinstance(number, Real) and least <= float(number) < math.inf):
                raise OptionError(f"{keyword} must be a finite number from {least} up, not {number!r}")
        self.name = name or (Path(model).stem if isinstance(model, str | os.PathLike) else "model")
        self.max_request_bytes = max_request_bytes
        # The default is not "auto": a replica that has lost its GPU should fail, not serve from the CPU.
        session_options.setdefault("device", os.environ.get("TRT_EP_DEVICE") or "cuda:0")
        self.session = ToolSession(model, **session_options)
        self.session.warmup(*warmup)
        if unbuilt_engines(self.session.explain()):
            raise OptionError(
                "An engine has no ranges yet, so the replica cannot be warmed. Give `profiles` or `warmup`."
            )
        self._lost: DeviceLost | None = None
        self._batches = max_batch_size > 1
        if self._batches:
            batching.check_batchable(self.session)
            batched = serve.batch(  # As many batches run at once as there are contexts for them.
                max_batch_size=max_batch_size,
                batch_wait_timeout_s=batch_wait_timeout_s,
                max_concurrent_batches=self.session.concurrent_runs,
            )

            async def run_batch(requests: list[Tensors]) -> list[batching.Outcome]:
                return await batching.run_batch(self.session, requests)

            self._join_batch = batched(run_batch)

    async def infer(self, feeds: Tensors, output_names: Sequence[str] | None = None) -> dict[str, Any]:
        """Runs one request, in a batch if batching is on, and returns the outputs by name."""
        known = [arg.name for arg in self.session.get_outputs()]
        for name in output_names or ():
            if name not in known:
                raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, known)}")
        names = list(output_names or known)
        try:
            if not self._batches:
                return dict(zip(names, await self.session.arun(names, feeds), strict=True))
            outcome = await self._join_batch(self.session.checked(feeds))
            if isinstance(outcome, Exception):
                raise outcome
            return {name: outcome[known.index(name)] for name in names}
        except DeviceLost as error:
            self._lost = error
            raise

    def stats(self) -> Stats:
        """Returns the counts of this replica's session."""
        return self.session.stats()

    def check_health(self) -> None:
        """Raises after a sticky CUDA error, so that Ray replaces the replica. Only a new process can use the GPU."""
        if self._lost:
            raise self._lost

    async def __call__(self, request: Request) -> Response:
        return await routes.answer(self, request)

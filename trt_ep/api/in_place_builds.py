"""Builds ahead the engines that keep KV caches in place, for each length that a profile fixes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trt_ep.api.session_state import SessionState
from trt_ep.engines.cache_lengths import padded_for
from trt_ep.engines.program import Program
from trt_ep.errors import BuildError, CacheMiss, InvalidArgument, OptionError, StrictError
from trt_ep.runtime.run import Run
from trt_ep.spec.options import Variant

log = logging.getLogger("trt_ep")

Result = TypeVar("Result")


def build_in_place(state: SessionState, finish: Callable[[Program], Result]) -> dict[Variant, Result]:
    """Opens each length's program, and returns what `finish` gives for it.

    A length for which that fails is left out with a warning, since the plain model's engines serve it too.
    """
    results = {}
    for variant in state.fixed_cache_lengths():
        try:
            program = state.open_program(variant, for_output=True)
            if any(partition.network.aliases for partition in program.partitioning.partitions):
                results[variant] = finish(program)
        except (BuildError, CacheMiss, OptionError, StrictError) as error:
            _, sizes = variant.in_place[0]
            log.warning("No engine keeps in place a key-value cache whose rows are %s: %s", list(sizes), error)
    return results


def warm(state: SessionState, feeds: Sequence[Mapping[str, Any]], program: Program) -> None:
    """Runs the feeds, with their caches padded to the program's length. That builds its engines, and verifies them."""

    def run_one(run: Run, feed: Mapping[str, Any]) -> bool:
        run.warming = {}
        padded = padded_for(program.source.variant, state.feeds.check(feed))
        try:
            return bool(padded and state.execute(run, (), padded, program))
        except InvalidArgument:  # The cache has no room for the feed's tokens.
            return False

    have_run = [state.perform(run_one, None, feed) for feed in feeds]
    if have_run and not any(have_run):
        _, sizes = program.source.variant.in_place[0]
        log.warning("No feed fits a key-value cache whose rows are %s, so its engines have not run.", list(sizes))

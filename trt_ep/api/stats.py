"""Counts what a session has done. The counts come from its state, which can outlive the session."""

from __future__ import annotations

from dataclasses import dataclass

from trt_ep.api.session_state import SessionState
from trt_ep.engines.manager import EngineManager


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns."""

    engine_builds: int
    cache_hits: int
    engine_runs: int
    fallback_runs: int
    contexts: int
    failed_builds: int = 0


def stats_of(state: SessionState) -> Stats:
    """Returns a session's counts, summed over all of its programs."""
    programs = list(state.programs.values())
    steps = [step for program in programs for step in list(program.steps)]
    managers = [step for step in steps if isinstance(step, EngineManager)]
    return Stats(
        engine_builds=sum(program.compiler.builds for program in programs if program.compiler),
        cache_hits=sum(manager.cache_hits for manager in managers),
        engine_runs=sum(manager.engine_runs for manager in managers),
        fallback_runs=sum(step.fallback_runs if isinstance(step, EngineManager) else step.runs for step in steps),
        contexts=sum(manager.runner.profile_manager.contexts for manager in managers),
        failed_builds=sum(program.compiler.failed_builds for program in programs if program.compiler),
    )

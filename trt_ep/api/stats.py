"""What a session has done. It is read from the core, which can outlive the session."""

from __future__ import annotations

from dataclasses import dataclass

from trt_ep.api.explanation import Explanation, explain
from trt_ep.api.session_state import SessionState
from trt_ep.engines.owner import EngineOwner


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns."""

    engine_builds: int
    cache_hits: int
    engine_runs: int
    fallback_runs: int
    contexts: int
    failed_builds: int = 0


def stats_of(core: SessionState) -> Stats:
    """A session's counts, summed over all of its programs."""
    programs = list(core.programs.values())
    parts = [part for program in programs for part in list(program.every_part.values())]
    managers = [part.step.manager for part in parts if isinstance(part, EngineOwner)]
    return Stats(
        engine_builds=sum(program.compiler.builds for program in programs if program.compiler),
        cache_hits=sum(program.cache_hits for program in programs),
        engine_runs=sum(manager.runs for manager in managers),
        fallback_runs=sum(part.fallback_runs if isinstance(part, EngineOwner) else part.runs for part in parts),
        contexts=sum(manager.contexts for manager in managers),
        failed_builds=sum(program.compiler.failed_builds for program in programs if program.compiler),
    )


def explanation_of(core: SessionState) -> Explanation:
    """The explanation of the plain program, which is the first, unless only another has run."""
    programs = list(core.programs.values())
    return explain(next((each for each in programs if any(o.step.manager.runs for o in each.owners)), programs[0]))

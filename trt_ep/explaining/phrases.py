"""The sentences that a report's text and its page share, and that other commands quote."""

from __future__ import annotations

from trt_ep.explaining.records import CauseReport, PartitionReport, Report
from trt_ep.spec.findings import TYPICAL_SIZE
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import counted, some


def headline(report: Report) -> str:
    """Returns one line with the number of steps of each kind, and TensorRT's share of what runs."""
    engines = [part for part in report.partitions if part.backend == "tensorrt"]
    arithmetic = "an unknown share" if report.is_flop_share_a_guess else percent(report.flop_share)
    line = (
        f"{counted(len(engines), 'TensorRT engine')}, {counted(len(report.partitions) - len(engines), 'fallback step')}"
        f". On TensorRT: {percent(report.node_share)} of nodes, {arithmetic} of arithmetic."
    )
    answered = sum(part.fallback_runs for part in engines)
    if answered:
        total = answered + sum(part.engine_runs for part in engines)
        line += f" The fallback has answered {answered} of the engines' {counted(total, 'run')}."
    return line


def caveats(report: Report) -> list[str]:
    """Returns what the reader must know before trusting the headline's shares."""
    lines = []
    if report.is_flop_share_a_guess:
        nodes = some((node for cause in report.causes for node in cause.uncounted), 3) or "a plan"
        lines.append(
            f"The arithmetic of {nodes} cannot be counted, since a size, a loop's length or the operator is unknown. "
            f"A guess puts {percent(report.flop_share)} on TensorRT."
        )
    unbuilt = unbuilt_engines(report)
    if unbuilt:
        lines.append(
            f"Not built yet: {counted(len(unbuilt), 'engine')}. Only a build proves that TensorRT takes a step."
        )
    return lines


def unbuilt_engines(report: Report) -> list[PartitionReport]:
    """Returns the steps on TensorRT whose engines are not built yet, because nothing has given them ranges."""
    return [part for part in report.partitions if part.backend == "tensorrt" and not part.profiles]


def crossing(report: Report) -> str:
    """Returns the sentence on the bytes that move at all the cuts."""
    if not report.crossing_bytes:
        return "Nothing crosses between TensorRT and the fallback."
    basis = f"if every free dimension is {TYPICAL_SIZE}" if report.are_bytes_assumed else "at its usual shapes"
    size = format_size(report.crossing_bytes)
    return f"About {size} cross between TensorRT and the fallback in each run, {basis}."


def subject(cause: CauseReport) -> str:
    """Returns the nodes of a cause by name, or the engine that the fallback has answered for."""
    return some(cause.nodes, 3) or "A whole engine"


def place(cause: CauseReport) -> str:
    """Returns the steps that a cause is in, and the module of its first node."""
    steps = f"{'step' if len(cause.steps) == 1 else 'steps'} {some(map(str, cause.steps))}"
    if not cause.module:
        return steps
    return f"{steps}, {'in' if len(cause.nodes) == 1 else 'the first in'} {cause.module}"


def cost(cause: CauseReport) -> str:
    """Returns the bytes that a cause moves, and the arithmetic that it leaves behind."""
    if not (cause.moved_bytes or cause.flop_share or cause.uncounted or cause.followers):
        return "no bytes moved, and no arithmetic left on the fallback"
    share = percent(cause.flop_share)
    if cause.uncounted and cause.flop_share < 1:
        share = f"an unknown share (perhaps {share})"
    text = f"{format_size(cause.moved_bytes)} moved in each run, and {share} of the arithmetic left on the fallback"
    followers = sum(map(len, cause.followers.values()))
    return f"{text}, with {counted(followers, 'node')} that followed" if followers else text


def title(part: PartitionReport) -> str:
    """Returns a step's side and size."""
    backend = "TensorRT" if part.backend == "tensorrt" else "Fallback"
    perhaps = "perhaps " if part.is_flop_share_a_guess else ""
    return f"{backend}: {counted(part.nodes, 'node')}, {perhaps}{percent(part.flop_share)} of arithmetic"


def memory(part: PartitionReport) -> list[str]:
    """Returns a line for the scratch memory of each of an engine's profiles."""
    lines = []
    for scratch, allocates in zip(part.scratch_bytes, part.allocates_at_run_time, strict=True):
        how = "and more is allocated inside every run; narrower ranges avoid that" if allocates else "all static"
        lines.append(f"{format_size(scratch)} of scratch at the largest shapes, {how}")
    return lines


def percent(share: float) -> str:
    """Formats a share, and never rounds it to all or to nothing."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{min(share, 0.999) if share < 1 else share:.1%}"

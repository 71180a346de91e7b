"""Holds a result to its scenario's `[expect]`."""

from collections.abc import Callable

from epsim.formats.result import Result
from epsim.formats.scenario import Expect


def unmet(expect: Expect | None, result: Result, result_of: Callable[[str], Result]) -> list[str]:
    """Each way in which the result falls short. With no `[expect]`, it must be ok.

    `result_of` gives the result of another case of the same file.
    """
    expect, misses = expect or Expect(), []
    if result.outcome != expect.outcome:
        misses.append(f"expected {expect.outcome}, got {result.outcome}")
    misses += result.disagreements
    findings = [finding for finding in result.findings if expect.finding in (None, finding.id)]
    if expect.finding and not findings:
        found = ", ".join(finding.id for finding in result.findings) or "none"
        misses.append(f"expected the finding {expect.finding}, got {found}")
    if expect.message and not any(expect.message in f"{finding.message}\n{finding.signature}" for finding in findings):
        misses.append(f"no finding says {expect.message!r}")

    time_us = _total_us(result)
    if time_us is None and (expect.max_time_us or expect.slower_than):
        misses.append(f"expected a time, but {_why_untimed(result)}")
    if time_us and expect.max_time_us and time_us > expect.max_time_us:
        misses.append(f"expected at most {expect.max_time_us:g} us, got {time_us:.1f} us")
    if time_us and (rival := expect.slower_than):
        rival_us = _total_us(result_of(rival.case))
        if rival_us is None:
            misses.append(f"case {rival.case} has no time to compare with: {_why_untimed(result_of(rival.case))}")
        elif time_us <= rival.factor * rival_us:
            misses.append(
                f"expected over {rival.factor:g} x the {rival_us:.1f} us of {rival.case}, got {time_us:.1f} us"
            )
    return misses


def _why_untimed(result: Result) -> str:
    if result.outcome == "ok" and result.seed is not None:
        return "a run under a schedule is not timed. Remove `schedule`, or the expected time"
    return "the run did not finish"


def _total_us(result: Result) -> float | None:
    timed = all(phase.time_us is not None for phase in result.phases.values())
    return sum(phase.time_us or 0.0 for phase in result.phases.values()) if result.outcome == "ok" and timed else None

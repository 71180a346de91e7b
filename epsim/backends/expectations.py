"""Checks a result against its scenario's `[expect]` table."""

from collections.abc import Callable, Iterator, Sequence

from epsim.formats.result import Finding, Result
from epsim.formats.scenario import Expect


def unmet(expect: Expect | None, result: Result, result_of: Callable[[str], Result]) -> list[str]:
    """Returns a line for each expectation that the result does not meet. With no `[expect]`, the outcome must be ok.

    `result_of` returns the result of another case of the same scenario.
    """
    expect = expect or Expect()
    return [*_unmet_outcome(expect, result), *result.disagreements, *_unmet_times(expect, result, result_of)]


def _unmet_outcome(expect: Expect, result: Result) -> list[str]:
    """`[expect]` describes the library, while a GPU run reports only what it saw.

    So if the comparison found the same failure in both results, the predicted description of it counts too.
    """
    lines = list(_unmet_by(expect, result.outcome, [(finding.id, _text(finding)) for finding in result.findings]))
    if not (lines and result.predicted and result.agrees and result.outcome != "ok"):
        return lines
    (predicted_cause, *predicted_effects), (observed_cause, *others) = result.predicted.findings, result.findings
    texts = [(predicted_cause.id, f"{_text(predicted_cause)}\n{_text(observed_cause)}")]
    texts += [(finding.id, _text(finding)) for finding in others]
    texts += [(finding.id, _text(finding)) for finding in predicted_effects if finding.severity == "fatal"]
    return list(_unmet_by(expect, result.predicted.outcome, texts))


def _unmet_by(expect: Expect, outcome: str, findings: Sequence[tuple[str, str]]) -> Iterator[str]:
    """`findings` holds each finding's id and text."""
    if outcome != expect.outcome:
        yield f"expected {expect.outcome}, got {outcome}"
    matching = [text for finding_id, text in findings if expect.finding in (None, finding_id)]
    if expect.finding and not matching:
        found = ", ".join(finding_id for finding_id, _ in findings) or "none"
        yield f"expected the finding {expect.finding}, got {found}"
    if expect.message and not any(expect.message in text for text in matching):
        yield f"no finding says {expect.message!r}"


def _text(finding: Finding) -> str:
    return f"{finding.message}\n{finding.signature}"


def _unmet_times(expect: Expect, result: Result, result_of: Callable[[str], Result]) -> Iterator[str]:
    time_us = _total_us(result)
    if time_us is None and (expect.max_time_us or expect.slower_than):
        yield f"expected a time, but {_why_untimed(result)}"
    if time_us and expect.max_time_us and time_us > expect.max_time_us:
        yield f"expected at most {expect.max_time_us:g} us, got {time_us:.1f} us"
    if time_us and (other := expect.slower_than):
        other_us = _total_us(result_of(other.case))
        if other_us is None:
            yield f"case {other.case} has no time to compare with: {_why_untimed(result_of(other.case))}"
        elif time_us <= other.factor * other_us:
            yield f"expected over {other.factor:g} x the {other_us:.1f} us of {other.case}, got {time_us:.1f} us"


def _why_untimed(result: Result) -> str:
    if result.outcome == "ok" and result.is_scheduled:
        return "a run under a schedule is not timed. Remove `schedule`, or the expected time"
    return "the run did not finish"


def _total_us(result: Result) -> float | None:
    timed = all(phase.time_us is not None for phase in result.phases.values())
    return sum(phase.time_us or 0.0 for phase in result.phases.values()) if result.outcome == "ok" and timed else None

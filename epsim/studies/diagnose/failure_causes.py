"""Ranks the causes of a failure: first what a line states, then what would explain a timeout, then secondary errors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from epsim.engine.finding_text import format_ranks
from epsim.formats.result import Finding, Result
from epsim.inputs.readers.log_search import LogLine
from epsim.studies.diagnose.diagnosis import Cause, Diagnosis, SecondaryError, Verdict
from epsim.studies.diagnose.hypotheses import CauseWeigher, WeighedCause, to_cause
from epsim.studies.diagnose.log_scan import LogScan, MatchedLines
from epsim.studies.diagnose.rule_matching import RuleMatch
from epsim.studies.diagnose.run_facts import RunFacts
from epsim.studies.diagnose.unlisted_errors import describe_origin, explain_unlisted

_MAX_NAMES_IN_SUMMARY = 4
_STRONG_SCORE = 2
"""A line with a cause that has this score ranks before earlier lines."""


class _LoggedProblem(NamedTuple):
    """A line with its possible causes, before it is sorted into the causes or the warnings."""

    hypotheses: list[WeighedCause]
    lines: MatchedLines
    role: str = "cause"
    is_vague: bool = False
    can_cause: str = ""
    """For a warning, a pattern for the error lines that it can lead to."""
    libraries: frozenset[str] = frozenset()
    """For a warning, the libraries whose failures it can explain, or none if it can explain those of any."""

    def rank(self) -> tuple[bool, int, int]:
        """The first error usually leads to the others, so only clear evidence changes the order of the logs."""
        score = self.hypotheses[0].score
        return self.is_vague, (score < 0) - (score >= _STRONG_SCORE), self.lines.order


def diagnose_failure(scan: LogScan, facts: RunFacts, prediction: Result | None) -> Diagnosis:
    """Ranks the causes of the failure in the logs. `prediction` is the simulation of the user's scenario, if any."""
    predicted = [finding for finding in prediction.findings if finding.severity == "fatal"] if prediction else []
    weigher, timeout = CauseWeigher(scan, facts), scan.timeout
    problems = sorted(_logged_problems(scan, weigher, predicted), key=_LoggedProblem.rank)
    secondary = [problem for problem in problems if problem.role == "secondary"]
    consequences = [*scan.timeouts.values(), *(problem.lines for problem in secondary)]

    stated, warnings = _split_warnings(problems, consequences, facts)
    ranked = [each for problem in stated for each in problem.hypotheses]
    if consequences and all(each.role == "warning" for each in stated) and (error := _originating_error(scan)):
        ranked.append(WeighedCause(explain_unlisted(error, scan.catalogue)))
    ranked += weigher.explain_timeout()
    if not ranked:
        ranked, secondary = [each for problem in secondary for each in problem.hypotheses], []
    confirmed, unconfirmed = _split_predicted(ranked, predicted, scan)
    causes = _drop_repeated_ids([*confirmed, *(each.cause for each in ranked), *unconfirmed])
    if unlisted := scan.unlisted.get("warning"):
        warnings.append(explain_unlisted(unlisted, scan.catalogue))

    echoes = [problem.lines for problem in sorted(secondary, key=lambda problem: problem.lines.order)]
    if timeout and causes[0].where != timeout.where:
        echoes.append(timeout)
    verdict, summary = _choose_verdict(causes[:1] if confirmed or not ranked else _leading(ranked), warnings, scan)
    listed = {cause.id for cause in (*causes, *warnings)}
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        causes=tuple(causes),
        warnings=tuple(each.model_copy(update={"severity": "warning"}) for each in _drop_repeated_ids(warnings)),
        ruled_out=tuple(cause for cause in weigher.ruled_out.values() if cause.id not in listed),
        echoes=tuple(SecondaryError(where=lines.where, line=lines.text, count=lines.count) for lines in echoes),
        silent_ranks=tuple(scan.ranks.silent),
        complaining_ranks=tuple(scan.ranks.timed_out),
        notes=(*_notes(scan, prediction, has_failed=bool(causes or scan.unknown_error)), *facts.conflicts()),
    )


def _leading(ranked: list[WeighedCause]) -> list[Cause]:
    """Returns the first cause, and the others of its line that are as well supported."""
    first = ranked[0]
    return _drop_repeated_ids(
        each.cause for each in ranked if (each.cause.where, each.weight) == (first.cause.where, first.weight)
    )


def _choose_verdict(leading: list[Cause], warnings: list[Cause], scan: LogScan) -> tuple[Verdict, str]:
    """Returns the verdict and its summary."""
    if leading and (known := scan.catalogue.errors.get(leading[0].id)) and known.role == "secondary":
        return "failed", f"the logs show {leading[0].id}, but not what led to it"
    if len(leading) > 1:
        names = f"{', '.join(cause.id for cause in leading[:-1])} and {leading[-1].id}"
        names = names if len(leading) <= _MAX_NAMES_IN_SUMMARY else f"the first {len(leading)} causes"
        return "failed", f"the evidence cannot tell {names} apart, but their checks can"
    if leading:
        return "failed", f"{leading[0].id} is the likeliest cause"
    if error := scan.unknown_error:
        # `epsim inspect` recognises a failure log by the first two words of this summary.
        summary = f"it failed in a way that epsim does not know, at {error.where}: {error.text}"
        origin = describe_origin(error)
        return "unknown", f"{summary} ({origin})" if origin else summary
    if warnings:
        return "warnings", "this log shows no failure, and the lines below also appear in runs that work"
    return "unknown", "this log has neither a failure nor a benchmark result that epsim knows"


def _logged_problems(scan: LogScan, weigher: CauseWeigher, predicted: list[Finding]) -> Iterator[_LoggedProblem]:
    """Yields the lines of rules, known errors and failed assertions."""
    predicted_ids = {finding.id for finding in predicted}
    rules_by_line: dict[LogLine, list[RuleMatch]] = defaultdict(list)
    for match, lines in scan.rules.items():
        if match.is_distinctive or match.rule.id in predicted_ids:
            rules_by_line[lines.first].append(match)
    for matches in rules_by_line.values():
        lines = scan.rules[matches[0]]
        problem = _LoggedProblem(weigher.explain_rules(matches, lines), lines)
        survivable = (scan.patterns.survivable_rules.get(match.rule) for match in matches)
        if warning := next(filter(None, survivable), None):
            names = frozenset(match.library for match in matches)
            problem = _LoggedProblem(
                problem.hypotheses, lines, "warning", bool(warning.general_cause), warning.can_cause, names
            )
        yield problem
    catalogue = scan.catalogue
    for error_id, lines in scan.errors.items():
        error, names = catalogue.errors[error_id], catalogue.libraries_of(catalogue.printed_by[error_id])
        yield _LoggedProblem(
            weigher.explain_error(error, lines), lines, error.role, error.is_vague, error.can_cause, names
        )
    for lines in scan.assertions.values():
        yield _LoggedProblem(weigher.explain_assertion(explain_unlisted(lines, catalogue), lines), lines)


def _split_warnings(
    problems: list[_LoggedProblem], consequences: list[MatchedLines], facts: RunFacts
) -> tuple[list[_LoggedProblem], list[Cause]]:
    """Returns the lines that state causes, and the warnings. A warning is a cause only of what it can explain.

    `consequences` are the timeouts and secondary errors. They name no cause, so a warning near one may explain it.
    """
    errors = [problem.lines for problem in problems if problem.role == "cause"]

    def could_explain_failure(warning: _LoggedProblem) -> bool:
        if warning.lines.was_survived or not warning.can_cause or not facts.allows_library(warning.libraries):
            return False
        if any(re.search(warning.can_cause, lines.text) for lines in errors or consequences):
            return True
        return not errors and any(lines.is_near(warning.lines.first) for lines in consequences)

    stated, warnings = [], []
    for problem in problems:
        if problem.role == "warning" and not could_explain_failure(problem):
            warnings += [each.cause for each in problem.hypotheses]
        elif problem.role != "secondary":
            stated.append(problem)
    return stated, warnings


def _originating_error(scan: LogScan) -> MatchedLines | None:
    """Returns the unknown error that the others may follow from: a silent rank's, or else the one just before them."""
    silent_ranks_errors = (scan.errors_by_rank[rank] for rank in scan.ranks.silent if rank in scan.errors_by_rank)
    return next(silent_ranks_errors, scan.preceding_error)


def _split_predicted(
    ranked: list[WeighedCause], predicted: list[Finding], scan: LogScan
) -> tuple[list[Cause], list[Cause]]:
    """Returns the scenario's predicted failures that the logs agree with, and the others.

    The logs agree if they show the failure, or if it prints nothing and they show no broken rule.
    """
    logged_by_id = {each.cause.id: each.cause for each in reversed(ranked)}
    for rule_id, _, general_cause in scan.patterns.survivable_rules.values():
        if general_cause in logged_by_id:
            logged_by_id[rule_id] = logged_by_id[general_cause]
    confirmed: list[Cause] = []
    others: list[Cause] = []
    for finding in predicted:
        check = "The scenario fails in this way when simulated. Apply the fix to it, and simulate it again."
        fields = finding.model_dump() | {"check": check, "supported_by": ("the scenario predicts it",)}
        if logged := logged_by_id.get(finding.id):
            support = (*fields["supported_by"], *logged.supported_by)
            confirmed.append(
                Cause(**fields | {"signature": logged.signature, "where": logged.where, "supported_by": support})
            )
        elif scan.timeout and scan.patterns.has_timeout(finding.signature):
            del fields["signature"]
            confirmed.append(to_cause(scan.timeout, **fields))
        elif finding.signature or any(match.is_distinctive for match in scan.rules):
            others.append(Cause(**fields))
        else:
            confirmed.append(Cause(**fields))
    return confirmed, others


def _drop_repeated_ids(causes: Iterable[Cause]) -> list[Cause]:
    first_by_id: dict[str, Cause] = {}
    for cause in causes:
        first_by_id.setdefault(cause.id, cause)
    return list(first_by_id.values())


def _notes(scan: LogScan, prediction: Result | None, *, has_failed: bool) -> Iterator[str]:
    if has_failed and prediction and prediction.outcome == "ok":
        yield "the scenario succeeds when simulated, so the cause is something that it does not state"
    ranks = scan.ranks
    if ranks.waiting and not ranks.silent and len(ranks.waiting) < (ranks.ep or max(ranks.waiting) + 1):
        yield "only some ranks are in this log; give the logs of all nodes to find a silent rank"
    if local := sorted(ranks.local_waiting - set(ranks.timed_out)):
        yield f"the log does not say on which node {format_ranks(local)} timed out; give --ep if there is only one node"
    if not has_failed and not scan.benchmark.test:
        for hint, lines in scan.hang_hints.items():
            yield f"{lines.where}: {hint.note}"
        if not prediction:
            yield "a hang may print nothing; give the run's scenario, and epsim will simulate it"

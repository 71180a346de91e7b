"""Ranks the causes of a failure: first what a line states, then what would explain a timeout, then secondary errors."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from epsim.engine.finding_text import format_ranks
from epsim.formats.result import Finding, Result
from epsim.libraries.log_patterns import Explanation, SurvivableRule
from epsim.libraries.rule import Rule
from epsim.studies.diagnose.diagnosis import Cause, Diagnosis, SecondaryError, Verdict
from epsim.studies.diagnose.log_scan import LogScan, MatchedLines
from epsim.studies.diagnose.timeout_causes import timeout_causes

_UNKNOWN_ERROR = Explanation(
    id="unknown-error",
    message="a process failed with an error that epsim does not know, and the rest may follow from that",
    check="The process that printed this line exits before the others time out or fail.",
    fix="Fix this error first.",
)


class _LoggedProblem(NamedTuple):
    """A problem that a line states, before it is sorted into the causes or the warnings."""

    cause: Cause
    lines: MatchedLines
    is_vague: bool = False
    is_warning: bool = False
    can_cause: str = ""
    """For a warning, a pattern for the error lines that it can lead to."""


def diagnose_failure(scan: LogScan, prediction: Result | None) -> Diagnosis:
    """Ranks the causes of the failure in the logs. `prediction` is the simulation of the user's scenario, if any."""
    predicted = [finding for finding in prediction.findings if finding.severity == "fatal"] if prediction else []
    secondary = {message: lines for message, lines in scan.messages.items() if message.role == "secondary"}
    timeout = scan.timeout
    has_consequences = bool(timeout or secondary)

    causes, warnings = _split_warnings(_logged_problems(scan, predicted), has_consequences=has_consequences)
    if not causes and has_consequences and (error := _originating_error(scan)):
        causes.append(error.to_cause(_UNKNOWN_ERROR, inferred=True))
    causes += timeout_causes(scan)
    if not causes:
        specific_first = sorted(secondary, key=lambda message: (message.is_vague, secondary[message].order))
        causes = [secondary[message].to_cause(message.explanation) for message in specific_first]
        secondary = {}
    causes = _drop_repeated_ids(_merge_predicted(causes, predicted, scan))

    listed = list(secondary.values())
    if timeout and causes[0].where != timeout.where:
        listed.append(timeout)
    verdict, summary = _choose_verdict(causes, warnings, scan.unknown_error)
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        causes=tuple(causes),
        warnings=tuple(_drop_repeated_ids(warnings)),
        echoes=tuple(SecondaryError(where=lines.where, line=lines.text, count=lines.count) for lines in listed),
        silent_ranks=tuple(scan.ranks.silent),
        complaining_ranks=tuple(scan.ranks.timed_out),
        notes=tuple(_notes(scan, prediction, has_failed=bool(causes or scan.unknown_error))),
    )


def _choose_verdict(causes: list[Cause], warnings: list[Cause], error: MatchedLines | None) -> tuple[Verdict, str]:
    """Returns the verdict and its summary."""
    if causes:
        return "failed", f"{causes[0].id} is the likeliest cause"
    if error:
        # `epsim inspect` recognises a failure log by the first two words of this summary.
        return "unknown", f"it failed in a way that epsim does not know, at {error.where}: {error.text}"
    if warnings:
        return "warnings", "this log shows no failure, and the lines below also appear in runs that work"
    return "unknown", "this log has neither a failure nor a benchmark result that epsim knows"


def _logged_problems(scan: LogScan, predicted: list[Finding]) -> list[_LoggedProblem]:
    """Returns the problems that lines state, in the order of the logs but with the vague ones last."""
    predicted_ids = {finding.id for finding in predicted}
    rules = {rule: lines for rule, lines in scan.uncertain_rules.items() if rule.id in predicted_ids} | scan.rules
    problems = [_rule_problem(rule, lines, scan.patterns.survivable_rules.get(rule)) for rule, lines in rules.items()]
    for message, lines in scan.messages.items():
        if message.role != "secondary":
            cause = lines.to_cause(message.explanation)
            problems.append(
                _LoggedProblem(cause, lines, message.is_vague, message.role == "warning", message.can_cause)
            )
    return sorted(problems, key=lambda problem: (problem.is_vague, problem.lines.order))


def _rule_problem(rule: Rule[Any], lines: MatchedLines, survivable: SurvivableRule | None) -> _LoggedProblem:
    if survivable and (general := survivable.general_cause):
        explanation = general._replace(check=f"{general.check} {rule.must_hold}", fix=f"{general.fix} {rule.fix}")
        cause = lines.to_cause(explanation)
        return _LoggedProblem(cause, lines, is_vague=True, is_warning=True, can_cause=survivable.can_cause)
    explanation = Explanation(
        rule.id, f"a check failed in: {rule.stage}", f"This must hold: {rule.must_hold}", rule.fix
    )
    cause = lines.to_cause(explanation, inferred=rule.inferred, source=rule.source)
    if survivable:
        return _LoggedProblem(cause, lines, is_warning=True, can_cause=survivable.can_cause)
    return _LoggedProblem(cause, lines)


def _split_warnings(problems: list[_LoggedProblem], *, has_consequences: bool) -> tuple[list[Cause], list[Cause]]:
    """Returns the causes and the warnings. A warning becomes a cause only of a failure that it could explain.

    `has_consequences` says whether the logs have a timeout or a secondary error, which any warning could explain.
    """
    error_lines = [problem.lines.text for problem in problems if not problem.is_warning]

    def could_explain_failure(warning: _LoggedProblem) -> bool:
        if warning.lines.was_survived:
            return False
        if not error_lines:
            return has_consequences
        return bool(warning.can_cause) and any(re.search(warning.can_cause, line) for line in error_lines)

    causes, warnings = [], []
    for problem in problems:
        if problem.is_warning and not could_explain_failure(problem):
            warnings.append(problem.cause.model_copy(update={"severity": "warning"}))
        else:
            causes.append(problem.cause)
    return causes, warnings


def _originating_error(scan: LogScan) -> MatchedLines | None:
    """Returns the unknown error that the others may follow from: a silent rank's, or else the one just before them."""
    silent_ranks_errors = (scan.errors_by_rank[rank] for rank in scan.ranks.silent if rank in scan.errors_by_rank)
    return next(silent_ranks_errors, scan.preceding_error)


def _merge_predicted(causes: list[Cause], predicted: list[Finding], scan: LogScan) -> list[Cause]:
    """Adds the scenario's predicted failures to the causes.

    One comes first if the logs show it, or if it prints nothing and the logs show no broken rule. Others come last.
    """
    logged_by_id = {cause.id: cause for cause in causes}
    for rule_id, _, general_cause in scan.patterns.survivable_rules.values():
        if general_cause and general_cause.id in logged_by_id:
            logged_by_id[rule_id] = logged_by_id[general_cause.id]
    first: list[Cause] = []
    last: list[Cause] = []
    for finding in predicted:
        check = "The scenario fails in this way when simulated. Apply the fix to it, and simulate it again."
        cause = Cause(**finding.model_dump() | {"check": check})
        if logged := logged_by_id.get(finding.id):
            first.append(cause.model_copy(update={"signature": logged.signature, "where": logged.where}))
        elif scan.timeout and scan.patterns.has_timeout(finding.signature):
            first.append(cause.model_copy(update={"signature": scan.timeout.text, "where": scan.timeout.where}))
        elif finding.signature or scan.rules:
            last.append(cause)
        else:
            first.append(cause)
    return [*first, *causes, *last]


def _drop_repeated_ids(causes: list[Cause]) -> list[Cause]:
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

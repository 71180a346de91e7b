"""Ranks the causes of a failure: first what a line states, then what would explain a timeout, then secondary errors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from epsim.engine.finding_text import format_ranks
from epsim.formats.result import Finding, Result
from epsim.inputs.readers.log_search import LogLine
from epsim.studies.diagnose.diagnosis import Cause, Diagnosis, SecondaryError
from epsim.studies.diagnose.failure_summary import choose_verdict
from epsim.studies.diagnose.hypotheses import CauseWeigher, WeighedCause, reword_rule, to_cause
from epsim.studies.diagnose.log_scan import LogScan
from epsim.studies.diagnose.matched_lines import MatchedLines
from epsim.studies.diagnose.rule_matching import RuleMatch
from epsim.studies.diagnose.run_facts import RunFacts
from epsim.studies.diagnose.unlisted_errors import explain_unlisted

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
        score = self.hypotheses[0].score + self.hypotheses[0].weak_score
        return self.is_vague, (score < 0) - (score >= _STRONG_SCORE), self.lines.order

    def leads_to(self, other: "_LoggedProblem") -> bool:
        """Returns whether the other line is vague, and only reports the effect of this earlier and clearer one."""
        can_cause = self.role == "cause" or re.search(self.can_cause, other.lines.text)
        return bool(other.is_vague and not self.is_vague and self.lines.order < other.lines.order and can_cause)


def diagnose_failure(
    scan: LogScan, facts: RunFacts, prediction: Result | None, *, is_from_launch: bool = False
) -> Diagnosis:
    """Ranks the causes of the failure in the logs. `prediction` simulates the user's scenario or launch, if any."""
    predicted = [finding for finding in prediction.findings if finding.severity == "fatal"] if prediction else []
    simulated = "the launch line" if is_from_launch else "the scenario"
    weigher, timeout = CauseWeigher(scan, facts), scan.timeout
    problems = sorted(_merge_same_causes(_logged_problems(scan, weigher, predicted), scan), key=_LoggedProblem.rank)
    secondary = [problem for problem in problems if problem.role == "secondary"]
    consequences = [*scan.timeouts.values(), *(problem.lines for problem in secondary)]

    stated, warnings = _split_warnings(problems, consequences, scan, facts)
    effects = [problem for problem in stated if any(other.leads_to(problem) for other in stated)]
    stated, secondary = [problem for problem in stated if problem not in effects], secondary + effects
    ranked = [each for problem in stated for each in problem.hypotheses]
    if consequences and all(each.role == "warning" for each in stated) and (error := _originating_error(scan)):
        ranked.append(WeighedCause(explain_unlisted(error, scan.catalogue)))
    of_timeout = weigher.explain_timeout()
    if not any(_explains_timeouts(problem, scan) for problem in stated):
        ranked += of_timeout
    if not ranked:
        ranked, secondary = [each for problem in secondary for each in problem.hypotheses], []
    logged = [*ranked, *(each for problem in effects for each in problem.hypotheses), *of_timeout]
    confirmed, unconfirmed = _split_predicted(logged, predicted, scan, simulated)
    if scan.last_progress and not (ranked or scan.unknown_error):
        # These failures print a line, and the run went on without it.
        warnings, unconfirmed = warnings + unconfirmed, []
    causes = _drop_repeated_ids([*confirmed, *(each.cause for each in ranked), *unconfirmed])
    warnings += [explain_unlisted(lines, scan.catalogue) for lines in _unlisted_warnings(scan)]

    echoes = [problem.lines for problem in sorted(secondary, key=lambda problem: problem.lines.order)]
    if timeout and causes[0].where != timeout.where:
        echoes.append(timeout)
    leading = causes[:1] if confirmed or not ranked else _leading(ranked)
    verdict, summary = choose_verdict(leading, warnings, scan)
    listed, has_failed = {cause.id for cause in (*causes, *warnings)}, bool(causes or scan.unknown_error)
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        causes=tuple(causes),
        tied_causes=tuple(cause.id for cause in leading) if len(leading) > 1 else (),
        warnings=tuple(each.model_copy(update={"severity": "warning"}) for each in _drop_repeated_ids(warnings)),
        ruled_out=tuple(cause for cause in weigher.ruled_out.values() if cause.id not in listed),
        echoes=tuple(SecondaryError(where=lines.where, line=lines.text, count=lines.count) for lines in echoes),
        silent_ranks=tuple(scan.ranks.silent),
        complaining_ranks=tuple(scan.ranks.timed_out),
        notes=(*_notes(scan, prediction, simulated, has_failed=has_failed), *facts.conflicts()),
    )


def _leading(ranked: list[WeighedCause]) -> list[Cause]:
    """Returns the first cause, and the others that the evidence does not separate from it."""
    return _drop_repeated_ids(each.cause for each in ranked if each.ties_with(ranked[0]))


def _explains_timeouts(problem: _LoggedProblem, scan: LogScan) -> bool:
    """A clear error leaves the other ranks waiting, unless it comes from a rank that was itself only waiting."""
    is_from_waiting_rank = problem.lines.ranks and scan.ranks.waiting.issuperset(problem.lines.ranks)
    return problem.role == "cause" and not problem.is_vague and not is_from_waiting_rank


def _unlisted_warnings(scan: LogScan) -> Iterator[MatchedLines]:
    if warning := scan.unlisted.get("warning"):
        yield warning
    if (error := scan.unlisted.get("own")) and error.was_survived:
        yield error


def _merge_same_causes(problems: Iterable[_LoggedProblem], scan: LogScan) -> list[_LoggedProblem]:
    """Gives a rule the words of a known error's cause that is the same as it, if both are for one line."""
    merged: list[_LoggedProblem] = []
    for problem in problems:
        cause = problem.hypotheses[0].cause
        known = scan.catalogue.causes.get(cause.id)
        same = (known.same_as_rule if known else "", cause.where)
        rule = next((each for each in merged if (each.hypotheses[0].cause.id, each.lines.where) == same), None)
        if rule:
            rule.hypotheses[0] = reword_rule(rule.hypotheses[0], cause, keeps_fix=False)
        else:
            merged.append(problem)
    return merged


def _logged_problems(scan: LogScan, weigher: CauseWeigher, predicted: list[Finding]) -> Iterator[_LoggedProblem]:
    """Yields the lines of rules, known errors and failed assertions."""
    predicted_ids = {finding.id for finding in predicted}
    rules_by_line: dict[LogLine, list[RuleMatch]] = defaultdict(list)
    for match, lines in scan.rules.items():
        if match.is_distinctive or match.rule.id in predicted_ids:
            rules_by_line[lines.first].append(match)
    for matches in rules_by_line.values():
        lines = scan.rules[matches[0]]
        is_vague = all(match.rule.id in scan.patterns.vague_rule_ids for match in matches)
        problem = _LoggedProblem(weigher.explain_rules(matches, lines), lines, is_vague=is_vague)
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
        role = "warning" if lines.was_survived and error.role == "cause" else error.role
        yield _LoggedProblem(weigher.explain_error(error, lines), lines, role, error.is_vague, error.can_cause, names)
    for lines in scan.assertions.values():
        yield _LoggedProblem(weigher.explain_assertion(explain_unlisted(lines, catalogue), lines), lines)


def _split_warnings(
    problems: list[_LoggedProblem], consequences: list[MatchedLines], scan: LogScan, facts: RunFacts
) -> tuple[list[_LoggedProblem], list[Cause]]:
    """Returns the lines that state causes, and the warnings. A warning is a cause only of what it can explain.

    `consequences` are the timeouts and secondary errors. They name no cause, so a warning near one may explain it.
    """
    errors = [problem.lines for problem in problems if problem.role == "cause"]

    def could_explain_failure(warning: _LoggedProblem) -> bool:
        if warning.lines.was_survived or not warning.can_cause or not facts.allows_library(warning.libraries):
            return False
        if errors:
            return any(re.search(warning.can_cause, lines.text) for lines in errors)
        # Often only one node prints the progress, which then also follows the other nodes' start-up.
        is_from_startup = not any(error.occurs_mid_run for error, _ in warning.lines.reading.errors)
        if is_from_startup and scan.last_progress and warning.lines.first.path not in scan.last_progress_by_log:
            return False
        return any(
            re.search(warning.can_cause, each.text) or each.is_near(warning.lines.first) for each in consequences
        )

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
    ranked: list[WeighedCause], predicted: list[Finding], scan: LogScan, simulated: str
) -> tuple[list[Cause], list[Cause]]:
    """Returns the predicted failures that the logs agree with, and the others.

    The logs agree if they show the failure, or if it prints nothing and they show no broken rule.
    """
    logged_by_id = {each.cause.id: each.cause for each in reversed(ranked)}
    for rule_id, _, general_cause in scan.patterns.survivable_rules.values():
        if general_cause in logged_by_id:
            logged_by_id[rule_id] = logged_by_id[general_cause]
    confirmed: list[Cause] = []
    others: list[Cause] = []
    for finding in predicted:
        check = f"Apply the fix to {simulated}, and simulate it with `epsim run`."
        fields = finding.model_dump() | {"check": check, "supported_by": (f"{simulated} predicts it",)}
        fields["message"] = f"{simulated} fails when simulated: {finding.message}"
        if logged := logged_by_id.get(finding.id):
            fields |= logged.model_dump(include={"signature", "where", "meaning"})
            fields["supported_by"] = (*fields["supported_by"], *logged.supported_by)
            fields["message"] = f"{logged.message}\n{fields['message']}"
            confirmed.append(Cause(**fields))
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


def _notes(scan: LogScan, prediction: Result | None, simulated: str, *, has_failed: bool) -> Iterator[str]:
    if has_failed and prediction and prediction.outcome == "ok":
        yield f"{simulated} succeeds when simulated, so the cause is something that it does not state"
    ranks = scan.ranks
    if ranks.waiting and not ranks.silent and len(ranks.waiting) < (ranks.ep or max(ranks.waiting) + 1):
        yield "only some ranks are in this log; give the logs of all nodes to find a silent rank"
    if local := sorted(ranks.local_waiting - set(ranks.timed_out)):
        yield f"the log does not say on which node {format_ranks(local)} timed out; give --ep if there is only one node"
    if not (has_failed or scan.benchmark.test):
        for hint, lines in scan.hang_hints.items():
            yield f"{lines.where}: {hint.note}"
        if not (prediction or scan.last_progress):
            yield "a hang may print nothing; give the run's scenario, and epsim will simulate it"

"""Lists the possible causes of one line, and weighs each against the facts of the run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from epsim.engine.finding_text import format_ranks
from epsim.libraries.known_errors import Conditions, KnownCause, KnownError
from epsim.libraries.log_patterns import ABSENT_RANK_CAUSES
from epsim.studies.diagnose.diagnosis import Cause, RuledOutCause
from epsim.studies.diagnose.line_reader import compile_pattern
from epsim.studies.diagnose.log_scan import LogScan, MatchedLines
from epsim.studies.diagnose.rule_matching import RuleMatch
from epsim.studies.diagnose.run_facts import CROSSES_NODES, FRAMEWORK, LIBRARY, RunFacts

_STATED, _USUAL, _POSSIBLE = "the line states it", "it is a usual cause of the line", "it can lead to the line"


class WeighedCause(NamedTuple):
    """A possible cause of a line."""

    cause: Cause
    score: int = 0
    """The number of facts for it, less the number against it."""
    is_remote: bool = False
    """Whether it is offered by its `explains`, for a library that nothing shows the run to have used."""

    @property
    def weight(self) -> tuple[int, bool]:
        return self.score, not self.is_remote


def to_cause(lines: MatchedLines, **fields: Any) -> Cause:
    """Returns a cause that quotes the first of the lines."""
    return Cause(signature=lines.text, where=lines.where, **fields)


class CauseWeigher:
    """Finds the causes of lines, the best supported first, and collects those that the facts contradict."""

    def __init__(self, scan: LogScan, facts: RunFacts) -> None:
        self._scan, self._catalogue, self._facts = scan, scan.catalogue, facts
        self.ruled_out: dict[str, RuledOutCause] = {}

    def explain_error(self, error: KnownError, lines: MatchedLines) -> list[WeighedCause]:
        usual = self._weigh_all(error.causes, lines)
        if not usual:
            check = error.check or "The evidence rules out its usual causes, so check that the evidence is of this run."
            stated = to_cause(lines, id=error.id, message=error.meaning, check=check, fix=error.fix)
            # An error that is its own cause is only as certain as its line is specific.
            usual = [_stated(stated, score=int(error.role == "cause" and not error.is_vague and not error.causes))]
        others = [] if error.role == "warning" else self._weigh_explaining([_with_frame(lines)], lines, error.causes)
        return [
            each._replace(cause=each.cause.model_copy(update={"meaning": error.meaning})) if error.causes else each
            for each in _best_first(usual + others)
        ]

    def explain_rules(self, matches: Sequence[RuleMatch], lines: MatchedLines) -> list[WeighedCause]:
        """Returns the causes of a line that these rules print. The line counts even if no rule fits the facts."""
        contradictions = {match: self._contradiction(_rule_conditions(match)) for match in matches}
        fitting = [match for match in matches if not contradictions[match]] or matches
        causes = {match: self._rule_cause(match, lines) for match in matches}
        for match, cause in causes.items():
            if match not in fitting:
                self._rule_out(cause.id, cause.message, contradictions[match])
        stated = [_stated(causes[match], score=1) for match in fitting]
        return _best_first(stated + self._weigh_explaining([_with_frame(lines)], lines, ()))

    def explain_assertion(self, assertion: Cause, lines: MatchedLines) -> list[WeighedCause]:
        return _best_first([_stated(assertion, score=1), *self._weigh_explaining([_with_frame(lines)], lines, ())])

    def explain_timeout(self) -> list[WeighedCause]:
        """A timeout says who waited and not why, so all of its causes are inferred."""
        lines, timeout_format = self._scan.timeout, self._scan.timeout_format
        if not (lines and timeout_format):
            return []
        usual = (*ABSENT_RANK_CAUSES[:-1], *timeout_format.causes, ABSENT_RANK_CAUSES[-1])
        messages = [lines.text, *self._scan.timeout_messages.values()]
        return _best_first(self._weigh_all(usual, lines) + self._weigh_explaining(messages, lines, usual))

    def _rule_cause(self, match: RuleMatch, lines: MatchedLines) -> Cause:
        rule, survivable = match.rule, self._scan.patterns.survivable_rules.get(match.rule)
        if survivable and survivable.general_cause:
            general = self._catalogue.causes[survivable.general_cause]
            check, fix = f"{general.check} {rule.must_hold}", f"{general.fix} {rule.fix}"
            return to_cause(lines, id=general.id, message=general.message, check=check, fix=fix)
        message, check = f"a check failed in: {rule.stage}", f"This must hold: {rule.must_hold}"
        return to_cause(
            lines, id=rule.id, message=message, check=check, fix=rule.fix, inferred=rule.inferred, source=rule.source
        )

    def _weigh_all(self, ids: Iterable[str], lines: MatchedLines) -> list[WeighedCause]:
        weighed = (self._weigh(self._catalogue.causes[cause_id], lines, _USUAL, {}) for cause_id in ids)
        return [each for each in weighed if each]

    def _weigh_explaining(self, texts: list[str], lines: MatchedLines, listed: Sequence[str]) -> list[WeighedCause]:
        """Weighs the causes whose `explains` matches. Each needs the software in whose file it is defined.

        A framework's own causes are offered only if the run is known to have used it.
        """
        frameworks = self._facts.values(FRAMEWORK)
        weighed = (
            self._weigh(cause, lines, _POSSIBLE, {LIBRARY: list(self._catalogue.cause_libraries[cause.id])})
            for cause in self._catalogue.causes.values()
            if cause.explains and cause.id not in listed and any(map(compile_pattern(cause.explains).search, texts))
            if FRAMEWORK not in cause.requires
            or (frameworks and not self._contradiction({FRAMEWORK: cause.requires[FRAMEWORK]}))
        )
        return [each for each in weighed if each]

    def _weigh(self, known: KnownCause, lines: MatchedLines, basis: str, implied: Conditions) -> WeighedCause | None:
        facts, message = self._facts, known.message.replace("{silent_rank}", self._name_silent_rank())
        if reason := self._contradiction(implied | known.requires):
            self._rule_out(known.id, message, reason)
            return None
        required = (test for test in facts.test(known.requires) if test.name not in (LIBRARY, FRAMEWORK, CROSSES_NODES))
        support = {test.reason: None for test in (*required, *facts.test(known.likelier_with)) if test.holds}
        against = tuple(test.reason for test in facts.test(known.less_likely_with) if test.holds)
        fixes = [fix for library, fix in known.fix_by_library.items() if facts.allows_library([library])]
        cause = to_cause(
            lines,
            **known.model_dump(include={"id", "check", "source"}),
            message=message,
            fix=" ".join([known.fix, *fixes]),
            inferred=True,
            supported_by=(*support, basis),
            weakened_by=against,
        )
        needed = (implied | known.requires).get(LIBRARY) if basis == _POSSIBLE else None
        is_remote = bool(needed and not any(facts.test({LIBRARY: needed})))
        return WeighedCause(cause, len(support) - len(against), is_remote)

    def _contradiction(self, conditions: Conditions) -> str:
        return next((test.reason for test in self._facts.test(conditions) if not test.holds), "")

    def _rule_out(self, cause_id: str, message: str, reason: str) -> None:
        self.ruled_out.setdefault(cause_id, RuledOutCause(id=cause_id, message=message, reason=reason))

    def _name_silent_rank(self) -> str:
        ranks = self._scan.ranks
        if ranks.silent:
            return format_ranks(ranks.silent)
        return f"{format_ranks(ranks.local_silent)} of the node that printed this" if ranks.local_silent else "a rank"


def _stated(cause: Cause, *, score: int) -> WeighedCause:
    return WeighedCause(cause.model_copy(update={"supported_by": (_STATED,)}), score)


def _rule_conditions(match: RuleMatch) -> Conditions:
    return {LIBRARY: match.library, "stack.version": match.rule.versions}


def _with_frame(lines: MatchedLines) -> str:
    return f"{lines.reading.frame} {lines.text}".strip()


def _best_first(hypotheses: list[WeighedCause]) -> list[WeighedCause]:
    return sorted(hypotheses, key=lambda each: each.weight, reverse=True)

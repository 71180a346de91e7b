"""Lists the possible causes of one line, and weighs each against the facts of the run."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from epsim import libraries
from epsim.engine.finding_text import format_ranks
from epsim.libraries.known_errors import Conditions, KnownCause, KnownError
from epsim.libraries.log_patterns import ABSENT_RANK_CAUSES
from epsim.studies.diagnose.diagnosis import Cause, RuledOutCause
from epsim.studies.diagnose.line_reader import compile_pattern
from epsim.studies.diagnose.log_scan import LogScan
from epsim.studies.diagnose.matched_lines import MatchedLines
from epsim.studies.diagnose.rule_matching import RuleMatch
from epsim.studies.diagnose.run_facts import CROSSES_NODES, FRAMEWORK, LIBRARY, RunFacts

_STATED, _USUAL, _POSSIBLE = "the line states it", "it is a usual cause of the line", "it can lead to the line"
_CHECK_OF_TIED_RULE = "Give epsim the run's scenario or launch line, and it will test this condition."


class WeighedCause(NamedTuple):
    """A possible cause of a line."""

    cause: Cause
    score: int = 0
    """The number of facts for it, less the number against it, without the weak facts."""
    weak_score: int = 0
    """The same for the weak facts."""
    is_remote: bool = False
    """Whether it is offered by its `explains`, for a library that nothing shows the run to have used."""

    @property
    def weight(self) -> tuple[int, int, bool]:
        return self.score, self.weak_score, not self.is_remote

    def ties_with(self, best: "WeighedCause") -> bool:
        """Returns whether this is a cause of the same line as `best`, from which only weak facts separate it."""
        is_as_supported = self.score == best.score and self.is_remote <= best.is_remote
        return self.cause.where == best.cause.where and is_as_supported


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
        causes = {match: self._rule_cause(match, fitting, lines) for match in matches}
        for match, cause in causes.items():
            if match not in fitting:
                self._rule_out(cause.id, cause.message, contradictions[match])
        stated = [_stated(causes[match], score=1) for match in fitting]
        others = _best_first(self._weigh_explaining([_with_frame(lines)], lines, ()))
        # The user runs the framework and not the library, so the framework's words and flags come first.
        if own := next((each for each in others if FRAMEWORK in self._catalogue.causes[each.cause.id].requires), None):
            others.remove(own)
            stated = [reword_rule(each, own.cause, keeps_fix=True) for each in stated]
        return _best_first(stated + others)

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

    def _rule_cause(self, match: RuleMatch, fitting: Sequence[RuleMatch], lines: MatchedLines) -> Cause:
        rule, survivable = match.rule, self._scan.patterns.survivable_rules.get(match.rule)
        # The keys of `stack.features` are for a scenario, and mean nothing to someone who has only a log.
        fix = re.sub(r" \(features\.[^)]*\)", "", rule.fix)
        if survivable and survivable.general_cause:
            general = self._catalogue.causes[survivable.general_cause]
            check, fix = f"{general.check} Also check that {_as_clause(rule.must_hold)}.", f"{general.fix} {fix}"
            return to_cause(lines, id=general.id, message=general.message, check=check, fix=fix)
        printer = self._name_printer([each for each in (match, *fitting) if each.rule.id == rule.id], lines)
        return to_cause(
            lines,
            id=rule.id,
            message=f"{printer} stopped, because it requires that {_as_clause(rule.must_hold)}",
            check=_CHECK_OF_TIED_RULE if any(each.rule.id != rule.id for each in fitting) else "",
            fix=fix,
            inferred=rule.inferred,
            source=rule.source,
        )

    def _name_printer(self, matches: Sequence[RuleMatch], lines: MatchedLines) -> str:
        """Returns the software that the line names, or else the libraries that have the rule."""
        names, software = dict.fromkeys(match.library for match in matches), lines.reading.software
        # Without a path of its own, the line takes the software of its traceback, which may be the library's caller.
        if len(software) == 1 and (not lines.reading.frame or self._catalogue.libraries_of(software[0]) & names.keys()):
            return software[0]
        return " or ".join(re.split("[,:]", libraries.find(name).title)[0] for name in names)

    def _weigh_all(self, ids: Iterable[str], lines: MatchedLines) -> list[WeighedCause]:
        weighed = (self._weigh(self._choose_variant(cause_id), lines, _USUAL, {}) for cause_id in ids)
        return [each for each in weighed if each]

    def _choose_variant(self, cause_id: str) -> KnownCause:
        general = self._catalogue.causes[cause_id]
        for variant in self._catalogue.variants[cause_id]:
            if self._facts.are_known_to_hold(variant.requires):
                return variant.model_copy(update={"id": cause_id, "requires": general.requires})
        return general

    def _weigh_explaining(self, texts: list[str], lines: MatchedLines, listed: Sequence[str]) -> list[WeighedCause]:
        """Weighs the causes whose `explains` matches. Each needs the software in whose file it is defined.

        A framework's own causes are offered only if the run is known to have used it.
        """
        frameworks = self._facts.values(FRAMEWORK)
        weighed = (
            self._weigh(cause, lines, _POSSIBLE, {LIBRARY: list(self._catalogue.cause_libraries[cause.id])})
            for cause in self._catalogue.causes.values()
            if cause.explains and cause.id not in listed and cause.variant_of not in listed
            if any(map(compile_pattern(cause.explains).search, texts))
            if self._facts.are_known_to_hold(cause.explains_only_with)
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
        support = [test for test in (*required, *facts.test(known.likelier_with)) if test.holds]
        against = [test for test in facts.test(known.less_likely_with) if test.holds]
        of_this_line = {f"error.{error.id}" for error, _ in lines.reading.errors}
        fixes = [fix for library, fix in known.fix_by_library.items() if facts.allows_library([library])]
        cause = to_cause(
            lines,
            **known.model_dump(include={"id", "check", "source"}),
            message=message,
            fix=" ".join([known.fix, *fixes]),
            inferred=True,
            supported_by=(*(test.reason for test in support if test.name not in of_this_line), basis),
            weakened_by=tuple(test.reason for test in against),
        )
        needed = (implied | known.requires).get(LIBRARY) if basis == _POSSIBLE else None
        is_remote = bool(needed and not any(facts.test({LIBRARY: needed})))
        score, weak_score = (
            sum(test.is_weak == is_weak for test in support) - sum(test.is_weak == is_weak for test in against)
            for is_weak in (False, True)
        )
        return WeighedCause(cause, score, weak_score, is_remote)

    def _contradiction(self, conditions: Conditions) -> str:
        return next((test.reason for test in self._facts.test(conditions) if not test.holds), "")

    def _rule_out(self, cause_id: str, message: str, reason: str) -> None:
        self.ruled_out.setdefault(cause_id, RuledOutCause(id=cause_id, message=message, reason=reason))

    def _name_silent_rank(self) -> str:
        ranks = self._scan.ranks
        if ranks.silent:
            return format_ranks(ranks.silent)
        return f"{format_ranks(ranks.local_silent)} of the node that printed this" if ranks.local_silent else "a rank"


def reword_rule(rule: WeighedCause, cause: Cause, *, keeps_fix: bool) -> WeighedCause:
    """Returns a rule's cause with its own id, and with the words of another cause that explains the same line."""
    fix = f"{cause.fix} In the library's own terms: {_as_clause(rule.cause.fix)}." if keeps_fix else cause.fix
    words = {"message": cause.message, "meaning": rule.cause.message, "check": cause.check, "fix": fix}
    return rule._replace(cause=rule.cause.model_copy(update=words))


def _as_clause(sentence: str) -> str:
    """Drops the last full stop, and the first capital unless the word is a name such as "NCCL" or "DeepEP"."""
    return re.sub(r"^[A-Z](?!\w*[A-Z])", lambda first: first[0].lower(), sentence).removesuffix(".")


def _stated(cause: Cause, *, score: int) -> WeighedCause:
    return WeighedCause(cause.model_copy(update={"supported_by": (_STATED,)}), score)


def _rule_conditions(match: RuleMatch) -> Conditions:
    return {LIBRARY: match.library, "stack.version": match.rule.versions}


def _with_frame(lines: MatchedLines) -> str:
    return f"{lines.reading.frame} {lines.text}".strip()


def _best_first(hypotheses: list[WeighedCause]) -> list[WeighedCause]:
    return sorted(hypotheses, key=lambda each: each.weight, reverse=True)

"""Reads the facts that lines state, including those that hold only for a while or only in a failed call."""

import re
from collections.abc import Sequence

from epsim.inputs.readers.log_search import LogLine
from epsim.libraries.known_errors import FactLine
from epsim.studies.diagnose.error_catalogue import ErrorCatalogue
from epsim.studies.diagnose.line_reader import compile_pattern
from epsim.studies.diagnose.printing_ranks import PrintingRanks
from epsim.studies.diagnose.run_facts import RunFacts

_MAX_LINES_BEFORE_ERROR = 4
"""A traceback's last frame, its statement and the marks under that come within this many lines of its error."""


class FactReader:
    """Matches the lines of a run's logs against the `[[fact]]` tables."""

    def __init__(self, catalogue: ErrorCatalogue) -> None:
        self.facts = RunFacts(catalogue.fact_words)
        self.activities: dict[tuple[str, int | None], LogLine] = {}
        """What was still going on at the end of a log, by the fact's name and the rank if that is known."""
        self._in_traceback: dict[str, tuple[FactLine, LogLine]] = {}
        self._await(catalogue.fact_lines)

    def read(self, line: LogLine, printing: PrintingRanks) -> None:
        for fact in [fact for fact in self._fact_lines if not line.keywords.isdisjoint(fact.keywords)]:
            if not (match := compile_pattern(fact.pattern).search(line.text)):
                continue
            if fact.holds == "until_progress":
                for rank in printing.of_line(line) or (None,):
                    self.activities.update({(name, rank): line for name in fact.sets})
            elif fact.holds == "before_error":
                self._in_traceback[fact.pattern] = fact, line
            else:
                self._add(fact, match, line)

    def add_error(self, error: LogLine) -> None:
        for fact, line in self._in_traceback.values():
            if line.path == error.path and error.number - line.number <= _MAX_LINES_BEFORE_ERROR:
                self.facts.add_all(fact.sets, line.where)
        self._in_traceback.clear()

    def add_progress(self, progress: LogLine) -> None:
        self.activities = {key: line for key, line in self.activities.items() if line.path != progress.path}

    def _add(self, fact: FactLine, match: re.Match[str], line: LogLine) -> None:
        for name, value in fact.sets.items():
            self.facts.add(match.expand(name), match.expand(value) if isinstance(value, str) else value, line.where)
        # Without a group, another such line adds nothing, and a server may print millions of them.
        if not match.groups():
            self._await([other for other in self._fact_lines if other is not fact])

    def _await(self, fact_lines: Sequence[FactLine]) -> None:
        self._fact_lines = fact_lines
        self.keywords = frozenset(keyword for fact in fact_lines for keyword in fact.keywords)

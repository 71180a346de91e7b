"""Collects the `Library.log_patterns` of all libraries, and compiles them."""

import re
from collections.abc import Iterable
from typing import Any

from epsim import libraries
from epsim.inputs.readers.log_search import LogLine
from epsim.libraries.log_patterns import LinePattern, SurvivableRule
from epsim.libraries.rule import Rule


class CompiledPattern:
    """A `LinePattern` that is ready for searching."""

    def __init__(self, pattern: LinePattern) -> None:
        self.regex, self.keywords = re.compile(pattern.regex), frozenset(pattern.keywords)

    def search(self, line: LogLine) -> re.Match[str] | None:
        return None if self.keywords.isdisjoint(line.keywords) else self.regex.search(line.text)


class LibraryPatterns:
    """The log patterns of all libraries together, because a log does not say which library wrote it."""

    def __init__(self) -> None:
        known = libraries.find_all()
        declared = [library.log_patterns for library in known]
        self.survivable_rules: dict[Rule[Any], SurvivableRule] = {
            rule: survivable
            for library in known
            for survivable in library.log_patterns.survivable_rules
            for rule in library.rules
            if rule.id == survivable.rule_id
        }
        self.vague_rule_ids = {rule_id for each in declared for rule_id in each.vague_rule_ids}
        self.timeouts = {timeout: CompiledPattern(timeout.start) for each in declared for timeout in each.timeouts}
        self.timeout_libraries = {
            timeout: frozenset(library.name for library in known if timeout in library.log_patterns.timeouts)
            for timeout in self.timeouts
        }
        self.hang_hints = {hint: CompiledPattern(hint.line) for each in declared for hint in each.hang_hints}
        self.failed_check = re.compile(_any_of(regex for each in declared for regex in each.failed_checks))
        self.timeout_keywords = _keywords(self.timeouts.values())
        self.hint_keywords = _keywords(self.hang_hints.values())

    def has_timeout(self, text: str) -> bool:
        return any(start.regex.search(text) for start in self.timeouts.values())


def _keywords(patterns: Iterable[CompiledPattern]) -> frozenset[str]:
    return frozenset(keyword for pattern in patterns for keyword in pattern.keywords)


def _any_of(regexes: Iterable[str]) -> str:
    """Returns a pattern that matches what any of the patterns does, and so nothing if there are none."""
    return "|".join(sorted(set(regexes))) or "(?!)"

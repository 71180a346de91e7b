"""Finds the rules whose error text is in a line of a log."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from epsim import libraries
from epsim.libraries.rule import Rule

_SEPARATORS = r'\.\.\.|<\w+>|"| and | or '
"""A rule's text is split at its placeholders, which vary by build, and between the terms of a condition."""
_MIN_PART_CHARS = 9
_DISTINCTIVE_CHARS = 18


class RuleMatch(NamedTuple):
    """A rule whose text is in a line."""

    rule: Rule[Any]
    is_distinctive: bool
    """Whether only the library would print the matched text. Any program might print "out of memory"."""


class RuleMatcher:
    """Matches lines against the texts of the named libraries' fatal rules.

    A text is matched part by part, because users paste as little as one part. `failed_check` matches the words with
    which libraries report a failed assertion or call.
    """

    def __init__(self, library_names: Iterable[str], failed_check: re.Pattern[str]) -> None:
        self._failed_check = failed_check
        self._parts_by_rule = {
            rule: _split_text(rule.text, library.log_patterns.text_separators)
            for library in map(libraries.find, library_names)
            for rule in library.rules
            if rule.severity == "fatal" and rule.text
        }
        self.keywords = {part for parts in self._parts_by_rule.values() for part in parts}
        self.find_rules = lru_cache(maxsize=256)(self._find_rules)

    def _find_rules(self, line: str) -> list[RuleMatch]:
        """Returns the rules that match the most of the line. There are several if they print the same text."""
        line = " ".join(line.split())
        scores = {}
        for rule, parts in self._parts_by_rule.items():
            found = [part for part in parts if part in line and self._is_whole(part, line)]
            longest = max(map(len, found), default=0)
            if found and (longest >= _DISTINCTIVE_CHARS or len(found) == len(parts)):
                scores[rule] = sum(map(len, found)), len(found) / len(parts), longest
        best = max(scores.values(), default=None)
        return [
            RuleMatch(rule, score[2] >= _DISTINCTIVE_CHARS or bool(self._failed_check.search(line)))
            for rule, score in scores.items()
            if score == best
        ]

    def _is_whole(self, part: str, line: str) -> bool:
        """Returns whether the line has the part itself, and not only a longer word that starts with it.

        A bare name, such as `low_latency_mode`, counts only as a whole term of a failed condition.
        """
        if part.isidentifier() and part.islower():
            is_term = re.search(rf"(?:'|: |\(|and |or ){part}(?:'|\)|$| and| or)", line)
            return bool(is_term and self._failed_check.search(line))
        return bool(re.search(re.escape(part) + (r"(?!\w)" if part[-1].isalnum() else ""), line))


def _split_text(text: str, library_separators: Sequence[str]) -> list[str]:
    """Returns the parts of a rule's text that are the same in every build and version."""
    separators = "|".join([_SEPARATORS, *map(re.escape, library_separators)])
    parts = (part.strip(" .'") for part in re.split(separators, text))
    return [part for part in parts if len(part) >= _MIN_PART_CHARS]

"""Finds the rules whose error text is in a line of a log."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from epsim import libraries
from epsim.libraries.rule import Rule

_SEPARATORS = r'\.\.\.|<\w+>|"| and | or '
"""A rule's text is split at its placeholders, which vary by build, and between the terms of a condition."""
_MIN_PART_CHARS = 9
_DISTINCTIVE_CHARS = 18
_PLAIN_WORDS = re.compile("[a-z ]+")
"""A part such as "operation not permitted" is not distinctive without the rest of its text, however long it is."""


class RuleMatch(NamedTuple):
    """A rule whose text is in a line."""

    rule: Rule[Any]
    library: str
    is_distinctive: bool
    """Whether only the library would print the matched text. Any program might print "out of memory"."""
    share_found: float
    """The share of the characters of the rule's text that the line has."""
    longest_part: str
    """The longest part of the rule's text that the line has."""


class RuleMatcher:
    """Matches lines against the texts of one library's fatal rules, or of all libraries' if none is named.

    A text is matched part by part, because users paste as little as one part. `failed_check` matches the words with
    which libraries report a failed assertion or call.
    """

    def __init__(self, library_name: str | None, failed_check: re.Pattern[str]) -> None:
        self._failed_check = failed_check
        self._parts_by_rule = {
            (rule, library.name): _split_text(rule.text, tuple(library.log_patterns.text_separators))
            for library in ([libraries.find(library_name)] if library_name else libraries.find_all())
            for rule in library.rules
            if rule.severity == "fatal" and rule.text
        }
        self.keywords = {part for parts in self._parts_by_rule.values() for part in parts}
        self.find_rules = lru_cache(maxsize=256)(self._find_rules)

    def has_failed_check(self, line: str) -> bool:
        return bool(self._failed_check.search(line))

    def _find_rules(self, line: str) -> list[RuleMatch]:
        """Returns the rules that match the most of the line. There are several if they print the same text."""
        line = " ".join(line.split())
        scores, matches = {}, []
        for (rule, library), parts in self._parts_by_rule.items():
            found = [part for part in parts if part in line and self._is_whole(part, line)]
            longest, num_chars = max(map(len, found), default=0), sum(map(len, found))
            if found and (longest >= _DISTINCTIVE_CHARS or len(found) == len(parts)):
                is_complete = len(found) == len(parts)
                # One rule's text may be the middle of another's condition.
                starts_condition = is_complete and any(f"{before}{found[0]}" in line for before in ("'", ": "))
                scores[rule] = starts_condition, num_chars, len(found) / len(parts), longest
                is_plain = not is_complete and all(_PLAIN_WORDS.fullmatch(part) for part in found)
                is_distinctive = (longest >= _DISTINCTIVE_CHARS and not is_plain) or self.has_failed_check(line)
                share_found = num_chars / sum(map(len, parts))
                matches.append(RuleMatch(rule, library, is_distinctive, share_found, max(found, key=len)))
        best = max(scores.values(), default=None)
        return [match for match in matches if scores[match.rule] == best]

    def _is_whole(self, part: str, line: str) -> bool:
        """Returns whether the line has the part itself, and not only a longer word that starts with it.

        A bare name, such as `low_latency_mode`, counts only as a whole term of a failed condition.
        """
        if part.isidentifier() and part.islower():
            is_term = re.search(rf"(?:'|: |\(|and |or ){part}(?:'|\)|$| and| or)", line)
            return bool(is_term) and self.has_failed_check(line)
        return bool(re.search(re.escape(part) + (r"(?!\w)" if part[-1].isalnum() else ""), line))


@cache
def _split_text(text: str, library_separators: Sequence[str]) -> list[str]:
    """Returns the parts of a rule's text that are the same in every build and version."""
    separators = "|".join([_SEPARATORS, *map(re.escape, library_separators)])
    parts = (part.strip(" .'") for part in re.split(separators, text))
    return [part for part in parts if len(part) >= _MIN_PART_CHARS]

"""Finds the rules whose printed text is in a line. The texts are the rules' own."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from epsim import libraries
from epsim.libraries.rule import Rule

_GAPS = re.compile(r'\.\.\.|<\w+>|"| and | or |, call=| Reason=')
_DISTINCTIVE_CHARS = 18
_CHECK_FAILED = re.compile(r"Assertion (?:error|exception|failed)|CUDA (?:error|\w+ exception)|compilation failed")


@dataclass(frozen=True)
class _Signature:
    rule: Rule[Any]
    clauses: tuple[str, ...]
    """The parts of its text that no build or version changes. People paste as little as one."""


@dataclass(frozen=True)
class Match:
    rule: Rule[Any]
    is_distinctive: bool
    """Otherwise any program might print it, as with "out of memory"."""


class Signatures:
    def __init__(self, library_names: Iterable[str]) -> None:
        rules = [rule for name in library_names for rule in libraries.find(name).rules if rule.severity == "fatal"]
        self._signatures = [_Signature(rule, _clauses(rule.text)) for rule in rules if rule.text]
        self.needles = {clause for signature in self._signatures for clause in signature.clauses}
        self.matches = lru_cache(maxsize=256)(self._matches)

    def _matches(self, line: str) -> list[Match]:
        """Those that account for most of the line. Several rules may print the same."""
        line = " ".join(line.split())
        scores = {}
        for signature in self._signatures:
            found = [clause for clause in signature.clauses if clause in line and _stands_alone(clause, line)]
            longest = max(map(len, found), default=0)
            if found and (longest >= _DISTINCTIVE_CHARS or len(found) == len(signature.clauses)):
                scores[signature] = sum(map(len, found)), len(found) / len(signature.clauses), longest
        best = max(scores.values(), default=None)
        return [
            Match(signature.rule, score[2] >= _DISTINCTIVE_CHARS or bool(_CHECK_FAILED.search(line)))
            for signature, score in scores.items()
            if score == best
        ]


def _clauses(text: str) -> tuple[str, ...]:
    clauses = (clause.strip(" .'") for clause in _GAPS.split(text))
    return tuple(clause for clause in clauses if len(clause) > 8)


def _stands_alone(clause: str, line: str) -> bool:
    """A bare name, such as `low_latency_mode`, counts only as the whole of a failed condition."""
    if clause.isidentifier() and clause.islower():
        return bool(re.search(rf"(?:'|: |\(|and |or ){clause}(?:'|\)|$| and| or)", line) and _CHECK_FAILED.search(line))
    return bool(re.search(re.escape(clause) + (r"(?!\w)" if clause[-1].isalnum() else ""), line))

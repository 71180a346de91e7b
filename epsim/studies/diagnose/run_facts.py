"""Holds what is known about a run, and tests a known cause's conditions against it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from epsim.libraries.known_errors import Conditions, FactWords

LIBRARY = "stack.library"
FRAMEWORK = "run.framework"
CROSSES_NODES = "run.crosses_nodes"
_RANGE = re.compile(r"[<>]=?|[!=]=")
_LINE_FACTS = ("error.", "after_timeout.")
"""The prefixes of the facts that say whether the logs have a line, and so are never unknown."""
_MAX_VALUES_PER_FACT = 16


class ConditionTest(NamedTuple):
    """The result of testing one condition on a fact that is known."""

    name: str
    holds: bool
    reason: str
    """The fact and where it comes from, as a clause."""
    is_weak: bool = False


class RunFacts:
    """The facts about a run, each with the values that it may have and where they come from.

    If two sources contradict each other, the fact may have the value of either.
    """

    def __init__(self, words: Mapping[str, FactWords]) -> None:
        self._words = words
        self._origins: dict[str, dict[frozenset[str], str]] = {}
        self._wordings: dict[str, str] = {}

    def add(self, name: str, value: object, origin: str, *, wording: str = "") -> None:
        """Records a value, or a collection that means "one of these". An empty value or collection says nothing.

        `wording` is a clause that states this value better than the usual words do.
        """
        if wording:
            self._wordings[name] = wording
        values = _as_texts(value)
        if values and len(origins := self._origins.setdefault(name, {})) < _MAX_VALUES_PER_FACT:
            origins.setdefault(values, origin)

    def add_all(self, facts: Mapping[str, object], origin: str) -> None:
        for name, value in facts.items():
            self.add(name, value, origin)

    def values(self, name: str) -> frozenset[str]:
        """Returns the values that the fact may have, or none if it is unknown."""
        stated = list(self._origins.get(name, ()))
        return (frozenset.intersection(*stated) or frozenset.union(*stated)) if stated else frozenset()

    def allows_library(self, names: Iterable[str]) -> bool:
        """Returns whether the run may have used one of these libraries. No names stand for any library."""
        return all(test.holds for test in self.test({LIBRARY: list(names)}))

    def conflicts(self) -> Iterator[str]:
        """Yields a clause for each scenario key on which the sources disagree."""
        for name, origins in self._origins.items():
            if name.startswith(("stack.", "cluster.")) and name != LIBRARY and not frozenset.intersection(*origins):
                stated = (f"{self._describe(name, values)} ({origin})" for values, origin in origins.items())
                yield f"the sources disagree on whether {' or '.join(stated)}"

    def are_known_to_hold(self, conditions: Conditions) -> bool:
        return sum(test.holds for test in self.test(conditions)) == len(conditions)

    def test(self, conditions: Conditions) -> Iterator[ConditionTest]:
        """Yields the result of each condition that the facts decide."""
        for name, condition in conditions.items():
            wanted, values = _as_texts(condition), self.values(name)
            if name.startswith(_LINE_FACTS) and not values:
                yield ConditionTest(name, "false" in wanted, f"no line says that {self._describe(name, values)}")
                continue
            results = {_satisfies(value, wanted) for value in values}
            if wanted and results in ({True}, {False}):
                origins = self._origins[name]
                fact = self._wordings.get(name) or self._describe(name, values)
                is_weak = name in self._words and self._words[name].is_weak
                yield ConditionTest(name, results == {True}, f"{fact} ({origins[min(origins, key=len)]})", is_weak)

    def _describe(self, name: str, values: frozenset[str]) -> str:
        """Returns a clause. A setting without words, such as a variable, goes by the name that users give it."""
        words = self._words.get(name) or FactWords(says=f"{name.rpartition('.')[2]} is {{}}")
        if words.if_false and values & {"false", "0"}:
            return words.if_false
        return words.says.replace("{}", " or ".join(sorted(values)))


def _as_texts(value: object) -> frozenset[str]:
    values = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return frozenset(str(each).lower() for each in values if each not in (None, ""))


def _satisfies(value: str, wanted: frozenset[str]) -> bool | Literal["unknown"]:
    """Returns whether the value is one of `wanted` or in one of its ranges. Numbers compare as versions do."""
    switches = {"true": "1", "false": "0"}
    if switches.get(value, value) in {switches.get(each, each) for each in wanted}:
        return True
    if not (ranges := [SpecifierSet(each) for each in wanted if _RANGE.match(each)]):
        return False
    try:
        return any(each.contains(Version(Version(value).base_version)) for each in ranges)
    except InvalidVersion:
        return "unknown"

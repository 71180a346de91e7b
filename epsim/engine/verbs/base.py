"""What all verbs share: a label, the source line that made them, and the checks of their common fields."""

import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from epsim.engine.argument_checks import check_number, check_type, reject


class Verb:
    """A step that a program can take."""

    __slots__ = ("source_line",)
    source_line: tuple[str, int]
    word: ClassVar[str] = ""
    """The first word of the label, by default the class's name. Users' faults select steps by these words."""

    def __init_subclass__(cls) -> None:
        cls.word = cls.__dict__.get("word") or cls.__name__.lower()

    def __post_init__(self) -> None:
        caller = sys._getframe(2)  # The frame between is the dataclass's constructor.
        self.source_line = caller.f_code.co_filename, caller.f_lineno
        self._check()

    @property
    def label(self) -> str:
        """The name by which faults, reports and timelines refer to the step, such as "wait the notify counts"."""
        return f"{self.word} {subject}" if (subject := self._subject()) else self.word

    def _check(self) -> None:
        """Checks and converts the fields."""

    def _subject(self) -> str:
        return ""

    def _check_type(self, field: str, expected: type, requirement: str = "", *, optional: bool = False) -> None:
        if not (isinstance(value := getattr(self, field), expected) or (optional and value is None)):
            check_type(f"{type(self).__name__}'s {field}", value, expected, requirement)


Program = Iterator[Verb] | Generator[Verb, Any, None]


@dataclass(frozen=True, slots=True)
class Deadline:
    """A time limit on a wait. It turns the outcome of a stuck run from `hang` into `timeout`."""

    seconds: float
    signature: str | Callable[[int, int], str] = ""
    """The log line that is printed on timeout, or a function of the waiting rank and the missing word or peer."""
    masks: bool = False
    """Whether a `Wait` that times out masks the silent ranks for the rest of the run and continues, or else traps."""

    def __post_init__(self) -> None:
        check_number("Deadline's seconds", self.seconds, positive=True)
        if not (isinstance(self.signature, str) or callable(self.signature)):
            reject("Deadline's signature", self.signature, "a string, or a function of the rank and the word")

    def line(self, rank: int, lacking: int) -> str:
        """Returns the log line that `rank` prints when it times out on the word or peer `lacking`."""
        return self.signature if isinstance(self.signature, str) else self.signature(rank, lacking)

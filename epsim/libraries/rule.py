"""Rules, which are the checks that a real library makes before or while it runs.

A failure that the library does not check for is left to the engine.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from packaging.specifiers import SpecifierSet

from epsim.formats.result import Finding, Severity
from epsim.job.job import AnyJob

JobT = TypeVar("JobT", bound=AnyJob)
Printer = Callable[[AnyJob, str], str]
"""A function that turns a rule's `text` into the whole line that the library prints."""


def verbatim(job: AnyJob, text: str) -> str:
    """The `Printer` for a text that the library prints as it is."""
    return text


def _always(job: AnyJob) -> bool:
    return True


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Generic[JobT]):
    """One check of a library, with the error that the library prints and the fix."""

    id: str
    must_hold: str
    """The condition in words, as the manual and `epsim diagnose` show it."""
    find_problem: Callable[[JobT], str | None]
    """Returns what is wrong with a job, or None if the condition holds."""
    text: str
    """The part of the error line that is the same in every log. It is empty if no line is known."""
    printer: Printer
    fix: str
    source: str
    versions: str
    """The library versions that make the check, such as ">=2". It is empty if all of them do."""
    stage: str
    """Where the library makes the check, such as "Normal mode: intranode"."""
    applies: Callable[[JobT], bool]
    """Returns whether a job reaches that stage."""
    severity: Severity
    inferred: bool
    """Whether the rule was deduced from source or design, and not confirmed by a report or a run."""

    def check(self, job: JobT) -> Finding | None:
        """Returns a finding if the rule applies to the job and the job breaks it."""
        if not self.applies(job):
            return None
        if self.versions and not SpecifierSet(self.versions).contains(job.stack.version, prereleases=True):
            return None
        if not (message := self.find_problem(job)):
            return None
        return Finding(
            id=self.id,
            severity=self.severity,
            message=message,
            signature=self.printer(job, self.text),
            fix=self.fix,
            source=self.source,
            inferred=self.inferred,
        )


class Rules(list[Rule[JobT]], Generic[JobT]):
    """The rules of one stage, in the order in which they are declared. `source` is their default source."""

    def __init__(self, stage: str, *, source: str, applies: Callable[[JobT], bool] = _always) -> None:
        super().__init__()
        self._stage, self._source, self._applies = stage, source, applies

    def add(
        self,
        id: str,
        printer: Printer,
        text: str,
        *,
        fix: str,
        source: str = "",
        versions: str = "",
        severity: Severity = "fatal",
        inferred: bool = False,
    ) -> Callable[[Callable[[JobT], str | None]], Rule[JobT]]:
        """Returns a decorator that turns a function into a rule of this stage.

        Name the function `check_` followed by the condition, and state the condition in its docstring. It returns what
        is wrong with the job, or None.
        """

        def declare(find_problem: Callable[[JobT], str | None]) -> Rule[JobT]:
            self.append(
                Rule(
                    id=id,
                    must_hold=" ".join((find_problem.__doc__ or "").split()),
                    find_problem=find_problem,
                    text=text,
                    printer=printer,
                    fix=fix,
                    source=source or self._source,
                    versions=versions,
                    stage=self._stage,
                    applies=self._applies,
                    severity=severity,
                    inferred=inferred,
                )
            )
            return self[-1]

        return declare

    def add_shared(self, shared: Rule[Any], printer: Printer = verbatim, text: str = "", **changes: Any) -> None:
        """Adds a rule that is declared elsewhere, with the line that this library prints and any other `changes`."""
        changes = {"text": text or shared.text, "source": shared.source or self._source, **changes}
        self.append(replace(shared, stage=self._stage, applies=self._applies, printer=printer, **changes))


def shared_rules() -> Rules[AnyJob]:
    """Returns a list for declaring rules that belong to no stage until a library calls `add_shared`."""
    return Rules[AnyJob]("", source="")


def join_numbers(values: Sequence[int], conjunction: str = "or") -> str:
    """Formats two or more numbers for a rule's message, as in "2, 4 or 8"."""
    return f"{', '.join(map(str, values[:-1]))} {conjunction} {values[-1]}"


def check_all(rules: Iterable[Rule[JobT]], job: JobT) -> list[Finding]:
    """Returns the findings of all the rules that the job breaks, in the order of `rules`."""
    return [finding for rule in rules if (finding := rule.check(job))]

"""Rules: what a real library checks before or as it runs. A failure that it does not check is the engine's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from packaging.specifiers import SpecifierSet

from epsim.formats.result import Finding, Severity
from epsim.job.job import AnyJob

JobT = TypeVar("JobT", bound=AnyJob)
Printer = Callable[[AnyJob, str], str]
"""Wraps a rule's text into the line that the user sees."""


def verbatim(job: AnyJob, text: str) -> str:
    return text


def always(job: AnyJob) -> bool:
    return True


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Generic[JobT]):
    id: str
    must_hold: str
    """The condition in words, for the docs."""
    broken: Callable[[JobT], str | None]
    """What is wrong with this job, or None."""
    text: str
    """The part of the error line that is the same in every log; empty if nothing is printed."""
    printer: Printer
    fix: str
    source: str
    versions: str
    """Of the library, such as ">=2"."""
    stage: str
    """Where the library checks it, such as "Intranode kernels"."""
    applies: Callable[[JobT], bool]
    """Whether a job gets to that stage."""
    severity: Severity
    inferred: bool

    def check(self, job: JobT) -> Finding | None:
        if not self.applies(job):
            return None
        if self.versions and not SpecifierSet(self.versions).contains(job.stack.version, prereleases=True):
            return None
        if not (message := self.broken(job)):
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
    """The rules of one stage of a job, in the order in which they are declared."""

    def __init__(self, stage: str, *, source: str, applies: Callable[[JobT], bool] = always) -> None:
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
        """Declares the decorated function as a rule. Its docstring says what must hold."""

        def declare(broken: Callable[[JobT], str | None]) -> Rule[JobT]:
            self.append(
                Rule(
                    id=id,
                    must_hold=" ".join((broken.__doc__ or "").split()),
                    broken=broken,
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

    def adopt(self, shared: Rule[Any], printer: Printer = verbatim, text: str = "", **changes: Any) -> None:
        """Declares a rule that several libraries or stages have, with the line that this one prints."""
        changes = {"text": text or shared.text, "source": shared.source or self._source, **changes}
        self.append(replace(shared, stage=self._stage, applies=self._applies, printer=printer, **changes))


def check_all(rules: Iterable[Rule[JobT]], job: JobT) -> list[Finding]:
    return [finding for rule in rules if (finding := rule.check(job))]

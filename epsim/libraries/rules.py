"""Rules: what a real library checks before or as it runs. A failure that it does not check is the engine's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from packaging.specifiers import SpecifierSet

from epsim.job import AnyJob
from epsim.result import Finding, Severity

JobT = TypeVar("JobT", bound=AnyJob)
Printer = Callable[[AnyJob, str], str]
"""Wraps a rule's text into the line that the user sees."""


def verbatim(job: AnyJob, text: str) -> str:
    return text


@dataclass(frozen=True, kw_only=True)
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
    modes: Sequence[str]
    """Empty for all."""
    severity: Severity
    inferred: bool

    def check(self, job: JobT) -> Finding | None:
        if self.modes and job.workload.mode not in self.modes:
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
    """The rules of one upstream file or mode, in the order in which they are declared."""

    def __init__(self, *, source: str, modes: Sequence[str] = ()) -> None:
        super().__init__()
        self._source, self._modes = source, modes

    def add(
        self,
        id: str,
        printer: Printer,
        text: str,
        *,
        fix: str,
        source: str = "",
        versions: str = "",
        modes: Sequence[str] = (),
        severity: Severity = "fatal",
        inferred: bool = False,
    ) -> Callable[[Callable[[JobT], str | None]], None]:
        """Declares the decorated function as a rule. Its docstring says what must hold."""

        def declare(broken: Callable[[JobT], str | None]) -> None:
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
                    modes=modes or self._modes,
                    severity=severity,
                    inferred=inferred,
                )
            )

        return declare


def check_all(rules: Iterable[Rule[JobT]], job: JobT) -> list[Finding]:
    return [finding for rule in rules if (finding := rule.check(job))]

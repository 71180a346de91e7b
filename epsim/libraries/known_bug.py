"""Known bugs, which are upstream defects that may strike a job, though epsim cannot tell whether they will.

A known bug is a rule that only warns. `epsim diagnose` offers the same bug as a cause of the lines that it leads to.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal

from packaging.version import Version

from epsim.formats.result import Finding, Severity
from epsim.libraries.rule import JobT, Rule, verbatim

VersionKey = Literal["version", "nccl", "nvshmem"]


@dataclass(frozen=True, kw_only=True)
class LogEvidence:
    """How a bug shows in a log. The fields are those of `KnownCause`, which also gets the library and the versions."""

    explains: str
    check: str
    requires: Mapping[str, bool | int | str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class KnownBug(Rule[JobT], Generic[JobT]):
    """A rule whose `find_problem` says how a job meets a bug's trigger. It holds for any build that has the fix."""

    defect: str
    """What is wrong and what follows from it, as a clause that names the software."""
    feature: str
    """The key of `stack.features` that says whether a build has the fix. Its default is None if the version decides."""
    fixed_in: str
    """The first version of which every build has the fix. It is empty if none is known."""
    introduced_in: str
    version_keys: tuple[VersionKey, ...]
    """The keys of `[stack]` that can give the version of the software that has the bug."""
    in_logs: LogEvidence | None

    def check(self, job: JobT) -> Finding | None:
        if not (severity := self._severity(job)) or not (finding := super().check(job)):
            return None
        message = f"{finding.message}, and {self.defect}"
        if severity == "info":
            message += f". The scenario states no version, so {self._version(job)} is assumed"
        fix = f"{self.fix} If your build has the fix, set stack.features.{self.feature} = true."
        return finding.model_copy(update={"severity": severity, "message": message, "fix": fix})

    def _severity(self, job: JobT) -> Severity | None:
        """Returns None if the build has the fix, and "info" if it lacks it only by a version that epsim chose."""
        stated, has_fix = job.stated.stack, getattr(job.features, self.feature)
        # The job's own features do not tell which were stated and which were filled in.
        if has_fix is not None and self.feature in type(job.features).parse(stated.features).model_fields_set:
            return None if has_fix else "warning"
        version = self._version(job)
        if version < Version(self.introduced_in) or (self.fixed_in and version >= Version(self.fixed_in)):
            return None
        if any(getattr(stated, key) or (stated.torch and key != "version") for key in self.version_keys):
            return "warning"
        if has_fix:
            return None
        return "info" if self.fixed_in else "warning"

    def _version(self, job: JobT) -> Version:
        """Prefers a stated version, because the job has only the nearest one that is modelled."""
        return min(Version(getattr(job.stated.stack, key) or str(getattr(job.stack, key))) for key in self.version_keys)


class KnownBugs(list[KnownBug[JobT]], Generic[JobT]):
    """The known bugs of one piece of software, whose version is given by any of `version_keys`."""

    def __init__(self, stage: str = "Known bugs", *, version_keys: tuple[VersionKey, ...] = ("version",)) -> None:
        super().__init__()
        self._stage, self._version_keys = stage, version_keys

    def add(
        self,
        id: str,
        defect: str,
        *,
        feature: str,
        fix: str,
        source: str,
        fixed_in: str = "",
        introduced_in: str = "0",
        line: str = "",
        in_logs: LogEvidence | None = None,
        inferred: bool = False,
    ) -> Callable[[Callable[[JobT], str | None]], KnownBug[JobT]]:
        """Returns a decorator that turns a function into a known bug. `line` is what the user sees when it strikes.

        As for any rule, the function's docstring states what must hold. It returns how the job meets the trigger.
        """

        def declare(find_trigger: Callable[[JobT], str | None]) -> KnownBug[JobT]:
            self.append(
                KnownBug(
                    id=id,
                    must_hold=" ".join(f"{find_trigger.__doc__} This matters only without `{feature}`.".split()),
                    find_problem=find_trigger,
                    text=line,
                    printer=verbatim,
                    fix=fix,
                    source=source,
                    versions="",
                    stage=self._stage,
                    applies=lambda job: True,
                    severity="warning",
                    inferred=inferred,
                    defect=defect,
                    feature=feature,
                    fixed_in=fixed_in,
                    introduced_in=introduced_in,
                    version_keys=self._version_keys,
                    in_logs=in_logs,
                )
            )
            return self[-1]

        return declare

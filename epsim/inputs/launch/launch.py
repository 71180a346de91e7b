"""The `LaunchFile` class, which holds a file's launch lines as a scenario, and rewords that scenario's results."""

from dataclasses import dataclass
from typing import Any

from epsim._util.errors import InputError, UnavailableError
from epsim.formats.result import Finding, Result, first_fatal
from epsim.formats.scenario import Scenario
from epsim.libraries.frameworks.deployment import AnyDeployment, PhaseCalls
from epsim.libraries.frameworks.framework import AnyFramework


@dataclass(frozen=True, kw_only=True)
class LaunchedServer:
    """What one launch line starts. A training job counts as a server."""

    framework: AnyFramework
    where: str
    version: str | None
    deployment: AnyDeployment
    not_understood: list[str]
    slips: list[str]
    calls_by_case: dict[str, PhaseCalls]

    def describe(self) -> dict[str, Any]:
        """Returns the server's keys in the JSON output."""
        return {
            "framework": self.framework.name,
            "version": self.version,
            "where": self.where,
            "cases": list(self.calls_by_case),
            "findings": [finding.model_dump() for finding in self.deployment.findings],
            "not_understood": self.not_understood,
            "assumed": self.deployment.assumed,
        }


@dataclass(frozen=True, kw_only=True)
class LaunchFile:
    """The launch lines of one file."""

    servers: list[LaunchedServer]
    scenario: Scenario | None
    """It has a case per phase, unless there is only one phase. It is None if epsim models none of the servers."""
    why_no_run: str
    """Why the scenario cannot run as it is, if it cannot: the model is not known."""

    @property
    def refusal(self) -> Finding | None:
        """The first of the frameworks' own checks that fails."""
        return first_fatal(finding for server in self.servers for finding in server.deployment.findings)

    @property
    def not_modelled(self) -> list[str]:
        return [
            f"{each.where}: {each.deployment.not_modelled}" for each in self.servers if each.deployment.not_modelled
        ]

    def runnable_scenario(self) -> Scenario:
        """Raises `UnavailableError` if epsim models none of the servers, and `InputError` if it lacks the model."""
        refusal = f". Also, it does not start: {self.refusal.message}. {self.refusal.fix}" if self.refusal else ""
        if not self.scenario:
            raise UnavailableError("; ".join(self.not_modelled) + refusal)
        if self.why_no_run:
            raise InputError(self.why_no_run + refusal)
        return self.scenario

    def describe(self) -> dict[str, Any]:
        """Returns the keys that a launch adds to the JSON output."""
        return {
            "scenario": self.scenario and self.scenario.model_dump(mode="json", exclude_unset=True) | {"format": 1},
            "servers": [server.describe() for server in self.servers],
            "not_understood": list(dict.fromkeys(name for server in self.servers for name in server.not_understood)),
            "not_modelled": self.not_modelled,
        }

    def server_of(self, case: str) -> LaunchedServer:
        """A scenario without cases has only one phase, whatever `case` is."""
        servers = [server for server in self.servers if server.calls_by_case]
        return next((server for server in servers if case in server.calls_by_case), servers[0])

    def reword(self, case: str, result: Result) -> Result:
        """Adds the framework's own findings to the library's, and gives each fix as its user would type it."""
        server = self.server_of(case)
        calls = server.calls_by_case.get(case) or next(iter(server.calls_by_case.values()))
        own = [*server.deployment.findings, *calls.findings]
        of_library = [
            finding.model_copy(update={"fix": _fix(finding, calls, server.deployment)})
            for finding in result.findings
            if all(finding.id != each.id for each in own)
        ]
        findings = tuple(sorted([*own, *of_library], key=lambda finding: finding.severity != "fatal"))
        refused = {"outcome": "abort", "phases": {}, "blocked": ()} if first_fatal(own) else {}
        return result.model_copy(update={"findings": findings, **refused})


def _fix(finding: Finding, calls: PhaseCalls, deployment: AnyDeployment) -> str:
    if finding.id in calls.fixes:
        return calls.fixes[finding.id]
    return f"{finding.fix} {deployment.other_backend}".strip() if finding.severity == "fatal" else finding.fix

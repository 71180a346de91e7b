"""Simulates the phases of a file's launch lines, and adds what each framework checks itself."""

from typing import Any

from epsim.backends.case_runner import UNNAMED, CaseRunner
from epsim.formats.result import Result
from epsim.inputs.launch import LaunchFile


class LaunchRunner(CaseRunner):
    """Raises `InputError` or `UnavailableError` if the launch has no scenario that can run.

    `log_shows_failure` says that the file is a log of these very settings, and shows a failure.
    """

    def __init__(self, launch: LaunchFile, *, only: str | None = None, log_shows_failure: bool = False) -> None:
        scenario = launch.runnable_scenario()
        is_only_phase = not scenario.case and only in launch.server_of(UNNAMED).calls_by_case
        super().__init__(scenario, "sim", only=None if is_only_phase else only)
        self.launch, self._log_shows_failure = launch, log_shows_failure

    @property
    def worst_result(self) -> Result:
        """The result of the first phase that fails, or else of the first phase."""
        results = [self.result(case) for case in self.chosen]
        return next((result for result in results if result.outcome != "ok"), results[0])

    @property
    def has_failed(self) -> bool:
        """Whether a phase fails, or a framework refuses to start."""
        return self.worst_result.outcome != "ok" or bool(self.launch.refusal)

    @property
    def why_unknown(self) -> str | None:
        """Why the launch cannot be called sound although no phase fails, or None."""
        if self.has_failed:
            return None
        if self._log_shows_failure:
            return "this log shows a failure that its arguments do not explain. `epsim diagnose` ranks the causes"
        for server in self.launch.servers:
            if why := server.deployment.why_not_loaded:
                return f"the model is unlikely to load: {why} per GPU"
        return "epsim does not model every server" if self.launch.not_modelled else None

    def as_json(self) -> dict[str, Any]:
        overall = self.worst_result.model_dump(mode="json", include={"outcome", "findings"})
        return super().as_json() | overall | {"why_unknown": self.why_unknown} | self.launch.describe()

    def _run(self, case: str) -> Result:
        return self.launch.reword(case, super()._run(case))

"""Runs each case of a scenario at most once, and checks it against its `[expect]` table."""

from typing import Any

from epsim._util.errors import InputError, did_you_mean
from epsim.backends.expectations import unmet
from epsim.backends.run import run
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.formats.validation import error_context
from epsim.libraries.library import ProtocolFactory

UNNAMED = ""
"""The name of the only case of a scenario that lists no cases."""


class CaseRunner:
    """Runs a case when its result is first asked for. `chosen` names the cases to report: all, or `only` one."""

    def __init__(
        self,
        scenario: Scenario,
        backend: str,
        *,
        only: str | None = None,
        kernels: str | type = "epsim",
        protocol: ProtocolFactory | None = None,
    ) -> None:
        self.cases = scenario.cases() or {UNNAMED: scenario}
        if only is not None and only not in self.cases:
            raise InputError(f"there is no case {only!r}. {did_you_mean(only, scenario.cases())}")
        self.title, self.chosen = scenario.title, list(self.cases) if only is None else [only]
        self._backend, self._kernels, self.protocol = backend, kernels, protocol
        self._results: dict[str, Result] = {}

    def result(self, case: str) -> Result:
        if case not in self._results:
            with error_context(case and f"case {case!r}"):
                self._results[case] = self._run(case)
        return self._results[case]

    def unmet(self, case: str) -> list[str]:
        """Returns a line for each expectation that the case does not meet."""
        return unmet(self.cases[case].expect, self.result(case), self.result)

    def as_json(self) -> dict[str, Any]:
        documents = {case: self._case_json(case) for case in self.chosen}
        if UNNAMED in documents:
            return documents[UNNAMED]
        return {"format": 1, "cases": [{"name": case} | document for case, document in documents.items()]}

    def _run(self, case: str) -> Result:
        return run(self.cases[case], self._backend, kernels=self._kernels, protocol=self.protocol)

    def _case_json(self, case: str) -> dict[str, Any]:
        return self.result(case).model_dump(mode="json") | {"unmet": self.unmet(case)}

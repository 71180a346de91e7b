"""Explores each case of a scenario, and shrinks each failure to a scenario that replays it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epsim._util.errors import InputError
from epsim._util.user_paths import STANDARD_STREAM
from epsim.backends.case_runner import CaseRunner
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.libraries.library import ProtocolFactory
from epsim.studies.explore import explore
from epsim.studies.explore.shrinking import shrink


@dataclass(frozen=True)
class Replay:
    """A shrunk scenario that fails, the file that it is for, and its result."""

    path: Path
    scenario: Scenario
    result: Result


class CaseExplorer(CaseRunner):
    """Explores a scenario's cases, and names `output` as a failure's file. Several cases each get their own."""

    def __init__(
        self, scenario: Scenario, output: Path, *, only: str | None = None, protocol: ProtocolFactory | None = None
    ) -> None:
        super().__init__(scenario, "sim", only=only, protocol=protocol)
        if output == STANDARD_STREAM and len(self.chosen) > 1:
            raise InputError(f"standard output can hold one replay. Choose a --case: {', '.join(self.chosen)}")
        self._output = output
        self.replays: dict[str, Replay] = {}

    def as_json(self) -> dict[str, Any]:
        """Returns the keys of the first failing case, or else of the first case, and `cases` if there are any."""
        worst = min(self.chosen, key=lambda case: (self.result(case).outcome == "ok", not self.unmet(case)))
        return self._case_json(worst) | super().as_json()

    def _run(self, case: str) -> Result:
        result = explore(self.cases[case], protocol=self.protocol)
        if result.outcome != "ok" and (result.outcome != "abort" or result.is_scheduled):
            path = self._output
            if len(self.chosen) > 1:
                name = re.sub(r"[^\w.-]", "_", case)
                path = path.with_suffix(f".{name}{path.suffix}")
            self.replays[case] = Replay(path, *shrink(self.cases[case], result, self.protocol))
        return result

    def _case_json(self, case: str) -> dict[str, Any]:
        return super()._case_json(case) | {"replay": str(self.replays[case].path) if case in self.replays else None}

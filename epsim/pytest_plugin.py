"""Collects scenario files as tests: one item for each case and backend.

Every pytest run in the environment loads this module, so it imports the rest of epsim only on finding a scenario.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from epsim._util.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from epsim.formats.result import Result
    from epsim.formats.scenario import Scenario
    from epsim.libraries.library import ProtocolFactory

# Other tools' files have workloads and clusters too, so a scenario shows all of these marks.
_MARKS = (
    re.compile(rb'(?m)^\W*workload\s*[].=]|"workload"\s*:'),
    re.compile(rb'(?m)^\W*(cluster|stack|expect|case)\s*[].=]|"(cluster|stack|expect|case)"\s*:'),
    re.compile(rb'\b(topology|ep)"?\s*[=:]'),
    re.compile(rb'\b(model|hidden)"?\s*[=:]'),
)
# With one of our own words, a mistyped key may cost it one mark.
_OWN_WORD = re.compile(
    rb'"(nvl72|deepep-v\d|hybrid-ep|[ahbl]\d{2,3}-(ib|roce|pcie|no-nic))"'
    rb'|outcome"?\s*[=:]\s*"(ok|abort|hang|timeout|corrupt)"'
)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sim: a scenario on the simulator")
    config.addinivalue_line("markers", "gpu: needs a real GPU, and skips without one")


@pytest.fixture
def epsim_check() -> Callable[..., "Result"]:
    """`epsim_check(protocol, scenario, schedules=200)` fails the test with the report if any order of events fails.

    Otherwise it returns the result of program order, which has the times.
    """
    from epsim.studies.explore import explore

    def check(protocol: "ProtocolFactory", scenario: "Scenario", *, schedules: int = 200) -> "Result":
        result = explore(scenario, schedules=schedules, protocol=protocol)
        if result.outcome != "ok":
            order = "in program order" if result.seed is None else f"with schedule = {result.seed}"
            _fail([f"{result.outcome} {order}"], result)
        return result

    return check


def _fail(misses: list[str], result: "Result") -> None:
    findings = [f"{found.id}: {found.message}\nfix: {found.fix}" for found in result.findings]
    pytest.fail("\n".join(misses + findings), pytrace=False)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if file_path.suffix in (".toml", ".json") and _looks_like_scenario(file_path):
        return ScenarioFile.from_parent(parent, path=file_path)
    return None


def _looks_like_scenario(path: Path) -> bool:
    """Not parsed, so that a scenario with a syntax error is an error and not passed over."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
    except OSError:
        return False
    if b'"evidence":' in start:  # A saved result, which lists the keys that were filled in.
        return False
    return sum(not pattern.search(start) for pattern in _MARKS) <= bool(_OWN_WORD.search(start))


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator["ScenarioItem"]:
        from epsim.backends.run import BACKENDS
        from epsim.formats.scenario import load

        try:
            cases = list(load(self.path).cases())
        except InputError as error:
            raise self.CollectError(str(error)) from None
        for case in cases or [""]:
            for backend in BACKENDS:
                name = f"{case or self.path.stem}[{backend}]"
                item = ScenarioItem.from_parent(self, name=name, case=case, backend=backend)
                item.add_marker(backend)
                yield item


class ScenarioItem(pytest.Item):
    """GPU items take turns, also across xdist workers, because the GPU backend holds a lock while it runs."""

    def __init__(self, *, case: str, backend: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case, self._backend = case, backend

    def runtest(self) -> None:
        from epsim.backends.case_runner import CaseRunner
        from epsim.formats.scenario import load

        suite = CaseRunner(load(self.path), self._backend)
        try:
            misses = suite.unmet(self._case)
        except UnavailableError as error:
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        except InputError as error:
            raise pytest.fail.Exception(f"{self.path}: {error}", pytrace=False) from None
        if misses:
            _fail(misses, suite.result(self._case))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

"""The pytest plugin, which collects scenario files as tests: one test per case and backend.

Every pytest run in the environment loads this module, so it imports the rest of epsim only when it finds a scenario.
"""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from epsim._util.errors import InputError, UnavailableError
from epsim.inputs.recognise_scenario import is_scenario, resembles_scenario

if TYPE_CHECKING:
    from epsim.backends.case_runner import CaseRunner
    from epsim.formats.result import Result
    from epsim.formats.scenario import Scenario
    from epsim.libraries.library import ProtocolFactory

_PATTERNS_OPTION = "epsim_scenarios"
_MAX_BLOCKED_ROLES = 32
_UNRECOGNISED = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        _PATTERNS_OPTION,
        "Glob patterns of the files that are epsim scenarios. By default, scenarios are recognised by their content.",
        type="args",
    )
    parser.addoption(
        "--epsim-kernels",
        default="epsim",
        help="What the scenarios' GPU tests run: epsim, installed (the library itself), or package.module:Name.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sim: runs an epsim scenario on the simulator")
    config.addinivalue_line("markers", "gpu: needs a real GPU, and skips without one")


@pytest.fixture
def epsim_check() -> Callable[..., "Result"]:
    """`epsim_check(protocol, scenario, schedules=200)` fails the test with the report if any schedule fails.

    Otherwise it returns the result of the run in program order, which has the times. With `exhaustive=True`, the test
    also fails unless every order was covered.
    """
    from epsim.studies.explore import DEFAULT_SCHEDULES, explore

    def check(
        protocol: "ProtocolFactory", scenario: "Scenario", *, schedules: int | None = None, exhaustive: bool = False
    ) -> "Result":
        limit = schedules if exhaustive or schedules is not None else DEFAULT_SCHEDULES
        result = explore(scenario, schedules=limit, protocol=protocol, exhaustive=exhaustive)
        if result.outcome != "ok":
            order = "in program order" if result.seed is None else f"with schedule = {result.seed}"
            if result.choices is not None:
                order = "; ".join(["under a schedule", *(choice.describe() for choice in result.choices)])
            _fail([f"{result.outcome} {order}"], result)
        if exhaustive and not result.covers_every_order:
            _fail([f"No order failed, but not all were covered. {result.coverage}"], result)
        return result

    return check


@pytest.fixture
def epsim_check_kernels() -> Callable[..., "Result"]:
    """`epsim_check_kernels(MyAdapter, scenario)` runs an adapter on this machine's GPUs, and returns the result.

    The test fails with the report unless the result meets the scenario's `[expect]`, and skips if it cannot run here.
    """
    from epsim.backends.case_runner import UNNAMED, CaseRunner
    from epsim.backends.run import check_arguments

    def check(kernels: str | type, scenario: "Scenario") -> "Result":
        check_arguments(scenario)
        if scenario.cases():
            raise InputError("epsim_check_kernels takes one case. Pass each value of scenario.cases()")
        return _check_case(CaseRunner(scenario, "gpu", kernels=kernels), UNNAMED)

    return check


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if file_path.suffix not in (".toml", ".json"):
        return None
    if patterns := parent.config.getini(_PATTERNS_OPTION):
        is_ours = any(fnmatch(str(file_path), str(parent.config.rootpath / pattern)) for pattern in patterns)
    else:
        is_ours = is_scenario(file_path) or (parent.session.isinitpath(file_path) and resembles_scenario(file_path))
        if not is_ours:
            parent.config.stash.setdefault(_UNRECOGNISED, []).append(file_path)
    return ScenarioFile.from_parent(parent, path=file_path) if is_ours else None


def pytest_report_collectionfinish(config: pytest.Config, items: Sequence[pytest.Item]) -> list[str]:
    """Names the files that lie beside scenarios and look like them, since a mistake must not remove a test silently."""
    folders = {item.path.parent for item in items if isinstance(item, ScenarioItem)}
    return [
        f"epsim: {path} is not recognised as a scenario. If it is one, `epsim run` on it shows what is wrong."
        for path in config.stash.get(_UNRECOGNISED, [])
        if path.parent in folders and resembles_scenario(path)
    ]


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator["ScenarioItem"]:
        from epsim.backends.run import BACKENDS, needed_protocol
        from epsim.formats.scenario import load

        try:
            scenario = load(self.path)
        except InputError as error:
            raise self.CollectError(str(error)) from None
        for case, stated in (scenario.cases() or {"": scenario}).items():
            for backend in BACKENDS:
                name = f"{case or self.path.stem}[{backend}]"
                item = ScenarioItem.from_parent(self, name=name, case=case, backend=backend)
                item.add_marker(backend)
                if protocol := needed_protocol(stated):
                    reason = f"it needs a protocol of your own: epsim run {self.path.name} --protocol {protocol}"
                    item.add_marker(pytest.mark.skip(reason=reason))
                yield item


class ScenarioItem(pytest.Item):
    """One case on one backend. GPU tests run one at a time, also under xdist, because that backend holds a lock."""

    def __init__(self, *, case: str, backend: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case, self._backend = case, backend

    def runtest(self) -> None:
        from epsim.backends.case_runner import CaseRunner
        from epsim.formats.scenario import load

        kernels = self.config.getoption("epsim_kernels") if self._backend == "gpu" else "epsim"
        try:
            _check_case(CaseRunner(load(self.path), self._backend, kernels=kernels), self._case)
        except InputError as error:
            raise pytest.fail.Exception(f"{self.path}: {error}", pytrace=False) from None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _check_case(runner: "CaseRunner", case: str) -> "Result":
    try:
        unmet = runner.unmet(case)
    except UnavailableError as error:
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    if unmet:
        _fail(unmet, runner.result(case))
    return runner.result(case)


def _fail(reasons: list[str], result: "Result") -> None:
    findings = [f"{finding.id}: {finding.message}\nfix: {finding.fix}" for finding in result.findings]
    blocked = [f"blocked: {line}" for line in result.blocked if not any(line in text for text in findings)]
    pytest.fail("\n".join(reasons + findings + blocked[:_MAX_BLOCKED_ROLES]), pytrace=False)

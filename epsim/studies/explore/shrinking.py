"""Makes a failing scenario as small as it can while it fails in the same way, and writes it out to replay."""

from collections.abc import Iterator
from pathlib import Path

import tomli_w

from epsim._util.errors import InputError
from epsim._util.files import write_text
from epsim.backends.sim.predict import predict
from epsim.formats.result import Result
from epsim.formats.scenario import Expect, Scenario
from epsim.inputs.resolve import resolve

MAX_ATTEMPTS = 60
_LEAST_SCHEDULES = 20


def under(scenario: Scenario, seed: int | None) -> Scenario:
    """The scenario under that one schedule, or in program order."""
    return scenario.model_copy(update={"schedule": seed, "schedules": None})


def shrink(scenario: Scenario, failure: Result) -> tuple[Scenario, Result]:
    """The smallest scenario found, with the schedule and the `[expect]` that replay its failure, and that failure."""
    # A race that took n schedules to show gets twice that to show again.
    schedules = None if failure.seed is None else max(2 * failure.schedules, _LEAST_SCHEDULES)
    attempts, shrunk = 0, failure.outcome != "abort"
    while shrunk and attempts < MAX_ATTEMPTS:
        shrunk = False
        for smaller in _smaller(under(scenario, None)):
            attempts += 1
            try:
                result = predict(resolve(smaller.model_copy(update={"schedules": schedules})))
            except InputError:
                continue
            if _kind(result) == _kind(failure):
                scenario, failure, shrunk = smaller, result, True
                break
    expect = Expect(outcome=failure.outcome, finding=failure.findings[0].id)
    return under(scenario, failure.seed).model_copy(update={"expect": expect}), failure


def _kind(result: Result) -> tuple[str, str, bool]:
    """A race is not the same failure as one that program order shows, even with the same finding."""
    return result.outcome, result.findings[0].id if result.findings else "", result.seed is None


def _smaller(scenario: Scenario) -> Iterator[Scenario]:
    shape, faults, calls = resolve(scenario).workload, scenario.fault, scenario.workload.calls or ()

    def with_workload(**changes: object) -> Scenario:
        return scenario.model_copy(update={"workload": scenario.workload.model_copy(update=changes)})

    for index in range(len(faults)):
        yield scenario.model_copy(update={"fault": faults[:index] + faults[index + 1 :]})
    for ep in sorted({2, shape.ep // 4, shape.ep // 2}):
        if 2 <= ep < shape.ep:
            # Faults follow their ranks down, keeping their places in a node where they can.
            moved = [
                fault.model_copy(update={"rank": tuple({rank % ep: 0 for rank in fault.rank})}) if fault.rank else fault
                for fault in faults
            ]
            yield with_workload(ep=ep).model_copy(update={"fault": tuple(moved)})
    for tokens in sorted({4, shape.tokens // 8, shape.tokens // 2}):
        if 1 <= tokens < shape.tokens:
            yield with_workload(tokens=tokens)
    if len(calls) > 1:
        yield with_workload(calls=calls[:-1])
        yield with_workload(calls=calls[1:])


def save(scenario: Scenario, path: Path) -> None:
    table = scenario.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"case"})
    write_text(
        path, tomli_w.dumps({"format": scenario.format} | {key: value for key, value in table.items() if value != []})
    )

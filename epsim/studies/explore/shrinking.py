"""Reduces a failing scenario to a smaller one that fails in the same way, and writes it to a replay file."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import tomli_w

from epsim._util.errors import InputError
from epsim._util.write_output import write_text
from epsim.backends.sim.predict import predict, run_under
from epsim.backends.sim.schedule_search import shrink_choices
from epsim.engine.scheduling.priorities import RandomScheduler
from epsim.formats.result import Result
from epsim.formats.scenario import Expect, Scenario
from epsim.inputs.resolve import resolve
from epsim.libraries.library import ProtocolFactory

_MAX_ATTEMPTS = 60
_MIN_SCHEDULES_PER_ATTEMPT = 20


def without_schedules(scenario: Scenario) -> Scenario:
    """Returns a copy of the scenario that has only its timed run."""
    return Scenario.parse(
        scenario.model_dump(exclude_unset=True, exclude={"schedule", "schedules", "exhaustive", "choices"})
    )


def shrink(scenario: Scenario, failure: Result, protocol: ProtocolFactory | None = None) -> tuple[Scenario, Result]:
    """Returns the smallest scenario found that fails in the same way as `failure`, and that scenario's result.

    The scenario has the few choices and the `[expect]` table that replay the failure.
    """
    # A race that took n schedules to appear gets 2n schedules to appear in a smaller scenario.
    schedules = max(2 * failure.schedules, _MIN_SCHEDULES_PER_ATTEMPT)
    search = {"schedules": schedules, "exhaustive": failure.seed is None} if failure.is_scheduled else {}
    scenario, num_attempts, may_shrink = without_schedules(scenario), 0, True
    while may_shrink and num_attempts < _MAX_ATTEMPTS:
        may_shrink = False
        for smaller in _smaller_scenarios(scenario):
            num_attempts += 1
            result = _try_to_predict(smaller.model_copy(update=search), protocol)
            if result and _failure_key(result) == _failure_key(failure):
                scenario, failure, may_shrink = smaller, result, True
                break
    choices = failure.choices
    if failure.seed is not None:
        run, scheduler = partial(run_under, resolve(scenario), protocol), RandomScheduler(failure.seed)
        record = run(scheduler)
        choices = shrink_choices(run, scheduler.choices(), record)
    expect = Expect(outcome=failure.outcome, finding=failure.findings[0].id)
    scenario = scenario.model_copy(update={"choices": choices, "expect": expect})
    return scenario, predict(resolve(scenario), protocol=protocol)


def _try_to_predict(scenario: Scenario, protocol: ProtocolFactory | None) -> Result | None:
    # A user's protocol may be written for the sizes that it was given, and fail in any way with others.
    with suppress(Exception if protocol else InputError):
        return predict(resolve(scenario), protocol=protocol)
    return None


def _failure_key(result: Result) -> tuple[str, str, bool]:
    """Identifies a failure. A race differs from a failure of the timed run, even if both have the same finding."""
    return result.outcome, result.findings[0].id if result.findings else "", result.is_scheduled


def _smaller_scenarios(scenario: Scenario) -> Iterator[Scenario]:
    """Yields copies of the scenario with fewer faults, ranks, tokens or calls."""
    shape, faults, calls = resolve(scenario).workload, scenario.fault, scenario.workload.calls or ()

    def with_workload(**changes: object) -> Scenario:
        return scenario.model_copy(update={"workload": scenario.workload.model_copy(update=changes)})

    for index in range(len(faults)):
        yield scenario.model_copy(update={"fault": faults[:index] + faults[index + 1 :]})
    for ep in sorted({2, shape.ep // 4, shape.ep // 2}):
        if 2 <= ep < shape.ep:
            # Taking a fault's ranks modulo the new EP size keeps their positions in a node where that is possible.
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


def write_replay_file(scenario: Scenario, path: Path) -> None:
    """Writes the keys that the scenario sets, without its cases, as a TOML file for `epsim run`."""
    table = scenario.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"case"})
    non_empty = {key: value for key, value in table.items() if value != [] or key == "choices"}
    write_text(path, tomli_w.dumps({"format": scenario.format} | non_empty))

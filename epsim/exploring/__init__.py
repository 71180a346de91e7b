"""Looks for hangs and races by running a scenario under many seeded schedules."""

from contextlib import closing
from functools import partial

from epsim.libraries.library import ProtocolOf
from epsim.parallel import parallel_map
from epsim.resolve import resolve
from epsim.result import Result
from epsim.runner.predict import first_failure, predict
from epsim.scenario import Scenario

DEFAULT_SCHEDULES = 200
_SEEDS_AT_A_TIME = 5


def explore(scenario: Scenario, *, schedules: int | None = None, protocol: ProtocolOf | None = None) -> Result:
    """The first failure found, with its `seed`; or else the result of program order. That is no proof of safety.

    `schedules` defaults to the scenario's, or 200. A `protocol` of your own runs in this process, and others on all
    cores. Raises `InputError`.
    """
    if schedules is not None:
        scenario = scenario.override({"schedules": schedules})
    first = scenario.schedule or 0
    seeds = range(first, first + (scenario.schedules or DEFAULT_SCHEDULES))
    in_order = predict(resolve(under(scenario, None)), protocol=protocol)
    if in_order.outcome != "ok":
        return in_order
    seed = _failing_seed(scenario, protocol, seeds) if protocol else _failing_seed_on_all_cores(scenario, seeds)
    if seed is None:
        return in_order.model_copy(update={"schedules": len(seeds)})
    failure = predict(resolve(under(scenario, seed)), protocol=protocol)
    return failure.model_copy(update={"schedules": seeds.index(seed) + 1})


def under(scenario: Scenario, seed: int | None) -> Scenario:
    """The scenario under that one schedule, or in program order."""
    return scenario.model_copy(update={"schedule": seed, "schedules": None})


def _failing_seed(scenario: Scenario, protocol: ProtocolOf | None, seeds: range) -> int | None:
    failure = first_failure(resolve(scenario), seeds, protocol)
    return failure[0] if failure else None


def _failing_seed_on_all_cores(scenario: Scenario, seeds: range) -> int | None:
    size = max(_SEEDS_AT_A_TIME, len(seeds) // 100_000)
    blocks = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    with closing(parallel_map(partial(_failing_seed, scenario, None), blocks, "Exploring")) as answers:
        return next((seed for seed in answers if seed is not None), None)

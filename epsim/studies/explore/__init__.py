"""Looks for hangs and races by running a scenario under many seeded schedules."""

from contextlib import closing
from functools import partial

from epsim.backends.sim.predict import failing_seed, predict
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.libraries.library import ProtocolFactory
from epsim.studies.parallel import parallel_map

DEFAULT_SCHEDULES = 200
_SEEDS_AT_A_TIME = 5


def explore(scenario: Scenario, *, schedules: int | None = None, protocol: ProtocolFactory | None = None) -> Result:
    """The first failure found, with its `seed`; or else the result of program order. That is no proof of safety.

    `schedules` defaults to the scenario's, or 200. A `protocol` of your own runs in this process, and others on all
    cores. Raises `InputError`.
    """
    if schedules is not None or not scenario.schedules:
        scenario = scenario.override({"schedules": DEFAULT_SCHEDULES if schedules is None else schedules})
    return predict(resolve(scenario), protocol=protocol, search=None if protocol else _on_all_cores)


def _on_all_cores(job: AnyJob, seeds: range) -> int | None:
    size = max(_SEEDS_AT_A_TIME, len(seeds) // 100_000)
    blocks = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    with closing(parallel_map(partial(_search, job.stated), blocks, "Exploring")) as answers:
        return next((seed for seed in answers if seed is not None), None)


def _search(scenario: Scenario, seeds: range) -> int | None:
    return failing_seed(resolve(scenario), seeds)

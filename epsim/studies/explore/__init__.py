"""Looks for hangs and races by running a scenario under many schedules."""

from contextlib import closing
from functools import partial

from epsim.backends.run import check_arguments
from epsim.backends.sim.predict import first_failing_seed, predict, record_library_steps
from epsim.engine.scheduling.step_graph import StepGraph
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.libraries.library import ProtocolFactory
from epsim.studies.parallel import parallel_map

DEFAULT_SCHEDULES = 200
_MIN_SEEDS_PER_TASK = 5
_GRAPH_STEPS_PER_TASK = 100_000
"""A task on a graph needs about this many steps to outweigh the cost of sending it the graph."""
_MAX_TASKS = 100_000


def explore(
    scenario: Scenario,
    *,
    schedules: int | None = None,
    protocol: ProtocolFactory | None = None,
    exhaustive: bool = False,
) -> Result:
    """Runs the scenario under many schedules, and returns the first failure, whose `seed` or `choices` replay it.

    If no schedule fails, it returns the result of the timed run. That proves that there is no race only if the result's
    `covers_every_order` is set.

    `schedules` is the number of schedules to try. It defaults to the scenario's number, or else to 200 random ones.
    `exhaustive` searches every order instead, in at most 10,000 schedules by default. `protocol` is your own protocol,
    to run in place of the library's. Only a library's random schedules run on all cores.
    Raises `InputError` if the scenario is invalid.
    """
    check_arguments(scenario, protocol)
    if exhaustive:
        scenario = scenario.override({"exhaustive": True})
    if schedules is not None or not (scenario.schedules or scenario.exhaustive):
        scenario = scenario.override({"schedules": DEFAULT_SCHEDULES if schedules is None else schedules})
    return predict(resolve(scenario), protocol=protocol, search=None if protocol else _search_in_parallel)


def _search_in_parallel(job: AnyJob, seeds: range) -> int | None:
    """Returns the first seed that fails. Results are read in order, so it does not depend on the number of cores."""
    graph = record_library_steps(job, len(seeds))
    seeds_per_task = max(
        _MIN_SEEDS_PER_TASK, len(seeds) // _MAX_TASKS, _GRAPH_STEPS_PER_TASK // len(graph) if graph else 0
    )
    tasks = [seeds[start : start + seeds_per_task] for start in range(0, len(seeds), seeds_per_task)]
    with closing(parallel_map(partial(_search_seeds, job.stated, graph), tasks, "Exploring")) as failing_seeds:
        return next((seed for seed in failing_seeds if seed is not None), None)


def _search_seeds(scenario: Scenario, graph: StepGraph | None, seeds: range) -> int | None:
    return first_failing_seed(resolve(scenario), seeds, None, graph)

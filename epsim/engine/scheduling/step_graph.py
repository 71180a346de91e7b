"""A run's steps and their dependencies, on which further schedules run without the programs and the devices.

The scheduler gets the same steps in the same order as it would from the engine, so a seed gives the same schedule. If
that schedule takes every two conflicting steps in the recorded order, it has the recorded run's happens-before graph
and so its verdict. Any other schedule must be run on the engine. `step_recorder.py` says which runs have such a graph.
"""

from dataclasses import dataclass, field
from functools import partial

from epsim.engine.scheduling.scheduler import Actor, Scheduler, Step
from epsim.engine.simpy_events import Environment


@dataclass(slots=True)
class RecordedStep:
    """Steps refer to each other by their indices in the graph, which rise in the order of their submission."""

    actor: str
    previous: int | None
    """The step that its actor took before."""
    num_needed: int = 0
    """The number of steps that must have run before it is submitted."""
    needed_by: list[int] = field(default_factory=list)
    num_awaited: int = 0
    """The number of steps that must have run before it can, such as the signals that a wait is for."""
    awaited_by: list[int] = field(default_factory=list)
    conflicts: list[int] = field(default_factory=list)
    """The steps of other actors that came before it, and that it does not commute with."""
    enters_barrier: bool = False


StepGraph = list[RecordedStep]


class StepGraphRunner:
    """Runs one schedule after another on a graph."""

    _scheduler: Scheduler

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self._actors = {step.actor: Actor(step.actor) for step in graph}
        # With its index as its wake key, a step is woken alone, and only once it can run.
        self._steps = [
            Step(self._actors[step.actor], index, partial(self._run_step, index, step))
            for index, step in enumerate(graph)
        ]
        for index in (index for index, step in enumerate(graph) if step.num_awaited):
            self._steps[index].is_enabled = partial(self._is_enabled, index)
        self._first_steps = [self._steps[index] for index, step in enumerate(graph) if not step.num_needed]
        self._all_needed, self._all_awaited = [step.num_needed for step in graph], [step.num_awaited for step in graph]

    def repeats_the_run(self, scheduler: Scheduler) -> bool:
        """Runs a schedule, and returns whether it is equivalent to the recorded run."""
        self._scheduler, self._num_needed, self._num_awaited = scheduler, self._all_needed[:], self._all_awaited[:]
        self.step_numbers = [0] * len(self._graph)
        """For each step, its number in the last schedule, from 1, or 0 if it did not run."""
        self._num_run = 0
        for actor in self._actors.values():
            actor.num_steps, actor.priority = 0, 0.0
        scheduler.attach(env := Environment())
        for step in self._first_steps:
            scheduler.submit(step)
        env.run()
        return self._num_run == len(self._graph)

    def _is_enabled(self, index: int) -> bool:
        return not self._num_awaited[index]

    def _run_step(self, index: int, step: RecordedStep) -> None:
        step_numbers, num_needed, followers = self.step_numbers, self._num_needed, step.needed_by
        for other in step.conflicts:
            if not step_numbers[other]:
                return  # The step is not counted, so the schedule stays unfinished.
        step_numbers[index] = self._num_run = self._num_run + 1
        for other in step.awaited_by:
            self._num_awaited[other] -= 1
            if not self._num_awaited[other]:
                self._scheduler.wake(other)
        if step.enters_barrier:  # The roles leave it in the order in which they entered.
            followers = sorted(followers, key=self._number_of_previous_step)
        for other in followers:
            num_needed[other] -= 1
            if not num_needed[other]:
                self._scheduler.submit(self._steps[other])

    def _number_of_previous_step(self, index: int) -> int:
        previous = self._graph[index].previous
        return 0 if previous is None else self.step_numbers[previous]

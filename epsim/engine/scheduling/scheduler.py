"""The interface through which roles and devices hand their steps to a scheduler.

Under a schedule nothing takes time. Each actor submits its next step, and the scheduler runs one step at a time. The
simulation's clock counts those steps.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import simpy

from epsim.engine.simpy_events import Environment
from epsim.formats.choice import Choice


@dataclass(slots=True, eq=False)
class Actor:
    """Something that takes steps one after another, such as a role or a send queue."""

    name: str
    """It is unique in a run, and the same in every schedule."""
    is_role: bool = False
    num_steps: int = 0
    priority: float = 0.0
    """Of the steps that can run, that of the actor with the lowest number does."""


class Footprint(NamedTuple):
    """The state that a step's result depends on, and the state that it changes. Other steps commute with it."""

    reads: Collection[Hashable] = ()
    writes: Collection[Hashable] = ()

    def conflicts_with(self, other: "Footprint") -> bool:
        return not (
            set(self.writes).isdisjoint([*other.reads, *other.writes]) and set(self.reads).isdisjoint(other.writes)
        )


@dataclass(slots=True, eq=False)
class Step:
    """An actor's next step."""

    actor: Actor
    wake_key: Hashable
    """While the step cannot run, it is tested again after each `wake` with this key, which is usually its rank."""
    run: Callable[[], object]
    footprint: Callable[[], Footprint] = Footprint
    is_enabled: Callable[[], bool] | None = None
    is_last_resort: bool = False
    """Whether it runs only if nothing else can, as the steps of a loop that polls in vain do."""


class Scheduler(ABC):
    """Decides the order of one run's steps."""

    def __init__(self) -> None:
        self._is_running = False
        self._num_decisions = Counter[str]()
        self._decisions: list[tuple[str, int, int]] = []
        self.has_held_counting_loop = False
        """Whether a loop that counts its polls was made to wait, which leaves out some orders."""

    def attach(self, env: Environment) -> None:
        self._env = env

    def submit(self, step: Step) -> None:
        self._add(step)
        if not self._is_running:
            self._keep_running()

    def wake(self, key: Hashable) -> None:
        """Says that a step with this `wake_key` may have become able to run."""
        self._keep_running()

    def choose(self, deviation: str, num_options: int) -> int:
        """Decides between the options from 0 to `num_options` - 1. `deviation` says what all but option 0 do."""
        self._num_decisions[deviation] += 1
        number = self._num_decisions[deviation] - 1
        if option := self._choose(deviation, number, num_options):
            self._decisions.append((deviation, number, option))
        return option

    def choices(self) -> tuple[Choice, ...]:
        """Returns choices that repeat the run so far."""
        return (
            *(Choice(actor=name, at=at) for name, at in self._priority_order()),
            *(Choice(actor=name, at=at, option=option) for name, at, option in self._decisions),
        )

    @abstractmethod
    def _priority_order(self) -> Iterable[tuple[str, int]]:
        """Returns each actor and step at which a priority was set, from the highest priority to the lowest."""

    @abstractmethod
    def _add(self, step: Step) -> None: ...

    @abstractmethod
    def _take_next(self) -> Step | None:
        """Removes and returns the step to run, or returns None if no step can run."""

    @abstractmethod
    def _choose(self, deviation: str, number: int, num_options: int) -> int: ...

    def _keep_running(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._env.timeout(1).callbacks.append(self._run_steps)

    def _run_steps(self, _: simpy.Event) -> None:
        """Runs one step per tick of the clock, until one resumes a program. Most steps are a device's, and do not."""
        take_next, tick_if_idle = self._take_next, self._env.tick_if_idle
        while step := take_next():
            step.actor.num_steps += 1
            step.run()
            if not tick_if_idle():
                # Everything that a step sets off happens in its own instant, and so before the next step.
                self._env.timeout(1).callbacks.append(self._run_steps)
                return
        self._is_running = False

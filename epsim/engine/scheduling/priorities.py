"""Schedulers that run the actor with the highest priority: one draws the priorities, and one replays them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from random import Random

from epsim.engine.scheduling.scheduler import Actor, Scheduler, Step
from epsim.formats.choice import Choice

_Entry = tuple[bool, float, int, Step]
_MIN_CHANGE_PROBABILITY, _MAX_CHANGE_PROBABILITY = 0.002, 0.3


class _PriorityScheduler(Scheduler):
    """Runs the step that has the highest priority among those that can run. Equal priorities take turns."""

    def __init__(self) -> None:
        super().__init__()
        self._heap: list[_Entry] = []
        self._parked = defaultdict[Hashable, list[_Entry]](list)
        self._sequence_numbers = count()

    def wake(self, key: Hashable) -> None:
        if parked := self._parked.pop(key, None):
            for entry in parked:
                heappush(self._heap, entry)
            self._keep_running()

    @abstractmethod
    def _update_priority(self, actor: Actor) -> None: ...

    def _add(self, step: Step) -> None:
        self._update_priority(step.actor)
        heappush(self._heap, (step.is_last_resort, step.actor.priority, next(self._sequence_numbers), step))

    def _take_next(self) -> Step | None:
        while self._heap:
            step = (entry := heappop(self._heap))[-1]
            if step.is_enabled is None or step.is_enabled():
                return step
            self._parked[step.wake_key].append(entry)
        return None


class RandomScheduler(_PriorityScheduler):
    """Probabilistic concurrency testing (PCT; Burckhardt et al., ASPLOS 2010).

    Each actor gets a random priority, and at a few random steps the running actor drops below all others. PCT spreads
    those steps over a run of known length. Here the length is not known, so each seed draws their rate instead.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = Random(seed)
        ratio = _MAX_CHANGE_PROBABILITY / _MIN_CHANGE_PROBABILITY
        self._change_probability = _MIN_CHANGE_PROBABILITY * ratio ** self._random.random()
        self._priorities: list[tuple[float, str, int]] = []

    def _priority_order(self) -> Iterable[tuple[str, int]]:
        return ((name, at) for _, name, at in sorted(self._priorities))

    def _update_priority(self, actor: Actor) -> None:
        if not actor.num_steps:
            actor.priority = self._random.random()
        elif self._random.random() < self._change_probability:
            actor.priority = 1.0 + len(self._priorities)
        else:
            return
        self._priorities.append((actor.priority, actor.name, actor.num_steps))

    def _choose(self, deviation: str, number: int, num_options: int) -> int:
        return self._random.randrange(num_options)


class ReplayScheduler(_PriorityScheduler):
    """Follows a list of choices. One that does not fit the run has no effect, so any part of a list is a schedule."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        super().__init__()
        self._priorities = {(each.actor, each.at): n for n, each in enumerate(choices, 1) if each.option is None}
        self._options = {(each.actor, each.at): each.option for each in choices if each.option is not None}

    def _priority_order(self) -> Iterable[tuple[str, int]]:
        return self._priorities

    def _update_priority(self, actor: Actor) -> None:
        actor.priority = self._priorities.get((actor.name, actor.num_steps), actor.priority)

    def _choose(self, deviation: str, number: int, num_options: int) -> int:
        return self._options.get((deviation, number), 0) % num_options

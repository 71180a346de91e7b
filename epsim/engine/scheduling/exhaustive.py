"""A search through every order of a run's steps, which skips orders that differ only in steps that commute.

It is dynamic partial-order reduction with source sets and sleep sets (Abdulla et al., POPL 2014). Each run repeats a
prefix of the one before, and then takes another step. After a run, every pair of conflicting steps that could have
come in the other order marks a step to try in place of the first.

Reads and writes of buffers are no steps. The race checker judges them in every order at once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from epsim._util.errors import InputError
from epsim.engine.scheduling.scheduler import Footprint, Scheduler, Step

MAX_STEPS = 2000
"""The number of a run's steps whose order is searched. Later ones run in the default order."""


@dataclass(slots=True)
class _Branch:
    """A point at which a run can continue in several ways. They are actors' names, or the options of a decision."""

    options: list[Hashable]
    taken: Hashable
    to_try: set[Hashable]
    covered: set[Hashable]
    """The options that were tried here, or at an earlier point since which nothing has conflicted with them."""


@dataclass(slots=True)
class _StepRecord:
    actor: str
    number: int
    footprint: Footprint
    submitted_after: int
    """The index of the step that led to this one's submission, or -1."""
    enabled_after: int = -1
    """The index of the step that last enabled it, or -1. It is its own if it ran because nothing else could."""
    branch: _Branch | None = None


@dataclass
class ExhaustiveSearch:
    """Yields one scheduler per run. Each run must end before the next scheduler is asked for."""

    has_long_runs: bool = False
    """Whether a run had more than `MAX_STEPS` steps."""
    has_counting_loops: bool = False
    longest_run: int = 0
    is_finished: bool = False
    _branches: list[_Branch] = field(default_factory=list)

    def schedulers(self) -> Iterator[Scheduler]:
        while not self.is_finished:
            yield (scheduler := _BranchingScheduler(self._branches))
            self.longest_run = max(self.longest_run, len(scheduler.order))
            self.has_long_runs |= len(scheduler.order) > MAX_STEPS
            self.has_counting_loops |= scheduler.has_held_counting_loop
            _mark_reversals(scheduler.records, scheduler.num_repeated_steps)
            self._backtrack()

    def _backtrack(self) -> None:
        while self._branches:
            branch = self._branches[-1]
            branch.covered.add(branch.taken)
            if untried := [each for each in branch.options if each in branch.to_try - branch.covered]:
                branch.taken = untried[0]
                return
            self._branches.pop()
        self.is_finished = True


class _BranchingScheduler(Scheduler):
    """Follows the branches that it is given, and then appends new ones."""

    def __init__(self, branches: list[_Branch]) -> None:
        super().__init__()
        self._branches, self._num_given, self._depth = branches, len(branches), 0
        self._pending: dict[str, tuple[Step, _StepRecord]] = {}
        self._covered: set[Hashable] = set()
        self._is_searching = True
        self.order: list[tuple[str, int]] = []
        self.records: list[_StepRecord] = []
        """The steps that were searched, followed by those that were pending when the search stopped."""
        self.num_repeated_steps = 0

    def _priority_order(self) -> Iterable[tuple[str, int]]:
        # A step that is blocked at the end may have been able to run earlier, so it must be held back too.
        return *self.order, *((record.actor, record.number) for _, record in self._pending.values())

    def _add(self, step: Step) -> None:
        record = _StepRecord(step.actor.name, step.actor.num_steps, Footprint(), len(self.order) - 1)
        self._pending[step.actor.name] = step, record

    def _take_next(self) -> Step | None:
        if not (enabled := self._enabled_actors()):
            return None
        if self._is_searching and (len(self.order) == MAX_STEPS or self._covered.issuperset(enabled)):
            self._stop_searching()
        step, record = self._pending.pop(self._search_step(enabled) if self._is_searching else enabled[0])
        self.order.append((record.actor, record.number))
        return step

    def _enabled_actors(self) -> list[str]:
        enabled = []
        for name, (step, record) in self._pending.items():
            if step.is_enabled is None or step.is_enabled():
                enabled.append(name)
            else:
                record.enabled_after = len(self.order)
        return [name for name in enabled if not self._pending[name][0].is_last_resort] or enabled

    def _search_step(self, enabled: list[str]) -> str:
        if self._depth < self._num_given:
            self.num_repeated_steps = len(self.order)
        branch = self._next_branch([*enabled], self._covered)
        step, record = self._pending[str(branch.taken)]
        record.footprint, record.branch = step.footprint(), branch
        self.records.append(record)
        self._covered = {
            name
            for name in branch.covered
            if not self._pending[str(name)][0].footprint().conflicts_with(record.footprint)
        }
        return record.actor

    def _stop_searching(self) -> None:
        self._is_searching = False
        for step, record in self._pending.values():
            record.footprint = step.footprint()
            self.records.append(record)

    def _choose(self, deviation: str, number: int, num_options: int) -> int:
        if not self._is_searching:
            return 0
        branch = self._next_branch([*range(num_options)], set())
        branch.to_try.update(branch.options)
        return branch.options.index(branch.taken)

    def _next_branch(self, options: list[Hashable], covered: set[Hashable]) -> _Branch:
        if self._depth == len(self._branches):
            first = next(option for option in options if option not in covered)
            self._branches.append(_Branch(options, first, {first}, set(covered)))
        branch, self._depth = self._branches[self._depth], self._depth + 1
        if branch.options != options:
            raise InputError(
                "the protocol took other steps when the same schedule was repeated, so its orders cannot be searched."
                " Seed its random numbers, and create its state inside the protocol function"
            )
        return branch


def _mark_reversals(records: list[_StepRecord], num_repeated: int) -> None:
    """For each pair of conflicting steps that nothing else orders, marks a step that leads to the opposite order.

    Sets of steps are bit masks over their indices. An earlier run has marked the pairs among the first `num_repeated`.
    """
    past: list[int] = []  # Each step's mask of itself and the steps that must precede it.
    readers, writers = defaultdict[Hashable, list[int]](list), defaultdict[Hashable, list[int]](list)
    for index, record in enumerate(records):
        reads, writes = record.footprint
        conflicts = {other for key in (*reads, *writes) for other in writers[key]}
        conflicts.update(other for key in writes for other in readers[key])
        # The step that enabled this one is left out, because a lock's release must not hide its earlier acquisition.
        forced = past[record.submitted_after] if record.submitted_after >= 0 else 0
        own_steps = (other for other in reversed(range(index)) if records[other].actor == record.actor)
        if (previous := next(own_steps, None)) is not None:
            forced |= past[previous]
        if index >= num_repeated:
            for first in (other for other in conflicts if not forced >> other & 1):
                _mark_reversal(records, past, first, index, conflicts, forced)
        if record.branch is None:  # It never ran, so nothing follows it.
            past.append(-1)
            continue
        for other in (conflicts | {record.enabled_after}) - {-1, index}:
            forced |= past[other]
        past.append(forced | 1 << index)
        for key in reads:
            readers[key].append(index)
        for key in writes:
            writers[key].append(index)


def _mark_reversal(
    records: list[_StepRecord], past: list[int], first: int, second: int, conflicts: set[int], forced: int
) -> None:
    """Marks, in place of step `first`, a step that starts a run in which `second` comes before it."""
    branch, movable, starters = records[first].branch, 0, []
    assert branch
    for index in range(first + 1, second):
        if not past[index] >> first & 1:
            if not past[index] & movable:
                starters.append(records[index].actor)
            movable |= 1 << index
    if not forced & movable and not any(movable >> other & 1 for other in conflicts):
        starters.append(records[second].actor)
    starters = [name for name in starters if name in branch.options]
    if starters and (branch.to_try | branch.covered).isdisjoint(starters):
        branch.to_try.add(starters[-1])

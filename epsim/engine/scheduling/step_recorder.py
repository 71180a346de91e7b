"""Records the `StepGraph` of a protocol whose programs share no state outside their verbs.

A run has a graph only if every schedule that keeps the order of conflicting steps must also pass:

- Each rank has one role, which uses only `_RECORDED_VERBS`. None of those has a result that a program could branch on.
- The scheduler decides nothing but the order, no queue fills up, and no fault acts.
- The run has no finding, and the checkers excused nothing that another order could change.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from epsim.engine import verbs
from epsim.engine.checkers.vector_clocks import VectorClocks
from epsim.engine.devices.trace import AccessKind, Trace, TraceEvent
from epsim.engine.scheduling.scheduler import Actor, Footprint, Scheduler, Step
from epsim.engine.scheduling.step_graph import RecordedStep, StepGraph
from epsim.engine.simulation import SimulationRecord
from epsim.engine.world import World
from epsim.job.job import AnyJob

_RECORDED_VERBS = (
    *(verbs.Put, verbs.Get, verbs.Signal, verbs.RingDoorbell, verbs.Flush, verbs.Fence),
    *(verbs.Wait, verbs.Read, verbs.Reset, verbs.Copy, verbs.Consume, verbs.Compute, verbs.Barrier, verbs.Launch),
)


class _NoGraphError(Exception):
    """Ends the recording of a run as soon as it is known to have no graph."""


def record_step_graph(job: AnyJob, run: Callable[[World], SimulationRecord]) -> StepGraph | None:
    """Returns the graph of the protocol that `run` simulates on a world, or None if it has none."""
    if job.stated.fault:
        return None
    world = World(job, schedule=(recorder := _Recorder()), rewrite=_check_verb)
    try:
        record = run(world)
    except _NoGraphError:
        return None
    if record.outcome != "ok" or record.findings or _has_full_queue(world) or _verdict_depends_on_order(world):
        return None
    return _build_graph(recorder.taken, world.trace)


def _check_verb(_: int, verb: verbs.Verb) -> verbs.Verb:
    if not isinstance(verb, _RECORDED_VERBS) or (isinstance(verb, verbs.Launch) and verb.only_role is None):
        raise _NoGraphError
    return verb


@dataclass(slots=True)
class _SubmittedStep:
    step: Step
    index: int
    has_condition: bool
    submitter: "_SubmittedStep | None"
    """The step that was running, if any."""
    footprint: Footprint = field(default_factory=Footprint)


class _Recorder(Scheduler):
    """Runs the send queues' steps before the roles'.

    Every doorbell then finds its queues idle, and so submits all the steps that it can submit in any schedule.
    """

    def __init__(self) -> None:
        super().__init__()
        self._of_queues, self._of_roles = deque[_SubmittedStep](), deque[_SubmittedStep]()
        self._num_submitted = 0
        self.taken: list[_SubmittedStep] = []

    def _add(self, step: Step) -> None:
        submitted = _SubmittedStep(
            step, self._num_submitted, bool(step.is_enabled), self.taken[-1] if self.taken else None
        )
        (self._of_roles if step.actor.is_role else self._of_queues).append(submitted)
        self._num_submitted += 1

    def _take_next(self) -> Step | None:
        for pending in (self._of_queues, self._of_roles):
            for _ in range(len(pending)):
                step = (submitted := pending.popleft()).step
                if step.is_enabled is None or step.is_enabled():
                    submitted.footprint = step.footprint()
                    self.taken.append(submitted)
                    return step
                pending.append(submitted)
        return None

    def _choose(self, deviation: str, number: int, num_options: int) -> int:
        raise _NoGraphError

    def _priority_order(self) -> Iterable[tuple[str, int]]:
        return ()


def _has_full_queue(world: World) -> bool:
    """In a full queue, which doorbell announces a request and which requests are overwritten depend on the order."""
    return any(qps.reserved.max() > qps.max_outstanding for qps in world.all_queue_pairs)


def _verdict_depends_on_order(world: World) -> bool:
    """Returns whether the run has something that the checkers judge by the order that they saw."""
    if any(access.is_unplaced for access in world.trace.buffer_accesses) or _has_unordered_reset(world.trace):
        return True
    # A token that is sent twice counts as relayed only if the copies land in the right order.
    for tag in range(len(world.ranks[0].timings)):
        tokens = [write.payload.tokens for writes in world.ledger.writes_by_buffer(tag).values() for write in writes]
        if tokens and np.bincount(np.concatenate(tokens)).max(initial=0) > 1:
            return True
    return False


def _has_unordered_reset(trace: Trace) -> bool:
    """Returns whether nothing orders some signal and a reset of its word. That is a race only if a wait follows."""
    clocks, resets = VectorClocks(trace), dict[Hashable, TraceEvent]()
    signals = defaultdict[Hashable, list[TraceEvent]](list)
    for access in trace.word_accesses:
        for key in ((access.flags, access.rank, word) for word in access.words):
            if access.kind is AccessKind.WRITE:
                signals[key].append(access.event)
                if key in resets and not clocks.is_before(resets[key], access.event):
                    return True
            elif access.kind is AccessKind.RESET:
                resets[key] = access.event
                if not all(clocks.is_before(signal, access.event) for signal in signals.pop(key, ())):
                    return True
    return False


def _build_graph(taken: list[_SubmittedStep], trace: Trace) -> StepGraph | None:
    """`taken` is in the order of the run, in which the clock counts steps from 1."""
    graph = [RecordedStep(each.step.actor.name, None) for each in sorted(taken, key=lambda each: each.index)]
    events = defaultdict[Actor, deque[TraceEvent]](deque)
    for event in trace.events:
        events[event.thread].append(event)

    def take_sources(actor: Actor, last_step_number: int) -> set[int]:
        """Removes the actor's events up to that step, and returns the steps that those events come after."""
        own, sources = events[actor], set[int]()
        while own and own[0].step_number <= last_step_number:
            sources.update(taken[int(source.step_number) - 1].index for source in own.popleft().after)
        return sources

    last_steps, conflicts = dict[Actor, int](), _find_conflicts(taken)
    for step_number, submitted in enumerate(taken, 1):
        index, actor, step = submitted.index, submitted.step.actor, graph[submitted.index]
        step.previous, last_steps[actor] = last_steps.get(actor), index
        step.conflicts = [other for other in conflicts[index] if graph[other].actor != actor.name]
        needed = set() if step.previous is None else {step.previous}
        # Since its last step, a role may have waited for a barrier or for its requests.
        sources = take_sources(actor, step_number - 1)
        if actor.is_role:
            needed |= sources
        elif submitted.submitter:
            needed.add(submitted.submitter.index)
        awaited = take_sources(actor, step_number) - needed if submitted.has_condition else set()
        if submitted.has_condition and step.conflicts:
            return None  # A signal can lower the awaited words, so the wait may end early in another order.
        step.num_needed, step.num_awaited = len(needed), len(awaited)
        for other in needed:
            graph[other].needed_by.append(index)
        for other in awaited:
            graph[other].awaited_by.append(index)
    roles = {actor.name for actor in last_steps if actor.is_role}
    for step in graph:
        step.needed_by.sort()
        step.enters_barrier = sum(graph[other].actor in roles for other in step.needed_by) > 1
    return graph


def _find_conflicts(taken: list[_SubmittedStep]) -> dict[int, set[int]]:
    """Returns, by index, the earlier steps that each step does not commute with, without those that they follow."""
    conflicts, last_writers, readers = {}, dict[Hashable, int](), defaultdict[Hashable, list[int]](list)
    for submitted in taken:
        reads, writes = submitted.footprint
        earlier = conflicts[submitted.index] = {last_writers[key] for key in (*reads, *writes) if key in last_writers}
        for key in writes:
            earlier.update(readers.pop(key, ()))
            last_writers[key] = submitted.index
        for key in reads:
            readers[key].append(submitted.index)
    return conflicts

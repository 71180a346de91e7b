"""Runs a protocol's calls to the end, and gives the verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from epsim._util.arrays import Floats
from epsim._util.errors import InputError, suggestion
from epsim.engine import argument_checks, verbs
from epsim.engine.checkers.deadlines import deadline_passed, late_rank, masking
from epsim.engine.checkers.deadlock import WaitForGraph, left_unrung, overruns
from epsim.engine.devices.network import Traffic
from epsim.engine.rank_process import FlagWait, Rank
from epsim.engine.simpy_events import call_at
from epsim.engine.world import CallInstance, Protocol, Span, World
from epsim.formats.result import Finding, Outcome, Phase


@dataclass
class SimulationRecord:
    outcome: Outcome
    phases: dict[str, Phase] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    traffic_bytes: dict[str, Floats] = field(default_factory=dict)
    """What each call put on each of the topology's links. Calls that overlap each get their mean."""
    pair_bytes: dict[str, Floats] = field(default_factory=dict)
    """Likewise from each rank to each rank."""
    timeline: list[Span] = field(default_factory=list)
    waits_on: list[tuple[int, int]] = field(default_factory=list)
    """In a stuck run, each rank with each rank that it waits on."""
    stuck_on_cause: list[int] = field(default_factory=list)
    """The ranks that a cause holds up directly."""


def simulate(world: World, protocol: Protocol, *, audit: bool = True) -> SimulationRecord:
    """By default each call starts on all ranks together, as in a benchmark, once nothing else can move.

    Calls that a scenario lists, and calls under a schedule, follow each other on each rank at its own pace.
    Without `audit` the tokens are not checked, for a caller that repeats a checked run with other constants.
    """
    argument_checks.instance("what the protocol returns", protocol, Protocol)
    for call in protocol.calls:
        argument_checks.integers(f"destinations of {call.name}", call.destinations, below=world.topology.num_ranks)
    instances, verdict = _turns(protocol, world.call_names), SimulationRecord("ok", timeline=world.timeline)
    ranks = [Rank(world, rank) for rank in range(world.topology.num_ranks)]
    rounds = [instances] if world.call_names or world.schedule else [[instance] for instance in instances]
    starts, traffic = [world.env.event() for _ in rounds], []
    for rank in ranks:
        world.env.process(rank.run(zip(starts, rounds, strict=True)))
    for start in starts:
        start.succeed()
        _run_dry(world, ranks)
        traffic.append(world.network.take_traffic())
    for together, sent in zip(rounds, traffic, strict=True):
        for instance in together:
            verdict.phases[instance.name] = Phase() if world.schedule else _phase(instance, ranks, sent)
            verdict.traffic_bytes[instance.name] = sent.link_bytes / len(together)
            verdict.pair_bytes[instance.name] = sent.pair_bytes / len(together)
    _judge(verdict, world, instances if audit else [], ranks)
    # Under a schedule a run may fail before it gets as far as a fault.
    if verdict.outcome == "ok" or not world.schedule:
        world.faults.check_all_fired(world.network.used)
    verdict.findings = [
        finding.model_copy(update={"fix": protocol.fixes.get(finding.id, finding.fix)}) for finding in verdict.findings
    ]
    return verdict


def _turns(protocol: Protocol, names: Sequence[str] | None) -> list[CallInstance]:
    calls, made = {call.name: call for call in protocol.calls}, Counter[str]()
    instances: list[CallInstance] = []
    for position, name in enumerate(names or [call.name for call in protocol.calls if not call.completes]):
        if name not in calls:
            raise InputError(f"workload.calls has {name!r}, which is not known. {suggestion(name, calls)}")
        made[name] += 1
        number = position
        if first_half := calls[name].completes:
            if made[name] > made[first_half]:
                raise InputError(f"workload.calls has {name!r} with no {first_half!r} open before it")
            number = [instance.position for instance in instances if instance.call.name == first_half][made[name] - 1]
        instances.append(
            CallInstance(calls[name], f"{name} {made[name]}" if made[name] > 1 else name, position, number)
        )
    return instances


def _run_dry(world: World, ranks: Sequence[Rank]) -> None:
    """SimPy returns when no event is left, whether or not an actor still waits. Only then can a deadline pass."""
    while True:
        world.env.run()
        due = [
            (wait.since_us + wait.deadline.seconds * 1e6, rank, wait)
            for rank in ranks
            for wait in rank.blocked
            if wait.deadline and wait.deadline.masks and isinstance(wait.on, FlagWait)
        ]
        if not due:
            return
        time_us, rank, wait = min(due, key=lambda entry: entry[0])
        call_at(world.env, time_us, partial(rank.give_up, wait))


def _phase(instance: CallInstance, ranks: Sequence[Rank], traffic: Traffic) -> Phase:
    masked = set().union(*(rank.masked for rank in ranks))
    live = [rank for rank in ranks if not (rank.died_in and rank.rank in masked)]
    timings = [
        rank.timings[instance.position] for rank in live if len(rank.timings) > instance.position and not rank.overdue
    ]
    times_us = [timing.end_us - timing.start_us for timing in timings if timing.end_us is not None]
    if len(times_us) < len(live):
        return Phase()
    kernel_us = max(timing.kernel_us for timing in timings)
    return Phase(time_us=max(times_us), kernel_us=kernel_us, bottleneck=traffic.bottleneck)


def _judge(verdict: SimulationRecord, world: World, instances: Sequence[CallInstance], ranks: Sequence[Rank]) -> None:
    blocked = [wait for rank in ranks for wait in rank.blocked]
    masked = sorted(set().union(*(rank.masked for rank in ranks)))
    unnoticed = [rank for rank in ranks if rank.died_in and rank.rank not in masked]
    if any(rank.overdue for rank in ranks):
        verdict.outcome, verdict.findings = "timeout", [deadline_passed(ranks)]
    elif blocked:
        graph = WaitForGraph(world, ranks)
        verdict.outcome = "timeout" if any(wait.deadline for wait in blocked) else "hang"
        verdict.findings, verdict.stuck_on_cause = graph.findings(), graph.stuck_on_cause()
        verdict.waits_on = [(rank, peer) for rank, peer in np.argwhere(graph.waits_on).tolist()]
        verdict.timeline += [
            Span(w.rank, w.instance.name, verbs.label(w.verb), w.since_us, None, True) for w in blocked
        ]
    elif unnoticed:
        message = f"rank {unnoticed[0].rank} died in {unnoticed[0].died_in}, after its peers last needed it"
        verdict.outcome, verdict.findings = "abort", [Finding(id="peer-died", message=message)]
    else:
        assert all(rank.died_in or rank.timings[-1].end_us is not None for rank in ranks), "a wait went unrecorded"
        wrong, num_lost = world.ledger.audit(
            [(instance.name, instance.call.destinations) for instance in instances], excused=masked
        )
        verdict.findings = [*overruns(world), *world.misreads[:1], *world.streams.spoiled(), *wrong]
        verdict.outcome = "corrupt" if verdict.findings else "ok"
        # Where tokens are missing, that is the likely cause.
        verdict.findings[:0] = left_unrung(world, excused=masked, fatal=bool(wrong))
        verdict.findings += [masking(masked, num_lost)] if masked else []
        if not (world.schedule or world.call_names):
            verdict.findings += [finding for instance in instances if (finding := late_rank(ranks, instance))][:1]

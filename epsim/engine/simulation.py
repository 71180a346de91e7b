"""Runs a protocol's calls until no event is left, and then runs the checkers to decide the outcome."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from epsim._util.arrays import Floats
from epsim._util.errors import InputError, did_you_mean
from epsim.engine.argument_checks import check_type, to_int_array
from epsim.engine.calls import CallInstance, Protocol
from epsim.engine.checkers.verdict import judge_run, masked_ranks
from epsim.engine.devices.network import NetworkTraffic
from epsim.engine.poll_loops import PollLoop
from epsim.engine.simpy_events import call_at
from epsim.engine.simulated_rank import SimulatedRank
from epsim.engine.steps.interpreter import run_rank
from epsim.engine.waits import BlockedWait, FlagWait
from epsim.engine.world import TimelineSpan, World
from epsim.formats.result import Finding, Outcome, Phase


@dataclass
class SimulationRecord:
    """Everything that the engine recorded about one run. The dictionaries are keyed by the name of a call."""

    outcome: Outcome
    phases: dict[str, Phase] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    traffic_bytes: dict[str, Floats] = field(default_factory=dict)
    """The bytes that each call put on each link of the topology. Calls that may overlap each get their mean."""
    pair_bytes: dict[str, Floats] = field(default_factory=dict)
    """The bytes that each call sent, as source ranks x target ranks. Calls that may overlap each get their mean."""
    nic_bytes: dict[str, Floats] = field(default_factory=dict)
    """The part of `pair_bytes` that crossed NICs."""
    timeline: list[TimelineSpan] = field(default_factory=list)
    waits_on: list[tuple[int, int]] = field(default_factory=list)
    """The edges of a stuck run's wait-for graph, each a waiting rank and a rank that it waits on."""
    stuck_on_cause: list[int] = field(default_factory=list)
    """The ranks of a stuck run that a cause blocks directly, and not through another rank."""
    blocked: list[str] = field(default_factory=list)
    """A line for each role that a stuck run leaves blocked."""


def simulate(world: World, protocol: Protocol, *, audit: bool = True) -> SimulationRecord:
    """Runs the protocol on the world's devices.

    By default each call starts on all ranks together, as in a benchmark, once the call before has no events left. Calls
    that `workload.calls` lists, and calls under a schedule, follow each other on each rank without synchronisation.
    `audit=False` skips the token check, for a caller that repeats an already checked run with other constants.
    """
    check_type("what the protocol returns", protocol, Protocol)
    for call in protocol.calls:
        to_int_array(f"destinations of {call.name}", call.destinations, below=world.topology.num_ranks)
    instances = _instantiate_calls(protocol, world.call_names)
    rounds = [instances] if world.call_names or world.scheduler else [[instance] for instance in instances]
    start_events, traffic_per_round = [world.env.event() for _ in rounds], []
    for rank in range(world.topology.num_ranks):
        world.env.process(run_rank(world, rank, zip(start_events, rounds, strict=True)))
    for start in start_events:
        start.succeed()
        _run_until_idle(world)
        for qps in world.all_queue_pairs:
            qps.count_traffic()
        traffic_per_round.append(world.network.collect_traffic())
    verdict = judge_run(world, instances if audit else [])
    findings = [each.model_copy(update={"fix": protocol.fixes.get(each.id, each.fix)}) for each in verdict.findings]
    record = SimulationRecord(
        verdict.outcome,
        findings=findings,
        nic_bytes=world.nic_bytes,
        timeline=world.timeline + _unfinished_waits(world),
        waits_on=verdict.waits_on,
        stuck_on_cause=verdict.stuck_on_cause,
        blocked=verdict.blocked,
    )
    for round_calls, traffic in zip(rounds, traffic_per_round, strict=True):
        means = traffic.link_bytes, traffic.pair_bytes, traffic.nic_bytes
        if len(round_calls) > 1:
            means = means[0] / len(round_calls), means[1] / len(round_calls), means[2] / len(round_calls)
        for instance in round_calls:
            name = instance.name
            record.phases[name] = Phase() if world.scheduler else _time_call(instance, world.ranks, traffic)
            record.traffic_bytes[name], record.pair_bytes[name], record.nic_bytes[name] = means
    # Under a schedule, a run may fail before it reaches a fault.
    if record.outcome == "ok" or not world.scheduler:
        world.faults.check_all_fired(world.network.used)
    return record


def _instantiate_calls(protocol: Protocol, names: Sequence[str] | None) -> list[CallInstance]:
    """Returns the run's calls in order: those in `names`, or else each call that does not complete another."""
    calls, positions = {call.name: call for call in protocol.calls}, defaultdict[str, list[int]](list)
    instances: list[CallInstance] = []
    for position, name in enumerate(names or [call.name for call in protocol.calls if not call.completes]):
        if name not in calls:
            raise InputError(f"workload.calls has {name!r}, which is not known. {did_you_mean(name, calls)}")
        positions[name].append(position)
        occurrence, token_tag = len(positions[name]), position
        if first_half := calls[name].completes:
            if occurrence > len(positions[first_half]):
                raise InputError(f"workload.calls has {name!r} with no unfinished {first_half!r} before it")
            token_tag = positions[first_half][occurrence - 1]
        numbered_name = f"{name} {occurrence}" if occurrence > 1 else name
        instances.append(CallInstance(calls[name], numbered_name, position, token_tag))
    return instances


def _run_until_idle(world: World) -> None:
    """Runs SimPy until no event is left, even if programs still wait.

    Only then does a loop that polls in vain get another try. After those, a deadline that masks ranks expires, the
    earliest first, and the run continues from it.
    """
    while True:
        world.env.run()
        waits = [wait for state in world.ranks if not state.died_in for wait in state.blocked]
        loops = [(wait, wait.on) for wait in waits if isinstance(wait.on, PollLoop) and wait.on.allow_polls(1)]
        if loops:
            for wait, loop in loops:
                loop.is_last_resort = True
                world.retest(wait)
        elif expiries := [
            (wait.since_us + wait.deadline.seconds * 1e6, wait)
            for wait in waits
            if wait.deadline and wait.deadline.masks and isinstance(wait.on, FlagWait)
        ]:
            time_us, wait = min(expiries, key=lambda expiry: expiry[0])
            call_at(world.env, world.env.now if world.scheduler else time_us, partial(_mask_silent_ranks, world, wait))
        else:
            return


def _mask_silent_ranks(world: World, wait: BlockedWait) -> None:
    """Ends a wait whose masking deadline has expired, and masks the ranks whose signals are missing."""
    assert isinstance(wait.on, FlagWait)
    writers, masked = wait.on.flags.writers(wait.rank), world.ranks[wait.rank].masked
    masked.update(writers[wait.on.missing_words()].tolist())
    wait.on.at_least, wait.deadline = wait.on.at_least * ~np.isin(writers[wait.on.words], list(masked)), None
    if wait.retest:
        wait.on.flags.abandon(wait.rank, wait.retest)
    world.retest(wait)


def _unfinished_waits(world: World) -> list[TimelineSpan]:
    return [
        TimelineSpan(wait.rank, wait.instance.name, wait.origin.step, wait.since_us, None, waiting=True)
        for state in world.ranks
        for wait in state.blocked
    ]


def trace_spans(world: World) -> list[TimelineSpan]:
    """Returns a span for each event of a run under a schedule, in which the clock counts steps."""
    return [
        TimelineSpan(origin.rank, origin.call, name, event.step_number, event.step_number + 0.5, waiting=False)
        for event in world.trace.events
        for origin in [event.origin]
        for name in [f"{origin.step} at {origin.location}: {event.thread.name}"]
    ]


def _time_call(instance: CallInstance, states: Sequence[SimulatedRank], traffic: NetworkTraffic) -> Phase:
    """Returns the call's times on the slowest rank, or no times if a rank did not finish it or missed a deadline."""
    masked = masked_ranks(states)
    live = [state for state in states if not (state.died_in and state.rank in masked)]
    timings = [
        state.timings[instance.position]
        for state in live
        if len(state.timings) > instance.position and not state.overdue
    ]
    times_us = [timing.end_us - timing.start_us for timing in timings if timing.end_us is not None]
    if len(times_us) < len(live):
        return Phase()
    kernel_us = max(timing.kernel_us for timing in timings)
    return Phase(time_us=max(times_us), kernel_us=kernel_us, bottleneck=traffic.bottleneck)

"""Runs a protocol's calls until no event is left, and then runs the checkers to decide the outcome."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from epsim._util.arrays import Floats
from epsim._util.errors import InputError, did_you_mean
from epsim.engine import verbs
from epsim.engine.argument_checks import check_type, to_int_array
from epsim.engine.calls import CallInstance, Protocol
from epsim.engine.checkers.deadlines import report_masked_ranks, report_missed_deadline
from epsim.engine.checkers.late_ranks import check_late_rank
from epsim.engine.checkers.send_queues import check_queue_overruns, check_unrung_requests
from epsim.engine.checkers.token_delivery import check_token_delivery
from epsim.engine.checkers.wait_for_graph import WaitForGraph
from epsim.engine.devices.network import NetworkTraffic
from epsim.engine.rank_process import FlagWait, RankProcess
from epsim.engine.simpy_events import call_at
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
    timeline: list[TimelineSpan] = field(default_factory=list)
    waits_on: list[tuple[int, int]] = field(default_factory=list)
    """The edges of a stuck run's wait-for graph, each a waiting rank and a rank that it waits on."""
    stuck_on_cause: list[int] = field(default_factory=list)
    """The ranks of a stuck run that a cause blocks directly, and not through another rank."""


def simulate(world: World, protocol: Protocol, *, audit: bool = True) -> SimulationRecord:
    """Runs the protocol on the world's devices.

    By default each call starts on all ranks together, as in a benchmark, once the call before has no events left. Calls
    that `workload.calls` lists, and calls under a schedule, follow each other on each rank without synchronisation.
    `audit=False` skips the token check, for a caller that repeats an already checked run with other constants.
    """
    check_type("what the protocol returns", protocol, Protocol)
    for call in protocol.calls:
        to_int_array(f"destinations of {call.name}", call.destinations, below=world.topology.num_ranks)
    instances, record = _instantiate_calls(protocol, world.call_names), SimulationRecord("ok", timeline=world.timeline)
    processes = [RankProcess(world, rank) for rank in range(world.topology.num_ranks)]
    rounds = [instances] if world.call_names or world.schedule else [[instance] for instance in instances]
    start_events, traffic_per_round = [world.env.event() for _ in rounds], []
    for process in processes:
        world.env.process(process.run(zip(start_events, rounds, strict=True)))
    for start in start_events:
        start.succeed()
        _run_until_idle(world, processes)
        traffic_per_round.append(world.network.collect_traffic())
    for round_calls, traffic in zip(rounds, traffic_per_round, strict=True):
        for instance in round_calls:
            record.phases[instance.name] = Phase() if world.schedule else _time_call(instance, processes, traffic)
            record.traffic_bytes[instance.name] = traffic.link_bytes / len(round_calls)
            record.pair_bytes[instance.name] = traffic.pair_bytes / len(round_calls)
            world.nic_bytes[instance.name] = traffic.nic_bytes / len(round_calls)
    _decide_outcome(record, world, instances if audit else [], processes)
    # Under a schedule, a run may fail before it reaches a fault.
    if record.outcome == "ok" or not world.schedule:
        world.faults.check_all_fired(world.network.used)
    record.findings = [
        finding.model_copy(update={"fix": protocol.fixes.get(finding.id, finding.fix)}) for finding in record.findings
    ]
    return record


def _instantiate_calls(protocol: Protocol, names: Sequence[str] | None) -> list[CallInstance]:
    """Returns the run's calls in order: those in `names`, or else each call that does not complete another."""
    calls, times_made = {call.name: call for call in protocol.calls}, Counter[str]()
    instances: list[CallInstance] = []
    for position, name in enumerate(names or [call.name for call in protocol.calls if not call.completes]):
        if name not in calls:
            raise InputError(f"workload.calls has {name!r}, which is not known. {did_you_mean(name, calls)}")
        times_made[name] += 1
        occurrence, token_tag = times_made[name], position
        if first_half := calls[name].completes:
            if occurrence > times_made[first_half]:
                raise InputError(f"workload.calls has {name!r} with no unfinished {first_half!r} before it")
            token_tag = [each.position for each in instances if each.call.name == first_half][occurrence - 1]
        numbered_name = f"{name} {occurrence}" if occurrence > 1 else name
        instances.append(CallInstance(calls[name], numbered_name, position, token_tag))
    return instances


def _run_until_idle(world: World, processes: Sequence[RankProcess]) -> None:
    """Runs SimPy until no event is left, even if programs still wait.

    A deadline that masks ranks expires only then, the earliest first, and the run continues from it.
    """
    while True:
        world.env.run()
        expiries = [
            (wait.since_us + wait.deadline.seconds * 1e6, process, wait)
            for process in processes
            for wait in process.blocked
            if wait.deadline and wait.deadline.masks and isinstance(wait.on, FlagWait)
        ]
        if not expiries:
            return
        time_us, process, wait = min(expiries, key=lambda expiry: expiry[0])
        call_at(world.env, time_us, partial(process.mask_silent_ranks, wait))


def _masked_ranks(processes: Sequence[RankProcess]) -> set[int]:
    return set().union(*(process.masked for process in processes))


def _time_call(instance: CallInstance, processes: Sequence[RankProcess], traffic: NetworkTraffic) -> Phase:
    """Returns the call's times on the slowest rank, or no times if a rank did not finish it or missed a deadline."""
    masked = _masked_ranks(processes)
    live = [process for process in processes if not (process.died_in and process.rank in masked)]
    timings = [
        process.timings[instance.position]
        for process in live
        if len(process.timings) > instance.position and not process.overdue
    ]
    times_us = [timing.end_us - timing.start_us for timing in timings if timing.end_us is not None]
    if len(times_us) < len(live):
        return Phase()
    kernel_us = max(timing.kernel_us for timing in timings)
    return Phase(time_us=max(times_us), kernel_us=kernel_us, bottleneck=traffic.bottleneck)


def _decide_outcome(
    record: SimulationRecord, world: World, instances: Sequence[CallInstance], processes: Sequence[RankProcess]
) -> None:
    """Sets the record's outcome and findings. Tokens and late ranks are checked only for the calls in `instances`."""
    blocked = [wait for process in processes for wait in process.blocked]
    masked = sorted(_masked_ranks(processes))
    dead = [process for process in processes if process.died_in and process.rank not in masked]
    if any(process.overdue for process in processes):
        record.outcome, record.findings = "timeout", [report_missed_deadline(processes)]
    elif blocked:
        graph = WaitForGraph(world, processes)
        record.outcome = "timeout" if any(wait.deadline for wait in blocked) else "hang"
        record.findings, record.stuck_on_cause = graph.findings(), graph.stuck_on_cause()
        record.waits_on = [(rank, peer) for rank, peer in np.argwhere(graph.waits_on).tolist()]
        record.timeline += [
            TimelineSpan(wait.rank, wait.instance.name, verbs.label(wait.verb), wait.since_us, None, waiting=True)
            for wait in blocked
        ]
    elif dead:
        message = f"rank {dead[0].rank} died in {dead[0].died_in}, after its peers last needed it"
        record.outcome, record.findings = "abort", [Finding(id="peer-died", message=message)]
    else:
        _check_finished_run(record, world, instances, processes, masked)


def _check_finished_run(
    record: SimulationRecord,
    world: World,
    instances: Sequence[CallInstance],
    processes: Sequence[RankProcess],
    masked: Sequence[int],
) -> None:
    """Sets the outcome of a run in which nothing is stuck to `ok` or `corrupt`, and adds the warnings."""
    assert all(each.died_in or each.timings[-1].end_us is not None for each in processes), "a wait went unrecorded"
    calls = [(instance.name, instance.call.destinations) for instance in instances]
    wrong_tokens, num_lost = check_token_delivery(world.ledger, calls, len(processes), masked_ranks=masked)
    corruption = [*check_queue_overruns(world), *world.misreads[:1], *world.streams.first_corruption(), *wrong_tokens]
    record.outcome = "corrupt" if corruption else "ok"
    # If tokens are missing, a doorbell that was not rung is the likely cause, so it comes first.
    record.findings = [*check_unrung_requests(world, masked_ranks=masked, fatal=bool(wrong_tokens)), *corruption]
    if masked:
        record.findings.append(report_masked_ranks(masked, num_lost))
    if not (world.schedule or world.call_names):
        record.findings += [finding for instance in instances if (finding := check_late_rank(processes, instance))][:1]

"""Runs a protocol's calls to the end, and gives the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from epsim.arrays import Floats
from epsim.engine.actors import Rank
from epsim.engine.stuck import WaitForGraph, name_ranks, overruns
from epsim.engine.world import Call, Protocol, World
from epsim.result import Finding, Outcome, Phase


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    phases: dict[str, Phase]
    findings: list[Finding]
    traffic_bytes: dict[str, Floats]
    """What each call put on each of the topology's links."""


def simulate(world: World, protocol: Protocol, *, audit: bool = True) -> Verdict:
    """Each call starts on all ranks together, as in a benchmark. A rank that is stuck stays behind.

    Without `audit` the tokens are not checked, for a caller that repeats a checked run with other constants.
    """
    env, network = world.env, world.network
    ranks = [Rank(world, rank) for rank in range(world.topology.num_ranks)]
    phases, traffic_bytes = {}, {}
    for number, call in enumerate(protocol.calls):
        start_us = env.now
        for rank in ranks:
            if rank.finish_us is not None:
                env.process(rank.run_call(number, call.name, call.program(rank.rank)))
        # SimPy returns when no event is left, whether or not an actor still waits.
        env.run()
        carried = network.take_traffic()
        traffic_bytes[call.name] = carried[: len(world.topology.links.names)]
        finishes_us = [rank.finish_us for rank in ranks if rank.finish_us is not None and not rank.overdue]
        phases[call.name] = Phase()
        if len(finishes_us) == len(ranks):
            phases[call.name] = Phase(
                time_us=max(finishes_us) - start_us,
                kernel_us=max(rank.kernel_us for rank in ranks),
                bottleneck=network.names[(carried / network.capacities).argmax()] if carried.any() else None,
            )
    outcome, findings = _judge(world, protocol.calls if audit else (), ranks)
    advised = [finding.model_copy(update={"fix": protocol.fixes.get(finding.id, finding.fix)}) for finding in findings]
    return Verdict(outcome, phases, advised, traffic_bytes)


def _judge(world: World, calls: Sequence[Call], ranks: Sequence[Rank]) -> tuple[Outcome, list[Finding]]:
    if late := [rank for rank in ranks if rank.overdue]:
        return "timeout", [_deadline_passed(late)]
    if blocked := [wait for rank in ranks for wait in rank.blocked]:
        return "timeout" if any(wait.deadline for wait in blocked) else "hang", WaitForGraph(world, ranks).findings()
    findings = overruns(world) + world.ledger.audit([(call.name, call.destinations) for call in calls])
    return "corrupt" if findings else "ok", findings


def _deadline_passed(late: Sequence[Rank]) -> Finding:
    first = late[0].overdue[0]
    assert first.deadline is not None
    return Finding(
        id="deadline-passed",
        message=f"Nothing is deadlocked, but a wait in {first.call} outlasts its limit of {first.deadline.seconds:g} s"
        f" on {name_ranks([rank.rank for rank in late])}.",
        signature=first.deadline.signature(first.rank, 0),
        fix="Find the slow rank or link, which is seldom the one that reports this, or raise the limit.",
    )

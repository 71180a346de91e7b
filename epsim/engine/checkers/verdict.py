"""Runs the checkers on a run that has no event left, and decides its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from epsim.engine.calls import CallInstance
from epsim.engine.checkers.blocked_roles import describe_blocked_role
from epsim.engine.checkers.buffer_races import find_buffer_race
from epsim.engine.checkers.deadlines import report_masked_ranks, report_missed_deadline
from epsim.engine.checkers.flag_races import find_flag_race
from epsim.engine.checkers.late_ranks import check_late_rank
from epsim.engine.checkers.race_report import report_buffer_race, report_possible_race
from epsim.engine.checkers.send_queues import check_queue_overruns, check_unrung_requests
from epsim.engine.checkers.token_delivery import check_token_delivery
from epsim.engine.checkers.vector_clocks import VectorClocks
from epsim.engine.checkers.wait_for_graph import WaitForGraph
from epsim.engine.finding_text import RACE_FIXES, UNORDERED_NETWORK_FIX
from epsim.engine.simulated_rank import SimulatedRank
from epsim.engine.world import World
from epsim.formats.result import Finding, Outcome, first_fatal


@dataclass
class Verdict:
    """The outcome and the findings of a run. `SimulationRecord` describes the fields for a stuck one."""

    outcome: Outcome
    findings: list[Finding]
    waits_on: list[tuple[int, int]] = field(default_factory=list)
    stuck_on_cause: list[int] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)


def masked_ranks(states: Sequence[SimulatedRank]) -> set[int]:
    return set().union(*(state.masked for state in states))


def judge_run(world: World, instances: Sequence[CallInstance]) -> Verdict:
    """Tokens and late ranks are checked only for the calls in `instances`."""
    states, masked = world.ranks, sorted(masked_ranks(world.ranks))
    if world.crashes:
        return Verdict("abort", world.crashes[:1])
    if any(state.overdue for state in states):
        return Verdict("timeout", [report_missed_deadline(states)])
    if blocked := [wait for state in states for wait in state.blocked]:
        graph = WaitForGraph(world, states)
        return Verdict(
            "timeout" if any(wait.deadline for wait in blocked) else "hang",
            graph.findings(),
            [(rank, peer) for rank, peer in np.argwhere(graph.waits_on).tolist()],
            graph.stuck_on_cause(),
            [describe_blocked_role(wait, world) for wait in blocked],
        )
    if dead := [state for state in states if state.died_in and state.rank not in masked]:
        message = f"rank {dead[0].rank} died in {dead[0].died_in}, after its peers last needed it"
        return Verdict("abort", [Finding(id="peer-died", message=message)])
    return _judge_finished_run(world, instances, masked)


def _judge_finished_run(world: World, instances: Sequence[CallInstance], masked: Sequence[int]) -> Verdict:
    states = world.ranks
    assert all(each.died_in or each.timings[-1].end_us is not None for each in states), "a wait went unrecorded"
    wrong_tokens, num_lost = check_token_delivery(world.ledger, instances, len(states), masked_ranks=masked)
    bad_accesses = world.bad_accesses
    first_by_id: dict[str, Finding] = {}
    # Causes come before their effects.
    for finding in (
        *filter(None, map(bad_accesses.get, ("out-of-bounds", "lock-not-held"))),
        *check_queue_overruns(world),
        *(_find_races(world, masked, has_wrong_tokens=bool(wrong_tokens)) if world.scheduler else ()),
        *(_report_overtaking_signals(world) if wrong_tokens else ()),
        *bad_accesses.values(),
        *world.pipelines.first_corruption(),
    ):
        first_by_id.setdefault(finding.id, finding)
    corruption = sorted([*first_by_id.values(), *wrong_tokens], key=lambda finding: finding.severity != "fatal")
    # If tokens are missing, a doorbell that was not rung is the likely cause, so it comes first.
    findings = [*check_unrung_requests(world, masked_ranks=masked, fatal=bool(wrong_tokens)), *corruption]
    if masked:
        findings.append(report_masked_ranks(masked, num_lost))
    if not (world.scheduler or world.call_names):
        findings += [late for instance in instances if (late := check_late_rank(states, instance))][:1]
    return Verdict("corrupt" if first_fatal(corruption) else "ok", findings)


def _report_overtaking_signals(world: World) -> list[Finding]:
    lines = filter(None, (qps.overtaking_line for qps in world.all_queue_pairs))
    return [Finding(id="signal-overtakes-data", message=line, fix=UNORDERED_NETWORK_FIX) for line in lines]


def _find_races(world: World, masked: Sequence[int], *, has_wrong_tokens: bool) -> list[Finding]:
    """Returns the first race on flags, and the first on a buffer. Nothing waits for a masked rank, so it is exempt."""
    trace, clocks = world.trace, VectorClocks(world.trace)
    words = [each for each in trace.word_accesses if not masked or not {each.rank, each.event.origin.rank} & {*masked}]
    findings = [finding] if (finding := find_flag_race(words, clocks)) else []
    accesses = trace.buffer_accesses
    if masked:
        # A transfer's two accesses share the event that ends them.
        exempt = {each.event for each in accesses if each.rank in masked or each.event.origin.rank in masked}
        accesses = [each for each in accesses if each.event not in exempt]
    if (race := find_buffer_race(accesses, clocks)) and not race.is_certain:
        findings.append(report_possible_race(race))
    elif race:
        findings.append(report_buffer_race(race, trace, clocks))
        if not has_wrong_tokens and world.ledger.holds_tokens(race.first.buffer):
            message = "the tokens were right under this schedule, but that race can corrupt them under another"
            findings.append(Finding(id="wrong-tokens", message=message, fix=RACE_FIXES["wrong-tokens"]))
    return findings

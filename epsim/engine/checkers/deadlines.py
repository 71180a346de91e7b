"""Findings for deadlines that expire without a deadlock: a wait that ends too late, or one that masks a rank."""

from collections.abc import Sequence

from epsim.engine.checkers.late_ranks import check_late_rank
from epsim.engine.finding_text import format_ranks
from epsim.engine.simulated_rank import SimulatedRank
from epsim.formats.result import Finding


def report_missed_deadline(states: Sequence[SimulatedRank]) -> Finding:
    """Returns the finding for a run in which some waits ended, but only after their deadline."""
    overdue = [state for state in states if state.overdue]
    first = overdue[0].overdue[0]
    assert first.deadline is not None
    late = check_late_rank(states, first.instance)
    return Finding(
        id="deadline-passed",
        message=(f"{late.message}\n" if late else "")
        + f"Nothing is deadlocked, but a wait in {first.instance.name} outlasts its limit of"
        f" {first.deadline.seconds:g} s on {format_ranks([state.rank for state in overdue])}.",
        signature=first.deadline.line(first.rank, 0),
        fix="Find the slow rank or link, or raise the limit. The rank that reports the timeout is seldom the slow one.",
    )


def report_masked_ranks(masked_ranks: Sequence[int], num_lost_tokens: int) -> Finding:
    """Returns the warning for a run that finished because silent ranks were masked."""
    return Finding(
        id="rank-masked",
        severity="warning",
        message=f"the others waited out their deadline, masked {format_ranks(masked_ranks)} and went on."
        f" {num_lost_tokens} tokens to or from there are missing from the results",
        fix="Read the mask after each step, and route around the lost experts.",
    )

"""Findings about time: deadlines that pass though nothing is deadlocked, and ranks that come late."""

from collections.abc import Sequence
from statistics import median

from epsim.engine.checkers.deadlock import name_ranks
from epsim.engine.rank_process import Rank
from epsim.engine.world import CallInstance
from epsim.formats.result import Finding

_LATE_SHARE = 0.2
"""A rank is late if it starts behind the others by this share of their time."""


def deadline_passed(ranks: Sequence[Rank]) -> Finding:
    waiters = [rank for rank in ranks if rank.overdue]
    first = waiters[0].overdue[0]
    assert first.deadline is not None
    late = late_rank(ranks, first.instance)
    return Finding(
        id="deadline-passed",
        message=(f"{late.message}\n" if late else "")
        + f"Nothing is deadlocked, but a wait in {first.instance.name} outlasts its limit of"
        f" {first.deadline.seconds:g} s on {name_ranks([rank.rank for rank in waiters])}.",
        signature=first.deadline.line(first.rank, 0),
        fix="Find the slow rank or link, which is seldom the one that reports this, or raise the limit.",
    )


def late_rank(ranks: Sequence[Rank], instance: CallInstance) -> Finding | None:
    spans = {
        rank.rank: (timing.first_kernel_us, timing.end_us - timing.first_kernel_us)
        for rank in ranks
        for timing in rank.timings[instance.position : instance.position + 1]
        if timing.first_kernel_us and timing.end_us
    }
    return late_among(spans, instance.name)


def late_among(spans: dict[int, tuple[float, float]], call: str) -> Finding | None:
    """From each rank's start and its time from there. So timed, as by a profiler, the late rank looks the fastest."""
    if len(spans) < 2:
        return None
    last = max(spans, key=spans.__getitem__)
    (start_us, own_us), others = spans.pop(last), spans.values()
    late_us, usual_us = start_us - median(start for start, _ in others), median(taken for _, taken in others)
    if late_us <= _LATE_SHARE * usual_us:
        return None
    return Finding(
        id="late-rank",
        severity="warning",
        message=f"rank {last} starts {call} {late_us:,.0f} us after the others. It then takes {own_us:,.0f} us,"
        f" and they take {usual_us:,.0f} us, so in a profile the late rank looks the fastest",
        fix="Look at what that rank's host or GPU does before the call, and not at the network.",
    )


def masking(masked: Sequence[int], num_lost: int) -> Finding:
    return Finding(
        id="rank-masked",
        severity="warning",
        message=f"the others waited out their deadline, masked {name_ranks(masked)} and went on."
        f" {num_lost} tokens to or from there are missing from the results",
        fix="Read the mask after each step, and route around the lost experts.",
    )

"""Finds a rank that starts a call well after the others."""

from collections.abc import Sequence
from statistics import median

from epsim.engine.calls import CallInstance
from epsim.engine.simulated_rank import SimulatedRank
from epsim.formats.result import Finding

_LATE_FRACTION = 0.2
"""A rank is late if it starts after the others by more than this fraction of the time that they take."""


def check_late_rank(states: Sequence[SimulatedRank], instance: CallInstance) -> Finding | None:
    """Returns a warning if one rank starts the call's first kernel well after the others."""
    spans = {
        state.rank: (timing.first_kernel_start_us, timing.end_us - timing.first_kernel_start_us)
        for state in states
        for timing in state.timings[instance.position : instance.position + 1]
        if timing.first_kernel_start_us and timing.end_us
    }
    return find_late_rank(spans, instance.name)


def find_late_rank(spans: dict[int, tuple[float, float]], call: str) -> Finding | None:
    """Returns a warning if one rank starts `call` well after the others.

    `spans` maps each rank to its start time and its duration, in us, and loses the latest rank's entry. A profiler
    shows only the durations, in which the late rank looks the fastest because the others wait for it.
    """
    if len(spans) < 2:
        return None
    last_rank = max(spans, key=spans.__getitem__)
    (start_us, duration_us), others = spans.pop(last_rank), spans.values()
    late_us = start_us - median(start for start, _ in others)
    usual_us = median(duration for _, duration in others)
    if late_us <= _LATE_FRACTION * usual_us:
        return None
    return Finding(
        id="late-rank",
        severity="warning",
        message=f"rank {last_rank} starts {call} {late_us:,.0f} us after the others. It then takes"
        f" {duration_us:,.0f} us, and they take {usual_us:,.0f} us, so in a profile the late rank looks the fastest",
        fix="Look at what that rank's host or GPU does before the call, and not at the network.",
    )

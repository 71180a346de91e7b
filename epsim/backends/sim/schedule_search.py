"""Searches for a schedule under which a job fails, and reduces one to the choices that matter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epsim.engine.poll_loops import SCHEDULED_REPEATS, UNINTERRUPTED_POLLS
from epsim.engine.scheduling.exhaustive import MAX_STEPS, ExhaustiveSearch
from epsim.engine.scheduling.priorities import ReplayScheduler
from epsim.engine.scheduling.scheduler import Scheduler
from epsim.engine.simulation import SimulationRecord
from epsim.formats.choice import Choice

DEFAULT_EXHAUSTIVE_SCHEDULES = 10_000
_MAX_SHRINKING_RUNS = 300

RunUnder = Callable[[Scheduler | int], SimulationRecord]
"""Runs a job under a scheduler, or under the random one with this seed."""


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The fields of a `Result` that say which schedule it is of, and what was searched."""

    schedules: int = 0
    seed: int | None = None
    choices: tuple[Choice, ...] | None = None
    covers_every_order: bool = False
    coverage: str = ""

    @property
    def schedule(self) -> Scheduler | int | None:
        """The schedule that was found or asked for."""
        return self.seed if self.choices is None else ReplayScheduler(self.choices)


def search_exhaustively(run: RunUnder, max_schedules: int) -> SearchResult:
    """Tries one schedule for each distinct order of events, until one fails or `max_schedules` have been tried."""
    search, num_tried = ExhaustiveSearch(), 0
    for scheduler in search.schedulers():
        if num_tried == max_schedules:
            coverage = "The search stopped at its limit. Raise `schedules`, or use fewer ranks, tokens or calls."
            return SearchResult(schedules=num_tried, coverage=coverage)
        num_tried += 1
        if (record := run(scheduler)).outcome != "ok":
            return SearchResult(schedules=num_tried, choices=shrink_choices(run, scheduler.choices(), record))
    bounds = []
    if search.has_long_runs:
        bounds.append(f"Only the first {MAX_STEPS:,} steps of {search.longest_run:,} were searched.")
    if search.has_counting_loops:
        bounds.append(
            f"A loop that counts its polls saw a change within {SCHEDULED_REPEATS + 2} tries, or polled in vain"
            f" {UNINTERRUPTED_POLLS:,} more times."
        )
    if bounds:
        coverage = " ".join(["Every order within these bounds was covered.", *bounds])
    else:
        coverage = f"That holds for these ranks, tokens, routing and calls, with up to {search.longest_run:,} steps."
    return SearchResult(schedules=num_tried, covers_every_order=not bounds, coverage=coverage)


def shrink_choices(run: RunUnder, choices: Sequence[Choice], failure: SimulationRecord) -> tuple[Choice, ...]:
    """Returns few of the choices, under which the job fails in the same way. It drops ever shorter runs of them."""
    kept, length, num_runs = list(choices), len(choices), 0
    while length and num_runs < _MAX_SHRINKING_RUNS:
        start, num_before = 0, len(kept)
        while start < len(kept) and num_runs < _MAX_SHRINKING_RUNS:
            fewer, num_runs = kept[:start] + kept[start + length :], num_runs + 1
            record = run(ReplayScheduler(fewer))
            if record.outcome == failure.outcome and record.findings[0].id == failure.findings[0].id:
                kept = fewer
            else:
                start += length
        # Dropping one choice can make an earlier one needless, so single choices are tried until none goes.
        length = (length + 1) // 2 if length > 1 else int(len(kept) < num_before)
    return tuple(kept)

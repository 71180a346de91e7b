"""One send queue under a schedule: its requests in batches, and the doorbells that announce them."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from epsim.engine.devices.posted_verb import PostedVerb
from epsim.engine.devices.trace import Thread, TraceEvent
from epsim.engine.scheduling.scheduler import Step

MAX_SINGLE_TRANSFERS = 16
"""If one verb posts more transfers than this on one QP, they complete together. That saves steps."""


@dataclass(slots=True, eq=False)
class Batch:
    """Consecutive requests of one verb on one queue, which take effect in one step."""

    verb: PostedVerb
    columns: list[int]
    end: int
    """The number of requests on the queue up to and including these."""
    may_overtake: bool
    """Whether it is a signal that may land before earlier requests. It then lands in a step of its own."""
    landed: TraceEvent | None = None

    def has_landed(self) -> bool:
        return self.landed is not None


class SendQueue:
    """`peer` is the rank that it is really connected to, which differs from the intended one if it `is_miswired`."""

    step: Step
    """The step that executes its first batch. It is submitted again for each batch."""

    def __init__(self, number: int, rank: int, peer: int, thread: Thread, *, is_miswired: bool, via_nic: bool) -> None:
        self.number, self.rank, self.peer, self.thread = number, rank, peer, thread
        self.is_miswired, self.via_nic = is_miswired, via_nic
        self.batches: deque[Batch] = deque()
        self.overtaking: deque[Batch] = deque()
        """The batches that may overtake, and that no doorbell has announced yet."""
        self.doorbells: deque[tuple[int, int, TraceEvent]] = deque()
        """For each doorbell: the requests that it announces, those that must first be complete, and its event."""
        self.submitted_by: TraceEvent | None = None
        """While `step` is submitted, the doorbell that announced the first batch."""
        self.num_posted, self.completed_counts = 0, [0]
        self.completions: list[TraceEvent] = []

    def append(
        self, verb: PostedVerb, columns: list[int], ringing: Sequence[int], depth: int, *, may_overtake: bool
    ) -> None:
        """Adds a verb's requests. `ringing` numbers those that ring the doorbell, from 1."""
        first, start = self.num_posted, 0
        self.num_posted += (num_requests := len(columns))
        is_single = verb.is_signal or num_requests <= MAX_SINGLE_TRANSFERS
        while start < num_requests:
            end = start + 1 if is_single else _end_of_batch(start, min(start + depth, num_requests), ringing)
            self.batches.append(batch := Batch(verb, columns[start:end], first + end, may_overtake))
            if may_overtake:
                self.overtaking.append(batch)
            start = end

    def doorbell_for(self, batch: Batch) -> TraceEvent | None:
        """Returns the event of the first doorbell that has announced the batch."""
        for num_announced, num_needed, event in self.doorbells:
            if num_announced >= batch.end and num_needed <= self.completed_counts[-1]:
                return event
        return None

    def complete_first_batch(self, event: TraceEvent) -> None:
        end, doorbells, self.submitted_by = self.batches.popleft().end, self.doorbells, None
        while doorbells and doorbells[0][0] <= end:
            doorbells.popleft()
        self.completed_counts.append(end)
        self.completions.append(event)

    def completion(self, count: int) -> TraceEvent:
        """Returns the event at which so many requests were complete."""
        return self.completions[bisect_left(self.completed_counts, count) - 1]


def _end_of_batch(start: int, limit: int, ringing: Sequence[int]) -> int:
    """A long batch ends at the last doorbell that fits the queue."""
    num_doorbells = bisect_left(ringing, limit + 1)
    return last if num_doorbells and (last := ringing[num_doorbells - 1]) > start else limit

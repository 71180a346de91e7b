"""Serves the send queues under a schedule. Each queue is an actor, and what it does goes into the trace."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints
from epsim._util.errors import InputError
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.posted_verb import PostedVerb
from epsim.engine.devices.queue_pairs import Posting, QueuePairs
from epsim.engine.devices.trace import (
    AccessKind,
    NonAtomic,
    Thread,
    TraceEvent,
    UnorderedSignal,
    WordAccess,
)
from epsim.engine.scheduling.scheduler import Footprint, Step
from epsim.fabric.flow_paths import FlowPaths

MAX_SINGLE_TRANSFERS = 16
"""If one verb posts more transfers than this on one QP, they complete together. That saves steps."""


@dataclass(slots=True, eq=False)
class _Batch:
    """Consecutive requests of one verb on one queue, which take effect in one step."""

    verb: PostedVerb
    columns: list[int]
    end: int
    """The number of requests on the queue up to and including these."""
    may_overtake: bool = False
    """Whether it is a signal that may land before earlier requests. It then lands in a step of its own."""
    landed: TraceEvent | None = None


@dataclass(slots=True, eq=False)
class _SendQueue:
    number: int
    rank: int
    peer: int
    """The rank that it is really connected to."""
    is_miswired: bool
    via_nic: bool
    thread: Thread
    batches: deque[_Batch] = field(default_factory=deque)
    overtaking: deque[_Batch] = field(default_factory=deque)
    """The batches that may overtake, and that no doorbell has announced yet."""
    doorbells: deque[tuple[int, int, TraceEvent]] = field(default_factory=deque)
    """For each doorbell: the requests that it announces, those that must first be complete, and its event."""
    num_posted: int = 0
    completed_counts: list[int] = field(default_factory=lambda: [0])
    completions: list[TraceEvent] = field(default_factory=list)
    has_step: bool = False


class ScheduledQueuePairs(QueuePairs):
    """Serves each send queue in steps, whose order the scheduler decides.

    Data lands in order here. That it may land in another order is recorded in the trace, where it counts for every
    schedule.
    """

    def _start(self) -> None:
        assert self._devices.scheduler
        self._scheduler, self._trace = self._devices.scheduler, self._devices.trace
        self._queues: dict[int, _SendQueue] = {}
        self._uncounted: list[PostedVerb] = []
        self._is_adaptive = self._devices.topology.hosts.network_routing == "adaptive"

    def post(self, requests: wr.Posted, posting: Posting | None) -> None:
        assert posting
        verb = PostedVerb(wr.to_table([requests]), posting)
        self._uncounted.append(verb)
        columns_by_queue = defaultdict[int, list[int]](list)
        for column, number in enumerate(verb.rows[wr.QUEUE]):
            columns_by_queue[number].append(column)
        for number, columns in columns_by_queue.items():
            queue = self._queues.get(number) or self._open_queue(number)
            if posting.posters > 1 and len(columns) > 1:
                self._choose_slot_order(verb, queue, columns)
            self._append(queue, verb, columns)
            self._advance(queue)

    def ring(self, rank: int, event: TraceEvent | None) -> None:
        assert event
        for queue in self._queues.values():
            if queue.rank == rank and queue.batches and self._hears_doorbells:
                queue.doorbells.append((queue.num_posted, 0, event))
                self._advance(queue)

    @property
    def unsent(self) -> Ints:
        batches = (batch for queue in self._queues.values() for batch in queue.batches if not batch.landed)
        return np.hstack([wr.to_table([]), *(batch.verb.requests[:, batch.columns] for batch in batches)])

    def completions(self, rank: int, words: Ints, counts: Ints) -> list[TraceEvent]:
        queues = (self._queues[rank * self.completed.num_words + word] for word in words.tolist())
        return [
            queue.completions[bisect_left(queue.completed_counts, count) - 1]
            for queue, count in zip(queues, counts.tolist(), strict=True)
        ]

    def check_poll(self, queue: int, count: int) -> None:
        if count not in self._queues[queue].completed_counts:
            raise InputError(
                f"a Poll takes only some of the transfers that one verb posted on {self._queues[queue].thread.name}."
                f" Under a schedule, more than {MAX_SINGLE_TRANSFERS} complete together, so use several verbs"
            )

    def count_traffic(self) -> None:
        if self._uncounted:
            rows = [wr.QUEUE, wr.IS_GET, wr.SIZE_BYTES]
            unsent = self.unsent[rows] * [[1], [1], [-1]]
            queues, is_get, sizes = np.hstack([*(verb.requests[rows] for verb in self._uncounted), unsent])
            self._uncounted = []
            # Summing by queue and direction first leaves few routes to look up.
            totals = np.bincount(2 * queues + is_get, sizes)
            queues, is_get = np.divmod(np.flatnonzero(totals), 2)
            links, _ = self._route_queues(queues, is_get > 0, totals[totals != 0])
            self._devices.network.count_bytes(FlowPaths(links), totals[totals != 0])

    def _route_queues(self, queues: Ints, is_get: Bools, size_bytes: Floats) -> tuple[Ints, dict[int, str]]:
        ranks, peers, _ = self.ends(queues)
        links, _, cut_lines = self._route(
            ranks, self.connected_to(queues), self.via_nic(ranks, peers), is_get, size_bytes
        )
        return links, cut_lines

    def _open_queue(self, number: int) -> _SendQueue:
        pair, qp = divmod(number, self.per_peer)
        rank, peer = divmod(pair, self.num_ranks)
        via_nic = self._mapped is None or self._mapped.item(rank) != self._mapped.item(peer)
        real_peer = self._wiring.item(peer, qp) if via_nic and self._wiring is not None else peer
        thread = self._trace.new_thread(f"rank {rank}, QP {qp} to rank {peer}")
        queue = self._queues[number] = _SendQueue(number, rank, real_peer, real_peer != peer, via_nic, thread)
        return queue

    def _choose_slot_order(self, verb: PostedVerb, queue: _SendQueue, columns: list[int]) -> None:
        """Lets concurrent posters take their slots out of order. Only signals and doorbells can tell the difference."""
        rings, reach = verb.rows[wr.RINGS_DOORBELL], min(verb.posting.posters, len(columns)) - 1
        moving = list(enumerate(columns))
        if not verb.is_signal:
            moving = [(start, column) for start, column in moving if rings[column]]
            if len(moving) == len(columns) or not queue.via_nic:
                return
        for start, column in moving:
            slots = [
                *range(start, max(start - reach, 0) - 1, -1),
                *range(start + 1, min(start + reach + 1, len(columns))),
            ]
            columns.remove(column)
            deviation = f"a request of {queue.thread.name} takes its queue slot out of order"
            columns.insert(slots[self._scheduler.choose(deviation, len(slots))], column)

    def _append(self, queue: _SendQueue, verb: PostedVerb, columns: list[int]) -> None:
        first, posting, rings = queue.num_posted, verb.posting, verb.rows[wr.RINGS_DOORBELL]
        self._reserved[queue.number] = queue.num_posted = first + len(columns)
        ringing = [n for n, column in enumerate(columns, 1) if rings[column]] if self._hears_doorbells else []
        if queue.via_nic:
            # With a credit check, a request is written, and can ring the doorbell, only once its slot is free.
            depth = self.depth if self.checks_credit else queue.num_posted
            queue.doorbells.extend((first + n, first + n - depth, posting.event) for n in ringing)
            is_plain_write = self._ordering == "network" and verb.rows[wr.IS_PLAIN_WRITE][columns[0]] > 0
            may_overtake = verb.is_signal and (self._is_unordered or (self._is_adaptive and is_plain_write))
        else:
            queue.doorbells.append((queue.num_posted, 0, posting.event))
            may_overtake = posting.is_relaxed
        start = 0
        for end in self._batch_ends(verb, len(columns), ringing):
            queue.batches.append(batch := _Batch(verb, columns[start:end], first + end, may_overtake))
            if may_overtake:
                queue.overtaking.append(batch)
            start = end

    def _batch_ends(self, verb: PostedVerb, num_requests: int, ringing: Sequence[int]) -> Iterator[int]:
        """Yields the number of requests after each batch. A long one ends at the last doorbell that fits the queue."""
        end = 0
        while end < num_requests:
            if verb.is_signal or num_requests <= MAX_SINGLE_TRANSFERS:
                end += 1
            else:
                limit = min(end + self.depth, num_requests)
                num_doorbells = bisect_left(ringing, limit + 1)
                end = last if num_doorbells and (last := ringing[num_doorbells - 1]) > end else limit
            yield end

    def _doorbell_for(self, queue: _SendQueue, batch: _Batch) -> TraceEvent | None:
        """Returns the event of the first doorbell that has announced the batch."""
        num_completed = queue.completed_counts[-1]
        for num_announced, num_needed, event in queue.doorbells:
            if num_needed <= num_completed and num_announced >= batch.end:
                return event
        return None

    def _advance(self, queue: _SendQueue) -> None:
        """Submits the steps that the queue's doorbells allow."""
        if queue.number in self.cut_lines:
            return
        while queue.overtaking and (doorbell := self._doorbell_for(queue, batch := queue.overtaking[0])):
            thread = self._trace.new_thread(f"{queue.thread.name}, request {queue.overtaking.popleft().end}")
            run = partial(self._land_out_of_order, queue, batch, thread, doorbell)
            self._scheduler.submit(Step(thread, queue.rank, run, partial(self._footprint, queue, batch)))
        if queue.batches and not queue.has_step and (doorbell := self._doorbell_for(queue, batch := queue.batches[0])):
            queue.has_step = True
            run, footprint = partial(self._execute, queue, batch, doorbell), partial(self._footprint, queue, batch)
            has_landed = (lambda: batch.landed is not None) if batch.may_overtake else None
            self._scheduler.submit(Step(queue.thread, queue.rank, run, footprint, has_landed))

    def _footprint(self, queue: _SendQueue, batch: _Batch) -> Footprint:
        writes: list[Hashable] = [(self, queue.number, "completed")] if batch.landed or not batch.may_overtake else []
        if batch.verb.is_signal and not batch.landed:
            number, word, addend = (batch.verb.rows[row][batch.columns[0]] for row in (wr.FLAGS, wr.WORD, wr.ADDEND))
            flags = self._devices.flags[number]
            writes += flags.sum_keys(queue.peer, [word])
            if flags.bits or addend < 0:
                writes += flags.drop_keys(queue.peer, [word])
        return Footprint([(self, queue.rank, "overrun")], writes)

    def _land_out_of_order(self, queue: _SendQueue, batch: _Batch, thread: Thread, doorbell: TraceEvent) -> None:
        if self._is_cut(queue, batch):
            return
        posting = batch.verb.posting
        after = (posting.event, doorbell) if queue.via_nic else posting.fences
        batch.landed = self._trace.add_event(thread, posting.event.origin, after)
        self._trace.unordered_signals.append(
            UnorderedSignal(batch.landed, posting.event, queue.thread, not queue.via_nic, self._is_unordered)
        )
        self._land(queue, batch, batch.landed, after)
        self._scheduler.wake(queue.rank)

    def _execute(self, queue: _SendQueue, batch: _Batch, doorbell: TraceEvent) -> None:
        if self._is_cut(queue, batch):
            return
        posted = batch.verb.posting.event
        after = (posted,) if doorbell is posted else (posted, doorbell)
        event = self._trace.add_event(queue.thread, posted.origin, (*after, batch.landed) if batch.landed else after)
        if not batch.landed:
            # Stores of data may overtake earlier requests, and so may RDMA writes that take different routes.
            keeps_order = self._devices.topology.network.ordered_delivery and not self._is_adaptive
            is_in_order = queue.via_nic and (batch.verb.is_get or keeps_order)
            self._land(queue, batch, event, (event,) if is_in_order else after)
        queue.batches.popleft()
        while queue.doorbells and queue.doorbells[0][0] <= batch.end:
            queue.doorbells.popleft()
        queue.completed_counts.append(batch.end)
        queue.completions.append(event)
        self.rung[queue.number], queue.has_step = batch.end, False
        self.completed.add_now(queue.rank, queue.number % self.completed.num_words, len(batch.columns))
        self._scheduler.wake(queue.rank)
        self._advance(queue)

    def _is_cut(self, queue: _SendQueue, batch: _Batch) -> bool:
        if self._devices.network.has_cut_links:
            _, lines = self._route_queues(np.array([queue.number]), np.array([batch.verb.is_get]), np.zeros(1))
            if lines:
                self.cut_lines[queue.number] = lines[0]
        return queue.number in self.cut_lines

    def _land(self, queue: _SendQueue, batch: _Batch, event: TraceEvent, starts_after: Sequence[TraceEvent]) -> None:
        verb, columns = batch.verb, batch.columns
        if queue.is_miswired:
            self.misdelivered = np.hstack([self.misdelivered, verb.requests[:, columns]])
        num_lost = queue.num_posted - self.depth - (batch.end - len(columns))
        if num_lost > 0 and queue.via_nic and not self.checks_credit:
            self.overwritten = np.hstack([self.overwritten, verb.requests[:, columns[:num_lost]]])
            if not (columns := columns[num_lost:]):
                return
        if verb.is_signal:
            self._land_signal(queue, verb.rows, columns[0], event)
        else:
            self._land_data(queue, verb, columns, event, starts_after)

    def _land_signal(self, queue: _SendQueue, rows: list[list[int]], column: int, event: TraceEvent) -> None:
        flags, word, domains = (
            self._devices.flags[rows[wr.FLAGS][column]],
            rows[wr.WORD][column],
            self._devices.topology.nvlink_domain,
        )
        flags.land_signal(queue.peer, word, rows[wr.ADDEND][column], rows[wr.POST_ID][column], event)
        is_over_pcie = not queue.via_nic and domains.item(queue.rank) != domains.item(queue.peer)
        non_atomic: NonAtomic | None
        non_atomic = "plain write" if rows[wr.IS_PLAIN_WRITE][column] else "pcie" if is_over_pcie else None
        self._trace.word_accesses.append(WordAccess(AccessKind.WRITE, flags, queue.peer, (word,), event, non_atomic))
        self._scheduler.wake(queue.peer)

    def _land_data(
        self, queue: _SendQueue, verb: PostedVerb, columns: list[int], event: TraceEvent, after: Sequence[TraceEvent]
    ) -> None:
        all_ids = verb.rows[wr.MESSAGE_ID]
        source_rank, target_rank = (queue.peer, queue.rank) if verb.is_get else (queue.rank, queue.peer)
        if message_ids := [all_ids[column] for column in columns if all_ids[column] != wr.NO_TOKENS]:
            self._devices.ledger.record_landing(message_ids, target_rank, self._devices.env.now)

        self._trace.buffer_accesses += verb.accesses(AccessKind.READ, source_rank, columns, event, after)
        if verb.posting.is_late:
            event = self._trace.add_event(self._trace.new_thread("late data"), event.origin, after)
        self._trace.buffer_accesses += verb.accesses(AccessKind.WRITE, target_rank, columns, event, after)

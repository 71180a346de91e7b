"""Serves the send queues under a schedule. Each queue is an actor, and what it does goes into the trace."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints
from epsim._util.errors import InputError
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.posted_verb import PostedVerb
from epsim.engine.devices.queue_pairs import Posting, QueuePairs
from epsim.engine.devices.send_queue import MAX_SINGLE_TRANSFERS, Batch, SendQueue
from epsim.engine.devices.trace import AccessKind, NonAtomic, Thread, TraceEvent, UnorderedSignal, WordAccess
from epsim.engine.scheduling.scheduler import Footprint, Step
from epsim.fabric.flow_paths import FlowPaths


class ScheduledQueuePairs(QueuePairs):
    """Serves each send queue in steps, whose order the scheduler decides.

    Data lands in order here. That it may land in another order is recorded in the trace, where it counts for every
    schedule.
    """

    def _start(self) -> None:
        assert self._devices.scheduler
        self._scheduler, self._trace = self._devices.scheduler, self._devices.trace
        self._queues: dict[int, SendQueue] = {}
        self._uncounted: list[PostedVerb] = []
        self._is_adaptive = self._devices.topology.hosts.network_routing == "adaptive"
        self._keeps_order = self._devices.topology.network.ordered_delivery and not self._is_adaptive
        self._has_cut_links = self._devices.network.has_cut_links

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
        return [queue.completion(count) for queue, count in zip(queues, counts.tolist(), strict=True)]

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

    def _open_queue(self, number: int) -> SendQueue:
        pair, qp = divmod(number, self.per_peer)
        rank, peer = divmod(pair, self.num_ranks)
        via_nic = self._mapped is None or self._mapped.item(rank) != self._mapped.item(peer)
        real_peer = self._wiring.item(peer, qp) if via_nic and self._wiring is not None else peer
        thread = self._trace.new_thread(f"rank {rank}, QP {qp} to rank {peer}")
        thread.queue_ends = rank, peer, qp
        queue = SendQueue(number, rank, real_peer, thread, is_miswired=real_peer != peer, via_nic=via_nic)
        queue.step = Step(thread, rank, partial(self._execute, queue), lambda: self._footprint(queue, queue.batches[0]))
        self._queues[number] = queue
        return queue

    def _choose_slot_order(self, verb: PostedVerb, queue: SendQueue, columns: list[int]) -> None:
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

    def _append(self, queue: SendQueue, verb: PostedVerb, columns: list[int]) -> None:
        first, posting, rings = queue.num_posted, verb.posting, verb.rows[wr.RINGS_DOORBELL]
        self._reserved[queue.number] = num_posted = first + len(columns)
        ringing = [n for n, column in enumerate(columns, 1) if rings[column]] if self._hears_doorbells else []
        if queue.via_nic:
            # With a credit check, a request is written, and can ring the doorbell, only once its slot is free.
            depth = self.depth if self.checks_credit else num_posted
            for number in ringing:
                queue.doorbells.append((first + number, first + number - depth, posting.event))
            is_plain_write = self._ordering == "network" and verb.rows[wr.IS_PLAIN_WRITE][columns[0]] > 0
            may_overtake = verb.is_signal and (self._is_unordered or (self._is_adaptive and is_plain_write))
        else:
            queue.doorbells.append((num_posted, 0, posting.event))
            may_overtake = posting.is_relaxed
        queue.append(verb, columns, ringing, self.depth, may_overtake=may_overtake)

    def _advance(self, queue: SendQueue) -> None:
        """Submits the steps that the queue's doorbells allow."""
        if not (queue.doorbells and queue.batches) or queue.number in self.cut_lines:
            return
        while queue.overtaking and (doorbell := queue.doorbell_for(batch := queue.overtaking[0])):
            thread = self._trace.new_thread(f"{queue.thread.name}, request {queue.overtaking.popleft().end}")
            thread.queue_ends = queue.thread.queue_ends
            run = partial(self._land_out_of_order, queue, batch, thread, doorbell)
            self._scheduler.submit(Step(thread, queue.rank, run, partial(self._footprint, queue, batch)))
        if not queue.submitted_by and (doorbell := queue.doorbell_for(batch := queue.batches[0])):
            queue.submitted_by, queue.step.is_enabled = doorbell, batch.has_landed if batch.may_overtake else None
            self._scheduler.submit(queue.step)

    def _footprint(self, queue: SendQueue, batch: Batch) -> Footprint:
        writes: list[Hashable] = [(self, queue.number, "completed")] if batch.landed or not batch.may_overtake else []
        if batch.verb.is_signal and not batch.landed:
            number, word, addend = (batch.verb.rows[row][batch.columns[0]] for row in (wr.FLAGS, wr.WORD, wr.ADDEND))
            flags = self._devices.flags[number]
            writes += flags.sum_keys(queue.peer, [word])
            if flags.bits or addend < 0:
                writes += flags.drop_keys(queue.peer, [word])
        return Footprint([(self, queue.rank, "overrun")], writes)

    def _land_out_of_order(self, queue: SendQueue, batch: Batch, thread: Thread, doorbell: TraceEvent) -> None:
        if self._has_cut_links and self._is_cut(queue, batch):
            return
        posting = batch.verb.posting
        after = (posting.event, doorbell) if queue.via_nic else posting.fences
        batch.landed = self._trace.add_event(thread, posting.event.origin, after)
        self._trace.unordered_signals.append(
            UnorderedSignal(batch.landed, posting.event, queue.thread, not queue.via_nic, self._is_unordered)
        )
        self._land(queue, batch, batch.landed, after)
        self._scheduler.wake(queue.rank)

    def _execute(self, queue: SendQueue) -> None:
        batch, doorbell = queue.batches[0], queue.submitted_by
        if self._has_cut_links and self._is_cut(queue, batch):
            return
        assert doorbell
        posted = batch.verb.posting.event
        after = (posted,) if doorbell is posted else (posted, doorbell)
        event = self._trace.add_event(queue.thread, posted.origin, (*after, batch.landed) if batch.landed else after)
        if not batch.landed:
            # Stores of data may overtake earlier requests, and so may RDMA writes that take different routes.
            is_in_order = queue.via_nic and (batch.verb.is_get or self._keeps_order)
            self._land(queue, batch, event, (event,) if is_in_order else after)
        queue.complete_first_batch(event)
        self.rung[queue.number] = batch.end
        self.completed.add_now(queue.rank, queue.number % self.completed.num_words, len(batch.columns))
        self._scheduler.wake(queue.rank)
        self._advance(queue)

    def _is_cut(self, queue: SendQueue, batch: Batch) -> bool:
        _, lines = self._route_queues(np.array([queue.number]), np.array([batch.verb.is_get]), np.zeros(1))
        if lines:
            self.cut_lines[queue.number] = lines[0]
        return queue.number in self.cut_lines

    def _land(self, queue: SendQueue, batch: Batch, event: TraceEvent, starts_after: Sequence[TraceEvent]) -> None:
        verb, columns = batch.verb, batch.columns
        if queue.is_miswired:
            self.misdelivered = np.hstack([self.misdelivered, verb.requests[:, columns]])
        if not self.checks_credit and queue.via_nic:
            num_lost = queue.num_posted - self.depth - (batch.end - len(columns))
            if num_lost > 0:
                self.overwritten = np.hstack([self.overwritten, verb.requests[:, columns[:num_lost]]])
                if not (columns := columns[num_lost:]):
                    return
        if verb.is_signal:
            self._land_signal(queue, verb.rows, columns[0], event)
        else:
            self._land_data(queue, verb, columns, event, starts_after)

    def _land_signal(self, queue: SendQueue, rows: list[list[int]], column: int, event: TraceEvent) -> None:
        flags, word = self._devices.flags[rows[wr.FLAGS][column]], rows[wr.WORD][column]
        flags.land_signal(queue.peer, word, rows[wr.ADDEND][column], rows[wr.POST_ID][column], event)
        domains = self._devices.topology.nvlink_domain
        is_over_pcie = not queue.via_nic and domains.item(queue.rank) != domains.item(queue.peer)
        non_atomic: NonAtomic | None
        non_atomic = "plain write" if rows[wr.IS_PLAIN_WRITE][column] else "pcie" if is_over_pcie else None
        self._trace.word_accesses.append(WordAccess(AccessKind.WRITE, flags, queue.peer, (word,), event, non_atomic))
        self._scheduler.wake(queue.peer)

    def _land_data(
        self, queue: SendQueue, verb: PostedVerb, columns: list[int], event: TraceEvent, after: Sequence[TraceEvent]
    ) -> None:
        all_ids = verb.rows[wr.MESSAGE_ID]
        source_rank, target_rank = (queue.peer, queue.rank) if verb.is_get else (queue.rank, queue.peer)
        if message_ids := [all_ids[column] for column in columns if all_ids[column] != wr.NO_TOKENS]:
            self._devices.ledger.record_landing(message_ids, target_rank, event.step_number)
        if verb.source:
            verb.source.record(self._trace.buffer_accesses, source_rank, columns, event, after)
        if verb.posting.is_late:
            event = self._trace.add_event(self._trace.new_thread("late data"), event.origin, after)
        if verb.target:
            verb.target.record(self._trace.buffer_accesses, target_rank, columns, event, after)

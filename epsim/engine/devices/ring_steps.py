"""A pipeline's ring buffers under a schedule. Each endpoint is an actor, and moves one chunk in each step.

Its accesses to the rings' slots, to the tails and to the tokens' buffer go into the trace.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.devices.pipeline_hops import OnLanesFinished, PipelineHop, StarvedRing
from epsim.engine.devices.queue_pairs import Posting
from epsim.engine.devices.ring_endpoints import RingEndpoint, build_endpoints
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.devices.trace import AccessKind, BufferAccess, Origin, Thread, TraceEvent, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.engine.scheduling.scheduler import Footprint, Step
from epsim.fabric.flow_paths import FlowPaths
from epsim.formats.result import Finding


class _RingSlots(Buffer):
    finding_ids = {"data-race": "tail-before-tokens", "overwrite-before-read": "ring-overrun"}


@dataclass(eq=False)
class _SteppedEndpoint(RingEndpoint):
    staged: int = 0
    thread: Thread = field(init=False)
    ring: Buffer | None = None
    """The slots that it fills. An endpoint of the last hop has none, and writes to the tokens' buffer."""
    first_written_us: float = math.inf

    @property
    def taken(self) -> int:
        return self.staged

    @property
    def stageable(self) -> int:
        """The tokens that an RDMA sender could have staged by now."""
        return min(self.available, self.sent + self.hop.stage.chunk) if self.hop.waits_for_full_chunk else 0

    @property
    def wake_key(self) -> Hashable:
        """Only its neighbours can unblock it, unless its credits are signals, which wake their whole rank."""
        return self.rank if self.hop.stage.heads and not self.hop.receives else self

    def has_credit(self) -> bool:
        heads = self.hop.stage.heads
        if heads and self.credit_needed > 0:
            self.credited = heads.flags.values.item(self.source, self.head_word)
        return self.credited >= self.credit_needed

    def can_step(self) -> bool:
        if self.lacks_next_token():
            return False
        return self.stageable > self.staged or (self.next_chunk > 0 and self.has_credit())

    def lacks_next_token(self) -> bool:
        """Returns whether some producer has not supplied the next token, which is why most tests fail."""
        needed, total = self.sent + 1, self.total
        for producer in self.producers:  # noqa: SIM110 - This runs many times per step, and `any` is twice as slow.
            if producer.landed * total < needed * producer.total:
                return True
        return False

    def slots(self, positions: Iterable[int]) -> frozenset[int]:
        assert self.ring
        assert self.ring.num_slots
        return frozenset(position % self.ring.num_slots for position in positions)


class RingStepModel:
    """Moves one pipeline's tokens in the order that the scheduler decides."""

    def __init__(
        self, devices: Devices, pipeline: Pipeline, hops: list[PipelineHop], on_finished: OnLanesFinished
    ) -> None:
        assert devices.scheduler
        self._devices, self._trace, self._scheduler = devices, devices.trace, devices.scheduler
        self._pipeline, self._last_hop, self._on_finished = pipeline, hops[-1], on_finished
        self._endpoints = build_endpoints(_SteppedEndpoint, hops, pipeline.channels)
        self._by_rank = defaultdict[int, list[_SteppedEndpoint]](list)
        self._by_lane = defaultdict[int, list[_SteppedEndpoint]](list)
        for endpoint in self._endpoints:
            self._by_rank[endpoint.rank].append(endpoint)
            self._by_lane[endpoint.lane].append(endpoint)
        self._joins: dict[int, tuple[TraceEvent, int]] = {}
        self.corruption: Finding | None = None
        """The first time that a ring's state was wrong in this schedule."""
        for hop in hops:
            devices.network.count_bytes(
                FlowPaths(hop.links, hop.token_bytes[:, np.newaxis]), hop.stage.legs.tokens.astype(float)
            )
            if hop.stage.heads:
                hop.stage.heads.flags.race_finding_id = "ring-overrun"

    def join(self, origin: Origin, event: TraceEvent | None, token_tag: int) -> None:
        assert event
        self._joins[origin.rank] = event, token_tag
        self._check_tails(origin.rank)
        for endpoint in self._by_rank[origin.rank]:
            ring = f"ring from rank {endpoint.source} to rank {endpoint.target}, channel {endpoint.channel}"
            side = "receiver" if endpoint.hop.receives else "sender"
            endpoint.thread = self._trace.new_thread(f"the {side} of lane {endpoint.lane} in {origin.call}, {ring}")
            if endpoint.hop is not self._last_hop:
                endpoint.ring = _RingSlots(f"the {ring}", num_slots=int(min(endpoint.capacity, endpoint.total)))
            self._submit(endpoint)

    def last_events(self, lanes: Iterable[int]) -> list[TraceEvent]:
        """Returns the last event of each endpoint of these finished lanes."""
        return [each.thread.last for lane in lanes for each in self._by_lane[lane] if each.thread.last]

    def starved_rings(self) -> list[StarvedRing]:
        return [ring for endpoint in self._endpoints if not endpoint.has_credit() and (ring := endpoint.as_starved())]

    def _check_tails(self, rank: int) -> None:
        if tails := self._pipeline.tails:
            reset_us, tails.clean_since_us[rank] = tails.clean_since_us.get(rank, 0.0), math.inf
            for endpoint in (endpoint for endpoint in self._endpoints if endpoint.target == rank):
                if math.isinf(reset_us):
                    self._mark_corrupt(endpoint, "ring-not-clean", "its tail still counts the last call's tokens")
                elif endpoint.first_written_us < reset_us:
                    self._mark_corrupt(endpoint, "ring-not-clean", "its tail was written, and then reset")

    def _submit(self, endpoint: _SteppedEndpoint) -> None:
        run, footprint = partial(self._step, endpoint), partial(self._footprint, endpoint)
        self._scheduler.submit(Step(endpoint.thread, endpoint.wake_key, run, footprint, endpoint.can_step))

    def _footprint(self, endpoint: _SteppedEndpoint) -> Footprint:
        """How many tokens a step moves depends on its lane's other endpoints. It may also post credits."""
        with_heads = [(each, heads) for each in (endpoint, *endpoint.producers) if (heads := each.hop.stage.heads)]
        reads = [key for each, heads in with_heads for key in heads.flags.sum_keys(each.source, [each.head_word])]
        posts = [(heads.qps, each.target) for each, heads in with_heads]
        return Footprint(reads, [(self, endpoint.lane, endpoint.channel), *posts])

    def _step(self, endpoint: _SteppedEndpoint) -> None:
        num_tokens = endpoint.next_chunk if endpoint.has_credit() else 0
        joined, _ = self._joins[endpoint.rank]
        after = [] if endpoint.thread.last else [joined]
        after += [each.thread.last for each in endpoint.producers if each.thread.last]
        after += self._credit_events(endpoint) if num_tokens else []
        event = self._trace.add_event(endpoint.thread, joined.origin, after)
        self._read_producers(endpoint, max(endpoint.stageable, endpoint.sent + num_tokens), event)
        if num_tokens:
            self._write(endpoint, num_tokens, event)
        for sender in (*endpoint.producers, endpoint):
            self._return_credit(sender, event)
        for other in (*endpoint.producers, *endpoint.consumers):
            self._scheduler.wake(other.wake_key)
        if endpoint.sent < endpoint.total:
            self._submit(endpoint)
        elif all(each.sent == each.total for each in self._by_lane[endpoint.lane]):
            self._on_finished(np.array([endpoint.lane]), np.array([self._devices.env.now]))

    def _credit_events(self, sender: _SteppedEndpoint) -> list[TraceEvent]:
        """Returns the events that the sender comes after because it waited for credit."""
        if sender.credit_needed <= 0:
            return []
        if heads := sender.hop.stage.heads:
            surplus = sender.credited - int(sender.credit_needed)
            return heads.flags.signals_behind(sender.source, [sender.head_word], [surplus], sender.thread, self._trace)
        return self._consumer_events(sender)

    def _consumer_events(self, sender: _SteppedEndpoint) -> list[TraceEvent]:
        return [each.thread.last for each in sender.consumers if each.staged and each.thread.last]

    def _read_producers(self, endpoint: _SteppedEndpoint, end: int, event: TraceEvent) -> None:
        for producer in endpoint.producers:
            positions = (((token + 1) * producer.total - 1) // endpoint.total for token in range(endpoint.staged, end))
            self._record(AccessKind.READ, producer.ring, producer.target, producer.slots(positions), event)
        endpoint.staged = end

    def _write(self, endpoint: _SteppedEndpoint, num_tokens: int, event: TraceEvent) -> None:
        stage, start, tails = endpoint.hop.stage, endpoint.sent, self._pipeline.tails
        if stage.heads and endpoint.credit_needed > 0:
            access = WordAccess(AccessKind.WAIT, stage.heads.flags, endpoint.source, [endpoint.head_word], event)
            self._trace.word_accesses.append(access)
        if start + num_tokens - endpoint.consumed > endpoint.capacity:
            reason = "the sender holds a credit from before the reset, and overwrites a slot"
            self._mark_corrupt(endpoint, "ring-overrun", reason)
        endpoint.sent = endpoint.landed = start + num_tokens
        if not start:
            endpoint.first_written_us = self._devices.env.now
            if tails:
                self._record(AccessKind.WRITE, tails.words, endpoint.target, None, event)
        in_order = stage.in_order and not endpoint.hop.has_unordered_tail
        if not (in_order or endpoint.hop.receives or endpoint.source == endpoint.target):
            # The new tail does not wait for the tokens, so nothing comes after their write.
            event = self._trace.add_event(self._trace.new_thread("unordered tokens"), event.origin, (event,))
        if endpoint.ring:
            self._record(
                AccessKind.WRITE, endpoint.ring, endpoint.target, endpoint.slots(range(start, endpoint.sent)), event
            )
        elif not start:
            self._record(
                AccessKind.WRITE, self._pipeline.cargo.buffer, endpoint.target, self._cargo_slots(endpoint), event
            )

    def _cargo_slots(self, endpoint: _SteppedEndpoint) -> frozenset[int] | None:
        """Returns the endpoint's share of the slots that its leg's tokens land in."""
        cargo = self._pipeline.cargo
        if cargo.slots is None:
            return None
        slots = cargo.slots[[endpoint.leg] if cargo.carriers is None else cargo.carriers == endpoint.leg]
        num_channels = min(endpoint.num_channels, endpoint.hop.stage.legs.tokens.item(endpoint.leg))
        return frozenset(sorted(set(slots.tolist()))[endpoint.channel :: num_channels])

    def _record(
        self, kind: AccessKind, buffer: Buffer | None, rank: int, slots: frozenset[int] | None, event: TraceEvent
    ) -> None:
        assert buffer
        _, token_tag = self._joins[event.origin.rank]
        access = BufferAccess(kind, buffer, rank, slots, event, (event,), token_tag, is_unplaced=slots is None)
        self._trace.buffer_accesses.append(access)

    def _return_credit(self, sender: _SteppedEndpoint, event: TraceEvent) -> None:
        if not (num_freed := sender.free_slots()):
            return
        if not (heads := sender.hop.stage.heads):
            sender.credited = sender.returned
            return
        # The head is the lowest position of all the ring's consumers, so the credit comes after each of them.
        after: Sequence[TraceEvent] = [event, *self._consumer_events(sender)]
        origin = replace(event.origin, rank=sender.target, role=f"rank {sender.target}", step="return credit")
        posted = self._trace.add_event(self._trace.new_thread("credit"), origin, after)
        heads.qps.post(sender.credit_request(num_freed, self._devices.new_post_id(origin)), Posting(posted, 0))

    def _mark_corrupt(self, endpoint: _SteppedEndpoint, finding_id: str, reason: str) -> None:
        if self.corruption is None:
            message = f"ring from rank {endpoint.source} to rank {endpoint.target}: {reason}"
            self.corruption = Finding(id=finding_id, message=message, fix=RACE_FIXES[finding_id])

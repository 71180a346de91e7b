"""Where each copy of a token lies in pplx-garden's two buffers, and the transfers between those places."""

from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim.libraries.pplx import buffer_sizes
from epsim.libraries.pplx.options_and_features import PplxJob
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import Buffer, Get, Limit, Put, QueuePairs


@dataclass(frozen=True)
class PhaseAreas:
    """The send and the receive buffer, as one phase divides them into slots."""

    token_bytes: int
    send: TokenArea
    receive: TokenArea
    sender: Ints
    """For each copy, the rank that sends it in this phase."""
    receiver: Ints

    def put(
        self,
        qps: QueuePairs,
        peers: Ints,
        ids: Ints,
        *,
        is_staged: bool,
        messages: int = 1,
        limit: Limit | None = None,
    ) -> Put:
        """Returns one write to each of `peers`, with its copies among `ids`. Staged ones are in the send buffer."""
        carriers, size_bytes = self._share_out(peers, self.receiver[ids], qps.num_ranks)
        source, cargo = self.send.slots_of(ids) if is_staged else None, self.receive.payload(ids, carriers)
        return Put(qps, peers, size_bytes, source=source, cargo=cargo, ring=False, messages=messages, limit=limit)

    def get(self, qps: QueuePairs, ids: Ints, output: TokenArea, limit: Limit) -> Get:
        """Returns the reads of these copies from their senders' send buffers."""
        peers = np.unique(senders := self.sender[ids])
        carriers, size_bytes = self._share_out(peers, senders, qps.num_ranks)
        cargo = output.payload(ids, carriers)
        return Get(qps, peers, size_bytes, source=self.send.slots_of(ids), cargo=cargo, limit=limit)

    def _share_out(self, peers: Ints, peer_by_copy: Ints, num_ranks: int) -> tuple[Ints, Ints]:
        """Returns the index in `peers` of each copy's peer, and the bytes for each peer."""
        index_by_rank = np.zeros(num_ranks, np.int64)
        index_by_rank[peers] = np.arange(len(peers))
        carriers = index_by_rank[peer_by_copy]
        return carriers, np.bincount(carriers, minlength=len(peers)) * self.token_bytes


class PplxLayout:
    """The way that each copy takes, and its slots. The slots are computed only `with_slots`."""

    def __init__(self, job: PplxJob, *, with_slots: bool) -> None:
        self._job, self._copies = job, job.routing.per_selection
        copies, node_size = self._copies, job.options.node_size
        self.private_slots = buffer_sizes.private_slots(job)
        self._index_in_pair = sequence_numbers(copies.source * copies.num_ranks + copies.target)
        self.is_remote = copies.source // node_size != copies.target // node_size
        self.is_private = (self._index_in_pair < self.private_slots) & (copies.source != copies.target)
        """Whether dispatch writes the copy into a private slot, without waiting for the counts."""
        self.dispatch, self.combine = self._build_areas(with_slots)

    def _build_areas(self, with_slots: bool) -> tuple[PhaseAreas, PhaseAreas]:
        """Returns the areas of dispatch and of combine. They are the same memory, with slots of different sizes."""
        job, copies = self._job, self._copies
        size_bytes, num_slots = buffer_sizes.buffer_bytes(job) // 2, buffer_sizes.num_slots(job)
        send, receive = (Buffer(f"the {name} buffer", size_bytes=size_bytes) for name in ("send", "receive"))
        by_target, by_source, dispatched = self._slots() if with_slots else (None, None, None)

        def area(phase: str, within: Buffer, token_bytes: int, slots: Ints | None) -> TokenArea:
            name = f"{within.name} in {phase}"
            if slots is None:
                return TokenArea(Buffer(name))
            return TokenArea(Buffer(name, num_slots=num_slots, slot_bytes=token_bytes, within=within), slots)

        dispatch_bytes, combine_bytes = buffer_sizes.dispatch_token_bytes(job), buffer_sizes.combine_token_bytes(job)
        return (
            PhaseAreas(
                token_bytes=dispatch_bytes,
                send=area("dispatch", send, dispatch_bytes, by_target),
                receive=area("dispatch", receive, dispatch_bytes, dispatched),
                sender=copies.source,
                receiver=copies.target,
            ),
            PhaseAreas(
                token_bytes=combine_bytes,
                send=area("combine", send, combine_bytes, by_source),
                receive=area("combine", receive, combine_bytes, by_target),
                sender=copies.target,
                receiver=copies.source,
            ),
        )

    def _slots(self) -> tuple[Ints, Ints, Ints]:
        """Returns each copy's place among those of its source, its place among those of its target, and its slot in
        dispatch's receive buffer."""
        copies, index, private = self._copies, self._index_in_pair, self.private_slots
        by_target = copies.look_up(copies.counts.cumsum(axis=1) - copies.counts) + index
        by_source = copies.look_up(copies.counts.cumsum(axis=0) - copies.counts) + index
        second_round = private * copies.num_ranks + by_source - private
        return by_target, by_source, np.where(self.is_private, copies.source * private + index, second_round)

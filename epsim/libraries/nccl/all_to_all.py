"""One all-to-all, which NCCL runs as a group of sends and receives between all ranks."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.shared import nccl_transport_channels as channels
from epsim.protocol import Barrier, Buffer, Compute, Launch, Payload, Program, Put, QueuePairs, Signal, Wait, World

_MAX_LL_BYTES = 2**14
"""A send of up to NCCL_P2P_LL_THRESHOLD bytes uses the LL protocol, and a larger one uses Simple."""


class AllToAllKernel:
    """The kernel that exchanges `size_bytes`, given as sources x targets. `senders` makes each pair's last hop."""

    def __init__(self, job: NcclJob, world: World, qps: QueuePairs, name: str, size_bytes: Ints, senders: Ints) -> None:
        self._job, self._qps, self._channels = job, qps, channels.Channels(job)
        self._ranks = ranks = np.arange(job.workload.ep)
        self._done = world.flags(f"the end of {name}", ranks)
        is_own = np.eye(len(ranks), dtype=bool)
        uses_ll = (size_bytes <= _MAX_LL_BYTES) & ~is_own
        self._uses_simple = np.asarray((~uses_ll & ~is_own).any(axis=0))
        wire_bytes = np.where(uses_ll, size_bytes * int(channels.LL.wire_bytes_per_byte), size_bytes)
        self._own_bytes = size_bytes.diagonal()
        self._sent_bytes, self._received_bytes = (wire_bytes.sum(axis=axis) - self._own_bytes for axis in (1, 0))

        def total_by_hop(from_ranks: Ints, to_ranks: Ints, amounts: Ints) -> Ints:
            hops = (from_ranks * len(ranks) + to_ranks).ravel()
            return np.bincount(hops, amounts.ravel(), len(ranks) ** 2).astype(np.int64).reshape(len(ranks), -1)

        sources = ranks[:, np.newaxis]
        self._relayed_bytes = total_by_hop(sources, senders, np.where(senders != sources, wire_bytes, 0))
        self._last_hop_bytes = total_by_hop(senders, ranks, wire_bytes)
        # A relay's proxy posts the small messages that several ranks send to one receiver together.
        self._messages = -(-self._last_hop_bytes // channels.NETWORK_CHUNK_BYTES)
        self._is_last_hop = total_by_hop(senders, ranks, np.ones_like(wire_bytes)) > 0

    def launch(self, rank: int, data: Payload | Buffer) -> Launch:
        """`data` is the tokens of the rank's last hops, with a message per peer, or the buffer that takes counts."""
        num_sms = self._channels.num_sms
        return Launch("all_to_all", [self._exchange(rank, data)], num_sms=num_sms, main=isinstance(data, Payload))

    def _busy_us(self, rank: int) -> float:
        """A channel divides its warps between sending and receiving, so one that waits for PCIe delays no copy."""
        sent_bytes, copied_bytes = self._sent_bytes[rank], self._received_bytes[rank] + self._own_bytes[rank]
        threads_us = self._channels.send_us(sent_bytes) + self._channels.local_copy_us(copied_bytes)
        return max(threads_us, self._channels.pcie_us(sent_bytes))

    def _exchange(self, rank: int, data: Payload | Buffer) -> Program:
        qps, peers, relays = (
            self._qps,
            np.flatnonzero(self._is_last_hop[rank]),
            np.flatnonzero(self._relayed_bytes[rank]),
        )
        size_bytes, relayed_bytes = self._last_hop_bytes[rank, peers], self._relayed_bytes[rank, relays]
        limit = channels.channel_limit(size_bytes.sum() + relayed_bytes.sum(), self._busy_us(rank))
        yield Compute(self._job.constant(channels.START_US))
        # A send waits until its receive is posted.
        yield Barrier("all_to_all", range(len(self._ranks)))
        if len(relays):
            # A relay's NIC sends each chunk as it arrives, so the two hops overlap.
            yield Put(qps, relays, relayed_bytes, limit=limit)
        cargo, target = (data, None) if isinstance(data, Payload) else (None, data)
        yield Put(qps, peers, size_bytes, cargo=cargo, target=target, limit=limit, messages=self._messages[rank, peers])
        yield Signal(qps, peers, self._done, rank, messages=0)
        yield Wait(self._done, np.flatnonzero(self._is_last_hop[:, rank]), consume=True)
        if self._uses_simple[rank]:
            yield Compute(
                self._channels.step_us(channels.SIMPLE) + self._channels.last_chunk_us(self._received_bytes[rank])
            )

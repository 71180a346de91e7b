"""How DeepEP V1 reaches its peers: by NVSHMEM's P2P mappings, or through a NIC."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared import nvshmem
from epsim.protocol import Proxy, QueuePairs, Stage, World

TIMEOUT_S = 100.0
"""DeepEP's timeout, which is 2e11 cycles at about 2 GHz."""
PROXY_QUEUE_DEPTH = 2**20
"""A depth that is never reached. A GPU waits for room in a proxy's queue, so it cannot overrun one."""

_PREFIX = "deepep-v1.libfabric."
COMMAND_US = Constant(
    _PREFIX + "command_us", "Time that NVSHMEM's proxy thread spends per message", "us", 0.7, (0.2, 3)
)
LATENCY_US = Constant(_PREFIX + "latency_us", "Time that NVSHMEM's proxies add to a message", "us", 20, (5, 80))


def p2p_group_ids(job: V1Job) -> Ints:
    """Returns a group id per rank. In low-latency mode, ranks with the same id reach each other without a NIC."""
    topology = job.topology
    if not job.options.allow_nvlink_for_low_latency_mode:
        return np.arange(topology.num_ranks)
    if job.options.allow_mnnvl and not job.stack.env_flag("NVSHMEM_DISABLE_MNNVL"):
        return topology.peer_domain
    return topology.peer_domain + topology.num_ranks * topology.node


def needs_rdma(job: V1Job) -> bool:
    """Returns whether low-latency mode reaches any peer through a NIC."""
    return bool(np.ptp(p2p_group_ids(job)))


def signals_can_overtake(job: V1Job) -> bool:
    """Returns whether a signal may arrive before its data. Adaptive routing reorders plain writes, and not atomics."""
    return not job.features.atomic_signals and job.topology.hosts.network_routing == "adaptive"


def lacks_ibgda_nics(job: V1Job) -> bool:
    """Returns whether the cluster has RDMA NICs of a kind on which IBGDA cannot start."""
    network = job.topology.network
    return bool(job.topology.nics_per_node) and network.rdma and not network.supports_ibgda


def uses_libfabric(job: V1Job) -> bool:
    return job.stack.env.get("NVSHMEM_REMOTE_TRANSPORT", "").lower() == "libfabric"


class NicTransport(ABC):
    """The way from V1's kernels to the NIC. A fork that keeps the kernels replaces only this."""

    @abstractmethod
    def queue_pairs(self, world: World, *, num_used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
        """Creates the first `num_used` QPs to each peer.

        `mapped` has a group id per rank, and ranks with the same id bypass the NIC. In normal mode, each rail is a
        separate NVSHMEM job, in which a node of `ranks_per_pe` ranks has one PE.
        """

    @abstractmethod
    def nic_stage(self, stage: Stage, phase: str) -> Stage:
        """Returns a stage of normal mode that crosses NICs, as this transport sends it."""


@dataclass(frozen=True)
class IbgdaTransport(NicTransport):
    """The GPU posts to the NIC's QPs itself. To save latency, it does not check for a free slot."""

    job: V1Job

    def queue_pairs(self, world: World, *, num_used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
        job, num_qps, wiring = self.job, self.job.options.num_qps_per_rank, None
        if nvshmem.fills_qp_table_by_qp(job) and not job.features.follows_qp_table_layout:
            # DeepEP indexes the table by PE first, so an entry may be connected to another PE than the one it wants.
            pes, rail = np.divmod(np.arange(job.workload.ep)[:, np.newaxis], ranks_per_pe)
            entries = pes * num_qps + np.arange(num_used) % num_qps
            connected_pes = nvshmem.peer_of_table_entry(job, entries, num_pes=len(pes) // ranks_per_pe, num_qps=num_qps)
            wiring = connected_pes * ranks_per_pe + rail
        depth = nvshmem.rounded_qp_depth(job)
        nic_sees_doorbell = not nvshmem.cpu_rings_doorbell(job) or job.features.publishes_to_cpu_handler
        return world.queue_pairs(
            per_peer=num_used,
            depth=depth,
            mapped=mapped,
            checks_credit=False,
            hears_doorbells=nic_sees_doorbell,
            wiring=wiring,
        )

    def nic_stage(self, stage: Stage, phase: str) -> Stage:
        return replace(stage, in_order=not signals_can_overtake(self.job))


@dataclass(frozen=True)
class LibfabricTransport(NicTransport):
    """AWS's patch for EFA, in which one CPU thread of NVSHMEM posts every request of a rank.

    A chunk and its tail are one put-with-signal, whose signal the receiving thread holds until it has counted the
    write. Low-latency mode sends a plain atomic after its puts, which NVSHMEM 3.7 is assumed to order in the same way.
    """

    job: V1Job

    def queue_pairs(self, world: World, *, num_used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
        return proxied_queue_pairs(world, self._proxy(), num_used=num_used, mapped=mapped)

    def nic_stage(self, stage: Stage, phase: str) -> Stage:
        # The third message returns the chunk's credit.
        return replace(stage, proxy=self._proxy(), ordering="receiver", messages_per_chunk=3)

    def _proxy(self) -> Proxy:
        command_us, latency_us = self.job.constant(COMMAND_US), self.job.constant(LATENCY_US)
        return Proxy(threads=1, fifo_depth=PROXY_QUEUE_DEPTH, command_us=command_us, latency_us=latency_us)


def proxied_queue_pairs(world: World, proxy: Proxy, *, num_used: int, mapped: Ints) -> QueuePairs:
    """Creates QPs to which a CPU proxy posts, and on which no signal is applied before its data."""
    return world.queue_pairs(
        per_peer=num_used, depth=PROXY_QUEUE_DEPTH, mapped=mapped, checks_credit=False, proxy=proxy, ordering="receiver"
    )


def nic_transport(job: V1Job) -> NicTransport:
    return LibfabricTransport(job) if job.features.efa_patch else IbgdaTransport(job)

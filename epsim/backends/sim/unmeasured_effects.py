"""What a run has that no measurement has, so that held-out errors cannot show its cost.

Each effect widens the range by an allowance that is chosen, not fitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from epsim import libraries
from epsim.backends.sim.nearest_measurements import RunSetup
from epsim.engine.simulation import SimulationRecord
from epsim.job.job import AnyJob
from epsim.job.topology import part_catalogue

_PCIE_SLOWDOWN_FACTOR = 10.0
"""All-to-all through a CPU's root complex has been reported to slow down by this factor."""
_HOST_MEMORY_FACTOR = 4.0
"""Two hosts with PCIe gen4 have been reported to differ by this factor: 17 and 72 GB/s for the whole node."""
_CONGESTING_SENDERS = 64
"""No measurement on a network that drops or marks packets has more senders per NIC than this."""
_HOT_RECEIVER_FACTOR = 2.0


@dataclass(frozen=True)
class UnmeasuredEffect:
    reason: str
    faster: float
    """The factor by which the effect alone could make the real time shorter."""
    slower: float


def find_unmeasured_effects(job: AnyJob, record: SimulationRecord, setup: RunSetup) -> list[UnmeasuredEffect]:
    own = [UnmeasuredEffect(reason, 1.2, 1.4) for reason in libraries.find(job.stack.library).why_extrapolated(job)]
    network = _network_effects(job, record) if setup.network else ()
    return [*_workload_effects(job), *_gpu_effects(job), *_pcie_effects(job, record), *network, *own]


def _workload_effects(job: AnyJob) -> Iterator[UnmeasuredEffect]:
    follows_routing = not libraries.find(job.stack.library).ignores_routing
    if follows_routing and job.workload.is_uneven:
        # The busiest rank's bytes are simulated. Up to half of what they add, as a logarithm, is taken to be in doubt.
        factor = job.routing.max_over_mean_load**0.5
        reason = "no published measurement has skewed routing, padding or a placement of experts"
        yield UnmeasuredEffect(reason, min(factor, 1.25), min(factor, 2.0))
    if follows_routing and job.workload.load and not job.workload.load.routes:
        reason = "counts do not say which experts a token selects together, so it selects them independently"
        yield UnmeasuredEffect(reason, 1.2, 1.05)
    if job.stated.fault or job.stated.workload.calls:
        yield UnmeasuredEffect("no measurement has faults, or calls that overlap", 1.2, 1.3)


def _gpu_effects(job: AnyJob) -> Iterator[UnmeasuredEffect]:
    topology = job.topology
    if topology.hosts.has_assumed_gpu:
        yield UnmeasuredEffect("the GPU model is assumed", 1.5, 1.5)
    if topology.hosts.has_stand_in_network and topology.num_nodes > 1:
        yield UnmeasuredEffect("epsim has no model of this network, and simulates the nearest that it has", 10.0, 2.0)
    if not part_catalogue.has_shipped_bandwidths(topology.gpu):
        yield UnmeasuredEffect("no measurement is of a GPU with this memory and NVLink", 1.15, 1.3)
    if topology.ranks_share_gpu and job.workload.mode == "low_latency":
        reason = "ranks share a GPU, and in low-latency mode such predictions of small calls have been too short"
        yield UnmeasuredEffect(reason, 1.0, 1.6)


def _pcie_effects(job: AnyJob, record: SimulationRecord) -> Iterator[UnmeasuredEffect]:
    topology = job.topology
    if topology.has_full_nvlink or not record.pair_bytes:
        return
    by_peers = sum(record.pair_bytes.values()) - sum(record.nic_bytes.values())
    sources, targets = np.nonzero((by_peers > 0.5) & (topology.nvlink_domain[:, np.newaxis] != topology.nvlink_domain))
    in_host_memory = topology.via_shared_memory(sources, targets)
    if in_host_memory.any() and not topology.hosts.shared_memory_gbytes_s:
        gbytes_s = topology.links.gbytes_s[next(iter(topology.links.shared_memory.values()))]
        reason = (
            f"a node's GPUs are taken to exchange {gbytes_s:g} GB/s through host memory, as on one measured host, and"
            " hosts differ widely. Set cluster.shared_memory_gbytes_s to yours"
        )
        is_slow_host = gbytes_s < topology.gpu.pcie_gbytes_s
        yield UnmeasuredEffect(reason, *((_HOST_MEMORY_FACTOR, 1.3) if is_slow_host else (1.3, _HOST_MEMORY_FACTOR)))
    sources, targets = sources[~in_host_memory], targets[~in_host_memory]
    links = np.unique(topology.routes(sources, targets, np.zeros(len(sources), bool)))
    if any(topology.graph.nodes[device]["kind"] == "socket" for link in links for device in topology.links.ends[link]):
        reason = f"PCIe peer traffic through a CPU was not measured, and can be {_PCIE_SLOWDOWN_FACTOR:g} times slower"
        yield UnmeasuredEffect(reason, 1.3, _PCIE_SLOWDOWN_FACTOR)


def _network_effects(job: AnyJob, record: SimulationRecord) -> Iterator[UnmeasuredEffect]:
    topology = job.topology
    if not topology.network.rdma:
        yield UnmeasuredEffect(
            "the rate of TCP depends on the host's CPUs and settings, and was not measured", 2.0, 3.0
        )
    elif topology.stages_through_host:
        yield UnmeasuredEffect("staging through host memory without GPUDirect RDMA was not measured", 1.2, 2.0)
    if min(topology.nic_rates_gbit, default=0) < 0.9 * max(topology.nic_rates_gbit, default=0):
        yield UnmeasuredEffect("no measurement has NICs of different rates", 1.2, 1.3)
    usual = part_catalogue.load_link_parameters().networks[topology.network_name]
    differs = (topology.network.ordered_delivery, topology.network.atomics) != (usual.ordered_delivery, usual.atomics)
    if differs or topology.hosts.nic_million_messages_s:
        yield UnmeasuredEffect(
            "no measurement has a network with the stated ordering, atomics or message rate", 1.2, 1.3
        )
    if topology.hosts.network_routing == "ecmp":
        yield UnmeasuredEffect("no measurement has ECMP, and this is one seed of its hash", 1.4, 1.6)
    if causes := _causes_of_congestion(job, record):
        reason = f"congestion control is not modelled, and could dominate here: {', and '.join(causes)}"
        yield UnmeasuredEffect(reason, 1.0, 1.5 if topology.network.lossless else 3.0)


def _causes_of_congestion(job: AnyJob, record: SimulationRecord) -> list[str]:
    topology, causes = job.topology, []
    if topology.oversubscription > 1:
        causes.append("the network is oversubscribed")
    if topology.network.lossless:
        return causes
    by_call = list(record.nic_bytes.values())
    if (num_senders := max((int((sent > 0.5).sum(axis=0).max()) for sent in by_call), default=0)) > _CONGESTING_SENDERS:
        causes.append(f"{num_senders} ranks send to one NIC at once over {topology.network_name}")
    received = [sent.sum(axis=0) for sent in by_call]
    if job.workload.is_uneven and any(each.max() > _HOT_RECEIVER_FACTOR * each.mean() for each in received):
        causes.append("one NIC receives more than twice the mean")
    return causes

"""PXN, by which NCCL sends a message over NVLink to the GPU on the receiver's rail, and from that GPU's NIC."""

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.shared import nccl_transport


def last_senders(job: NcclJob) -> Ints:
    """Returns, as sources x targets, the rank that makes the last hop. Without PXN it is the source itself."""
    topology, ranks = job.topology, np.arange(job.workload.ep)
    sources = np.broadcast_to(ranks[:, np.newaxis], (len(ranks), len(ranks)))
    is_off = job.stack.env_flag("NCCL_PXN_DISABLE", default=topology.gpu.vendor == "amd")
    if is_off or topology.stages_through_host or not topology.has_full_nvlink:
        return sources
    local_ranks, groups = sequence_numbers(topology.node), nccl_transport.local_groups(job)
    has_relay = local_ranks < np.bincount(topology.node)[topology.node[sources]]
    relays = np.where(has_relay, sources - local_ranks[sources] + local_ranks, sources)
    nics = np.unique([nic or "" for nic in topology.nics], return_inverse=True)[1]
    return np.where((groups[sources] != groups) & (nics[relays] != nics[sources]), relays, sources)


def last_hops(job: NcclJob) -> tuple[Ints, Ints]:
    """Returns the sender and the receiver of the last hop between each pair of ranks."""
    ep = job.workload.ep
    return last_senders(job).ravel(), np.tile(np.arange(ep), ep)

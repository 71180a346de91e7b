"""Which ranks share memory, and which can reach each other by RDMA."""

import numpy as np

from epsim._util.arrays import Ints, runs
from epsim.job.job import AnyJob


def _split_by_host(job: AnyJob, domains: Ints) -> Ints:
    """`domains` cut at every host's edge, as they are without fabric handles."""
    return np.unique(job.topology.node * (domains.max() + 1) + domains, return_inverse=True)[1]


def nccl_visible_groups(job: AnyJob, domains: Ints) -> Ints:
    return domains if job.stack.switch("NCCL_MNNVL_ENABLE", default=True) else _split_by_host(job, domains)


def group_sizes(domains: Ints) -> list[int]:
    """How many consecutive ranks each domain has."""
    return runs(domains)[1].tolist()


def first_split_pair(domains: Ints, block: int) -> tuple[int, int] | None:
    """The first two ranks that are in one block of consecutive ranks, but not in one domain."""
    leaders = np.arange(len(domains)) // block * block
    split = np.flatnonzero(domains != domains[leaders])
    return (int(leaders[split[0]]), int(split[0])) if len(split) else None


def has_gpudirect_nics(job: AnyJob) -> bool:
    return all(job.topology.nics) and job.topology.hosts.gpudirect_rdma


def first_unreachable_rank(job: AnyJob, domains: Ints) -> int | None:
    """The first rank outside rank 0's domain that no network joins to rank 0."""
    cut = np.flatnonzero((domains != domains[0]) & ~job.topology.on_one_network(0, np.arange(len(domains))))
    return int(cut[0]) if len(cut) else None


def first_disconnected_rail_pair(job: AnyJob, block: int) -> tuple[int, int] | None:
    """The first two ranks with the same index in their blocks that no network joins."""
    peers = np.arange(block, job.workload.ep)
    cut = peers[~job.topology.on_one_network(peers % block, peers)]
    return (int(cut[0]) % block, int(cut[0])) if len(cut) else None

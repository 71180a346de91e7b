"""Which ranks share memory, and which can reach each other by RDMA.

A `group_ids` array has one entry per rank. Ranks with the same entry are in one group, such as an NVLink domain.
"""

import numpy as np

from epsim._util.arrays import Ints, find_equal_runs
from epsim.job.job import AnyJob


def _split_by_host(job: AnyJob, group_ids: Ints) -> Ints:
    """Splits each group at host boundaries, since memory cannot be shared across hosts without fabric handles."""
    return np.unique(job.topology.node * (group_ids.max() + 1) + group_ids, return_inverse=True)[1]


def nccl_visible_groups(job: AnyJob, group_ids: Ints) -> Ints:
    """Returns the groups as NCCL uses them, which is split by host if `NCCL_MNNVL_ENABLE=0`."""
    return group_ids if job.stack.env_flag("NCCL_MNNVL_ENABLE", default=True) else _split_by_host(job, group_ids)


def group_sizes(group_ids: Ints) -> list[int]:
    """Returns the length of each run of consecutive ranks that are in one group."""
    return find_equal_runs(group_ids)[1].tolist()


def first_split_pair(group_ids: Ints, block_size: int) -> tuple[int, int] | None:
    """Returns the first two ranks that are in one block of `block_size` consecutive ranks but in different groups."""
    first_ranks = np.arange(len(group_ids)) // block_size * block_size
    split = np.flatnonzero(group_ids != group_ids[first_ranks])
    return (int(first_ranks[split[0]]), int(split[0])) if len(split) else None


def has_gpudirect_nics(job: AnyJob) -> bool:
    """Returns whether every rank has a NIC that can reach GPU memory."""
    return all(job.topology.nics) and job.topology.hosts.gpudirect_rdma


def first_unreachable_rank(job: AnyJob, group_ids: Ints) -> int | None:
    """Returns the first rank outside rank 0's group that no network joins to rank 0."""
    unreachable = np.flatnonzero(
        (group_ids != group_ids[0]) & ~job.topology.on_one_network(0, np.arange(len(group_ids)))
    )
    return int(unreachable[0]) if len(unreachable) else None


def first_disconnected_rail_pair(job: AnyJob, block_size: int) -> tuple[int, int] | None:
    """Returns the first two ranks on one rail that no network joins.

    A rail is the ranks with the same index in their blocks of `block_size` consecutive ranks.
    """
    peers = np.arange(block_size, job.workload.ep)
    unreachable = peers[~job.topology.on_one_network(peers % block_size, peers)]
    return (int(unreachable[0]) % block_size, int(unreachable[0])) if len(unreachable) else None

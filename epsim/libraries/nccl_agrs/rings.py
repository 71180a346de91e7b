"""The rings that NCCL lays through the ranks, and the share of a collective's data that each hop carries.

A group is a set of ranks that need no network between them. Every ring enters and leaves each group once. There is one
ring per NIC of a group, so the group's traffic is shared over its NICs.
"""

from typing import NamedTuple

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob
from epsim.libraries.shared import nccl_transport


class RingHops(NamedTuple):
    """The pairs of ranks that are neighbours in some ring, sorted by sender. A sender's shares add up to 1."""

    senders: Ints
    receivers: Ints
    shares: Floats


def find_hops(job: AgRsJob) -> RingHops:
    topology, labels = job.topology, nccl_transport.local_groups(job)
    groups = [np.flatnonzero(labels == label) for label in dict.fromkeys(labels.tolist())]
    first_users = [np.sort(np.unique([topology.nics[r] or "" for r in g], return_index=True)[1]) for g in groups]
    num_rings = min(map(len, first_users)) if len(groups) > 1 else 1
    shares = np.zeros((len(labels), len(labels)))
    for number in range(num_rings):
        ring = _lay_ring(groups, [users[:num_rings] for users in first_users], number)
        shares[ring, np.roll(ring, -1)] += 1 / num_rings
    np.fill_diagonal(shares, 0)
    if topology.gpu.mesh_links and topology.has_full_nvlink:
        # A mesh has one link per pair, so the rings take different orders that together load all links alike.
        for group in (group for group in groups if len(group) > 1):
            within = np.ix_(group, group)
            shares[within] = shares[within].sum(axis=1, keepdims=True) * (1 - np.eye(len(group))) / (len(group) - 1)
    senders, receivers = shares.nonzero()
    return RingHops(senders, receivers, shares[senders, receivers])


def _lay_ring(groups: list[Ints], first_users: list[Ints], number: int) -> Ints:
    """Returns the ranks in the order of one ring. `first_users` has, for each group, the index of one rank per NIC.

    The ring leaves a group at the index at which it enters the next, so that it stays on one rail between them. No two
    rings enter by the same NIC, and no two leave by the same.
    """
    if len(groups) == 1:
        return groups[0]
    offsets = [index % 2 for index in range(len(groups))]
    if len(groups) % 2:
        offsets[-1] = 2
    parts = []
    for group, users, entry, leave in zip(groups, first_users, offsets, [*offsets[1:], offsets[0]], strict=True):
        # With too few NICs, the ring enters and leaves at neighbouring ranks, which share one.
        first, last = (
            users[(number + offset) % len(users)]
            if len(users) > max(offsets)
            else (users[number] + offset) % len(group)
            for offset in (entry, leave)
        )
        order = (first + (-1 if leave > entry else 1) * np.arange(len(group))) % len(group)
        is_last = (order == last) & (order != first)
        parts += [group[order[~is_last]], group[order[is_last]]]
    return np.concatenate(parts)

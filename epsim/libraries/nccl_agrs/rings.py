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
        ring = _lay_ring(groups, [int(users[number]) for users in first_users])
        shares[ring, np.roll(ring, -1)] += 1 / num_rings
    np.fill_diagonal(shares, 0)
    if topology.gpu.mesh_links and topology.has_full_nvlink:
        # A mesh has one link per pair, so the rings take different orders that together load all links alike.
        for group in (group for group in groups if len(group) > 1):
            within = np.ix_(group, group)
            shares[within] = shares[within].sum(axis=1, keepdims=True) * (1 - np.eye(len(group))) / (len(group) - 1)
    senders, receivers = shares.nonzero()
    return RingHops(senders, receivers, shares[senders, receivers])


def _lay_ring(groups: list[Ints], starts: list[int]) -> Ints:
    """Returns the ranks in the order of one ring, which enters each group near its index in `starts`.

    The ring leaves a group at the index at which it enters the next, so that it stays on one rail between them.
    """
    if len(groups) == 1:
        return groups[0]
    offsets = [number % 2 for number in range(len(groups))]
    if len(groups) % 2:
        offsets[-1] = 2
    parts = []
    for group, start, entry, leave in zip(groups, starts, offsets, [*offsets[1:], offsets[0]], strict=True):
        direction = -1 if leave > entry else 1
        order = (start + entry + direction * np.arange(len(group))) % len(group)
        is_last = (order == (start + leave) % len(group)) & (order != order[0])
        parts += [group[order[~is_last]], group[order[is_last]]]
    return np.concatenate(parts)

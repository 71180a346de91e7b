"""Replicates the busiest experts and packs the experts onto ranks, by the greedy method of DeepSeek's EPLB.

A *logical* expert is one of the model's. A *physical* expert is a slot on a rank that holds a replica of one.
"""

import heapq

import numpy as np

from epsim._util.arrays import Floats, Ints, cache_sized_slices, sequence_numbers, stable_argsort
from epsim.job.workload.token_copies import ShortInts


def rebalance_experts(load: Floats, *, num_slots: int, num_ranks: int, num_groups: int = 1, num_nodes: int = 1) -> Ints:
    """Returns the logical expert for each physical slot, given the `load` of each logical expert.

    If the groups and the ranks divide evenly among the nodes, each group stays on one node, so that a token with
    group-limited routing still goes to few nodes.
    """
    if num_groups % num_nodes or num_ranks % num_nodes:
        num_groups = num_nodes = 1
    experts_by_group = np.arange(len(load)).reshape(num_groups, -1)
    groups_by_node = _pack_evenly(load[experts_by_group].sum(axis=1), num_nodes)
    slots_by_node = []
    for experts in experts_by_group[groups_by_node].reshape(num_nodes, -1):
        replicas = experts[_replicate_experts(load[experts], num_slots // num_nodes)]
        load_per_replica = load[replicas] / np.bincount(replicas)[replicas]
        slots_by_node.append(replicas[_pack_evenly(load_per_replica, num_ranks // num_nodes)].ravel())
    return np.concatenate(slots_by_node)


def _replicate_experts(load: Floats, num_slots: int) -> Ints:
    """Returns the expert for each slot. Each spare slot goes to the expert with the highest load per replica."""
    replicas, loads = list(range(len(load))), load.tolist()
    busiest_first = sorted((-expert_load, expert, 1) for expert, expert_load in enumerate(loads))
    while len(replicas) < num_slots:
        _, expert, num_replicas = busiest_first[0]
        replicas.append(expert)
        heapq.heapreplace(busiest_first, (-loads[expert] / (num_replicas + 1), expert, num_replicas + 1))
    return np.array(replicas)


def _pack_evenly(weights: Floats, num_packs: int) -> Ints:
    """Divides items into packs of equal size and similar weight, and returns their indices as packs x items.

    The heaviest remaining item goes to the lightest pack that has room.
    """
    items_per_pack = len(weights) // num_packs
    if items_per_pack == 1:
        return np.arange(num_packs)[:, np.newaxis]
    packs: list[list[int]] = [[] for _ in range(num_packs)]
    packs_with_room = [(0.0, pack) for pack in range(num_packs)]
    for item in np.argsort(-weights, kind="stable").tolist():
        weight, pack = heapq.heappop(packs_with_room)
        packs[pack].append(item)
        if len(packs[pack]) < items_per_pack:
            heapq.heappush(packs_with_room, (weight + weights[item], pack))
    return np.array(packs)


def logical_to_physical(selected: ShortInts, slots: Ints) -> ShortInts:
    """Returns `selected` with each logical expert replaced by one of its replicas, in round-robin order.

    `slots` gives the logical expert in each physical slot.
    """
    num_replicas, slots_by_expert = np.bincount(slots), stable_argsort(slots)
    first_replica, num_earlier = num_replicas.cumsum() - num_replicas, np.zeros_like(num_replicas)
    experts = selected.flatten()
    for block in cache_sized_slices(len(experts)):
        logical = experts[block].astype(np.int64)
        turns = (num_earlier[logical] + sequence_numbers(logical)) % num_replicas[logical]
        experts[block] = slots_by_expert[first_replica[logical] + turns]
        num_earlier += np.bincount(logical, minlength=len(num_earlier))
    return experts.reshape(selected.shape)

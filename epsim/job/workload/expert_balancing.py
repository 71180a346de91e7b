"""Replicates hot experts and packs them onto ranks, by the greedy method of DeepSeek's EPLB."""

import heapq

import numpy as np

from epsim._util.arrays import Floats, Ints, sequence_numbers, stable_order


def balance(load: Floats, *, slots: int, ranks: int, groups: int = 1, nodes: int = 1) -> Ints:
    """The logical expert for each physical slot.

    Where the groups divide among the nodes, a group stays on one node, so that a token still goes to few nodes.
    """
    if groups % nodes or ranks % nodes:
        groups = nodes = 1
    members = np.arange(len(load)).reshape(groups, -1)
    placed = []
    for experts in members[_pack(load[members].sum(axis=1), nodes)].reshape(nodes, -1):
        replicas = experts[_replicate(load[experts], slots // nodes)]
        share = load[replicas] / np.bincount(replicas)[replicas]
        placed.append(replicas[_pack(share, ranks // nodes)].ravel())
    return np.concatenate(placed)


def _replicate(load: Floats, slots: int) -> Ints:
    """Each spare slot goes to the expert whose replicas carry most."""
    replicas, copies = list(range(len(load))), np.ones(len(load))
    while len(replicas) < slots:
        replicas.append(hottest := int(np.argmax(load / copies)))
        copies[hottest] += 1
    return np.array(replicas)


def _pack(weights: Floats, num_packs: int) -> Ints:
    """Packs x items, as many in each: the heaviest item left goes to the lightest pack with room."""
    size = len(weights) // num_packs
    if size == 1:
        return np.arange(num_packs)[:, np.newaxis]
    packs: list[list[int]] = [[] for _ in range(num_packs)]
    with_room = [(0.0, pack) for pack in range(num_packs)]
    for item in np.argsort(-weights, kind="stable").tolist():
        weight, pack = heapq.heappop(with_room)
        packs[pack].append(item)
        if len(packs[pack]) < size:
            heapq.heappush(with_room, (weight + weights[item], pack))
    return np.array(packs)


def to_physical(topk_idx: Ints, slots: Ints) -> Ints:
    """Deals each logical expert's selections to its replicas in turn."""
    copies, logical = np.bincount(slots), topk_idx.ravel()
    first = copies.cumsum() - copies
    return stable_order(slots)[first[logical] + sequence_numbers(logical) % copies[logical]].reshape(topk_idx.shape)

"""Mutants of the shipped programs. Each mutant lacks one doorbell, wait, barrier or reset."""

from collections import Counter
from dataclasses import replace

import numpy as np

from epsim import libraries
from epsim._util.garbage_collection import paused_garbage_collection
from epsim.backends.sim.predict import run_protocol
from epsim.engine import verbs
from epsim.engine.world import World

TINY_MODEL = {"model": None, "hidden": 2048, "experts": 16, "topk": 2}
ALTERNATING_CALLS = {"calls": ["dispatch", "combine"] * 2}
PAIRED_CALLS = {"calls": ["dispatch", "dispatch", "combine", "combine"]}
TWO_NODES = {"ep": 4, "gpus_per_node": 2, "nics_per_node": 2, "tokens": 8}
SMALL_RDMA_RING = {"num_max_rdma_chunked_send_tokens": 2, "num_max_rdma_chunked_recv_tokens": 4}

PROGRAMS = {
    name: TINY_MODEL | keys
    for name, keys in {
        "v1-low-latency": TWO_NODES | ALTERNATING_CALLS,
        "v1-intranode": PAIRED_CALLS | {"mode": "normal", "ep": 2, "tokens": 8, "options": {"num_sms": 2}},
        "v1-pcie-path": PAIRED_CALLS
        | {"mode": "normal", "ep": 2, "tokens": 12}
        | {"options": {"num_sms": 2, "allow_nvlink_for_normal_mode": False, **SMALL_RDMA_RING}},
        "v1-internode": PAIRED_CALLS | {"mode": "normal", "ep": 16, "tokens": 1, "options": {"num_sms": 4}},
        "v2-direct": PAIRED_CALLS | TWO_NODES | {"library": "deepep-v2", "options": {"allow_hybrid_mode": False}},
        "v2-hybrid": PAIRED_CALLS | TWO_NODES | {"library": "deepep-v2", "tokens": 2},
        "v2-engram": {"mode": "engram", "ep": 2, "tokens": 4000, "calls": ["fetch"] * 2, "nccl": "2.32.3"}
        | {"options": {"num_qps": 1, "allow_hybrid_mode": False}, "features": {"ring_last_get": True}},
        "v2-engram-with-dump": {"mode": "engram", "ep": 2, "tokens": 100, "options": {"num_qps": 1}},
        "hybrid-ep": PAIRED_CALLS | TWO_NODES | {"library": "hybrid-ep", "tokens": 2},
        "hybrid-ep-cached": PAIRED_CALLS | TWO_NODES | {"library": "hybrid-ep", "tokens": 2, "cached_handle": True},
        "trtllm": ALTERNATING_CALLS | {"library": "trtllm", "ep": 4, "tokens": 8},
        "nccl": PAIRED_CALLS | TWO_NODES | {"library": "nccl"},
        "nccl-cached": {"calls": ["dispatch"] * 2, "library": "nccl", "ep": 4, "tokens": 8, "cached_handle": True},
    }.items()
}
"""The scenario keys of a small job for each shipped program."""


class MutantWorld(World):
    """A world that records every site at which a step could be removed, and removes the step at `removed_site`.

    A site is named by its call, its step's label, and that step's number among the call's steps with the same label.
    """

    def __init__(self, job, schedule, removed_site=None):
        super().__init__(job, schedule=schedule)
        self._removed_site, self._step_counts, self.sites = removed_site, Counter(), {}

    def in_place_of(self, verb, rank, turn):
        label = verb.label
        rings_doorbell = isinstance(verb, verbs.Post) and np.any(verb.qps.via_nic(rank, verb.peers) & verb.ring)
        self._step_counts[rank, turn.position, label] += 1
        if not (
            rings_doorbell
            or isinstance(verb, verbs.RingDoorbell | verbs.Wait | verbs.Flush | verbs.Barrier | verbs.Reset)
        ):
            return [verb]
        step = f"doorbell of {label}" if rings_doorbell else label
        site = f"{turn.call.name}: {step} #{self._step_counts[rank, turn.position, label]}"
        self.sites[site] = None
        if site != self._removed_site:
            return [verb]
        return [replace(verb, ring=False)] if rings_doorbell else []


def find_sites(job):
    world = MutantWorld(job, None)
    run_protocol(job, libraries.find(job.stack.library), world)
    return list(world.sites)


def is_caught(job, site, schedules):
    """Returns whether the job fails without the step at `site`, in the timed run or under any of `schedules`."""
    library = libraries.find(job.stack.library)
    seeds = [None, *range(schedules)]
    with paused_garbage_collection():
        return any(run_protocol(job, library, MutantWorld(job, seed, site)).outcome != "ok" for seed in seeds)

"""Mutants of the shipped programs. Each mutant lacks one doorbell, wait, barrier or reset."""

from collections import Counter
from dataclasses import replace

import numpy as np

from epsim import libraries
from epsim._util.garbage_collection import paused_garbage_collection
from epsim.backends.sim.predict import run_protocol
from epsim.engine import verbs
from epsim.engine.world import World


class _Mutator:
    """Records every site at which a step could be removed, and removes the step at `removed_site`.

    A site is named by its call, its step's label, and that step's number among the call's steps with the same label.
    """

    def __init__(self, removed_site):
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


def remove_step(world, site):
    """Makes the world leave out the step at `site`, and returns it."""
    mutator, in_place_of = _Mutator(site), world.in_place_of
    world.in_place_of = lambda verb, *at: [
        new for each in mutator.in_place_of(verb, *at) for new in in_place_of(each, *at)
    ]
    return world


def find_sites(job):
    world, mutator = World(job), _Mutator(None)
    world.in_place_of = mutator.in_place_of
    run_protocol(job, libraries.find(job.stack.library), world)
    return list(mutator.sites)


def is_caught(job, site, schedules):
    """Returns whether the job fails without the step at `site`, in the timed run or under any of `schedules`."""
    library = libraries.find(job.stack.library)
    seeds = [None, *range(schedules)]
    with paused_garbage_collection():
        worlds = (remove_step(World(job, schedule=seed), site) for seed in seeds)
        return any(run_protocol(job, library, world).outcome != "ok" for world in worlds)

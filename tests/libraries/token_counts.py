"""Counts, one at a time, the tokens that each way of sending puts between each pair of ranks.

A formula takes a job and a phase, and yields a `(source, target, by_nic)` for each token that is sent.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ProgramCase:
    keys: dict
    """The scenario keys that select the program, on hardware where it runs."""
    formula: Callable
    extra_token_bytes: Callable = lambda shape: 0
    """The bytes that a token carries besides its values, scales, indices and weights."""
    extra_call_bytes: Callable = lambda shape: 0
    """The bytes that a rank may send in a call besides its tokens and the counts of a first dispatch."""


def count_tokens(job, formula, phase):
    """Returns the tokens between each pair of ranks, as `[by_nic][source][target]`."""
    counts = np.zeros((2, job.workload.ep, job.workload.ep))
    for source, target, by_nic in formula(job, phase):
        counts[int(by_nic), source, target] += source != target
    return counts


def hop(job, phase, source, target):
    """Returns a hop of dispatch, or the same hop backwards for combine."""
    by_nic = job.topology.peer_domain[source] != job.topology.peer_domain[target]
    return (source, target, by_nic) if phase == "dispatch" else (target, source, by_nic)


def tokens_of(job):
    """Yields each token's rank, and the ranks of the experts that it selects."""
    for source, tokens in enumerate(job.routing.expert_ranks.tolist()):
        for targets in tokens:
            yield source, targets


def per_selection(job, phase):
    for source, targets in tokens_of(job):
        yield from (hop(job, phase, source, target) for target in targets)


def per_rank(job, phase):
    for source, targets in tokens_of(job):
        yield from (hop(job, phase, source, target) for target in set(targets))


def forwarded(job, phase):
    """A token goes once to the rank on its rail in each NVLink domain, and from there once to each rank."""
    size = job.topology.nvlink_domain_size
    for source, targets in tokens_of(job):
        for domain in {target // size for target in targets}:
            yield hop(job, phase, source, domain * size + source % size)
        for target in set(targets):
            yield hop(job, phase, target // size * size + source % size, target)


def all_by_nic(formula):
    return lambda job, phase: ((source, target, True) for source, target, _ in formula(job, phase))

"""Chooses the experts that each token selects, from a seed. The simulator and the GPU backend use the same routing."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.random import Generator

from epsim._util.arrays import Floats, Ints, cache_sized_slices
from epsim._util.units_and_rounding import ceil_div
from epsim.job.workload.expert_balancing import logical_to_physical, rebalance_experts
from epsim.job.workload.expert_sampling import select_by_rejection_sampling, select_by_score, select_by_weight
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_copies import (
    ShortInts,
    TokenCopies,
    count_values,
    make_copies_per_selection,
    make_deduplicated_copies,
)

_REBALANCE_WINDOW_TOKENS = 16384
"""The number of tokens from which rebalancing estimates the experts' load, if no file gives it."""
_MAX_SCORED_EXPERTS = 1024
"""Up to this number, experts of unequal popularity are all scored for each token. A seed's routing depends on it."""


@dataclass(frozen=True, eq=False)
class TokenRouting:
    """The experts that every rank's tokens select, and the copies of tokens to send. This is `job.routing`."""

    selected: ShortInts
    """The physical experts, as ranks x tokens x top-k. Each element is a *selection*, whose id is its flat index."""
    local_experts: int
    """The number of physical experts per rank."""
    _node_counts_cache: dict[int, Ints] = field(default_factory=dict)

    @cached_property
    def topk_idx(self) -> Ints:
        """`selected` in 64 bits. Users' protocols read this one, since arithmetic on 16 bits would overflow."""
        return self.selected.astype(np.int64)

    @cached_property
    def expert_ranks(self) -> Ints:
        """The rank that holds each selection's expert, as ranks x tokens x top-k."""
        return self.per_selection.target.reshape(self.selected.shape)

    @cached_property
    def per_selection(self) -> TokenCopies:
        """The copies to send if a token goes separately to each expert that it selects."""
        return make_copies_per_selection(self.selected, self.local_experts)

    @cached_property
    def per_rank(self) -> TokenCopies:
        """The copies to send if a token goes to a rank only once, however many of that rank's experts it selects."""
        return make_deduplicated_copies(self.selected, self.local_experts)

    @cached_property
    def max_over_mean_load(self) -> float:
        """The number of selections that the busiest rank receives, divided by the mean over all ranks."""
        by_expert = count_values(self.selected.ravel(), int(self.selected.max()) + 1)
        load = np.bincount(np.arange(len(by_expert)) // self.local_experts, by_expert, len(self.selected))
        return float(load.max() / load.mean())

    def node_counts(self, ranks_per_node: int) -> Ints:
        """Returns how many of each rank's tokens select at least one expert on each node, as ranks x nodes."""
        if ranks_per_node == 1:
            return self.per_rank.counts
        if ranks_per_node not in self._node_counts_cache:
            counts = make_deduplicated_copies(self.selected, self.local_experts * ranks_per_node).counts
            self._node_counts_cache[ranks_per_node] = counts[:, : len(counts) // ranks_per_node].copy()
        return self._node_counts_cache[ranks_per_node]


@lru_cache(maxsize=1)
def route_tokens(shape: WorkloadShape) -> TokenRouting:
    """Returns the routing of every rank's tokens. The experts must divide evenly among the ranks.

    In an Engram fetch, each rank's table takes the place of one expert.
    """
    if shape.entries_per_token:
        return TokenRouting(_select_entry_owners(shape), 1)
    selected = _select_logical_experts(shape, shape.ep * shape.tokens).reshape(shape.ep, shape.tokens, shape.topk)
    if shape.slots or shape.balanced_over_nodes:
        selected = logical_to_physical(selected, _place_experts(shape))
    if shape.padding_tokens:
        # A padding token has the same score for every expert, so top-k returns the first experts.
        selected[:, -shape.padding_tokens :] = np.arange(shape.topk)
    return TokenRouting(selected, shape.local_experts)


def _select_logical_experts(shape: WorkloadShape, num_tokens: int) -> ShortInts:
    """Returns the logical experts that the tokens select, as tokens x top-k. Balanced routing returns them flat."""
    rng = np.random.default_rng(shape.seed)
    if shape.routing == "balanced":
        return _select_balanced(shape, rng)
    if shape.load and shape.load.routes:
        recorded = np.frombuffer(shape.load.routes, np.int16).reshape(-1, shape.topk)
        return recorded[rng.permutation(max(num_tokens, len(recorded)))[:num_tokens] % len(recorded)]
    # Rejection sampling needs equally popular experts, and is slow if a token takes over half of those open to it.
    is_uneven = bool(shape.load or shape.skew)
    if not is_uneven and 2 * shape.topk <= shape.topk_groups * shape.logical_experts // shape.groups:
        return select_by_rejection_sampling(shape, num_tokens, rng)
    if shape.load:
        log_weights = _recorded_log_weights(np.array(shape.load.counts), shape.topk)
    else:
        log_weights = _zipf_log_weights(shape.logical_experts, shape.skew, rng)
    select = select_by_weight if is_uneven and shape.logical_experts > _MAX_SCORED_EXPERTS else select_by_score
    return select(shape, log_weights, num_tokens, rng)


def _place_experts(shape: WorkloadShape) -> Ints:
    """Returns the logical expert in each physical slot, from the scenario's placement or else by rebalancing."""
    if shape.slots:
        return np.array(shape.slots)
    load = np.zeros(shape.logical_experts)
    counts = (
        shape.load.counts
        if shape.load
        else np.bincount(_select_logical_experts(shape, _REBALANCE_WINDOW_TOKENS).ravel())
    )
    load[: len(counts)] = counts
    return rebalance_experts(
        load, num_slots=shape.experts, num_ranks=shape.ep, num_groups=shape.groups, num_nodes=shape.balanced_over_nodes
    )


def _select_entry_owners(shape: WorkloadShape) -> ShortInts:
    """Returns the rank that owns each entry that an Engram fetch requests, as ranks x tokens x entries."""
    rng = np.random.default_rng(shape.seed)
    num_requests, sizes = shape.tokens * shape.entries_per_token, (shape.ep, shape.tokens, shape.entries_per_token)
    if shape.routing == "balanced":
        return np.tile((np.arange(num_requests) % shape.ep).astype(np.int16), shape.ep).reshape(sizes)
    popularity = np.exp(_zipf_log_weights(shape.ep, shape.skew, rng))
    owners = np.empty(shape.ep * num_requests, np.int16)
    for block in cache_sized_slices(len(owners)):
        owners[block] = rng.choice(shape.ep, len(owners[block]), p=popularity / popularity.sum())
    return owners.reshape(sizes)


def _zipf_log_weights(count: int, skew: float, rng: Generator) -> Floats:
    """Returns the logarithms of `count` weights that follow Zipf's law with exponent `skew`, in a random order."""
    return -skew * np.log(rng.permutation(count) + 1.0)


def _recorded_log_weights(counts: Floats, topk: int) -> Floats:
    """Returns the logarithms of the weights under which each expert gets its recorded share of the selections.

    A token selects an expert at most once, so an expert of weight w is selected with a probability close to
    1 - exp(-w), and not w. This function inverts that formula.
    """
    probability = np.clip(counts * topk / counts.sum(), 1e-12, 1 - 1e-6)
    return np.log(-np.log1p(-probability))


def _select_balanced(shape: WorkloadShape, rng: Generator) -> ShortInts:
    """Assigns selections to ranks in round-robin order, so a token goes to min(ep, topk) ranks and loads are equal."""
    period = rng.permutation(shape.ep) * shape.local_experts + np.arange(shape.local_experts)[:, np.newaxis]
    num_selections = shape.ep * shape.tokens * shape.topk
    return np.tile(period.ravel().astype(np.int16), ceil_div(num_selections, period.size))[:num_selections]

"""Chooses the experts that each token selects, from a seed. The simulator and the GPU backend use the same routing."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints
from epsim.job.workload.expert_balancing import logical_to_physical, rebalance_experts
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_copies import TokenCopies, make_copies_per_selection, make_deduplicated_copies

_REBALANCE_WINDOW_TOKENS = 16384
"""The number of tokens from which rebalancing estimates the experts' load, if no file gives it."""
_TOKENS_PER_SAMPLING_BLOCK = 2**18
"""This bounds the size of temporary arrays. Changing it would change the routing that a seed gives."""


@dataclass(frozen=True, eq=False)
class TokenRouting:
    """The experts that every rank's tokens select, and the copies of tokens to send. This is `job.routing`."""

    topk_idx: Ints
    """The physical experts, as ranks x tokens x top-k. Each element is a *selection*, whose id is its flat index."""
    local_experts: int
    """The number of physical experts per rank."""
    _node_counts_cache: dict[int, Ints] = field(default_factory=dict)

    @cached_property
    def expert_ranks(self) -> Ints:
        """The rank that holds each selection's expert, as ranks x tokens x top-k."""
        return self.topk_idx // self.local_experts

    @cached_property
    def per_selection(self) -> TokenCopies:
        """The copies to send if a token goes separately to each expert that it selects."""
        return make_copies_per_selection(self.expert_ranks)

    @cached_property
    def per_rank(self) -> TokenCopies:
        """The copies to send if a token goes to a rank only once, however many of that rank's experts it selects."""
        return make_deduplicated_copies(self.topk_idx, self.local_experts)

    @property
    def max_over_mean_load(self) -> float:
        """The number of selections that the busiest rank receives, divided by the mean over all ranks."""
        load = np.bincount(self.expert_ranks.ravel(), minlength=len(self.topk_idx))
        return float(load.max() / load.mean())

    def node_counts(self, ranks_per_node: int) -> Ints:
        """Returns how many of each rank's tokens select at least one expert on each node, as ranks x nodes."""
        if ranks_per_node == 1:
            return self.per_rank.counts
        if ranks_per_node not in self._node_counts_cache:
            counts = make_deduplicated_copies(self.topk_idx, self.local_experts * ranks_per_node).counts
            self._node_counts_cache[ranks_per_node] = counts[:, : len(counts) // ranks_per_node]
        return self._node_counts_cache[ranks_per_node]


@lru_cache(maxsize=1)
def route_tokens(shape: WorkloadShape) -> TokenRouting:
    """Returns the routing of every rank's tokens. The experts must divide evenly among the ranks."""
    topk_idx = _select_logical_experts(shape, shape.ep * shape.tokens).reshape(shape.ep, shape.tokens, shape.topk)
    if shape.slots or shape.balanced_over_nodes:
        topk_idx = logical_to_physical(topk_idx, _place_experts(shape))
    if shape.padding_tokens:
        # A padding token has the same score for every expert, so top-k returns the first experts.
        topk_idx[:, -shape.padding_tokens :] = np.arange(shape.topk)
    return TokenRouting(topk_idx, shape.local_experts)


def _select_logical_experts(shape: WorkloadShape, num_tokens: int) -> Ints:
    """Returns the logical experts that the tokens select, as tokens x top-k. Balanced routing returns them flat."""
    rng = np.random.default_rng(shape.seed)
    if shape.routing == "balanced":
        return _select_balanced(shape, rng)
    if shape.load and shape.load.routes:
        recorded = np.frombuffer(shape.load.routes, np.int16).reshape(-1, shape.topk)
        return recorded[rng.permutation(max(num_tokens, len(recorded)))[:num_tokens] % len(recorded)].astype(np.int64)
    # Rejection sampling needs equally popular experts, and is slow if a token takes over half of those open to it.
    if shape.load or shape.skew or 2 * shape.topk > shape.topk_groups * shape.logical_experts // shape.groups:
        return select_by_score(shape, num_tokens, rng)
    return select_by_rejection_sampling(shape, num_tokens, rng)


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


def select_entry_owners(shape: WorkloadShape) -> Ints:
    """Returns the rank that owns each entry that an Engram fetch requests, as ranks x requests."""
    rng = np.random.default_rng(shape.seed)
    num_requests = shape.tokens * shape.entries_per_token
    if shape.routing == "balanced":
        return np.tile(np.arange(num_requests) % shape.ep, (shape.ep, 1))
    popularity = np.exp(_zipf_log_weights(shape.ep, shape.skew, rng))
    return rng.choice(shape.ep, (shape.ep, num_requests), p=popularity / popularity.sum())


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


def _select_balanced(shape: WorkloadShape, rng: Generator) -> Ints:
    """Assigns selections to ranks in round-robin order, so a token goes to min(ep, topk) ranks and loads are equal."""
    cycle, position = np.divmod(np.arange(shape.ep * shape.tokens * shape.topk), shape.ep)
    return rng.permutation(shape.ep)[position] * shape.local_experts + cycle % shape.local_experts


def select_by_score(shape: WorkloadShape, num_tokens: int, rng: Generator) -> Ints:
    """Selects logical experts as a router does, and returns them as tokens x top-k.

    It scores every expert, keeps the groups whose best scores are highest, and takes the top-k experts in them.
    """
    num_experts = shape.logical_experts
    if shape.load:
        log_weights = _recorded_log_weights(np.array(shape.load.counts), shape.topk)
    else:
        log_weights = _zipf_log_weights(num_experts, shape.skew, rng)
    topk_idx = np.empty((num_tokens, shape.topk), np.int64)
    for block in np.array_split(topk_idx, 1 + num_tokens * num_experts // 2**22):
        # With Gumbel noise, the top-k scores are a weighted sample without replacement.
        scores = log_weights + rng.gumbel(size=(len(block), num_experts))
        scores_by_group = scores.reshape(len(block), shape.groups, -1)
        dropped_groups = np.argsort(scores_by_group.max(axis=2), axis=1)[:, : shape.groups - shape.topk_groups]
        scores_by_group[np.arange(len(block))[:, np.newaxis], dropped_groups] = -np.inf
        block[:] = np.argpartition(scores, -shape.topk, axis=1)[:, -shape.topk :]
    return topk_idx


def select_by_rejection_sampling(shape: WorkloadShape, num_tokens: int, rng: Generator) -> Ints:
    """Samples what `select_by_score` does without skew, at a cost that does not grow with the number of experts.

    With equal weights, the order of the experts by score is a random order. So it is enough to draw experts at random,
    and to reject one that the token already has or that would exceed its group limit.
    """
    topk_idx = np.empty((num_tokens, shape.topk), np.int64)
    for start in range(0, num_tokens, _TOKENS_PER_SAMPLING_BLOCK):
        block = topk_idx[start : start + _TOKENS_PER_SAMPLING_BLOCK]
        block[:] = _sample_block(shape, len(block), rng).T
    return topk_idx


def _sample_block(shape: WorkloadShape, num_tokens: int, rng: Generator) -> NDArray[np.int16]:
    """Returns the logical experts of one block of tokens, as top-k x tokens."""
    experts_per_group = shape.logical_experts // shape.groups
    has_group_limit = shape.topk_groups < shape.groups
    selected, groups = np.empty((2, shape.topk, num_tokens), np.int16)
    num_groups_used = np.zeros(num_tokens, np.int16)
    for k in range(shape.topk):
        pending = np.arange(num_tokens)
        while len(pending):
            # The first round covers every token, and a slice is much faster than indices.
            tokens = slice(None) if len(pending) == num_tokens else pending
            earlier = _columns(selected[:k], tokens)
            drawn = rng.integers(shape.logical_experts, size=len(pending), dtype=np.int16)
            is_rejected = (earlier == drawn).any(axis=0)
            if has_group_limit:
                groups[k][tokens] = drawn_groups = drawn // experts_per_group
                is_new_group = ~(_columns(groups[:k], tokens) == drawn_groups).any(axis=0)
                is_rejected |= is_new_group & (num_groups_used[tokens] == shape.topk_groups)
                num_groups_used[tokens] += is_new_group & ~is_rejected
            selected[k][tokens] = drawn
            pending = pending[is_rejected]
    return selected


def _columns(rows: NDArray[np.int16], columns: Ints | slice) -> NDArray[np.int16]:
    return rows[:, columns] if isinstance(columns, slice) else rows.take(columns, axis=1)

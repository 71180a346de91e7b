"""Seeded token routing: the experts that each token selects. Both backends take their routes from here."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from epsim._util.arrays import Floats, Ints
from epsim.job.workload.expert_balancing import balance, to_physical
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_copies import Copies, copies_of, distinct_copies

_WINDOW_TOKENS = 16384
"""What rebalancing sees of a load that no file gives."""
_DRAWN_TOGETHER = 2**18
"""Tokens. It bounds the temporaries, and a change would change the routes that a seed gives."""


@dataclass(frozen=True, eq=False)
class Routing:
    topk_idx: Ints
    """Ranks x tokens x top-k. An element is a *selection*, and its flat index is its id."""
    local_experts: int
    _node_counts: dict[int, Ints] = field(default_factory=dict)

    @cached_property
    def expert_ranks(self) -> Ints:
        """The rank that holds each selection's expert."""
        return self.topk_idx // self.local_experts

    @cached_property
    def per_selection(self) -> Copies:
        return copies_of(self.expert_ranks)

    @cached_property
    def per_rank(self) -> Copies:
        """A token goes once to a rank, however many of its experts it selects."""
        return distinct_copies(self.topk_idx, self.local_experts)

    @property
    def max_over_mean_load(self) -> float:
        """The selections that the busiest rank serves, over the mean."""
        load = np.bincount(self.expert_ranks.ravel(), minlength=len(self.topk_idx))
        return float(load.max() / load.mean())

    def node_counts(self, ranks_per_node: int) -> Ints:
        """Ranks x nodes: how many of a rank's tokens select an expert on each node."""
        if ranks_per_node == 1:
            return self.per_rank.counts
        if ranks_per_node not in self._node_counts:
            counts = distinct_copies(self.topk_idx, self.local_experts * ranks_per_node).counts
            self._node_counts[ranks_per_node] = counts[:, : len(counts) // ranks_per_node]
        return self._node_counts[ranks_per_node]


@lru_cache(maxsize=1)
def route(shape: WorkloadShape) -> Routing:
    """Routes every rank's tokens. The experts must divide evenly among the ranks."""
    topk_idx = _select(shape, shape.ep * shape.tokens).reshape(shape.ep, shape.tokens, shape.topk)
    if shape.slots or shape.balanced_over_nodes:
        topk_idx = to_physical(topk_idx, _slots(shape))
    if shape.padding_tokens:
        # Padding rows have equal scores, so each takes the first experts.
        topk_idx[:, -shape.padding_tokens :] = np.arange(shape.topk)
    return Routing(topk_idx, shape.local_experts)


def _select(shape: WorkloadShape, num_tokens: int) -> Ints:
    """Logical experts: tokens x top-k."""
    rng = np.random.default_rng(shape.seed)
    if shape.routing == "balanced":
        return _balanced(shape, rng)
    if shape.load and shape.load.routes:
        recorded = np.frombuffer(shape.load.routes, np.int16).reshape(-1, shape.topk)
        return recorded[rng.permutation(max(num_tokens, len(recorded)))[:num_tokens] % len(recorded)].astype(np.int64)
    if shape.load or shape.skew or 2 * shape.topk > shape.topk_groups * shape.logical_experts // shape.groups:
        return select_by_score(shape, num_tokens, rng)
    return select_by_drawing(shape, num_tokens, rng)


def _slots(shape: WorkloadShape) -> Ints:
    if shape.slots:
        return np.array(shape.slots)
    counts = np.zeros(shape.logical_experts)
    seen = shape.load.counts if shape.load else np.bincount(_select(shape, _WINDOW_TOKENS).ravel())
    counts[: len(seen)] = seen
    return balance(counts, slots=shape.experts, ranks=shape.ep, groups=shape.groups, nodes=shape.balanced_over_nodes)


def entry_owners(shape: WorkloadShape) -> Ints:
    """For an Engram fetch, the rank that owns each entry asked for: ranks x requests."""
    rng = np.random.default_rng(shape.seed)
    requests = shape.tokens * shape.entries_per_token
    if shape.routing == "balanced":
        return np.tile(np.arange(requests) % shape.ep, (shape.ep, 1))
    popularity = np.exp(_log_popularity(shape.ep, shape.skew, rng))
    return rng.choice(shape.ep, (shape.ep, requests), p=popularity / popularity.sum())


def _log_popularity(count: int, skew: float, rng: Generator) -> Floats:
    """Zipf's law with exponent `skew`, in a random order."""
    return -skew * np.log(rng.permutation(count) + 1.0)


def _recorded_bias(counts: Floats, topk: int) -> Floats:
    """Scores under which each expert gets its recorded share.

    A token selects an expert at most once, so one of weight w is selected with a chance near 1 - exp(-w), not w.
    """
    chance = np.clip(counts * topk / counts.sum(), 1e-12, 1 - 1e-6)
    return np.log(-np.log1p(-chance))


def _balanced(shape: WorkloadShape, rng: Generator) -> Ints:
    """Deals selections to the ranks in turn, so a token goes to min(ep, topk) ranks and the loads are equal."""
    turn, seat = np.divmod(np.arange(shape.ep * shape.tokens * shape.topk), shape.ep)
    return rng.permutation(shape.ep)[seat] * shape.local_experts + turn % shape.local_experts


def select_by_score(shape: WorkloadShape, num_tokens: int, rng: Generator) -> Ints:
    """As a router does: score all experts, keep the groups with the best top score, and take the best in them."""
    experts = shape.logical_experts
    if shape.load:
        bias = _recorded_bias(np.array(shape.load.counts), shape.topk)
    else:
        bias = _log_popularity(experts, shape.skew, rng)
    topk_idx = np.empty((num_tokens, shape.topk), np.int64)
    for chunk in np.array_split(topk_idx, 1 + num_tokens * experts // 2**22):
        # With Gumbel noise, the best scores are a draw by popularity without replacement.
        scores = bias + rng.gumbel(size=(len(chunk), experts))
        grouped = scores.reshape(len(chunk), shape.groups, -1)
        dropped = np.argsort(grouped.max(axis=2), axis=1)[:, : shape.groups - shape.topk_groups]
        grouped[np.arange(len(chunk))[:, np.newaxis], dropped] = -np.inf
        chunk[:] = np.argpartition(scores, -shape.topk, axis=1)[:, -shape.topk :]
    return topk_idx


def select_by_drawing(shape: WorkloadShape, num_tokens: int, rng: Generator) -> Ints:
    """The same distribution without skew, at a cost that does not grow with the number of experts.

    Walking the experts from the best score down is drawing them at random, and skipping those already
    taken and those that would open one group too many.
    """
    topk_idx = np.empty((num_tokens, shape.topk), np.int64)
    for start in range(0, num_tokens, _DRAWN_TOGETHER):
        block = topk_idx[start : start + _DRAWN_TOGETHER]
        block[:] = _draw(shape, len(block), rng).T
    return topk_idx


def _draw(shape: WorkloadShape, num_tokens: int, rng: Generator) -> NDArray[np.int16]:
    """Top-k x tokens."""
    per_group = shape.logical_experts // shape.groups
    limited = shape.topk_groups < shape.groups
    chosen = np.empty((shape.topk, num_tokens), np.int16)
    opened = np.zeros(num_tokens, np.int16)
    for k in range(shape.topk):
        tokens = np.arange(num_tokens)
        while len(tokens):
            earlier = chosen[:k] if len(tokens) == num_tokens else chosen[:k].take(tokens, axis=1)
            drawn = rng.integers(shape.logical_experts, size=len(tokens), dtype=np.int16)
            refused = (earlier == drawn).any(axis=0)
            if limited:
                opens = ~(earlier // per_group == drawn // per_group).any(axis=0)
                refused |= opens & (opened[tokens] == shape.topk_groups)
                opened[tokens] += opens & ~refused
            chosen[k][tokens] = drawn
            tokens = tokens[refused]
    return chosen

"""Compares the ways of drawing a token's experts with slow references."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from epsim.job.workload.expert_sampling import select_by_rejection_sampling, select_by_score, select_by_weight
from epsim.job.workload.shape import WorkloadShape
from tests.helpers import job


def make_shape(experts, topk, groups=1, topk_groups=1):
    sizes = {"experts": experts, "topk": topk, "groups": groups, "topk_groups": topk_groups}
    return WorkloadShape(mode="normal", ep=1, tokens=1, max_tokens=1, hidden=1, **sizes)


def route(shape, experts_by_score):
    """Returns the experts that a router takes from those that it is given in order."""
    group_size = shape.experts // shape.groups
    groups = [*dict.fromkeys(expert // group_size for expert in experts_by_score)][: shape.topk_groups]
    return frozenset([expert for expert in experts_by_score if expert // group_size in groups][: shape.topk])


@pytest.mark.parametrize("select", [select_by_score, select_by_weight])
@pytest.mark.parametrize("sizes", [(6, 3), (6, 3, 3, 2), (6, 2, 2, 1), (6, 2, 3, 2), (6, 4, 3, 2)])
def test_each_set_of_experts_has_the_probability_of_the_orders_that_give_it(select, sizes):
    shape, weights, num_tokens = make_shape(*sizes), np.array([3, 20, 1, 6, 2, 9.0]), 40_000
    expected = Counter()
    for order in permutations(range(6)):
        in_order = weights[list(order)]
        expected[route(shape, order)] += np.prod(in_order / in_order[::-1].cumsum()[::-1])
    selected = select(shape, np.log(weights), num_tokens, np.random.default_rng(0))
    found = Counter(map(frozenset, selected.tolist()))
    assert found.keys() <= expected.keys()
    for experts, probability in expected.items():
        assert found[experts] == pytest.approx(probability * num_tokens, abs=1 + 4 * (probability * num_tokens) ** 0.5)


@pytest.mark.parametrize("skew", [0.5, 2, 100])
@pytest.mark.parametrize("groups", [(1, 1), (8, 4)])
def test_drawing_by_weight_loads_each_expert_as_scoring_does(skew, groups):
    shape, rng = make_shape(256, 8, *groups), np.random.default_rng(0)
    log_weights = -skew * np.log(rng.permutation(256) + 1)
    scored, drawn = (
        np.bincount(select(shape, log_weights, 8000, rng).ravel(), minlength=256)
        for select in (select_by_score, select_by_weight)
    )
    assert (np.abs(scored - drawn) <= 4.5 * np.sqrt(scored + drawn)).all()


def test_the_steepest_skew_over_the_most_experts_selects_the_most_popular():
    selected = job(ep=8, tokens=64, experts=16384, groups=1, skew=100).routing.topk_idx.reshape(-1, 8)
    # The ninth expert has (8/9)^100 of the eighth's weight, which is 8 in a million.
    assert len(np.unique(selected)) == 8
    assert (np.diff(np.sort(selected)) > 0).all()


@pytest.mark.parametrize("skew", [0, 1, 100])
def test_scoring_takes_the_experts_that_gumbel_noise_from_the_same_seed_gives(skew):
    shape, log_weights = make_shape(1024, 8, 8, 4), -skew * np.log(np.random.default_rng(0).permutation(1024) + 1)
    scores = log_weights + np.random.default_rng(1).gumbel(size=(100, 1024))
    selected = select_by_score(shape, log_weights, 100, np.random.default_rng(1))
    assert [*map(frozenset, selected.tolist())] == [route(shape, order) for order in np.argsort(-scores).tolist()]


@pytest.mark.parametrize("sizes", [(16, 6), (32, 6, 8, 3)])
def test_rejection_sampling_uses_a_seeds_numbers_as_a_loop_over_the_tokens_does(sizes):
    shape, rng, tokens = make_shape(*sizes), np.random.default_rng(0), [[] for _ in range(200)]
    for k in range(shape.topk):
        while pending := [token for token in tokens if len(token) == k]:
            drawn = rng.integers(shape.experts, size=len(pending), dtype=np.int16).tolist()
            for token, expert in zip(pending, drawn, strict=True):
                groups = {each * shape.groups // shape.experts for each in [*token, expert]}
                if expert not in token and len(groups) <= shape.topk_groups:
                    token.append(expert)
    assert select_by_rejection_sampling(shape, 200, np.random.default_rng(0)).tolist() == tokens

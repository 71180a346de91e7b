"""Tests the experts that tokens select under each kind of routing, with rebalancing and with a placement."""

import json
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.job.workload.expert_balancing import rebalance_experts
from epsim.job.workload.expert_sampling import select_by_rejection_sampling, select_by_score
from tests.helpers import job, run

SMALL_WORKLOAD = {"model": None, "hidden": 2048, "experts": 8, "topk": 2, "ep": 4, "mode": "low_latency"}

COUNTS_BY_LAYER = [[0] * 8, [1] * 8, [8, 4, 1, 1, 1, 1, 2, 2], [30, 10, 1, 1, 1, 1, 1, 1]]


def count_distinct(values):
    """Returns the number of distinct values that each token has along the last axis."""
    return 1 + np.count_nonzero(np.diff(np.sort(values, axis=-1), axis=-1), axis=-1)


def write_json(folder, value):
    (path := folder / "load.json").write_text(json.dumps(value))
    return str(path)


@given(
    st.sampled_from(["uniform", "balanced", "skewed"]), st.sampled_from([1, 2, 8]), st.integers(1, 4), st.integers(1, 8)
)
def test_a_token_never_selects_an_expert_twice(routing, ep, local_experts, topk):
    experts = ep * local_experts
    topk = min(topk, experts)
    topk_idx = job(model=None, hidden=2048, ep=ep, experts=experts, topk=topk, routing=routing).routing.topk_idx
    assert (count_distinct(topk_idx) == topk).all()
    assert 0 <= topk_idx.min() <= topk_idx.max() < experts


def test_uniform_routing_reaches_the_expected_number_of_ranks():
    ranks = job(ep=8, tokens=2048, routing="uniform").routing.expert_ranks
    assert count_distinct(ranks).mean() == pytest.approx(8 * (1 - comb(224, 8) / comb(256, 8)), rel=0.01)


@pytest.mark.parametrize("ep", [4, 32])
def test_balanced_routing_loads_all_ranks_equally(ep):
    ranks = job(ep=ep, routing="balanced").routing.expert_ranks
    assert (count_distinct(ranks) == min(ep, 8)).all()
    assert set(np.bincount(ranks.ravel())) == {128 * 8}


@pytest.mark.parametrize("routing", [None, "skewed"])
def test_a_deepseek_v3_token_selects_at_most_four_groups(routing):
    assert count_distinct(job(ep=8, routing=routing).routing.topk_idx // 32).max() == 4


def test_rejection_sampling_reaches_as_many_groups_as_scoring():
    shape, rng = job(ep=8).workload, np.random.default_rng(0)
    sampled = select_by_rejection_sampling(shape, 10_000, rng) // 32
    scored = select_by_score(shape, np.zeros(256), 10_000, rng) // 32
    assert count_distinct(sampled).mean() == pytest.approx(count_distinct(scored).mean(), rel=0.005)


def test_skew_follows_zipfs_law():
    topk_idx = job(
        model=None, hidden=2048, experts=4, topk=1, ep=4, tokens=8192, skew=1, mode="low_latency"
    ).routing.topk_idx
    shares = np.sort(np.bincount(topk_idx.ravel()))[::-1] / topk_idx.size
    assert shares == pytest.approx(np.array([12, 6, 4, 3]) / 25, abs=0.01)


def test_recorded_counts_give_each_expert_its_share_in_the_median_layer(tmp_path):
    loaded = job(**SMALL_WORKLOAD, tokens=8192, expert_load=write_json(tmp_path, {"logical_count": COUNTS_BY_LAYER}))
    assert loaded.workload.layer == 2
    shares = np.bincount(loaded.routing.topk_idx.ravel()) / loaded.routing.topk_idx.size
    assert shares == pytest.approx(np.array(COUNTS_BY_LAYER[2]) / 20, abs=0.03)
    assert loaded.routing.max_over_mean_load == pytest.approx(12 / 5, rel=0.06)


def test_recorded_routes_keep_each_tokens_experts_together(tmp_path):
    (path := tmp_path / "routes.jsonl").write_text('{"topk_ids": [0, 7]}\n{"topk_ids": [2, 3]}\n')
    topk_idx = job(**SMALL_WORKLOAD, expert_load=path).routing.topk_idx.reshape(-1, 2)
    assert [part.tolist() for part in np.unique(topk_idx, axis=0, return_counts=True)] == [[[0, 7], [2, 3]], [256, 256]]


def test_rebalancing_and_replicas_even_out_the_load(tmp_path):
    keys = SMALL_WORKLOAD | {"tokens": 4096, "expert_load": write_json(tmp_path, COUNTS_BY_LAYER), "layer": 2}
    # With two experts per rank, the busiest rank has at best 8 + 1 against a mean of 5.
    # With four replicas, every rank can have about 5.
    assert job(**keys, rebalance=True).routing.max_over_mean_load == pytest.approx(9 / 5, rel=0.06)
    replicated = job(**keys, redundant_experts=4)
    assert replicated.workload.experts == 12
    assert replicated.routing.max_over_mean_load < 1.15
    assert (count_distinct(replicated.routing.topk_idx) == 2).all()


def test_rebalancing_gives_the_placement_in_eplbs_readme():
    load = np.array([90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86.0])
    slots = rebalance_experts(load, num_slots=16, num_ranks=8, num_groups=4, num_nodes=2)
    assert slots.tolist() == [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]


def test_a_placement_splits_an_experts_tokens_among_its_replicas(tmp_path):
    placement = write_json(tmp_path, {"physical_to_logical_map": [[0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 7]]})
    logical = np.bincount(job(**SMALL_WORKLOAD).routing.topk_idx.ravel())
    physical = np.bincount(job(**SMALL_WORKLOAD, placement=placement).routing.topk_idx.ravel())
    assert physical[1:7].tolist() == logical[1:7].tolist()
    assert physical[[0, 8, 9, 10]] == pytest.approx(logical[0] / 4, abs=1)


def test_padding_tokens_all_go_to_rank_0_and_make_times_extrapolated():
    assert (job(ep=8, padding_tokens=28).routing.expert_ranks[:, 100:] == 0).all()
    assert (run(ep=8).evidence, run(ep=8, padding_tokens=28).evidence) == ("calibrated", "extrapolated")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer": 0}, "layers are 1 to 3"),
        ({"experts": 16}, "has 8 experts, but the model has 16"),
        ({"routing": "balanced"}, "need each other"),
        ({"padding_tokens": 129}, "only 128 tokens"),
        ({"mode": "engram"}, "has no experts"),
    ],
)
def test_a_load_that_does_not_match_the_workload_is_rejected(tmp_path, keys, message):
    with pytest.raises(epsim.InputError, match=message):
        job(**SMALL_WORKLOAD | keys, expert_load=write_json(tmp_path, COUNTS_BY_LAYER))

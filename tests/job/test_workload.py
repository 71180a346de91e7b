import json
from dataclasses import replace
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.inputs.readers.model_config import read_model_config
from epsim.job.workload.expert_balancing import balance
from epsim.job.workload.model_presets import PRESETS, Model
from epsim.job.workload.token_routing import select_by_drawing, select_by_score
from tests.helpers import job, run

CONFIG = {"hidden_size": 512, "n_routed_experts": 16, "num_experts_per_tok": 2, "num_hidden_layers": 6}


def distinct(values):
    """For each token."""
    return 1 + np.count_nonzero(np.diff(np.sort(values, axis=-1), axis=-1), axis=-1)


@given(
    st.sampled_from(["uniform", "balanced", "skewed"]), st.sampled_from([1, 2, 8]), st.integers(1, 4), st.integers(1, 8)
)
def test_a_token_never_selects_an_expert_twice(routing, ep, local_experts, topk):
    experts = ep * local_experts
    topk = min(topk, experts)
    topk_idx = job(model=None, hidden=2048, ep=ep, experts=experts, topk=topk, routing=routing).routing.topk_idx
    assert (distinct(topk_idx) == topk).all()
    assert 0 <= topk_idx.min() <= topk_idx.max() < experts


def test_uniform_routing_hits_the_expected_number_of_ranks():
    ranks = job(ep=8, tokens=2048, routing="uniform").routing.expert_ranks
    assert distinct(ranks).mean() == pytest.approx(8 * (1 - comb(224, 8) / comb(256, 8)), rel=0.01)


@pytest.mark.parametrize("ep", [4, 32])
def test_balanced_routing_loads_all_ranks_alike(ep):
    ranks = job(ep=ep, routing="balanced").routing.expert_ranks
    assert (distinct(ranks) == min(ep, 8)).all()
    assert set(np.bincount(ranks.ravel())) == {128 * 8}


@pytest.mark.parametrize("routing", [None, "skewed"])
def test_deepseek_v3_keeps_to_four_groups(routing):
    assert distinct(job(ep=8, routing=routing).routing.topk_idx // 32).max() == 4


def test_drawing_matches_a_routers_scoring():
    shape, rng = job(ep=8).workload, np.random.default_rng(0)
    drawn, scored = (select(shape, 10_000, rng) // 32 for select in (select_by_drawing, select_by_score))
    assert distinct(drawn).mean() == pytest.approx(distinct(scored).mean(), rel=0.005)


def test_skew_follows_zipfs_law():
    topk_idx = job(
        model=None, hidden=2048, experts=4, topk=1, ep=4, tokens=8192, skew=1, mode="low_latency"
    ).routing.topk_idx
    shares = np.sort(np.bincount(topk_idx.ravel()))[::-1] / topk_idx.size
    assert shares == pytest.approx(np.array([12, 6, 4, 3]) / 25, abs=0.01)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (
            CONFIG | {"first_k_dense_replace": 2, "n_group": 4, "topk_group": 2},
            {"moe_layers": 4, "groups": 4, "topk_groups": 2},
        ),
        (
            {"text_config": CONFIG | {"interleave_moe_layer_step": 2}, "vision_config": {"hidden_size": 9}},
            {"moe_layers": 3},
        ),
        (CONFIG | {"moe_latent_size": 128, "hybrid_override_pattern": "MEM*E"}, {"hidden": 128, "moe_layers": 2}),
        ({"d_model": 512, "n_layers": 6, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 2}}, {}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_layouts(tmp_path, config, changes, encoding):
    (tmp_path / "config.json").write_text(f"SomeConfig {json.dumps(config, indent=2)}", encoding, newline="\r\n")
    assert read_model_config(tmp_path) == replace(
        Model(hidden=512, experts=16, topk=2, moe_layers=6, num_layers=6), **changes
    )


@given(st.sampled_from(sorted(CONFIG)), st.none() | st.text() | st.floats() | st.integers() | st.lists(st.integers()))
def test_a_damaged_config_is_read_or_refused(tmp_path_factory, key, value):
    (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(CONFIG | {key: value}))
    try:
        model = read_model_config(path)
    except epsim.InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert min(model.hidden, model.experts, model.topk) > 0


def test_public_configs_read_as_labelled(shared):
    folder = shared / "inputs/model-config"
    for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
        right = entry["expected"]
        if not right["is_moe"]:
            with pytest.raises(epsim.InputError, match="dense model"):
                read_model_config(folder / name)
            continue
        model = Model(
            hidden=right.get("moe_latent_size", right["hidden"]),
            experts=right["routed_experts"],
            topk=right["topk"],
            moe_layers=right["moe_layers"],
            groups=right["n_group"] or 1,
            topk_groups=right["topk_group"] or 1,
            num_layers=right["num_layers"],
            moe_intermediate_size=right["moe_intermediate_size"],
            shared_experts=right["shared_experts"],
        )
        assert read_model_config(folder / name) == model == PRESETS.get(name.removesuffix(".json"), model)


SMALL = {"model": None, "hidden": 2048, "experts": 8, "topk": 2, "ep": 4, "mode": "low_latency"}
COUNTS = [[0] * 8, [1] * 8, [8, 4, 1, 1, 1, 1, 2, 2], [30, 10, 1, 1, 1, 1, 1, 1]]


def saved(folder, value, name="load.json"):
    (folder / name).write_text(json.dumps(value))
    return str(folder / name)


def test_counts_give_each_expert_its_share_in_the_median_layer(tmp_path):
    loaded = job(**SMALL, tokens=8192, expert_load=saved(tmp_path, {"logical_count": COUNTS}))
    assert loaded.workload.layer == 2
    shares = np.bincount(loaded.routing.topk_idx.ravel()) / loaded.routing.topk_idx.size
    assert shares == pytest.approx(np.array(COUNTS[2]) / 20, abs=0.03)
    assert loaded.routing.max_over_mean_load == pytest.approx(12 / 5, rel=0.06)


def test_recorded_routes_are_replayed_whole(tmp_path):
    (path := tmp_path / "routes.jsonl").write_text('{"topk_ids": [0, 7]}\n{"topk_ids": [2, 3]}\n')
    topk_idx = job(**SMALL, expert_load=path).routing.topk_idx.reshape(-1, 2)
    assert [part.tolist() for part in np.unique(topk_idx, axis=0, return_counts=True)] == [[[0, 7], [2, 3]], [256, 256]]


def test_rebalancing_and_replicas_even_the_load(tmp_path):
    keys = SMALL | {"tokens": 4096, "expert_load": saved(tmp_path, COUNTS), "layer": 2}
    # Packed in pairs, the best is 8 + 1 of a mean of 5. With four replicas, each rank can have about 5.
    assert job(**keys, rebalance=True).routing.max_over_mean_load == pytest.approx(9 / 5, rel=0.06)
    replicated = job(**keys, redundant_experts=4)
    assert replicated.workload.experts == 12
    assert replicated.routing.max_over_mean_load < 1.15
    assert (distinct(replicated.routing.topk_idx) == 2).all()


def test_balancing_gives_the_placement_in_eplbs_readme():
    load = np.array([90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86.0])
    slots = balance(load, slots=16, ranks=8, groups=4, nodes=2)
    assert slots.tolist() == [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]


def test_a_placement_splits_an_experts_tokens_among_its_replicas(tmp_path):
    placement = saved(tmp_path, {"physical_to_logical_map": [[0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 7]]})
    logical = np.bincount(job(**SMALL).routing.topk_idx.ravel())
    physical = np.bincount(job(**SMALL, placement=placement).routing.topk_idx.ravel())
    assert physical[1:7].tolist() == logical[1:7].tolist()
    assert physical[[0, 8, 9, 10]] == pytest.approx(logical[0] / 4, abs=1)


def test_padding_rows_all_go_to_rank_0_and_are_extrapolated():
    assert (job(ep=8, padding_tokens=28).routing.expert_ranks[:, 100:] == 0).all()
    assert (run(ep=8).evidence, run(ep=8, padding_tokens=28).evidence) == ("calibrated", "extrapolated")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer": 0}, "layers are 1 to 3"),
        ({"experts": 16}, "has 8 experts, and the model 16"),
        ({"routing": "balanced"}, "need each other"),
        ({"padding_tokens": 129}, "only 128 tokens"),
        ({"mode": "engram"}, "has no experts"),
    ],
)
def test_a_load_that_does_not_fit_is_refused(tmp_path, keys, message):
    with pytest.raises(epsim.InputError, match=message):
        job(**SMALL | keys, expert_load=saved(tmp_path, COUNTS))

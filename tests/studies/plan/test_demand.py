"""Tests `epsim plan` for a demand: the sizes of the two pools, and their cost."""

import json
import math

import pytest

PLAN = "plan --model qwen3-30b-a3b --library nccl-agrs --ep 8 --target-ms 20 --input-tokens 2000 --output-tokens 500"


def test_the_pools_serve_the_demand_and_are_paid_for_in_whole_nodes_or_racks(epsim, tmp_path):
    where = "--topology h200-ib --topology nvl72 --price h200-ib=2 --price nvl72=9 --requests-per-s 400 --ttft-ms 900"
    status, out, _ = epsim(*PLAN.split(), *where.split(), "--json", "--csv", tmp_path / "plan.csv")
    nodes, racks = json.loads(out)["recommendation"]
    for cluster in nodes, racks:
        for pool, tokens_per_s in (cluster["prefill"], 400 * 2000), (cluster["decode"], 400 * 500):
            assert pool["gpus"] == 8 * math.ceil(tokens_per_s / pool["tokens_s_gpu"] / 8)
        assert (cluster["prefill"]["ttft_ms"] <= 900, cluster["decode"]["tpot_ms"] <= 20) == (True, True)
    assert (status, nodes["gpus"]) == (0, nodes["prefill"]["gpus"] + nodes["decode"]["gpus"])
    assert (nodes["cost_per_hour"], nodes["racks"]) == (2 * nodes["gpus"], math.ceil(nodes["gpus"] / 32))
    assert nodes["cost_per_million_tokens"] == pytest.approx(2 * nodes["gpus"] / (3600 * 400 * 500) * 1e6)
    assert (racks["gpus"], racks["racks"], racks["cost_per_hour"]) == (72, 1, 648)
    assert racks["break_even_price"] == pytest.approx(nodes["cost_per_hour"] / 72)
    # A prompt waits for one step, takes one, and sends 2,000 x 98,304 bytes at 80% of 400 Gb/s.
    step_ms = 1e3 * nodes["prefill"]["tokens"] / nodes["prefill"]["tokens_s_gpu"]
    assert nodes["prefill"]["ttft_ms"] == pytest.approx(2 * step_ms + 4.9152)
    assert {row["context"] for row in json.loads(out)["candidates"]} == {2250}
    assert "prefill.groups" in (tmp_path / "plan.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "status", "sentence"),
    [
        (
            "--ttft-ms 900 --price 2 --currency EUR -v",
            0,
            "h200-ib is recommended for 1 requests/s: 16 GPUs in 1 rack, for 32.0 EUR per hour",
        ),
        ("--ttft-ms 900 --gpus 8", 1, "h200-ib needs 16 GPUs, which is more than --gpus."),
        ("--ttft-ms 5", 1, "In prefill, h200-ib misses the target at every batch: its shortest TTFT was"),
    ],
)
def test_the_answer_to_a_demand(epsim, flags, status, sentence):
    answer = epsim(*PLAN.split(), "--topology", "h200-ib", "--requests-per-s", 1, "--max-batch", 8, *flags.split())
    assert (answer[0], sentence in " ".join(answer[1].split())) == (status, True)


def test_a_pool_is_large_enough_for_its_network_to_carry_the_kv_cache(epsim):
    """100 prompts of 2,000 x 98,304 bytes are 157 Gb/s, and a node sends 80% of 25 Gb/s."""
    flags = "--topology h100-no-nic --requests-per-s 100 --ttft-ms 2000 --max-batch 64 --json"
    (cluster,) = json.loads(epsim(*PLAN.split(), *flags.split())[1])["recommendation"]
    assert cluster["prefill"]["gpus"] == cluster["decode"]["gpus"] == 8 * math.ceil(157.3 / 20)


def test_a_demand_far_below_one_node_has_a_certain_cost(epsim):
    flags = "--topology h200-ib --topology nvl72 --requests-per-s 1 --ttft-ms 900 --max-batch 8 --price 1 --json"
    _, rack = json.loads(epsim(*PLAN.split(), *flags.split())[1])["recommendation"]
    assert rack["ratio_range"] == pytest.approx([72 / 16, 72 / 16])

"""Tests the results and the input checks of `epsim sweep`."""

import json

import pytest

SWEEP_H100 = ["sweep", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "16"]


def json_rows(command_result):
    return json.loads(command_result[1])["rows"]


def test_half_the_nics_or_half_their_rate_nearly_doubles_the_time(epsim):
    cheaper_nics = "--vary", "cluster.nics_per_node=8,4", "--vary", "cluster.nic_gbit=40,20"
    assert [row["slowdown"] for row in json_rows(epsim(*SWEEP_H100, *cheaper_nics, "--json"))] == pytest.approx(
        [1, 2, 2, 4], rel=0.08
    )
    one_at_a_time = json_rows(epsim(*SWEEP_H100, *cheaper_nics, "--each", "--json"))
    assert [list(row["settings"].values()) for row in one_at_a_time] == [[8, 40], [4, 40], [8, 20]]


def test_a_sweep_says_where_the_bottleneck_moves(epsim):
    """PCIe gen5 carries 504 Gb/s."""
    out = epsim(*SWEEP_H100, "--vary", "cluster.nic_gbit=200,400,800,1600")[1]
    assert [line for line in out.splitlines() if "moves" in line] == [
        "The bottleneck moves from NIC to PCIe at nic_gbit=800."
    ]


def test_prefill_and_decode_have_their_own_baselines(epsim):
    """Normal mode stays on its rail, and low latency crosses the spines."""
    rows = json_rows(
        epsim(*SWEEP_H100, "--vary", "cluster.oversubscription=1,4", "--by", "workload.tokens=128,1024", "--json")
    )
    assert [row["limit"] for row in rows[:2]] == ["NIC", "spine"]
    assert rows[1]["slowdown"] > 2
    assert [row["slowdown"] for row in rows[2:]] == pytest.approx([1, 1], rel=0.01)


def test_ecmp_has_a_median_and_a_worst_over_its_seeds(epsim):
    request = *SWEEP_H100[:-1], 32, "--tokens", 32, "--vary", "cluster.network_routing=adaptive,ecmp"
    adaptive, ecmp = json_rows(epsim(*request, "--over", "cluster.ecmp_seed=0..2", "--json"))
    times_us = sorted(sample["total_us"] for sample in ecmp["samples"])
    assert (ecmp["total_us"], ecmp["worst_us"]) == (times_us[1], times_us[2])
    assert adaptive["worst_us"] == adaptive["total_us"] < times_us[0] < times_us[2]
    assert "Congestion control (PFC, ECN, DCQCN) is not modelled" in epsim(*request)[1]


def test_redundant_experts_recover_the_time_that_a_hot_expert_costs(epsim, tmp_path):
    (load := tmp_path / "load.json").write_text(json.dumps({"logical_count": [[25] * 4 + [1] * 252]}))
    request = *SWEEP_H100, "--vary", f"workload.expert_load=none,{load}", "--vary", "workload.redundant_experts=0,16"
    even, _, skewed, rebalanced = json_rows(epsim(*request, "--json"))
    # Rank 0 serves 4 x 25 + 12 of the 352 selections, and the mean over 16 ranks is 22.
    assert skewed["max_over_mean_load"] == pytest.approx(112 / 22, rel=0.15)
    assert rebalanced["max_over_mean_load"] < 1.5
    recovered = (skewed["total_us"] - rebalanced["total_us"]) / (skewed["total_us"] - even["total_us"])
    assert f"redundant_experts=16 recovers {recovered:.0%}" in " ".join(epsim(*request)[1].split())


def test_a_setting_that_fails_gets_its_cause_and_no_time(epsim):
    status, out, _ = epsim(*SWEEP_H100, "--tokens", 8, "--vary", "workload.dispatch_dtype=fp8,nvfp4")
    assert status == 0
    assert out.startswith("1 of 2 variants run. The first that fails has dispatch_dtype=nvfp4.")
    assert "unsupported-dtype" in out


def test_a_sweep_names_its_baseline_and_a_mode_that_changes_with_the_setting(epsim):
    out = epsim(*SWEEP_H100[:-1], 8, "--vary", "workload.tokens=8,1024")[1]
    assert "The baseline is deepep-v1 low_latency at EP8 and 8 tokens per GPU, with tokens=8." in out
    assert "1024    deepep-v1 normal" in out


def test_a_change_that_costs_nothing_is_reported_as_such(epsim):
    out = epsim(*SWEEP_H100[:-1], 8, "--tokens", 8, "--vary", "cluster.nic_gbit=400,200")[1]
    assert out.startswith("2 of 2 variants run. No change moves the time")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to sweep"),
        ("--vary cluster.nic_gbit", "expected KEY=A,B"),
        ("--vary cluster.nic_gbps=400,200", "Did you mean 'nic_gbit'"),
        ("--vary nic_gbit=400,200", "Did you mean 'cluster.nic_gbit'"),
        ("--vary cluster.nic_gbit=400,-1", "cluster.nic_gbit=-1"),
        ("--vary workload.seed=9..1", "must go upwards"),
        ("--vary workload.seed=1,2 --over workload.seed=3,4", "swept twice"),
        ("--vary workload.seed=0..999 --over cluster.ecmp_seed=0..999", "1,000,000 runs"),
        ("--vary workload.seed=1,2 --csv same --report same", "the same file"),
    ],
)
def test_bad_input_exits_2_before_any_work(epsim, monkeypatch, arguments, message):
    monkeypatch.delattr("epsim.studies.simulation_pool.SimulationPool.run")
    status, out, err = epsim(*SWEEP_H100, *arguments.split())
    assert (status, out) == (2, "")
    assert message in err

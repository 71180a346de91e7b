"""Runs the installed DeepEP, torch's collectives and the manual's adapter on a GPU. Each skips if it is not there.

DeepEP's waits time out after 100 s, or after 10 s if it was built with ENABLE_FAST_DEBUG.
"""

import pytest

import epsim
from epsim.backends.expectations import unmet
from epsim.backends.run_and_compare import run_and_compare_all
from epsim.formats.scenario_lookup_and_paths import find_scenario
from tests.backends.gpu import example_adapter
from tests.helpers import scenario

pytestmark = pytest.mark.gpu

BOTH_TYPES = [{"dispatch_dtype": "fp8"}, {"dispatch_dtype": "bf16", "cached_handle": True}]


def run_installed(*scenarios, timed=True):
    try:
        results = run_and_compare_all(scenarios, "installed", timed=timed)
    except epsim.UnavailableError as error:
        pytest.skip(str(error))
    for result in results:
        print(result.outcome, *result.evidence_notes, *result.comparison_notes, *result.findings, sep="\n  ")
    assert [result.disagreements for result in results] == [()] * len(results)
    return results


def test_deepep_gives_the_reference_output_on_8_ranks():
    results = run_installed(*(scenario(topology=None, mode="normal", ep=8, tokens=4096, **keys) for keys in BOTH_TYPES))
    assert [(result.outcome, result.evidence) for result in results] == [("ok", "measured")] * 2


@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "normal", "ep": 16, "tokens": 512},
        {"mode": "low_latency", "ep": 4, "gpus_per_node": 2, "nics_per_node": 2, "tokens": 128},
        {"mode": "low_latency", "ep": 8, "gpus_per_node": 1, "nics_per_node": 1, "tokens": 16, "experts": 16},
    ],
    ids=["normal-2x8", "low_latency-2x2", "low_latency-8x1"],
)
def test_deepep_sends_the_simulated_bytes_across_nodes(keys):
    results = run_installed(*(scenario(**keys, **types) for types in BOTH_TYPES))
    assert [(result.outcome, result.compared) for result in results] == [("ok", ("outcome", "traffic"))] * 2


@pytest.mark.parametrize(
    ("name", "twin", "failing"),
    [
        ("adaptive_routing_reorders_signals", "static_routing", "plain_writes"),
        ("combine_small_chunk_idle_warps", "chunk_12", "chunk_4"),
        ("dropped_in_low_latency", "on_the_puts_before_them", "on_the_last_signals"),
        ("experts_not_divisible", "ep3_with_redundant_experts", "ep3"),
        ("ll_topk_limit", "top_11_since", "top_12_since"),
        ("small_combine_ring_deadlocks", "ring_28", "ring_27"),
        ("small_combine_ring_deadlocks", "top_1_ring_24", "top_1_ring_23"),
        ("zero_token_rank_skips_collective", "every_rank_enters", "rank_3_returns_early"),
    ],
)
def test_a_shipped_incident_fails_in_deepep_as_predicted_and_its_twin_passes(name, twin, failing):
    cases = [epsim.load(find_scenario(name)).cases()[case] for case in (twin, failing)]
    results = run_installed(*cases, timed=False)
    assert [result.outcome == "ok" for result in results] == [True, False]
    assert [unmet(case.expect, result, None) for case, result in zip(cases, results, strict=True)] == [[], []]


def test_deepep_does_not_check_its_rdma_buffer():
    """Combine's rings take 30 MB and 1.4 GB. The smaller overrun stays in NVSHMEM's heap."""
    options = [{"num_rdma_bytes": 2**24, "combine": {"num_max_rdma_chunked_recv_tokens": ring}} for ring in (132, 6000)]
    small, large = run_installed(
        *(scenario(mode="normal", ep=16, tokens=64, options=each) for each in options), timed=False
    )
    assert (small.outcome, small.predicted.findings[0].id) == ("ok", "rdma-buffer-overrun")
    assert (large.outcome, large.predicted.findings[0].id) == ("abort", "rdma-buffer-too-small")
    assert "illegal memory access" in large.findings[0].message


def test_the_software_nics_faults_reach_deepep():
    two_nodes = {"mode": "low_latency", "ep": 2, "gpus_per_node": 1, "nics_per_node": 1, "tokens": 32, "experts": 16}
    faults = [
        {"kind": "slow_link", "link": "node0/nic0", "factor": 1000},
        {"kind": "reorder", "rank": 1, "call": "combine", "time_us": 1000},
        {"kind": "cut_link", "link": "node0/nic0"},
    ]
    slow, reordered, cut = run_installed(*(scenario(**two_nodes, fault=[fault]) for fault in faults))
    assert (slow.outcome, reordered.outcome) == ("ok", "corrupt")
    assert reordered.findings[0].message.startswith("Rank 0, combine")
    assert cut.findings[0].id == "gpu-not-delivered"
    assert " rung, " in cut.findings[0].message


def test_the_all_to_all_gives_the_reference_output():
    keys = {"topology": None, "library": "nccl", "mode": "normal", "ep": 2, "tokens": 128}
    results = run_installed(*(scenario(**keys, **types) for types in BOTH_TYPES))
    assert [result.outcome for result in results] == ["ok"] * 2
    assert all(phase.time_us for result in results for phase in result.phases.values())


def test_all_gather_and_reduce_scatter_give_the_reference_output():
    keys = {"topology": None, "library": "nccl-agrs", "mode": "normal", "ep": 2, "tokens": 128}
    variants = [*BOTH_TYPES, {"options": {"dp_padding_mode": "sum_len"}}]
    results = run_installed(*(scenario(**keys, **variant) for variant in variants))
    assert [result.outcome for result in results] == ["ok"] * 3
    assert all(phase.time_us for result in results for phase in result.phases.values())


@pytest.mark.parametrize("has_bug", [False, True], ids=["as_written", "with_a_planted_bug"])
def test_the_manuals_adapter(epsim_check_kernels, tmp_path, monkeypatch, has_bug):
    monkeypatch.chdir(tmp_path)
    kernels = example_adapter.write(tmp_path, "my_kernels", *([example_adapter.PLANTED_BUG] if has_bug else []))
    stated = scenario(topology=None, ep=2, tokens=64, dispatch_dtype="bf16")
    if has_bug:
        with pytest.raises(pytest.fail.Exception, match="Rank 1, combine: token 0"):
            epsim_check_kernels(kernels, stated)
    else:
        assert epsim_check_kernels(kernels, stated).phases["dispatch"].time_us > 0

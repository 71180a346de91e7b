"""Tests the defaults that a scenario gets for the keys that it leaves out, and the warnings about its settings."""

import pytest

from tests.helpers import fatal, job, run


def test_the_result_lists_what_was_filled_in():
    chosen = run(ep=16, tokens=1024, mode="low_latency", torch="2.14.1").filled_in
    assert "workload.ep" not in chosen
    assert chosen["cluster.nodes"] == 2
    assert chosen["stack.nccl"] == "2.30.7"
    assert chosen["stack.options.num_qps_per_rank"] == 16
    assert chosen["stack.env.NVSHMEM_QP_DEPTH"] == "2050"


def test_versions_compare_numerically_and_an_unknown_one_gets_a_warning():
    result = run(topology="h100-no-nic", nvshmem="3.10")
    assert result.findings[0].id == "qp-check-without-rdma"
    assert "unknown-version" in [finding.id for finding in result.findings]


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ({"topology": "nvl72"}, {"ep": 64, "mode": "low_latency"}),
        ({"nodes": 4}, {"ep": 32}),
        ({"nodes": 32, "mode": "normal"}, {"ep": 128}),  # DeepEP V1 supports at most 160 ranks.
        ({"topology": "nvl72", "nodes": 3, "model": "kimi-k2"}, {"ep": 8}),  # 12 ranks are not a multiple of 8.
        ({"topology": "nvl72", "nodes": 32, "library": "deepep-v2"}, {"ep": 64}),  # 128 ranks would split into 72 + 56.
        ({"topology": "nvl72", "nodes": 20, "mode": "engram"}, {"ep": 64}),
        ({"nodes": 4, "library": "trtllm"}, {"ep": 8}),
        ({"topology": "a100-ib"}, {"mode": "normal", "dispatch_dtype": "bf16"}),
        ({"topology": "a100-ib", "nodes": 4}, {"mode": "normal", "ep": 8}),
        ({"model": "gpt-oss-120b"}, {"mode": "normal", "dispatch_dtype": "bf16"}),  # 2880 is not a multiple of 128.
        ({"model": "gpt-oss-120b", "library": "hybrid-ep"}, {"dispatch_dtype": "bf16"}),
        ({"topk": 12}, {"mode": "normal"}),
        ({"ep": 2, "tokens": 3}, {"max_tokens": 4}),
        ({"ep": 1, "tokens": 5}, {"max_tokens": 8}),
        ({"ep": 8, "tokens": 3}, {"max_tokens": 3}),
    ],
    ids=str,
)
def test_defaults_are_values_that_the_library_accepts(keys, chosen):
    result = run(**{"tokens": 4} | keys)
    assert result.outcome == "ok"
    assert {key: result.filled_in[f"workload.{key}"] for key in chosen} == chosen


def test_ranks_that_share_a_gpu_default_to_their_share_of_its_sms():
    assert (
        run(mode="normal", ep=8, tokens=4, ranks_per_gpu=8).filled_in["stack.options.num_sms"] == 16
    )  # The GPU has 132.


def test_a_finding_explains_why_the_usual_default_was_not_used():
    (finding,) = job(nodes=32, mode="normal").warnings
    assert "normal mode at EP128, since deepep-v1 refuses normal mode at EP256" in finding.message


def test_defaults_do_not_hide_a_misconfigured_cluster():
    result = run(topology="nvl72", imex_channel=False)
    assert (result.filled_in["workload.ep"], fatal(result)[0]) == (64, "fabric-not-permitted")


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("NVSHMEM_QP_DEPHT", "did you mean NVSHMEM_QP_DEPTH?"),
        ("NVSHEM_QP_DEPTH", "did you mean NVSHMEM_QP_DEPTH?"),
        ("nvshmem_qp_depth", "did you mean NVSHMEM_QP_DEPTH?"),
        ("NVSHMEM_DISABLE_NVLS", "It models"),
        ("NCCL_IB_DISABLE", "It models"),
    ],
)
def test_an_ignored_environment_variable_gets_a_warning(name, fix):
    (finding,) = job(env={name: 1, "NVSHMEM_HCA_PREFIX": "mlx5", "HOME": "/"}).warnings
    assert (finding.id, finding.severity) == ("env-ignored", "warning")
    assert f"ignores {name}, which" in finding.message
    assert fix in finding.fix

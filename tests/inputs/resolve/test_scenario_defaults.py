"""Tests the defaults that a scenario gets for the keys that it leaves out, and the warnings about its settings."""

from dataclasses import replace

import pytest

from epsim import libraries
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
        ({"topology": "nvl72", "library": "trtllm", "experts": 288}, {"ep": 48}),  # It has at most 64 ranks.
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


@pytest.mark.parametrize(
    ("torch", "warns"), [("2.16.0", False), ("2.16.0+cu130", False), ("2.17.0", True), ("3", True)]
)
def test_a_torch_newer_than_any_known_has_the_newest_known_pins(torch, warns):
    resolved = job(torch=torch)
    assert (str(resolved.stack.nccl), str(resolved.stack.nvshmem)) == ("2.32.3", "3.8.0")
    assert ["pins NCCL 2.32.3 and NVSHMEM 3.8.0" in finding.message for finding in resolved.warnings] == [True] * warns


@pytest.mark.parametrize("name", libraries.names())
def test_a_library_newer_than_any_known_gets_a_warning(name):
    assert "unknown-version" in [finding.id for finding in job(library=name, version="9999").warnings]


def test_on_an_amd_gpu_the_default_library_is_one_that_runs_there(monkeypatch):
    both, only_amd = (
        replace(libraries.find(name), vendors=vendors)
        for name, vendors in (("hybrid-ep", ("nvidia", "amd")), ("trtllm", ("amd",)))
    )
    for available, expected in (([both, only_amd], "trtllm"), ([both], "hybrid-ep"), ([], "deepep-v1")):
        monkeypatch.setattr(libraries, "find_all", available.copy)
        assert job(topology="mi355x-roce").stack.library == expected
        assert job(topology="h100-ib").stack.library == "deepep-v1"
    assert fatal(run(topology="mi355x-roce")) == ["wrong-vendor"]

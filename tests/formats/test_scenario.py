import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.formats.scenario import Cluster, Stack, Workload
from tests.helpers import fatal, job, run

TEXT = """format = 1
title = "Zwei Knoten in München"
[cluster]
topology = "h100-ib"
[workload]
model = "deepseek-v3"
mode = "low_latency"
ep = 2
[[case]]
name = "plain"
[[case]]
name = "small"
workload.tokens = 4
stack.env.NVSHMEM_QP_DEPTH = 2048
"""


def load(tmp_path, content):
    (path := tmp_path / "scenario.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return epsim.load(path)


def test_a_case_overrides_only_what_it_names(tmp_path):
    small = load(tmp_path, TEXT).cases()["small"]
    assert (small.workload.tokens, small.workload.ep, small.stack.env) == (4, 2, {"NVSHMEM_QP_DEPTH": "2048"})


def test_an_override_reaches_every_case(tmp_path):
    cases = load(tmp_path, TEXT).override({"workload.tokens": 8}).cases()
    assert [case.workload.tokens for case in cases.values()] == [8, 8]


@pytest.mark.parametrize(
    "saved",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("low_latency", "Low-Latency"),
        json.dumps(tomllib.loads(TEXT)),
    ],
    ids=range(7),
)
def test_a_file_as_really_saved_reads_the_same(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "binary"),
        (TEXT.replace("ep = 2", "ep = "), "line 8"),
        (TEXT.replace("ep = 2", "tokns = 2"), "workload: unknown key 'tokns'. Did you mean 'tokens'?"),
        (TEXT.replace("format = 1", "format = 2\nfaults = []"), "later release"),
        (TEXT.replace("tokens = 4", "tokens = -4"), "case 'small': workload.tokens = -4"),
        (TEXT.replace("small", "plain"), "'plain' is taken"),
        (TEXT + "stack.nvshmem = 3.10", 'write "3.1" or "3.10"'),
        (TEXT + 'expect.slower_than.case = "plane"', "Did you mean 'plain'?"),
        ('{"workload": {"ep": 2, "ep": 4}}', "'ep' is given twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    with pytest.raises(epsim.InputError, match=r"scenario\.toml: ") as refusal:
        load(tmp_path, content)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"topology": "h100-ibb"}, "Did you mean 'h100-ib'?"),
        ({"model": "deepsek-v3"}, "Did you mean 'deepseek-v3'?"),
        ({"library": "deep-ep-v1"}, "Did you mean 'deepep-v1'?"),
        ({"options": {"allow_mnvl": True}}, "Did you mean 'allow_mnnvl'?"),
        ({"features": {"ring_last_get": True}}, "stack.features: unknown key"),
        ({"nodes": 1, "ep": 16}, "only 8 GPUs"),
        ({"experts": 4}, "only 4 experts"),
        ({"nic_gbit": float("inf")}, "finite"),
        ({"ep": True}, "expected a number"),
        ({"ep": 4096, "tokens": 131072}, "the limit is"),
        ({"groups": 7}, "must divide"),
        ({"env": {"NVSHMEM_QP_DEPTH": "deep"}}, "whole number"),
        ({"mode": "engram", "library": "deepep-v1"}, "deepep-v1 has only"),
    ],
)
def test_a_senseless_scenario_is_refused(keys, message):
    with pytest.raises(epsim.InputError) as refusal:
        run(**keys)
    assert message in str(refusal.value)


@given(
    st.sampled_from([key for table in (Cluster, Stack, Workload) for key in table.model_fields]),
    st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=5) | st.just([]) | st.just({"a": 1}),
)
def test_any_value_gives_a_result_or_a_refusal(key, value):
    try:
        result = run(**{"ep": 2, "tokens": 4} | {key: value})
    except epsim.InputError as error:
        assert len(str(error)) > 10  # noqa: PT017
    else:
        assert (result.outcome == "ok") == all(finding.severity != "fatal" for finding in result.findings)


def test_files_are_found_beside_the_scenario(tmp_path):
    (tmp_path / "ours.toml").write_text('base = "h100-ib"\ngpu = "h20"')
    case = load(tmp_path, TEXT.replace('"h100-ib"', '"ours.toml"')).cases()["plain"]
    assert epsim.run(case).phases == run(gpu="h20", ep=2).phases


def test_the_result_lists_what_was_filled_in():
    chosen = run(ep=16, tokens=1024, mode="low_latency", torch="2.14.1").filled_in
    assert "workload.ep" not in chosen
    assert chosen["cluster.nodes"] == 2
    assert chosen["stack.nccl"] == "2.30.7"
    assert chosen["stack.options.num_qps_per_rank"] == 16
    assert chosen["stack.env.NVSHMEM_QP_DEPTH"] == "2050"


def test_versions_compare_as_versions_and_unknown_ones_warn():
    result = run(topology="h100-no-nic", nvshmem="3.10")
    assert result.findings[0].id == "qp-check-without-rdma"
    assert "unknown-version" in [finding.id for finding in result.findings]


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ({"topology": "nvl72"}, {"ep": 64, "mode": "low_latency"}),
        ({"nodes": 4}, {"ep": 32}),
        ({"nodes": 32, "mode": "normal"}, {"ep": 128}),  # V1 has at most 160 ranks.
        ({"topology": "nvl72", "nodes": 3, "model": "kimi-k2"}, {"ep": 8}),  # 12 is no multiple of 8.
        ({"topology": "nvl72", "nodes": 32, "library": "deepep-v2"}, {"ep": 64}),  # 128 would be 72 + 56.
        ({"topology": "nvl72", "nodes": 20, "mode": "engram"}, {"ep": 64}),
        ({"nodes": 4, "library": "trtllm"}, {"ep": 8}),
        ({"topology": "a100-ib"}, {"mode": "normal", "dispatch_dtype": "bf16"}),
        ({"topology": "a100-ib", "nodes": 4}, {"mode": "normal", "ep": 8}),
        ({"model": "gpt-oss-120b"}, {"mode": "normal", "dispatch_dtype": "bf16"}),  # 2880 is 22.5 x 128.
        ({"model": "gpt-oss-120b", "library": "hybrid-ep"}, {"dispatch_dtype": "bf16"}),
        ({"topk": 12}, {"mode": "normal"}),
        ({"ep": 2, "tokens": 3}, {"max_tokens": 4}),
        ({"ep": 1, "tokens": 5}, {"max_tokens": 8}),
        ({"ep": 8, "tokens": 3}, {"max_tokens": 3}),
    ],
    ids=str,
)
def test_what_is_left_out_is_what_the_library_takes(keys, chosen):
    result = run(**{"tokens": 4} | keys)
    assert result.outcome == "ok"
    assert {key: result.filled_in[f"workload.{key}"] for key in chosen} == chosen


def test_ranks_that_share_a_gpu_ask_only_for_their_share():
    assert run(mode="normal", ep=8, tokens=4, ranks_per_gpu=8).filled_in["stack.options.num_sms"] == 16  # of 132


def test_a_default_that_was_avoided_is_explained():
    (finding,) = job(nodes=32, mode="normal").warnings
    assert "normal mode at EP128, since deepep-v1 refuses normal mode at EP256" in finding.message


def test_no_default_hides_a_fault_of_the_cluster():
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
def test_a_variable_that_the_model_ignores_is_named(name, fix):
    (finding,) = job(env={name: 1, "NVSHMEM_HCA_PREFIX": "mlx5", "HOME": "/"}).warnings
    assert (finding.id, finding.severity) == ("env-ignored", "warning")
    assert f"ignores {name}, which" in finding.message
    assert fix in finding.fix


def test_a_result_survives_json():
    result = run(ep=2)
    assert epsim.Result.model_validate_json(result.model_dump_json()) == result

"""Failures that users have reported in public, as scenarios. Each test names its report."""

import pytest

import epsim
from epsim import libraries
from epsim.inputs.load_topology import list_topology_presets
from epsim.libraries.known_bug import KnownBug
from epsim.libraries.known_errors import read_error_files
from epsim.libraries.rule import check_all
from epsim.libraries.vendor import broken_rule
from tests.helpers import job, run

# SGLang issue 29942. The buffer has 2 x 2 areas of 384 experts x 1024 tokens x 14560 bytes, which is 21.3 GiB.
KIMI_ON_B300 = {"topology": "b300-ib", "model": "kimi-k2", "version": "1.2.1", "ep": 8, "max_tokens": 1024}


def test_a_low_latency_buffer_beyond_the_free_memory_ends_in_invalid_argument():
    result = run(**KIMI_ON_B300, free_memory_gib=19.2)
    assert (result.outcome, result.findings[0].id) == ("abort", "out-of-gpu-memory")
    assert "take 21.3 GiB" in result.findings[0].message
    assert "19.2 GiB of free memory" in result.findings[0].message
    assert result.findings[0].signature.endswith("'invalid argument'")


def test_pytorch_fails_if_the_buffer_fits_and_the_tensors_do_not():
    # The experts' output takes another 384 x 1024 x 14336 bytes, which is 5.25 GiB.
    assert broken_rule(job(**KIMI_ON_B300, free_memory_gib=26.5)).signature.startswith("torch.OutOfMemoryError")
    assert broken_rule(job(**KIMI_ON_B300, free_memory_gib=26.6)) is None


@pytest.mark.parametrize("library", libraries.names())
def test_every_library_needs_free_memory(library):
    keys = {"library": library, "ep": 8, "topology": "mi300x-roce" if library == "mori" else "h100-ib"}
    assert broken_rule(job(**keys, free_memory_gib=0)).id == "out-of-gpu-memory"
    assert broken_rule(job(**keys, free_memory_gib=20)) is None


def test_more_free_memory_than_the_gpu_has_is_bad_input():
    with pytest.raises(epsim.InputError, match=r"free_memory_gib = 19200: the .* has only 80 GiB"):
        job(ep=8, free_memory_gib=19200)


def findings(**keys):
    """Returns the findings of the library's rules by id, without a simulation."""
    resolved = job(**keys)
    return {finding.id: finding for finding in check_all(libraries.find(resolved.stack.library).rules, resolved)}


def known_bugs(library):
    return [rule for rule in libraries.find(library).rules if isinstance(rule, KnownBug)]


ROCE = {"topology": "h200-ib", "network": "roce", "ep": 16}
DIRECT_MODE = {"library": "deepep-v2", "ep": 16, "options": {"allow_hybrid_mode": False}}
REPORTS = {
    "llm-d PR 407": (ROCE | {"nvshmem": "3.4.5"}, "nvshmem-ah-uninitialised", "warning", "uninitialised ibv_ah_attr"),
    "llm-d PR 675": ({"rdma_core": "60.0", "mode": "normal", "ep": 16}, "rdma-core-may-mismatch", "warning", "libmlx5"),
    "DeepEP issue 756": (
        {"topology": "nvl72", "library": "hybrid-ep", "ep": 8, "options": {"non_blocking": False}},
        *("hybrid-pinned-count-reused", "warning", "pinned host memory"),
    ),
    "DeepEP issue 561": (
        {"library": "hybrid-ep", "ep": 2, "tokens": 4095},
        *("hybrid-token-count-not-aligned", "warning", "hang"),
    ),
    "DeepEP PR 715": (
        DIRECT_MODE | {"features": {"fence_before_gin_barrier": False}},
        *("direct-barrier-not-fenced", "warning", "system-scope fence"),
    ),
    "SGLang issue 27194": (
        {"gpu": "mi355x", "library": "mori", "mode": "normal", "ep": 8, "tokens": 32, "max_tokens": 32},
        *("small-max-tokens", "warning", "corrupt"),
    ),
    "UCCL PR 903": (
        {"network": "efa", "library": "uccl-ep", "model": "qwen3-235b-a22b", "mode": "normal", "ep": 16},
        *("sender-lock-fix-assumed", "info", "livelock"),
    ),
}


@pytest.mark.parametrize(("keys", "finding", "severity", "words"), REPORTS.values(), ids=REPORTS)
def test_a_reported_setup_gets_its_warning_and_no_other(keys, finding, severity, words):
    found = findings(**keys)
    assert {name: each.severity for name, each in found.items()} == {finding: severity}
    assert words in found[finding].message


def test_mismatched_rdma_core_libraries_stop_nvshmem_and_send_nccl_over_tcp():
    """llm-d PR 675 and PR 741."""
    keys = {"ep": 16, "rdma_core": "60.0", "rdma_core_provider": "39.0"}
    result = run(**keys)
    assert (result.outcome, result.findings[0].id) == ("abort", "rdma-core-mismatch")
    assert result.findings[0].signature.endswith("nvshmem detect topo failed")
    assert "cannot load a provider of rdma-core 39.0" in findings(**keys, library="nccl")["tcp-fallback"].message
    with pytest.raises(epsim.InputError, match=r"stack\.rdma_core, which is missing"):
        job(rdma_core_provider="39.0")


@pytest.mark.parametrize(
    ("nic", "network"), [("erdma", "roce"), ("e810", "roce"), ("thor2", "roce"), ("pollara", "roce"), ("efa-v3", "efa")]
)
def test_a_nic_that_is_not_mlx5_has_no_ibgda_and_is_not_infiniband(nic, network):
    """DeepEP issue 202."""
    resolved = job(topology={"base": "h100-ib", "nic": nic, "nics_per_node": 2}, ep=16)
    assert (resolved.topology.network_name, broken_rule(resolved).id) == (network, "nic-lacks-ibgda")


@pytest.mark.parametrize(("network", "is_noted"), [("roce", True), ("infiniband", False)])
def test_a_wide_job_on_roce_is_told_that_congestion_could_dominate(network, is_noted):
    """DeepEP issue 322, at half its width. Each NIC has 120 remote senders, of which most send to it."""
    notes = run(network=network, ep=128, tokens=32).evidence_notes
    assert any("congestion control is not modelled, and could dominate" in note for note in notes) == is_noted


@pytest.mark.parametrize(
    ("keys", "severity"),
    [
        ({}, "info"),
        ({"torch": "2.14.0"}, "warning"),
        ({"torch": "2.15.0"}, None),
        ({"nvshmem": "3.4.5", "features": {"nvshmem_clears_ah_attr": True}}, None),
        ({"nvshmem": "3.7.2", "features": {"nvshmem_clears_ah_attr": False}}, "warning"),
    ],
)
def test_a_feature_overrules_the_version_and_an_assumed_version_only_informs(keys, severity):
    finding = findings(**ROCE, **keys).get("nvshmem-ah-uninitialised")
    assert (finding and finding.severity) == severity


def test_both_names_of_the_direct_barriers_fence_set_one_feature():
    assert findings(**DIRECT_MODE, features={"fence_before_gin_barrier": True}) == {}
    assert not job(
        **DIRECT_MODE, version="2.5.0", features={"fence_before_gin_barrier": False}
    ).features.fences_direct_barrier
    with pytest.raises(epsim.InputError, match="set only one"):
        job(**DIRECT_MODE, features={"fence_before_gin_barrier": True, "fences_direct_barrier": False})


def test_a_known_bug_changes_no_time():
    assert run(**ROCE, tokens=8).phases == run(**ROCE, tokens=8, features={"nvshmem_clears_ah_attr": True}).phases


@pytest.mark.parametrize("library", libraries.names())
def test_no_default_job_on_a_preset_is_warned_of_a_known_bug(library):
    for preset in list_topology_presets():
        found = check_all(known_bugs(library), job(library=library, topology=preset, ep=16))
        assert [finding.id for finding in found if finding.severity != "info"] == [], preset


def test_each_bug_that_shows_in_a_log_is_one_cause_for_its_libraries_and_versions():
    causes = [cause for file in read_error_files() for cause in file.cause]
    for bug in {bug for library in libraries.names() for bug in known_bugs(library) if bug.in_logs}:
        assert [cause.message for cause in causes if cause.id == bug.id] == [bug.defect]
    requires = next(cause.requires for cause in causes if cause.id == "proxy-hang-at-scale")
    assert requires == {"stack.library": ["nccl", "nccl-agrs"], "workload.ep": ">=64", "stack.nccl": "<2.28.9"}

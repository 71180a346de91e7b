"""Tests the warnings about idle or overloaded hardware, and about `[cluster]` keys that have no effect."""

from dataclasses import replace

import pytest

from epsim import libraries
from epsim.inputs.load_topology import list_topology_presets
from epsim.inputs.resolve.unused_hardware import warn_of_unused_hardware
from epsim.studies.run_summary import simulate_and_summarise
from tests.helpers import job

V1 = libraries.find("deepep-v1")


def warnings_on(resolved, **paths):
    return {finding.id: finding.message for finding in warn_of_unused_hardware(resolved.using_paths(**paths), V1)}


@pytest.mark.parametrize(
    ("keys", "finding", "text"),
    [
        ({"nics_per_node": 16, "nic_gbit": 200}, "idle-nics", "8 of the 16 NICs per node are idle, since a rank of"),
        ({"env": {"NVSHMEM_HCA_LIST": "mlx5_0,mlx5_2,mlx5_4,mlx5_6"}}, "idle-nics", "variables hide the others"),
        ({"nic_gbit": 800}, "pcie-limits-nics", "could move 100 GB/s over the PCIe link node0/"),
        # One NIC serves two GPUs, whose own links would be fast enough.
        ({"nic_gbit": 800, "nics_per_node": 4}, "pcie-limits-nics", "nic"),
        ({"network": "tcp"}, "rdma-unused", "the NICs carry only TCP"),
        ({"gpudirect_rdma": False}, "rdma-unused", "deepep-v1 cannot use them"),
        ({"nodes": 18}, "idle-nodes", "EP16 uses 2 of the 18 nodes"),
        ({"ecmp_seed": 1}, "cluster-key-ignored", "the routing is adaptive"),
        ({"ep": 8, "nic_gbit": 100, "oversubscription": 2}, "cluster-key-ignored", "nic_gbit and cluster.oversub"),
        ({"topology": "h100-no-nic", "nic_gbit": 100}, "cluster-key-ignored", "the nodes have no NIC"),
        ({"ethernet_gbit": 100}, "cluster-key-ignored", "cluster.ethernet_gbit"),
        ({"shared_memory_gbytes_s": 50}, "cluster-key-ignored", "no traffic passes through shared memory"),
        ({"topology": "l20-pcie", "nodes_per_nvlink_domain": 2}, "cluster-key-ignored", "no switched links"),
    ],
    ids=str,
)
def test_what_goes_unused_gets_one_warning(keys, finding, text):
    (warning,) = job(**{"ep": 16, "mode": "low_latency"} | keys).warnings
    assert (warning.id, warning.severity) == (finding, "warning")
    assert text in warning.message


@pytest.mark.parametrize(
    "keys",
    [
        {"nic_gbit": 200, "nics_per_node": 4, "nodes": 2, "network_routing": "ecmp", "ecmp_seed": 1},
        {"gpus_per_node": 4},
        {"ep": 12},
        {"topology": "aws-p5", "library": "trtllm"},  # It refuses the job, which is all that matters.
        {"ep": 8, "nic_gbit": 100, "options": {"allow_nvlink_for_low_latency_mode": False}},
        {"topology": "nvl72", "mode": "normal", "nic_gbit": 100},
    ],
    ids=str,
)
def test_a_job_that_loses_nothing_gets_none(keys):
    assert job(**{"ep": 16} | keys).warnings == ()


@pytest.mark.parametrize("preset", list_topology_presets())
def test_a_plain_preset_gets_none_if_the_library_stripes(preset):
    assert warnings_on(job(topology=preset, library="deepep-v1", ep=16), stripes_over_nics=True) == {}


def test_the_paths_that_the_library_chooses_decide():
    plain = job(ep=16)
    assert warnings_on(job(ep=16, nics_per_node=16, nic_gbit=200), stripes_over_nics=True) == {}
    assert "7 of the 8 NICs per node are idle, since several" in warnings_on(plain, nic_choice="first")["idle-nics"]
    assert "sends over TCP" in warnings_on(plain, over_tcp=True)["rdma-unused"]
    # Staged data goes up and down between a switch and its socket, for each of two NICs and each direction.
    staged = warnings_on(job(ep=16, gpudirect_rdma=False), usable_nics=None)
    assert "staged in host memory" in staged["rdma-unused"]
    assert "200 GB/s" in staged["pcie-limits-nics"]
    assert "socket" in staged["pcie-limits-nics"]


def test_an_amd_gpu_from_a_file_is_limited_by_xgmi(monkeypatch):
    monkeypatch.setattr("epsim.libraries.trtllm.LIBRARY", replace(libraries.find("trtllm"), vendors=("amd",)))
    gpu = {"name": "AMD Instinct MI355X", "capability": "10.0", "num_sms": 256, "memory_gib": 288}
    gpu |= {"hbm_gbytes_s": 8000, "nvlink_gbytes_s": 70, "pcie_gbytes_s": 63}
    summary = simulate_and_summarise(job(topology={"gpu": gpu}, library="trtllm", ep=8))
    assert summary.bottleneck_kind == "xGMI"
    assert not any("NVLink" in phase.bottleneck for phase in summary.result.phases.values())

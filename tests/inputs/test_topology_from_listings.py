"""Tests the topology that listings become, and the assumptions that it records."""

import pytest

import epsim
from tests.helpers import job, run
from tests.inputs.readers.samples import PORTS, hgx, ibstat, matrix


def test_a_matrix_predicts_the_same_time_as_its_preset_and_lists_its_assumptions(saved):
    listed, preset = run(topology=saved(hgx()), ep=16), run(ep=16)
    assert listed.phases["combine"].time_us == pytest.approx(preset.phases["combine"].time_us, rel=0.02)
    assert (listed.evidence, listed.findings[0].id) == ("extrapolated", "assumed-hardware")
    assert "gpu: h100" in listed.findings[0].message
    stated = run(topology=saved(hgx()), ep=16, gpu="h100", nic_gbit=400)
    assert (stated.evidence, "nic_gbit" in stated.findings[0].message) == ("calibrated", False)


def test_ports_that_are_down_or_slow_change_the_graph(saved):
    ports = [PORTS[0], ("mlx5_1", False, 40, "Ethernet"), ("mlx5_2", True, 100, "Ethernet"), *PORTS[3:]]
    topology = job(topology=saved(hgx() + ibstat(ports)), ep=16).topology
    assert topology.hosts.nic_names == tuple(f"mlx5_{nic}" for nic in (0, 2, 3, 4, 5, 6, 7))
    assert (topology.hosts.network, topology.gbit_per_gpu) == ("roce", (6 * 200 + 100) / 8)


def test_nvlink_count_is_per_pair_with_a_bridge_and_per_gpu_with_a_switch(saved):
    bridged = epsim.cluster_graph(saved(matrix([["X", "NV4"], ["NV4", "X"]], 2)), gpu="a100")
    assert bridged["node0/gpu0"]["node0/gpu1"]["gbytes_s"] == 4 * 25
    switched = epsim.cluster_graph(saved(hgx(nvlink="NV8")), gpu="a100")
    assert switched["node0/gpu0"]["node0/nvswitch0"]["gbytes_s"] == 8 * 25


def test_unused_ports_are_listed_as_an_assumption(inspect):
    assumed = inspect(ibstat([*PORTS, ("mlx5_8", False, 10, "Ethernet")]))["assumed"]
    assert any(line.startswith("nics_per_node: 8 of 9 ports") for line in assumed)

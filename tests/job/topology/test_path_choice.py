"""Striping over NICs, paths through host memory, TCP, and a mesh of GPUs."""

import pytest

from epsim.job.topology.part_catalogue import Gpu
from tests.helpers import ints, job, run


def route(topology, source, target, *, via_nic=False):
    links = topology.routes(ints(source), ints(target), ints(via_nic) > 0)[:, 0]
    return [topology.links.names[link] for link in links if link]


def placed(**keys):
    return job(library="trtllm", **keys).topology


@pytest.mark.parametrize(("preset", "one_nic_gbit"), [("aws-p5", 100), ("aws-p5en", 200), ("aws-p6-b200", 400)])
def test_a_rank_gets_all_of_its_gpus_nics_only_if_it_stripes(preset, one_nic_gbit):
    single = placed(topology=preset, ep=16)
    striped = single.using(stripes_over_nics=True)
    assert (single.gbit_per_gpu, striped.gbit_per_gpu, striped.nic_gbit) == (one_nic_gbit, 400, one_nic_gbit)
    assert striped.oversubscription == 1


def test_striping_keeps_a_rail_under_one_leaf_and_leaves_out_unusable_nics():
    topology = placed(topology="aws-p5", ep=16).using(stripes_over_nics=True)
    assert route(topology, 1, 9, via_nic=True)[2:4] == ["node0/nic4-7 out", "node1/nic4-7 in"]
    assert topology.using(usable_nics=tuple(range(0, 32, 2))).gbit_per_gpu == 200


@pytest.mark.parametrize(
    ("reach", "in_host_memory"),
    [("nvlink", [1, 2, 4]), ("switch", [2, 4]), ("socket", [4]), ("node", []), (None, [])],
)
def test_gpus_beyond_the_reach_of_p2p_use_shared_memory(reach, in_host_memory):
    topology = placed(topology="h100-ib", gpu="l40s", ep=8).using(p2p_reach=reach)
    assert [peer for peer in (1, 2, 4) if "node0 shared memory" in route(topology, 0, peer)] == in_host_memory


def test_shared_memory_replaces_nvlink_only_if_p2p_is_off():
    topology = placed(ep=8)
    assert route(topology.using(p2p_reach="switch"), 0, 7) == ["node0/gpu0 NVLink out", "node0/gpu7 NVLink in"]
    assert route(topology.using(p2p_reach="none"), 0, 1) == [
        "node0/gpu0 -> node0/pcie0",
        "node0/pcie0 -> node0/socket0",
        "node0 shared memory",
        "node0/socket0 -> node0/pcie0",
        "node0/pcie0 -> node0/gpu1",
    ]


def test_without_gpudirect_data_passes_through_the_socket_on_its_way_to_the_nic():
    assert route(placed(ep=16, gpudirect_rdma=False), 0, 8, via_nic=True)[:5] == [
        "node0/gpu0 -> node0/pcie0",
        "node0/pcie0 -> node0/socket0",
        "node0/socket0 -> node0/pcie0",
        "node0/pcie0 -> node0/nic0",
        "node0/nic0 out",
    ]


def test_a_tcp_network_has_nics_only_for_a_library_that_uses_tcp():
    topology = placed(ep=16, network="tcp", nics_per_node=1, nic_gbit=100)
    assert not any(topology.nics)
    assert topology.using(over_tcp=True).gbit_per_gpu == 100 / 8


def test_a_node_without_nics_has_one_ethernet_port():
    topology = placed(topology="h100-no-nic", ep=16, ethernet_gbit=10).using(over_tcp=True)
    assert (topology.nics[7], topology.nic_gbit, topology.network.rdma) == ("node0/eth0", 10, False)


def test_a_pair_of_gpus_in_a_mesh_has_one_link():
    topology = placed(topology="mi300x-roce", ep=2)
    (name,) = route(topology, 0, 1)
    assert topology.links.gbytes_s[topology.links.names.index(name)] == 64


def test_an_amd_gpu_with_an_invented_capability_runs_no_cuda_library():
    keys = {"name": "AMD Instinct MI355X", "capability": "9.5", "num_sms": 256, "memory_gib": 288}
    keys |= {"hbm_gbytes_s": 8000, "nvlink_gbytes_s": 535, "pcie_gbytes_s": 63}
    assert (Gpu.parse(keys).vendor, Gpu.parse(keys).sm_version) == ("amd", 0)
    result = run(library="trtllm", topology={"base": "b200-ib", "gpu": keys}, ep=8)
    assert (result.outcome, result.findings[0].id) == ("abort", "wrong-vendor")

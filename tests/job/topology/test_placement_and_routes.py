"""Tests where ranks are placed, which NICs they use, and which links their traffic crosses."""

import pickle

import numpy as np
import pytest

import epsim
from tests.helpers import ints, job, run


def route_links(topology, source, target, via_nic):
    """Returns the numbers of the links from one rank to another, without the padding."""
    links = topology.routes(ints(source), ints(target), np.array([via_nic]))[:, 0]
    return links[links > 0]


def route_names(topology, source, target, via_nic):
    return [topology.links.names[link] for link in route_links(topology, source, target, via_nic)]


@pytest.mark.parametrize(
    ("preset", "target", "via_nic", "latency_us"),
    # From arXiv 2505.09343, table 5: over NVLink, under one leaf, and across leaves on InfiniBand and RoCE.
    [("h100-ib", 1, False, 3.33), ("h100-ib", 8, True, 2.8), ("h100-ib", 9, True, 3.7), ("h20-roce", 9, True, 5.6)],
)
def test_path_latencies_match_the_published_ones(preset, target, via_nic, latency_us):
    topology = job(topology=preset, ep=16).topology
    assert topology.links.latency_us[route_links(topology, 0, target, via_nic)].sum() == pytest.approx(latency_us)


def test_only_traffic_between_rails_crosses_a_spine():
    topology = job(ep=16).topology
    assert route_names(topology, 3, 11, True)[2:-2] == ["node0/nic3 out", "node1/nic3 in"]
    assert route_names(topology, 3, 12, True)[3:-3] == ["leaf3 -> spine0-1", "spine0-1 -> leaf4"]


def test_nvswitch_links_add_up_to_the_gpus_nvlink_bandwidth():
    topology = job(topology="nvl72", ep=64).topology
    assert topology.links.gbytes_s[route_links(topology, 0, 63, False)] == pytest.approx([900, 900])


def test_a_second_rack_is_another_nvlink_domain():
    assert np.bincount(job(topology="nvl72", ep=144, experts=288).topology.nvlink_domain).tolist() == [72, 72]


@pytest.mark.parametrize(
    ("ep", "nodes", "racks"),
    [(128, None, [64, 64]), (96, None, [48, 48]), (256, None, [64] * 4), (76, None, [72, 4]), (128, 32, [72, 56])],
)
def test_ranks_spread_evenly_over_racks_unless_the_node_count_is_given(ep, nodes, racks):
    assert np.bincount(job(topology="nvl72", ep=ep, nodes=nodes).topology.nvlink_domain).tolist() == racks


def test_l20_peer_traffic_crosses_the_sockets():
    topology = job(topology="l20-pcie", ep=8).topology
    assert "node0/socket0 -> node0/socket1" in route_names(topology, 0, 7, False)
    assert len(route_names(topology, 0, 3, False)) == 2
    assert topology.nics == ["node0/nic0"] * 4 + ["node0/nic1"] * 4


@pytest.mark.parametrize(("count", "nics"), [(8, "01234567"), (4, "00112233"), (2, "00001111"), (1, "00000000")])
def test_gpus_share_their_nearest_nics_evenly(count, nics):
    assert "".join(nic[-1] for nic in job(ep=8, nics_per_node=count).topology.nics) == nics


def test_oversubscription_moves_the_bottleneck_to_the_spine():
    topology = job(ep=64, oversubscription=3).topology
    assert topology.links.gbytes_s[route_links(topology, 0, 9, True)[3]] == pytest.approx(8 * 50 / 3)
    assert "spine" in run(ep=64, oversubscription=3).phases["combine"].bottleneck


def test_spines_with_different_neighbours_stay_separate_and_share_the_traffic():
    graph = epsim.cluster_graph("h100-ib", nodes=2)
    for ends in (("leaf7", "spine0"), ("spine0", "leaf7")):
        graph.remove_edge(*ends)
    topology = job(topology=graph, ep=16).topology
    assert {route_names(topology, 0, target, True)[3] for target in (1, 9)} == {"leaf0 -> spine0", "leaf0 -> spine1"}


@pytest.mark.parametrize(
    ("cluster", "paths"),
    [
        ({"topology": "h100-ib"}, {}),
        ({"topology": "h100-ib", "network_routing": "ecmp", "ranks_per_gpu": 2}, {}),
        ({"topology": "h100-ib", "network_routing": "static"}, {"avoids_gpudirect": True}),
        ({"topology": "l20-pcie"}, {"p2p_reach": "switch"}),
        ({"topology": "mi300x-roce"}, {}),
    ],
)
def test_many_routes_at_once_are_those_of_single_pairs_and_lead_from_gpu_to_gpu(cluster, paths):
    topology, random = job(ep=32, **cluster).topology.using(**paths), np.random.default_rng(1)
    sources, targets = random.integers(32, size=(2, 300))
    via_nic = (topology.node[sources] != topology.node[targets]) | (random.random(300) < 0.2)
    for source, target, by_nic, links in zip(
        sources, targets, via_nic, topology.routes(sources, targets, via_nic).T, strict=True
    ):
        assert links[links > 0].tolist() == route_links(topology, source, target, by_nic).tolist()
        if wires := [ends for link in links if (ends := topology.links.ends[link])]:
            assert (wires[0][0], wires[-1][1]) == (topology.gpus[source], topology.gpus[target])
            assert by_nic == any(topology.links.kinds[link] == "network" for link in links)
        else:
            assert topology.gpus[source] == topology.gpus[target]


def test_choices_of_paths_share_their_placements_and_links():
    topology = job(ep=16).topology
    first_nic = topology.using(nic_choice="first")
    assert first_nic.links is topology.links
    assert first_nic.using(nic_choice=topology.paths.nic_choice) is topology


def test_jobs_that_reach_a_worker_share_their_placement_and_keep_their_own_paths():
    direct = job(ep=16).topology
    over_tcp = direct.using(over_tcp=True)
    first, again, other = (pickle.loads(pickle.dumps(each)) for each in (direct, direct, over_tcp))
    assert first is again
    assert other.cluster is first.cluster
    sources, targets, via_nic = np.array([0, 3]), np.array([9, 12]), np.array([True, True])
    for restored, original in ((first, direct), (other, over_tcp)):
        assert restored.paths == original.paths
        assert restored.links.names == original.links.names
        assert (
            restored.routes(sources, targets, via_nic).tolist() == original.routes(sources, targets, via_nic).tolist()
        )

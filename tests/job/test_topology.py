import networkx as nx
import numpy as np
import pytest

import epsim
from epsim._util import shipped_paths
from epsim._util.files import read_table
from epsim.inputs.cluster_graph import presets
from tests.helpers import ints, job, run

TWO_NODES = """
format = 1
gpu = "h100"
device = [
  { name = "a", kind = "gpu", node = 0 }, { name = "a-nic", kind = "nic", node = 0 },
  { name = "b", kind = "gpu", node = 1 }, { name = "b-nic", kind = "nic", node = 1 },
]
link = [
  { ends = ["a", "a-nic"], gbytes_s = 63, latency_us = 0.5 },
  { ends = ["b", "b-nic"], gbytes_s = 63, latency_us = 0.5 },
  { ends = ["a-nic", "b-nic"], gbytes_s = 10, latency_us = 1 },
]
"""


def route(topology, source, target, via_nic):
    links = topology.routes(ints(source), ints(target), np.array([via_nic]))[:, 0]
    return links[links > 0]


def names(topology, *pair):
    return [topology.links.names[link] for link in route(topology, *pair)]


def test_the_presets_are_those_of_the_contract():
    assert set(presets()) == {
        *("nvl72", "h100-ib", "h200-ib", "h800-ib", "b200-ib", "a100-ib", "h20-roce", "l20-pcie", "h100-no-nic")
    }


@pytest.mark.parametrize("preset", presets())
def test_every_link_has_a_rate_and_a_latency_each_way(preset):
    graph = epsim.cluster_graph(preset, nodes=3)
    for one, other, link in graph.edges(data=True):
        assert link["gbytes_s"] > 0
        assert link["latency_us"] > 0
        assert graph[other][one] == link


@pytest.mark.parametrize("path", sorted(shipped_paths.TOPOLOGIES.glob("parts/*/*.toml")), ids=lambda path: path.stem)
def test_every_number_of_a_part_has_a_basis_and_a_source(path):
    assert [key for key, value in read_table(path).items() if type(value) in (int, float)] == ["format"]


@pytest.mark.parametrize(
    ("preset", "target", "via_nic", "latency_us"),
    # arXiv 2505.09343, table 5: NVLink, one leaf, across leaves.
    [("h100-ib", 1, False, 3.33), ("h100-ib", 8, True, 2.8), ("h100-ib", 9, True, 3.7), ("h20-roce", 9, True, 5.6)],
)
def test_path_latencies_are_the_published_ones(preset, target, via_nic, latency_us):
    topology = job(topology=preset, ep=16).topology
    assert topology.links.latency_us[route(topology, 0, target, via_nic)].sum() == pytest.approx(latency_us)


def test_only_traffic_between_rails_crosses_a_spine():
    topology = job(ep=16).topology
    assert names(topology, 3, 11, True)[2:-2] == ["node0/nic3 out", "node1/nic3 in"]
    assert names(topology, 3, 12, True)[3:-3] == ["leaf3 -> spine0-1", "spine0-1 -> leaf4"]


def test_nvswitches_add_up_to_the_gpus_rate():
    topology = job(topology="nvl72", ep=64).topology
    assert topology.links.gbytes_s[route(topology, 0, 63, False)] == pytest.approx([900, 900])


def test_a_second_rack_is_another_nvlink_domain():
    assert np.bincount(job(topology="nvl72", ep=144, experts=288).topology.nvlink_domain).tolist() == [72, 72]


def test_l20_peers_cross_the_sockets():
    topology = job(topology="l20-pcie", ep=8).topology
    assert "node0/socket0 -> node0/socket1" in names(topology, 0, 7, False)
    assert len(names(topology, 0, 3, False)) == 2
    assert topology.nics == ["node0/nic0"] * 4 + ["node0/nic1"] * 4


@pytest.mark.parametrize(("count", "nics"), [(8, "01234567"), (4, "00112233"), (2, "00001111"), (1, "00000000")])
def test_gpus_share_their_nearest_nics_evenly(count, nics):
    assert "".join(nic[-1] for nic in job(ep=8, nics_per_node=count).topology.nics) == nics


def test_oversubscription_moves_the_bottleneck_to_the_spine():
    topology = job(ep=64, oversubscription=3).topology
    assert topology.links.gbytes_s[route(topology, 0, 9, True)[3]] == pytest.approx(8 * 50 / 3)
    assert "spine" in run(ep=64, oversubscription=3).phases["combine"].bottleneck


def test_a_graph_works_like_its_preset_and_shows_an_edit():
    graph = epsim.cluster_graph("h100-ib", nodes=2)
    assert run(topology=graph, ep=16).phases == run(ep=16).phases
    graph["leaf5"]["node1/nic5"]["gbytes_s"] = 12.5
    assert run(topology=graph, ep=16).phases["dispatch"].bottleneck == "node1/nic5 in"


def test_a_file_of_devices_works_like_a_preset(tmp_path):
    (path := tmp_path / "pair.toml").write_text(TWO_NODES)
    assert run(topology=str(path)).phases["combine"].bottleneck in ("a-nic -> b-nic", "b-nic -> a-nic")


def test_a_file_can_change_a_preset(tmp_path):
    (path := tmp_path / "cheap.toml").write_text('base = "h100-ib"\nnic = "cx6"')
    assert run(topology=path, ep=16).phases == run(nic_gbit=200, ep=16).phases


def test_unlike_spines_share_the_pairs():
    graph = epsim.cluster_graph("h100-ib", nodes=2)
    for ends in (("leaf7", "spine0"), ("spine0", "leaf7")):
        graph.remove_edge(*ends)
    topology = job(topology=graph, ep=16).topology
    assert {names(topology, 0, target, True)[3] for target in (1, 9)} == {"leaf0 -> spine0", "leaf0 -> spine1"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["a-nic", "b-nic"]', '["a-nic", "a"]', "disconnected"),
        ('["a-nic", "b-nic"]', '["a-nic", "c-nic"]', "no device"),
        ("gbytes_s = 10", "gbytes_s = 0", "greater than 0"),
        ('name = "b",', 'name = "a",', "two devices"),
        (", node = 1 }, {", " }, {", "needs `node`"),
        ("format = 1", "format = 2\nnew_key = 1", "later release"),
    ],
)
def test_bad_wiring_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "pair.toml").write_text(TWO_NODES.replace(old, new))
    with pytest.raises(epsim.InputError, match=message):
        run(topology=str(path))


def test_a_graph_without_attributes_says_what_it_lacks():
    with pytest.raises(epsim.InputError, match="kind is missing"):
        run(topology=nx.path_graph(2))


@pytest.mark.parametrize(
    ("ep", "nodes", "racks"),
    [(128, None, [64, 64]), (96, None, [48, 48]), (256, None, [64] * 4), (76, None, [72, 4]), (128, 32, [72, 56])],
)
def test_ranks_spread_evenly_over_racks_unless_the_nodes_are_stated(ep, nodes, racks):
    assert np.bincount(job(topology="nvl72", ep=ep, nodes=nodes).topology.nvlink_domain).tolist() == racks


def test_oversubscription_counts_wherever_it_is_stated(tmp_path):
    (path := tmp_path / "ours.toml").write_text('base = "h800-ib"\noversubscription = 2')
    graph = epsim.cluster_graph("h800-ib", nodes=2)
    graph.remove_node("spine1")
    for topology, ratio, evidence in (
        (path, 2, "extrapolated"),
        (graph, 2, "extrapolated"),
        ("h800-ib", 1, "calibrated"),
    ):
        assert job(topology=topology, ep=16).topology.oversubscription == ratio
        assert run(topology=topology, ep=16).evidence == evidence


def test_a_topology_finds_its_files_beside_it(tmp_path):
    (tmp_path / "nic.toml").write_text('name = "ours"\ngbit = 100')
    (tmp_path / "node.toml").write_text('gpu = "h20"')
    (path := tmp_path / "ours.toml").write_text('base = "node.toml"\nnic = "nic.toml"')
    assert job(topology=path, ep=16).topology.gbit_per_gpu == 100

"""Tests users' own topologies, given as files or as networkx graphs."""

import networkx as nx
import pytest

import epsim
from tests.helpers import job, run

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


def test_a_presets_graph_gives_the_same_times_and_can_be_edited():
    graph = epsim.cluster_graph("h100-ib", nodes=2)
    assert run(topology=graph, ep=16).phases == run(ep=16).phases
    graph["leaf5"]["node1/nic5"]["gbytes_s"] = 12.5
    assert run(topology=graph, ep=16).phases["dispatch"].bottleneck == "node1/nic5 in"


def test_a_file_of_devices_and_links_can_be_simulated(tmp_path):
    (path := tmp_path / "pair.toml").write_text(TWO_NODES)
    assert run(topology=str(path)).phases["combine"].bottleneck in ("a-nic -> b-nic", "b-nic -> a-nic")


def test_a_file_can_change_a_preset(tmp_path):
    (path := tmp_path / "cheap.toml").write_text('base = "h100-ib"\nnic = "cx6"')
    assert run(topology=path, ep=16).phases == run(nic_gbit=200, ep=16).phases


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["a-nic", "b-nic"]', '["a-nic", "a"]', "disconnected"),
        ('["a-nic", "b-nic"]', '["a-nic", "c-nic"]', "no device"),
        ('["a-nic", "b-nic"]', '["a-nic", "a-nic"]', "to itself"),
        ("gbytes_s = 10", "gbytes_s = 10, one_way = true", "is one-way"),
        ("gbytes_s = 10", "gbytes_s = 0", "greater than 0"),
        ('name = "b",', 'name = "a",', "two devices"),
        (", node = 1 }, {", " }, {", "needs `node`"),
        ("format = 1", "format = 2\nnew_key = 1", "later release"),
    ],
)
def test_invalid_wiring_is_rejected(tmp_path, old, new, message):
    (path := tmp_path / "pair.toml").write_text(TWO_NODES.replace(old, new))
    with pytest.raises(epsim.InputError, match=message):
        run(topology=str(path))


def test_a_graph_without_attributes_is_rejected_with_the_missing_key():
    with pytest.raises(epsim.InputError, match="kind is missing"):
        run(topology=nx.path_graph(2))


def test_oversubscription_from_a_file_or_a_graph_makes_times_extrapolated(tmp_path):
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


def test_a_topology_file_names_other_files_relative_to_its_folder(tmp_path):
    (tmp_path / "nic.toml").write_text('name = "ours"\ngbit = 100')
    (tmp_path / "node.toml").write_text('gpu = "h20"')
    (path := tmp_path / "ours.toml").write_text('base = "node.toml"\nnic = "nic.toml"')
    assert job(topology=path, ep=16).topology.gbit_per_gpu == 100


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ({"gpus": []}, "gpus is empty"),
        ({"gpus": ["socket0"] * 2, "nvlink_islands": [[0, 2]]}, "only the GPUs 0 to 1"),
        ({"gpus": ["socket0"] * 2, "nvlink_islands": [[0, 1], [1]]}, "each at most once"),
    ],
)
def test_an_invalid_host_is_rejected(host, message):
    with pytest.raises(epsim.InputError, match=message):
        run(topology={"gpu": "h100", "gpus_per_node": 2, "nics_per_node": 0, "host": host})

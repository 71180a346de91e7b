"""Tests the data in `topologies/`."""

import pytest

import epsim
from epsim._util import shipped_paths
from epsim._util.toml_and_json import read_table
from epsim.inputs.load_topology import list_topology_presets


def test_the_expected_presets_are_shipped():
    assert set(list_topology_presets()) == {
        *("nvl72", "h100-ib", "h200-ib", "h800-ib", "b200-ib", "a100-ib", "h20-roce", "l20-pcie", "h100-no-nic"),
        *("gb300-nvl72", "b300-ib", "aws-p5", "aws-p5en", "aws-p6-b200", "aws-p6-b300"),
        *("mi300x-roce", "mi355x-roce", "rtx6000-pcie", "l40s-pcie"),
    }


@pytest.mark.parametrize("preset", list_topology_presets())
def test_every_link_has_a_bandwidth_and_a_latency_in_both_directions(preset):
    graph = epsim.cluster_graph(preset, nodes=3)
    for one, other, link in graph.edges(data=True):
        assert link["gbytes_s"] > 0
        assert link["latency_us"] > 0
        assert graph[other][one] == link


@pytest.mark.parametrize("path", sorted(shipped_paths.TOPOLOGIES.glob("parts/*/*.toml")), ids=lambda path: path.stem)
def test_every_number_of_a_part_has_a_basis_and_a_source(path):
    assert [key for key, value in read_table(path).items() if type(value) in (int, float)] == ["format"]

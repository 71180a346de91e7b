"""Tests how EP groups are placed on racks and leaves, and that the other groups' traffic is counted."""

import pytest

import epsim
from epsim.formats.scenario import Cluster
from epsim.inputs.load_topology import read_cluster_description
from epsim.studies.plan.placement import count_groups, count_racks, count_units


def cluster(topology, **settings):
    return read_cluster_description(Cluster(topology=topology, **settings))


@pytest.mark.parametrize(
    ("topology", "settings", "ep", "gpus", "groups"),
    [
        ("nvl72", {}, 48, 144, 2),
        ("nvl72", {}, 32, 144, 4),
        ("nvl72", {}, 32, 104, 3),
        ("nvl72", {}, 80, 288, 2),  # Each takes 40 GPUs of two racks.
        ("h200-ib", {}, 48, 144, 3),
        ("h200-ib", {}, 12, 48, 3),
        ("h200-ib", {"nodes_per_leaf": 8}, 48, 192, 4),
        ("h200-ib", {"nodes_per_leaf": 8, "oversubscription": 2}, 48, 192, 3),
    ],
)
def test_the_groups_that_a_budget_holds(topology, settings, ep, gpus, groups):
    assert count_groups(cluster(topology, **settings), ep, gpus) == groups


@pytest.mark.parametrize(
    ("topology", "pools", "units", "racks"),
    [
        ("nvl72", [(8, 3), (48, 1)], 1, 1),
        ("nvl72", [(8, 4), (48, 1)], 2, 2),
        ("nvl72", [(32, 5), (8, 7)], 3, 3),
        ("nvl72", [(32, 1), (48, 2)], 3, 3),
        ("h200-ib", [(16, 3), (72, 1)], 15, 4),
    ],
)
def test_two_pools_share_the_racks(topology, pools, units, racks):
    assert (count_units(cluster(topology), *pools), count_racks(cluster(topology), units)) == (units, racks)


def test_an_oversubscribed_spine_costs_as_much_as_the_other_groups_leave_of_it():
    def run(**settings):
        hardware = {"topology": "h200-ib", "oversubscription": 4} | settings
        result = epsim.run(epsim.Scenario.parse({"cluster": hardware, "workload": {"model": "kimi-k2", "ep": 32}}))
        return result.phases["combine"].time_us, {finding.id for finding in result.findings}

    (alone_us, warnings), (shared_us, no_warnings) = run(nodes=16), run(nodes=16, ep_groups=4)
    assert ("idle-nodes" in warnings, "idle-nodes" in no_warnings) == (True, False)
    assert shared_us == run(nodes=4)[0] > 2.5 * alone_us
    assert run(nodes=16, ep_groups=2)[0] == run(nodes=4, oversubscription=2)[0]

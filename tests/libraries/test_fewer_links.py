"""No program gets faster when its network loses spine bandwidth, NIC rate or NICs, however the network routes."""

import random

import pytest

import epsim
from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.libraries.rule import check_all
from tests.helpers import job, run
from tests.libraries.cases import PROGRAMS

WORKLOAD = {"hidden": 7168, "experts": 32, "topk": 4, "tokens": 8, "routing": "uniform", "cached_handle": True}
SHAPES = (
    {"gpus_per_node": 2, "ep": 8},
    {"ep": 24, "experts": 48, "tokens": 4, "topk": 2},
    {"ep": 32, "tokens": 4},
    {"ep": 16},
    {"ep": 8},
)
"""A program takes the first of these that its rules allow. Three or four nodes put two leaves on each rail."""
SOLVER_TOLERANCE = 1.01


def smallest_cluster(keys):
    """Returns the program's keys, with a shape that it accepts and with its preset's number of NICs per GPU."""
    preset = job(**WORKLOAD | {"ep": 8} | keys).topology
    kinds = [kind for _, kind in preset.cluster.nodes(data="kind")]
    for shape in SHAPES:
        gpus_per_node = shape.get("gpus_per_node", int((preset.node == 0).sum()))
        num_nics = -(-gpus_per_node * kinds.count("nic") // kinds.count("gpu"))
        candidate = WORKLOAD | shape | {"nodes_per_leaf": 2, "nics_per_node": num_nics} | keys
        resolved = job(**candidate)
        findings = check_all(libraries.find(resolved.stack.library).rules, resolved)
        if all(finding.severity != "fatal" for finding in findings):
            return candidate
    raise AssertionError(f"no shape passes the rules: {findings}")


def times_us(keys):
    resolved = job(**keys)
    record = run_protocol(resolved, libraries.find(resolved.stack.library), audit=False)
    assert record.outcome == "ok"
    return {name: phase.time_us for name, phase in record.phases.items()}


def assert_losses_never_help(program, seed):
    """Takes things away one after another under each routing.

    NICs go only while the spines have their full rate. Fewer NICs also mean fewer rails, and so less traffic between
    rails, which really can relieve an oversubscribed spine.
    """
    draw, smallest = random.Random(f"{program} {seed}"), smallest_cluster(PROGRAMS[program].keys)
    fewer_nics = {"nics_per_node": -(-smallest["nics_per_node"] // 2)}
    slower_nics = dict.fromkeys(("nic_gbit", "ethernet_gbit"), draw.choice([25, 40]))
    # These are close together, since a large step would hide a lucky change of routes.
    oversubscribed, more_so = ({"oversubscription": draw.uniform(*span)} for span in ((1.5, 1.9), (2, 2.2)))
    losses_by_routing = {
        "ecmp": [fewer_nics, oversubscribed, more_so],
        "static": [slower_nics, draw.choice([fewer_nics, more_so])],
        "adaptive": [fewer_nics, draw.choice([slower_nics, more_so])],
    }
    if smallest["ep"] > 8:  # A large job is slow to simulate, so it loses only one thing per routing.
        losses_by_routing = {"ecmp": [more_so], "static": [slower_nics], "adaptive": [fewer_nics]}
    for routing, losses in losses_by_routing.items():
        keys = smallest | {"network_routing": routing, "ecmp_seed": draw.randrange(1000), "seed": draw.randrange(100)}
        keys |= {"nic_gbit": 50, "ethernet_gbit": 50} | (oversubscribed if losses[0] is more_so else {})
        before = times_us(keys)
        for loss in losses:
            after = times_us(keys := keys | loss)
            assert all(before[name] <= SOLVER_TOLERANCE * after[name] for name in before), (keys, loss, before, after)
            before = after


@pytest.mark.parametrize("program", PROGRAMS)
def test_fewer_or_slower_links_never_help(program):
    assert_losses_never_help(program, seed=0)


@pytest.mark.parametrize("oversubscription", [1, 1.5, 4])
def test_oversubscription_slows_the_uplinks_and_keeps_the_spines(oversubscription):
    graph = epsim.cluster_graph("h100-ib", nodes=8, nodes_per_leaf=4, oversubscription=oversubscription)
    uplinks = {name: link["gbytes_s"] for name, link in graph["leaf0"].items() if "nic" not in name}
    assert uplinks == {f"spine{index}": pytest.approx(400 / 8 / oversubscription) for index in range(4)}


def test_the_ecmp_seed_matters_on_an_oversubscribed_network():
    keys = WORKLOAD | {"gpus_per_node": 1, "nics_per_node": 1, "ep": 8, "nodes_per_leaf": 4, "nic_gbit": 50}
    keys |= {"network_routing": "ecmp", "oversubscription": 4, "routing": "balanced", "tokens": 16}
    times = [run(**keys, ecmp_seed=seed).phases["combine"].time_us for seed in range(4)]
    assert max(times) > 1.1 * min(times)

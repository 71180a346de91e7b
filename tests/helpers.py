"""Shortcuts for writing scenarios in tests, and a toy cluster whose times can be worked out by hand."""

import networkx as nx
import numpy as np

import epsim
from epsim.engine.calls import Call, Protocol
from epsim.engine.simulation import simulate
from epsim.engine.world import EXACT, World
from epsim.formats.scenario import Cluster, Stack, Workload
from epsim.inputs.resolve import resolve
from epsim.job.time_model_constants import EFFICIENCY


def scenario(**keys):
    """Returns a scenario from keys that are given without their table, such as `ep` for `workload.ep`."""
    keys = {"topology": "h100-ib", "model": "deepseek-v3"} | keys
    tables = {"cluster": Cluster, "stack": Stack, "workload": Workload}
    data = {name: {key: keys.pop(key) for key in table.model_fields if key in keys} for name, table in tables.items()}
    return epsim.Scenario.parse(data | keys)


def run(**keys):
    """Simulates `scenario(**keys)` and returns the result."""
    return epsim.run(scenario(**keys))


def job(**keys):
    """Returns the job that `scenario(**keys)` resolves to."""
    return resolve(scenario(**keys))


def fatal(result):
    """Returns the ids of the result's fatal findings."""
    return [finding.id for finding in result.findings if finding.severity == "fatal"]


def toy_world(num_ranks=2, *, resolution=EXACT, cluster=None, **settings):
    """Returns a world with one GPU per node under one leaf switch. A NIC carries 1000 bytes/us, with 2 us latency."""
    efficiency = job(ep=1).constant(EFFICIENCY["network"])
    graph = nx.Graph(gpu="h100")
    graph.add_node("leaf", kind="leaf")
    for node in range(num_ranks):
        graph.add_node(f"gpu{node}", kind="gpu", node=node)
        graph.add_node(f"nic{node}", kind="nic", node=node)
        graph.add_edge(f"gpu{node}", f"nic{node}", gbytes_s=1000, latency_us=0)
        graph.add_edge(f"nic{node}", "leaf", gbytes_s=1 / efficiency, latency_us=1)
    return World(job(topology=graph, ep=num_ranks, **cluster or {}), resolution=resolution, **settings)


def play(world, *programs, destinations=()):
    """Simulates one call, named "call", in which rank i runs the list of verbs `programs[i]`."""

    def program(rank):
        return iter(programs[rank] if rank < len(programs) else ())

    return simulate(world, Protocol([Call("call", program, np.array(destinations, dtype=int))]))


def ints(*values):
    return np.array(values, dtype=int)

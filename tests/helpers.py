"""Short ways to state a scenario, and a cluster whose times can be worked out by hand."""

import networkx as nx
import numpy as np

import epsim
from epsim.engine.simulation import simulate
from epsim.engine.world import EXACT, Call, Protocol, World
from epsim.formats.scenario import Cluster, Stack, Workload
from epsim.inputs.resolve import resolve
from epsim.job.constants import EFFICIENCY


def scenario(**keys):
    """Keys go by their own names, without their table."""
    keys = {"topology": "h100-ib", "model": "deepseek-v3"} | keys
    tables = {"cluster": Cluster, "stack": Stack, "workload": Workload}
    data = {name: {key: keys.pop(key) for key in table.model_fields if key in keys} for name, table in tables.items()}
    return epsim.Scenario.parse(data | keys)


def run(**keys):
    return epsim.run(scenario(**keys))


def job(**keys):
    return resolve(scenario(**keys))


def fatal(result):
    return [finding.id for finding in result.findings if finding.severity == "fatal"]


def toy_world(num_ranks=2, *, resolution=EXACT, **settings):
    """A GPU a node under one leaf. A NIC carries 1000 bytes/us, and a message takes 2 us to arrive."""
    efficiency = job(ep=1).constant(EFFICIENCY["network"])
    graph = nx.Graph(gpu="h100")
    graph.add_node("leaf", kind="leaf")
    for node in range(num_ranks):
        graph.add_node(f"gpu{node}", kind="gpu", node=node)
        graph.add_node(f"nic{node}", kind="nic", node=node)
        graph.add_edge(f"gpu{node}", f"nic{node}", gbytes_s=1000, latency_us=0)
        graph.add_edge(f"nic{node}", "leaf", gbytes_s=1 / efficiency, latency_us=1)
    return World(job(topology=graph, ep=num_ranks), resolution=resolution, **settings)


def play(world, *programs, destinations=()):
    """Runs one call in which rank i does `programs[i]`, a list of verbs."""

    def program(rank):
        return iter(programs[rank] if rank < len(programs) else ())

    return simulate(world, Protocol([Call("call", program, np.array(destinations, dtype=int))]))


def ints(*values):
    return np.array(values, dtype=int)

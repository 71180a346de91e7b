"""The clocks agree with reachability in the trace's graph, and what keeps long runs cheap changes no finding."""

from itertools import product
from random import Random

import networkx as nx
import pytest
import simpy

from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.engine.checkers import buffer_races, flag_races, vector_clocks
from epsim.engine.checkers.vector_clocks import Horizon, VectorClocks
from epsim.engine.devices import flags
from epsim.engine.devices.trace import Trace
from epsim.engine.world import World
from epsim.protocol import Buffer, Copy, Launch, Put, Signal, Wait
from tests.helpers import job, play, toy_world
from tests.libraries.cases import SMALL_JOBS
from tests.libraries.mutants import find_sites, remove_step


def random_trace(seed):
    """Threads start and end all the time, and each event comes after a few recent ones."""
    random, trace, live = Random(seed), Trace(simpy.Environment()), []
    for _ in range(60):
        if not live or random.random() < 0.3:
            live = [*live[-4:], trace.new_thread("thread", is_role=random.random() < 0.3)]
        recent = trace.events[-8:]
        trace.add_event(random.choice(live), None, random.sample(recent, min(random.randrange(4), len(recent))))
    return trace


@pytest.mark.parametrize("max_own_components", [1, 64])
def test_an_event_is_before_exactly_those_that_it_can_reach(monkeypatch, max_own_components):
    monkeypatch.setattr(vector_clocks, "MAX_OWN_COMPONENTS", max_own_components)
    monkeypatch.setattr(vector_clocks, "EVENTS_PER_HORIZON", 4)
    num_passed = 0
    for trace in map(random_trace, range(15)):
        clocks, events, graph = VectorClocks(trace), trace.events, nx.DiGraph()
        graph.add_nodes_from(events)
        graph.add_edges_from((each, event) for event in events for each in (event.previous, *event.after) if each)
        later_ones, horizon = (
            {event: {event, *nx.descendants(graph, event)} for event in events},
            Horizon(clocks, events),
        )
        for earlier, later in product(events, events):
            assert clocks.is_before(earlier, later) == (later in later_ones[earlier])
            if horizon.has_passed(earlier, later.index):
                assert later_ones[earlier].issuperset(events[later.index :])
                num_passed += 1
    assert num_passed


def set_limits(monkeypatch, limit):
    monkeypatch.setattr(vector_clocks, "EVENTS_PER_HORIZON", limit)
    monkeypatch.setattr(flags, "MIN_SIGNALS_TO_MERGE", limit)
    for checker in (buffer_races, flag_races):
        monkeypatch.setattr(checker, "MIN_ACCESSES_TO_FORGET", limit)


@pytest.mark.parametrize("name", ["v1-intranode", "nccl-ep-normal-efa"])
def test_forgetting_old_accesses_hides_no_race_of_a_mutant(monkeypatch, name):
    resolved, findings = job(**SMALL_JOBS[name]), {1: [], 10**6: []}
    library = libraries.find(resolved.stack.library)
    for limit, site in product(findings, find_sites(resolved)):
        set_limits(monkeypatch, limit)
        findings[limit].append(run_protocol(resolved, library, remove_step(World(resolved, schedule=0), site)).findings)
    assert findings[1] == findings[10**6]
    assert any(findings[1])


@pytest.mark.parametrize(("at_least", "outcome"), [(29, "corrupt"), (30, "ok")])
def test_a_new_role_comes_after_exactly_the_signals_that_it_needs_of_many(at_least, outcome):
    world, ring = toy_world(schedule=0), Buffer("ring", num_slots=30)
    qps, tail = world.queue_pairs(), world.flags("tail", [0])
    sender = [verb for slot in range(30) for verb in (Put(qps, 1, 8, target=ring[slot]), Signal(qps, 1, tail, 0))]
    readers = [iter([Wait(tail, at_least=count)]) for count in (20, 25)]
    last_reader = iter([Wait(tail, at_least=at_least), Copy(0, 0, source=ring[29])])
    kernels = [Launch("early", readers), Launch("late", {"reader": last_reader})]
    assert play(world, sender, kernels).outcome == outcome

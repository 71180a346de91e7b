"""A schedule on a recorded graph takes the engine's steps in the engine's order, and passes only if the engine's does.

`python -m benchmarks.race_checker` runs the same check on many more random programs.
"""

from collections import Counter
from functools import partial
from random import Random

import pytest

import epsim
from epsim import libraries
from epsim import protocol as p
from epsim._util.garbage_collection import paused_garbage_collection
from epsim.backends.sim.predict import run_protocol
from epsim.engine.scheduling.priorities import RandomScheduler
from epsim.engine.scheduling.step_graph import StepGraphRunner
from epsim.engine.scheduling.step_recorder import record_step_graph
from epsim.engine.world import World
from tests.helpers import job, scenario
from tests.libraries.cases import SMALL_JOBS
from tests.libraries.mutants import find_sites, remove_step

THREE_NODES = {"model": None, "hidden": 2048, "experts": 6, "topk": 1, "tokens": 4, "ep": 3, "gpus_per_node": 1}
JOBS = [job(**THREE_NODES, nics_per_node=1, network_routing=routing) for routing in ("adaptive", "static")]


class LoggingScheduler(RandomScheduler):
    def __init__(self, seed):
        super().__init__(seed)
        self.order = []

    def _take_next(self):
        if step := super()._take_next():
            self.order.append((step.actor.name, step.actor.num_steps))
        return step


def happens_before_edges(trace):
    numbers, names = Counter(), {}
    for event in trace.events:
        numbers[event.thread] += 1
        names[event] = event.thread.name, numbers[event.thread]
    return {names[event]: frozenset(map(names.get, event.after)) for event in trace.events}


@paused_garbage_collection()
def compare_with_engine(resolved, run, seeds):
    """Returns the set of what became of the schedules."""
    if not (graph := record_step_graph(resolved, run)):
        return {"no graph"}
    runner, kinds, all_edges = StepGraphRunner(graph), set(), []
    for seed in seeds:
        on_graph, on_engine = LoggingScheduler(seed), LoggingScheduler(seed)
        record = run(world := World(resolved, schedule=on_engine))
        if runner.repeats_the_run(on_graph):
            all_edges.append(happens_before_edges(world.trace))
            assert (record.outcome, record.findings) == ("ok", [])
            assert on_graph.order == on_engine.order
            assert all_edges[-1] == all_edges[0]
            kinds.add("repeats")
        else:
            kinds.add("differs and passes" if record.outcome == "ok" else "differs and fails")
    return kinds


def library_run(resolved):
    return partial(run_protocol, resolved, libraries.find(resolved.stack.library))


@pytest.mark.parametrize("name", SMALL_JOBS)
def test_a_shipped_program_takes_the_same_steps_on_its_graph(name):
    resolved = job(**SMALL_JOBS[name])
    kinds = compare_with_engine(resolved, library_run(resolved), range(3))
    has_graph = name in ("v1-low-latency", "uccl-low-latency", "v2-direct", "mori-push", "nccl-ep-expert-major")
    assert kinds == {"repeats"} or (kinds == {"no graph"} and not has_graph)


@pytest.mark.parametrize("name", ["v2-direct", "nccl-ep-rank-major-efa"])
def test_no_graph_passes_a_schedule_that_catches_a_mutant(name):
    resolved, kinds = job(**SMALL_JOBS[name]), set()
    for site in find_sites(resolved):
        kinds |= compare_with_engine(resolved, lambda w, site=site: library_run(resolved)(remove_step(w, site)), [0, 1])
    assert "no graph" in kinds


def random_protocol(seed, _, world):
    """Three ranks hand slots to each other. Signals may share a word, lower it, wrap it or meet its reset."""
    random, programs, totals = Random(seed), [[], [], []], Counter()
    qps = world.queue_pairs(per_peer=2, depth=random.choice([3, 64, 64]), mapped=random.choice([None, [0, 0, 1]]))
    words, memory = world.flags("words", [0, 1], bits=random.choice([None, None, 2])), p.Buffer("slots", num_slots=8)
    for _ in range(random.randint(3, 9)):
        (rank, peer), word, qp, slot = random.sample(range(3), 2), *(random.randrange(n) for n in (2, 2, 8))
        match random.choice(["put", "signal", "signal", "barrier", "drain", "reset", "read"]):
            case "put":
                programs[rank].append(p.Put(qps, [peer], 8, target=memory[slot], qp=qp, ring=random.random() < 0.7))
            case "signal":
                add, is_atomic, is_release = random.choice([1, 1, 1, 2, -1]), *(random.random() < 0.8 for _ in "ab")
                programs[rank].append(
                    p.Signal(qps, peer, words, word, qp=qp, add=add, atomic=is_atomic, release=is_release)
                )
                totals[peer, word] += add
                if totals[peer, word] > 0 and random.random() < 0.8:
                    wanted, consume = random.randint(1, totals[peer, word]), random.random() < 0.3
                    programs[peer].append(p.Wait(words, word, at_least=wanted, consume=consume))
                    totals[peer, word] -= wanted if consume else 0
            case "barrier":
                for each in (ranks := random.choice([[rank, peer], [0, 1, 2]])):
                    programs[each].append(p.Barrier("barrier", ranks))
            case "drain":
                programs[rank] += [p.RingDoorbell(qps), random.choice([p.Flush, p.Fence])(qps)]
            case "reset":
                programs[rank].append(p.Reset(words, [word]))
                totals[rank, word] = 0
            case "read":
                programs[rank].append(p.Copy(0, 0, source=memory[slot]))
    return p.Protocol([p.Call("call", lambda rank: iter([*programs[rank], p.RingDoorbell(qps)]))])


def check_a_graph_agrees_with_the_engine(seed):
    resolved = JOBS[seed % 2]
    run = partial(library_run(resolved), protocol=partial(random_protocol, seed))
    return min(compare_with_engine(resolved, run, range(seed, seed + 4)))


def test_random_programs_take_the_same_steps_on_their_graphs():
    kinds = Counter(map(check_a_graph_agrees_with_the_engine, range(200)))
    assert kinds.keys() == {"no graph", "repeats", "differs and passes", "differs and fails"}


def test_a_users_protocol_that_shares_state_is_run_in_every_schedule():
    def protocol(_, world):
        qps, entered = world.queue_pairs(), []

        def program(rank):
            yield p.Flush(qps)
            entered.append(rank)
            assert entered != [2, 1, 0]

        return p.Protocol([p.Call("call", program)])

    result = epsim.explore(scenario(**THREE_NODES, nics_per_node=1), protocol=protocol, schedules=50)
    assert (result.findings[0].id, result.is_scheduled) == ("program-raised", True)

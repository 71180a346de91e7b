"""A schedule replays from its choices, and the exhaustive search tries each distinct order once."""

from math import factorial

import pytest

from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.backends.sim.schedule_search import search_exhaustively
from epsim.engine.scheduling import exhaustive
from epsim.engine.scheduling.priorities import RandomScheduler, ReplayScheduler
from epsim.engine.world import World
from epsim.protocol import Signal, Wait
from tests.helpers import job, play, toy_world
from tests.libraries.cases import SMALL_JOBS


@pytest.mark.parametrize("program", ["v1-pcie-path", "v2-engram-with-dump"])
def test_the_choices_of_a_random_schedule_replay_its_every_event(program):
    resolved = job(**SMALL_JOBS[program])

    def events(scheduler):
        world = World(resolved, schedule=scheduler)
        run_protocol(resolved, libraries.find(resolved.stack.library), world)
        return [(event.thread.name, event.origin) for event in world.trace.events]

    first = events(scheduler := RandomScheduler(3))
    assert events(ReplayScheduler(scheduler.choices())) == first == events(RandomScheduler(3))
    assert events(RandomScheduler(4)) != first


def signals_to_rank_0(words):
    def run(scheduler):
        world = toy_world(len(words) + 1, schedule=scheduler)
        qps, flags = world.queue_pairs(), world.flags("flags", [1] * len(words))
        return play(world, [Wait(flags, words)], *([Signal(qps, 0, flags, word)] for word in words))

    return run


@pytest.mark.parametrize(("words", "num_orders"), [([0, 1, 2, 3], 1), ([0, 0, 1, 1], 2 * 2), ([0] * 4, factorial(4))])
def test_only_signals_to_the_same_word_are_tried_in_every_order(words, num_orders):
    found = search_exhaustively(signals_to_rank_0(words), 1000)
    assert (found.schedules, found.covers_every_order) == (num_orders, True)


@pytest.mark.parametrize(("limit", "is_complete"), [(5, False), (6, True)])
def test_a_search_that_reaches_its_limit_does_not_claim_every_order(limit, is_complete):
    found = search_exhaustively(signals_to_rank_0([0] * 3), limit)
    assert (found.schedules, found.covers_every_order) == (limit, is_complete)


def test_a_search_of_runs_that_are_too_long_does_not_claim_every_order(monkeypatch):
    monkeypatch.setattr(exhaustive, "MAX_STEPS", 4)
    assert not search_exhaustively(signals_to_rank_0([0] * 3), 1000).covers_every_order


def test_a_hang_replays_although_its_blocked_step_could_have_run_earlier():
    def run(scheduler):
        world = toy_world(2, schedule=scheduler)
        qps, flag = world.queue_pairs(), world.flags("flag", [0])
        return play(world, [Signal(qps, [1, 1], flag, 0, add=[1, -1])], [Wait(flag)])

    record = run(search_exhaustively(run, 100).schedule)
    assert record.outcome == "hang"
    assert "rank 0 left call without bringing 'flag' to the wanted value" in record.findings[0].message

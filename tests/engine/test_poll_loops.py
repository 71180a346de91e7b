"""Loops that poll end when what they poll changes, may give up, and are a livelock if they do neither."""

from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest

from epsim.backends.sim.schedule_search import search_exhaustively
from epsim.protocol import Buffer, Compute, Consume, Copy, Launch, Load, Put, Signal, SyncRoles, Try, Wait, WaitAny
from tests.engine.records import call_time_us, causes
from tests.helpers import play, toy_world


def spins(flag):
    while not (yield Load(flag, 0)):
        pass


def counts_its_tries(flag):
    tries = 0
    while not (yield Try(Wait(flag))):
        tries += 1
        yield Compute(1)


def counts_its_loads(flag):
    loads = 0
    while not (yield Load(flag, 0)):
        loads += 1


def polls_for_its_block(flag):
    is_set = []

    def role(is_leader):
        while True:
            if is_leader and (yield Load(flag, 0)):
                is_set.append(True)
            yield SyncRoles("loaded")
            is_done = bool(is_set)
            yield SyncRoles("tested")
            if is_done:
                return

    yield Launch("kernel", [role(True), role(False)])


def with_late_signal(loop, delay_us):
    def build(world):
        qps, flag = world.queue_pairs(), world.flags("flag", [0])
        return [Compute(delay_us), Signal(qps, 1, flag, 0)] if delay_us else [], loop(flag)

    return build


@pytest.mark.parametrize("loop", [spins, counts_its_tries, polls_for_its_block])
def test_a_loop_ends_when_its_signal_comes(loop):
    assert causes(with_late_signal(loop, 100)) == {"ok"}


@pytest.mark.parametrize("loop", [spins, counts_its_tries])
@pytest.mark.parametrize("delay_us", [100, 10**8])
def test_a_loop_ends_within_one_turn_of_the_signal(loop, delay_us):
    world = toy_world()
    time_us = play(world, *with_late_signal(loop, delay_us)(world)).phases["call"].time_us
    assert delay_us + 2 <= time_us <= delay_us + 2 + 1.5


@pytest.mark.parametrize("loop", [spins, counts_its_loads])
@pytest.mark.parametrize("schedule", [None, 0])
def test_a_loop_that_polls_forever_is_a_livelock(loop, schedule):
    world = toy_world(schedule=schedule)
    record = play(world, *with_late_signal(loop, None)(world))
    assert (record.outcome, record.findings[0].id) == ("hang", "livelock")
    assert "word 0 of 'flag' holds 0. Nothing has written it" in record.findings[0].message


def test_a_program_that_never_ends_is_a_livelock():
    def endless():
        while True:
            yield Compute(1)

    assert causes(lambda world: [endless()], schedules=[None, 0]) == {"livelock"}


def test_a_loop_may_give_up():
    def gives_up(flag):
        for _ in range(100):
            if (yield Load(flag, 0)):
                break

    assert causes(with_late_signal(gives_up, None), schedules=[None, 0]) == {"ok"}


@pytest.mark.parametrize("num_tries", [2, 20, 1000])
def test_what_a_loop_does_after_giving_up_is_explored(num_tries):
    def run(scheduler):
        world, inbox = toy_world(schedule=scheduler), Buffer("inbox")
        qps, flag = world.queue_pairs(), world.flags("flag", [0])

        def reads_anyway():
            for _ in range(num_tries):
                if (yield Load(flag, 0)):
                    break
            yield Consume(inbox)

        return play(world, [Put(qps, 1, 8, target=inbox), Signal(qps, 1, flag, 0)], reads_anyway())

    assert run(search_exhaustively(run, 100).schedule).findings[0].id == "data-race"
    assert "corrupt" in {run(seed).outcome for seed in range(10)}


def counts_in_a_list():
    seen = []
    while len(seen) < 10:
        seen.append((yield))


def counts_in_an_object():
    state = SimpleNamespace(tries=0)
    while state.tries < 10:
        state.tries += 1
        yield


@pytest.mark.parametrize(
    "tries", [counts_in_a_list, counts_in_an_object, lambda: np.zeros((10, 2)), lambda: repeat(0, 10)]
)
def test_a_signal_may_land_between_giving_up_and_a_last_check(tries):
    def run(scheduler):
        world = toy_world(schedule=scheduler)
        qps, flag = world.queue_pairs(), world.flags("flag", [0])

        def checks_again():
            for _ in tries():
                if (yield Load(flag, 0)):
                    return
            assert not (yield Load(flag, 0))

        return play(world, [Signal(qps, 1, flag, 0)], checks_again())

    assert run(search_exhaustively(run, 100).schedule).findings[0].id == "program-raised"


@pytest.mark.parametrize(("loop", "is_covered"), [(spins, True), (counts_its_tries, False)])
def test_a_search_that_held_a_counting_loop_does_not_claim_every_order(loop, is_covered):
    def run(scheduler):
        world = toy_world(schedule=scheduler)
        return play(world, *with_late_signal(loop, 1)(world))

    found = search_exhaustively(run, 100)
    assert (found.choices, found.covers_every_order) == (None, is_covered)


def test_a_busy_role_does_not_starve_the_loop_that_it_waits_for():
    def build(world):
        qps, abort, done = world.queue_pairs(), world.flags("abort", [1]), world.flags("done", [0])

        def works_and_signals():
            for _ in range(8):
                yield Load(abort, 0)
            yield Signal(qps, 1, done, 0)

        def copies_until_done():
            while not (yield Try(Wait(done))):
                yield Copy(8, 8)

        return works_and_signals(), copies_until_done()

    assert causes(build) == {"ok"}


def test_a_wait_for_any_takes_the_first_to_come_and_consumes_only_that(world, qps):
    flags, order = world.flags("flags", [0, 0]), []

    def reader():
        for _ in range(2):
            order.append((yield WaitAny([Wait(flags, word, consume=True) for word in (0, 1)])))

    record = play(world, [Signal(qps, 1, flags, 1), Compute(10), Signal(qps, 1, flags, 0)], reader())
    assert (order, call_time_us(record)) == ([1, 0], 10 + 2)


def test_an_exception_under_a_schedule_is_a_finding():
    def expects_the_signal(flag):
        yield Compute(1000)
        assert (yield Load(flag, 0))

    assert causes(with_late_signal(expects_the_signal, 1)) == {"ok", "program-raised"}

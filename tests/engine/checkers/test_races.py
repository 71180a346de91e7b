"""Each row of the manual's table of what orders two accesses, with the cases just beside it that are races."""

import re

import pytest

import epsim
from epsim.engine.world import World
from epsim.protocol import (
    Background,
    Barrier,
    Buffer,
    Consume,
    Copy,
    Event,
    Fence,
    Flush,
    Launch,
    Lock,
    Payload,
    Poll,
    Put,
    Record,
    Reset,
    RingDoorbell,
    Signal,
    SyncRoles,
    Unlock,
    Wait,
    WaitEvent,
)
from tests.engine.records import causes
from tests.helpers import job, play, toy_world

SEEDS = range(10)


def write(region):
    return Copy(0, 0, target=region)


def handoff(between, *, mapped=None, **signal):
    """Rank 0 puts, takes the steps `between(qps)`, and signals. Rank 1 waits and reads."""

    def build(world):
        qps, ready, inbox = world.queue_pairs(per_peer=2, mapped=mapped), world.flags("ready", [0]), Buffer("inbox")
        sender = [Put(qps, 1, 8, target=inbox), *between(qps), Signal(qps, 1, ready, 0, **signal)]
        return sender, [Wait(ready), Consume(inbox)]

    return build


HANDOFFS = {
    "same_qp": (handoff(lambda qps: []), "ok"),
    "other_qp": (handoff(lambda qps: [], qp=1), "data-race"),
    "other_qp_after_flush": (handoff(lambda qps: [Flush(qps)], qp=1), "ok"),
    "other_qp_after_poll": (handoff(lambda qps: [Poll(qps, 1)], qp=1), "ok"),
    "a_fence_does_not_wait_for_a_nic": (handoff(lambda qps: [Fence(qps)], qp=1), "data-race"),
    "plain_write": (handoff(lambda qps: [], atomic=False), "signal-overtakes-data"),
    "plain_write_after_flush": (handoff(lambda qps: [Flush(qps)], atomic=False), "ok"),
    "release": (handoff(lambda qps: [], mapped=[0, 0]), "ok"),
    "relaxed": (handoff(lambda qps: [], mapped=[0, 0], release=False), "missing-release"),
    "relaxed_after_fence": (handoff(lambda qps: [Fence(qps)], mapped=[0, 0], release=False), "ok"),
    "a_nic_keeps_the_order_of_a_relaxed_signal": (handoff(lambda qps: [], release=False), "ok"),
}


@pytest.mark.parametrize("name", HANDOFFS)
def test_what_publishes_a_put(name):
    build, expected = HANDOFFS[name]
    assert causes(build, schedules=SEEDS) == {expected}


def test_a_race_names_both_qps_and_the_rank_that_must_flush():
    def race(build):
        world = toy_world(2, schedule=0)
        return play(world, *build(world)).findings[0]

    def with_barrier(world):
        qps, inbox, barrier = world.queue_pairs(), Buffer("inbox"), Barrier("all", range(2))
        return [barrier, Consume(inbox)], [Put(qps, 0, 8, target=inbox), barrier]

    finding = race(handoff(lambda qps: [], qp=1))
    assert re.search(r"It is on QP 0, so `signal ready` at \S+, on QP 1, can land first", finding.message)
    assert re.search(r"on QP 0 too\. Or let rank 0, which posts `put` .* before that signal", finding.fix)
    finding = race(with_barrier)
    assert "QP" not in finding.message
    assert re.search(r"let rank 1, .* Flush after it and before the signal or barrier that rank 0", finding.fix)


@pytest.mark.parametrize(("flushes", "expected"), [(False, "data-race"), (True, "ok")])
def test_a_barrier_does_not_wait_for_requests(flushes, expected):
    def build(world):
        qps, inbox, barrier = world.queue_pairs(), Buffer("inbox"), Barrier("all", range(2))
        return [Put(qps, 1, 8, target=inbox), *[Flush(qps)] * flushes, barrier], [barrier, Consume(inbox)]

    assert causes(build, schedules=SEEDS) == {expected}


@pytest.mark.parametrize(("slot", "expected"), [(0, "ok"), (1, "source-reused")])
def test_a_poll_frees_only_the_sources_of_its_completions(slot, expected):
    def build(world):
        qps, staging = world.queue_pairs(), Buffer("staging", num_slots=2)
        return [[Put(qps, [1, 1], 8, source=staging[:]), Poll(qps, 1), write(staging[slot])]]

    assert causes(build, schedules=SEEDS) == {expected}


@pytest.mark.parametrize(("fills_before_posting", "expected"), [(False, "ok"), (True, "source-reused")])
def test_a_source_may_be_filled_before_the_doorbell_but_not_replaced(fills_before_posting, expected):
    def build(world):
        qps, staging = world.queue_pairs(), Buffer("staging")
        steps = [Put(qps, 1, 8, source=staging, ring=False), write(staging), RingDoorbell(qps)]
        return [[write(staging)] * fills_before_posting + steps]

    assert causes(build, schedules=SEEDS) == {expected}


def two_roles(first, second):
    return lambda world: [[Launch("kernel", [iter(first), iter(second)])]]


SLOT, DONE = Buffer("shared", num_slots=1)[0], Event("done")
LOCAL = {
    "nothing": (two_roles([write(SLOT)], [Consume(SLOT)]), {"data-race", "overwrite-before-read"}),
    "sync_roles": (two_roles([write(SLOT), SyncRoles()], [SyncRoles(), Consume(SLOT)]), {"ok"}),
    "lock": (two_roles(*([Lock("l"), step, Unlock("l")] for step in (write(SLOT), Consume(SLOT)))), {"ok"}),
    "two_locks": (two_roles(*([Lock(name), write(SLOT), Unlock(name)] for name in "ab")), {"overwrite-before-read"}),
    "end_of_kernel": (lambda world: [[Launch("k", [iter([write(SLOT)]), iter([])]), Consume(SLOT)]], {"ok"}),
    "other_stream": (lambda world: [[Background(iter([write(SLOT)])), Consume(SLOT)]], {"data-race"}),
    "event": (lambda world: [[Background(iter([write(SLOT), Record(DONE)])), WaitEvent(DONE), Consume(SLOT)]], {"ok"}),
    "same_stream": (lambda world: [[Background(iter([s]), stream="s") for s in (write(SLOT), Consume(SLOT))]], {"ok"}),
}


@pytest.mark.parametrize("name", LOCAL)
def test_what_orders_the_roles_of_a_rank(name):
    build, possible = LOCAL[name]
    assert causes(build, schedules=SEEDS) <= possible


def test_a_buffer_without_slots_may_be_read_piece_by_piece():
    def build(world):
        qps, ready, inbox = world.queue_pairs(), world.flags("ready", [0, 1]), Buffer("inbox")
        senders = ([Put(qps, 2, 8, cargo=Payload(inbox, [rank])), Signal(qps, 2, ready, rank)] for rank in (0, 1))
        return *senders, [Wait(ready, [0]), Consume(inbox), Wait(ready, [1]), Consume(inbox)]

    assert causes(build, num_ranks=3, destinations=[2, 2]) == {"ok"}


@pytest.mark.parametrize("routing", ["adaptive", "static"])
def test_a_ring_of_one_slot_needs_flow_control(routing):
    for seed in SEEDS:
        world = World(job(ep=2, gpus_per_node=1, nics_per_node=1, network_routing=routing), schedule=seed)
        qps, tail, ring = world.queue_pairs(), world.flags("tail", [0]), Buffer("ring", num_slots=1)
        sender = [
            step for n in (0, 1) for step in (Put(qps, 1, 8, cargo=Payload(ring[0], [n])), Signal(qps, 1, tail, 0))
        ]
        reader = [step for n in (1, 2) for step in (Wait(tail, at_least=n), Consume(ring[0]))]
        finding = play(world, sender, reader, destinations=[1, 1]).findings[0]
        assert (finding.id, "  read: `copy`" in finding.message) == ("overwrite-before-read", True)


def test_the_timed_run_sees_a_token_that_was_overwritten():
    def build(world):
        qps, ready, ring = world.queue_pairs(), world.flags("ready", [0]), Buffer("ring", num_slots=1)
        sender = [Put(qps, [1, 1], 8, cargo=Payload(ring[[0, 0]], [0, 1])), Signal(qps, 1, ready, 0)]
        return sender, [Wait(ready), Consume(ring)]

    assert causes(build, schedules=[None], destinations=[1, 1]) == {"wrong-tokens"}


@pytest.mark.parametrize(("offset_bytes", "expected"), [(7, "layouts-overlap"), (8, "ok")])
def test_a_write_through_an_alias_destroys_unread_data_without_any_race(offset_bytes, expected):
    heap = Buffer("heap")
    first, second = (
        Buffer(name, size_bytes=8, within=heap, offset_bytes=at) for name, at in [("a", 0), ("b", offset_bytes)]
    )
    assert causes(lambda world: [[write(first), write(second), Consume(first)]], schedules=[0]) == {expected}


HEAP = Buffer("heap", size_bytes=100)
RING = Buffer("ring", num_slots=4, slot_bytes=16, within=HEAP, offset_bytes=40)
ACCESSES = {
    None: lambda qps: Put(qps, 1, 32, target=RING[1:3]),
    "uses slot 4 of 'ring', whose slots are 0 to 3": lambda qps: Consume(RING[3:5]),
    "uses slot -1 of 'ring'": lambda qps: Put(qps, 1, 8, source=RING[-1]),
    "uses 'ring' up to byte 104 of 'heap', which has 100": lambda qps: Put(qps, 1, 8, target=RING[3]),
    "moves 17 bytes, but the part of 'ring' that it names holds 16": lambda qps: Put(
        qps, [1, 1], [16, 17], target=RING[:2]
    ),
    "moves 101 bytes, but the part of 'heap' that it names holds 100": lambda qps: Copy(0, 101, target=HEAP),
}


@pytest.mark.parametrize("schedule", [None, 0])
@pytest.mark.parametrize("problem", ACCESSES)
def test_an_access_out_of_bounds_is_found_in_any_run(problem, schedule):
    world = toy_world(2, schedule=schedule)
    findings = play(world, [ACCESSES[problem](world.queue_pairs())]).findings
    assert [(each.id, problem in each.message) for each in findings] == ([("out-of-bounds", True)] if problem else [])


@pytest.mark.parametrize(("is_used_later", "expected"), [(True, "reset-race"), (False, "ok")])
def test_a_signal_that_races_with_a_reset_matters_if_the_word_is_used(is_used_later, expected):
    def build(world):
        qps, flag, barrier = world.queue_pairs(), world.flags("flag", [0]), Barrier("all", range(2))
        signal = Signal(qps, 1, flag, 0)
        return [signal, barrier, signal], [Reset(flag), barrier, *[Wait(flag)] * is_used_later]

    assert causes(build, schedules=SEEDS) == {expected}


@pytest.mark.parametrize(
    ("topology", "words", "expected"),
    [("l20-pcie", (0, 0), ["peer-atomic-lost"]), ("l20-pcie", (0, 1), []), ("h100-ib", (0, 0), [])],
)
def test_two_adds_to_one_word_race_over_pcie(topology, words, expected):
    world = World(job(topology=topology, library="nccl", ep=4), schedule=0)
    qps, count = world.queue_pairs(mapped=[0] * 4), world.flags("count", [0, 1])
    record = play(world, *([Signal(qps, 2, count, word)] for word in words))
    assert [(finding.id, finding.inferred) for finding in record.findings] == [(each, True) for each in expected]


@pytest.mark.parametrize("is_other_atomic", [False, True])
def test_a_plain_write_does_not_add_to_another_ranks_signal(is_other_atomic):
    def build(world):
        qps, count = world.queue_pairs(), world.flags("count", [0])
        return *([Signal(qps, 2, count, 0, atomic=each)] for each in (False, is_other_atomic)), [
            Wait(count, at_least=2)
        ]

    assert causes(build, num_ranks=3, schedules=SEEDS) == {"signal-overwritten"}


@pytest.mark.parametrize(("fences", "expected"), [(True, "ok"), (False, "missing-release")])
def test_a_fence_serves_the_relaxed_signal_of_a_role_that_comes_after_it(fences, expected):
    def build(world):
        qps, ready, inbox = world.queue_pairs(mapped=[0, 0]), world.flags("ready", [0]), Buffer("inbox")
        writer = [Put(qps, 1, 8, target=inbox), *[Fence(qps)] * fences, SyncRoles()]
        leader = [SyncRoles(), Signal(qps, 1, ready, 0, release=False)]
        return [Launch("kernel", [iter(writer), iter(leader)])], [Wait(ready), Consume(inbox)]

    assert causes(build, schedules=SEEDS) == {expected}


@pytest.mark.parametrize(("word", "expected"), [(0, {"ok"}), (1, {"reset-race", "signal-erased"})])
def test_a_reset_of_one_word_leaves_the_others(word, expected):
    def build(world):
        qps, flags = world.queue_pairs(), world.flags("flags", [0, 0])
        return [Signal(qps, 1, flags, 1)], [Reset(flags, word), Wait(flags, 1)]

    assert causes(build, schedules=range(30)) == expected


def test_a_wait_does_not_need_a_signal_that_adds_nothing():
    def build(world):
        qps, ready, inbox = world.queue_pairs(), world.flags("ready", [0]), Buffer("inbox")
        sender = [Signal(qps, 1, ready, 0), Put(qps, 1, 8, target=inbox), Signal(qps, 1, ready, 0, add=0)]
        return sender, [Wait(ready), Consume(inbox)]

    assert causes(build, schedules=SEEDS) == {"data-race"}


@pytest.mark.parametrize("num_messages", [16, 17])
def test_two_messages_of_one_verb_race_for_one_slot(num_messages):
    slots = Buffer("inbox", num_slots=17)[[0, *range(num_messages - 1)]]
    found = causes(lambda world: [[Put(world.queue_pairs(), [1] * num_messages, 8, target=slots)]], schedules=[0])
    assert found == {"overwrite-before-read"}


def test_a_poll_for_part_of_a_long_verb_is_refused():
    world = toy_world(schedule=0)
    qps = world.queue_pairs()
    with pytest.raises(epsim.InputError, match="more than 16 complete together"):
        play(world, [Put(qps, [1] * 17, 8), Poll(qps, 1)])


def test_only_its_holder_may_free_a_lock():
    assert causes(two_roles([Lock("lock"), SyncRoles()], [SyncRoles(), Unlock("lock")])) == {"lock-not-held"}

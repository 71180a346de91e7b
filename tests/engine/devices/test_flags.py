"""Waits on flags, and resets of flags.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

import pytest

from epsim.protocol import Buffer, Compute, Consume, Load, Payload, Put, Reset, Signal, Wait
from tests.helpers import ints, play, toy_world


@pytest.mark.parametrize(("at_least", "outcomes"), [(1, {"corrupt"}), (2, {"ok"})])
def test_under_a_schedule_a_wait_ends_on_the_first_signal_that_satisfies_it(at_least, outcomes):
    def outcome(seed):
        world, inbox = toy_world(3, schedule=seed), Buffer("inbox")
        qps, count = world.queue_pairs(), world.flags("count", writers=ints(0))
        senders = [
            [Put(qps, 2, size_bytes, cargo=Payload(inbox, ints(rank))), Signal(qps, 2, count, 0)]
            for rank, size_bytes in enumerate([8, 10**8])
        ]
        reader = [Wait(count, at_least=at_least), Consume(inbox)]
        return play(world, *senders, reader, destinations=[2, 2]).outcome

    assert {outcome(seed) for seed in range(10)} == outcomes


def test_a_load_does_not_see_a_signal_in_flight(world, qps, flag):
    values = []

    def reader():
        for _ in range(2):
            values.append((yield Load(flag, 0)))
            yield Compute(2)

    play(world, [Signal(qps, 1, flag, 0, add=7)], reader())
    assert values == [0, 7]


@pytest.mark.parametrize("schedule", [None, 0])
@pytest.mark.parametrize(
    ("bits", "addends", "expected"), [(8, [200, 100], 44), (8, [-1], 255), (None, [200, -300], -100)]
)
def test_a_word_wraps_at_its_width(schedule, bits, addends, expected):
    world, values = toy_world(2, schedule=schedule), []
    qps, word, done = world.queue_pairs(), world.flags("word", [0], bits=bits), world.flags("done", [0])

    def reader():
        yield Wait(done)
        values.append((yield Load(word)).tolist())

    play(world, [Signal(qps, [1] * len(addends), word, 0, add=addends), Signal(qps, 1, done, 0)], reader())
    assert values == [[expected]]


@pytest.mark.parametrize(("reset_at_us", "findings"), [(1, []), (3, ["signal-erased"])])
def test_a_reset_erases_only_what_has_landed(world, qps, flag, reset_at_us, findings):
    record = play(world, [Signal(qps, ints(1), flag, 0)], [Compute(reset_at_us), Reset(flag), Wait(flag)])
    assert [finding.id for finding in record.findings] == findings

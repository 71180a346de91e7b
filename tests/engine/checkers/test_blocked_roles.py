"""A hang lists each blocked role, the value held beside the value wanted, and what last changed the word."""

import re

import pytest

from epsim.protocol import Barrier, Flush, Launch, Reset, Signal, Wait
from tests.helpers import play, toy_world


@pytest.mark.parametrize("schedule", [None, 0])
def test_each_blocked_role_is_listed(schedule):
    world = toy_world(2, schedule=schedule)
    qps, tail, head = world.queue_pairs(), world.flags("tail", [0, 0]), world.flags("head", [0])
    barrier = Barrier("all", range(2))

    def receiver():
        yield Wait(tail, [1], at_least=8)

    def forwarder():
        yield Wait(head)

    sender = [Signal(qps, 1, tail, 1, add=6), Signal(qps, 1, head, 0), Flush(qps), barrier, barrier]
    record = play(world, sender, [barrier, Reset(head), Launch("kernel", [receiver(), forwarder()])])
    assert [re.sub(r" at test_blocked_roles.py:\d+", "", line) for line in record.blocked] == [
        "`barrier all` (rank 0, in call): it lacks rank 1",
        "`wait tail` (rank 1, role receiver, in call): word 1 of 'tail' holds 6, and it wants 8."
        " It was last signalled by `signal tail` (rank 0, in call)",
        "`wait head` (rank 1, role forwarder, in call): word 0 of 'head' holds 0, and it wants 1."
        " It was last signalled by `signal head` (rank 0, in call), and then reset by `reset head` (rank 1, in call)",
    ]

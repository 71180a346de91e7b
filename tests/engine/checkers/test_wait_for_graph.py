"""The cause that is reported for a deadlock."""

from epsim.protocol import Deadline, Signal, Wait
from tests.engine.records import outcome_and_cause
from tests.helpers import ints, play


def test_the_cause_is_reported_before_the_ranks_that_wait_on_it(world, qps, flag):
    unrung = [Signal(qps, ints(1), flag, 0, ring=False)]
    relay = [Wait(flag), Signal(qps, ints(2), flag, 0)]
    lines = outcome_and_cause(play(world, unrung, relay, [Wait(flag)]))[2].splitlines()
    assert lines.pop(1).endswith("(rank 1, in call): word 0 of 'ready' holds 0, and it wants 1. Nothing has written it")
    assert lines == [
        "rank 0, QP 0 to rank 1: 1 request posted, doorbell rung up to 0, 1 stranded",
        "Stuck on this in call: rank 1.",
        "Waiting on them in turn: rank 2.",
    ]


def test_a_rank_that_leaves_without_signalling_is_named(world, flag):
    record = play(world, [], [Wait(flag, deadline=Deadline(1, lambda rank, word: f"{rank} lacks {word}"))])
    assert outcome_and_cause(record)[:2] == ("timeout", "peer-never-signalled")
    assert "rank 0 left call without adding to 'ready'" in outcome_and_cause(record)[2]
    assert record.findings[0].signature == "1 lacks 0"
    assert record.phases["call"].time_us is None


def test_a_circular_wait_lists_the_ranks_in_the_cycle(world, flag):
    outcome, finding, message = outcome_and_cause(play(world, *[[Wait(flag)]] * 3))
    assert (outcome, finding) == ("hang", "circular-wait")
    assert message.startswith("rank 0 waits on rank 2 waits on rank 1 waits on rank 0")

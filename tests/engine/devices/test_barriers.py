"""The time and the matching of barriers.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

from epsim.protocol import Barrier, Compute
from tests.engine.records import call_time_us, outcome_and_cause
from tests.helpers import ints, play, toy_world


def test_a_barrier_ends_one_latency_after_its_last_rank(world):
    barrier = Barrier("entry", range(3), cost_us=0.5)
    assert call_time_us(play(world, [barrier], [Compute(7), barrier], [barrier])) == 7 + 2 + 0.5


def test_a_barriers_ranks_may_be_any_list():
    even = [Barrier("entry", ranks) for ranks in (range(0, 4, 2), [2, 0])]
    uneven = Barrier("exit", ints(0, 2, 3))
    assert call_time_us(play(toy_world(4), [even[0], uneven], [], [Compute(7), even[1], uneven], [uneven])) == 7 + 2 + 2


def test_a_collective_takes_the_time_of_its_bytes(world):
    # Each NIC sends 5,000 bytes to each of two peers.
    assert call_time_us(play(world, *[[Barrier("all_gather", range(3), size_bytes=5_000)]] * 3)) == 10 + 2


def test_a_collective_hangs_if_the_sizes_differ(world):
    programs = [[Barrier("all_gather", range(2), size_bytes=size)] for size in (4096, 2048)]
    outcome, cause, message = outcome_and_cause(play(world, *programs))
    assert (outcome, cause) == ("hang", "collective-mismatch")
    assert "rank 0 is in all_gather of 4,096 bytes where rank 1 is in all_gather of 2,048 bytes" in message


def test_collectives_are_matched_by_order(world):
    one, other = Barrier("one", range(2)), Barrier("other", range(2))
    assert outcome_and_cause(play(world, [one, other], [other, one]))[:2] == ("hang", "collective-mismatch")

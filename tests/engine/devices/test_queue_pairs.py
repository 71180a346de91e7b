"""Ordering, doorbells and queue depth on QPs.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

import numpy as np
import pytest

from epsim.protocol import Buffer, Compute, Consume, Flush, Get, Payload, Put, RingDoorbell, Signal, Wait
from tests.engine.records import call_time_us, outcome_and_cause
from tests.helpers import ints, play


def test_a_signal_arrives_after_the_data_on_its_qp(world, qps, flag):
    record = play(world, [Put(qps, ints(1), 10_000), Signal(qps, ints(1), flag, 0)], [Wait(flag)])
    assert call_time_us(record) == 10 + 2
    assert record.phases["call"].bottleneck in ("nic0 out", "nic1 in")


@pytest.mark.parametrize(("qp", "pause_us", "expected_us"), [(0, 1, 10 + 2), (1, 1, 1 + 2), (1, 0, 2)])
def test_a_later_signal_queues_only_on_its_own_qp(world, qps, flag, qp, pause_us, expected_us):
    sender = [Put(qps, ints(1), 10_000), Compute(pause_us), Signal(qps, ints(1), flag, 0, qp=qp)]
    assert call_time_us(play(world, sender, [Wait(flag)])) == expected_us


@pytest.mark.parametrize(("bytes_before", "qp_after", "expected_us"), [(0, 0, 2), (3_000, 0, 3 + 2), (3_000, 1, 6 + 2)])
def test_a_signal_does_not_wait_for_data_posted_after_it(world, qps, flag, bytes_before, qp_after, expected_us):
    # On another QP the later put takes half of the link.
    sender = [Put(qps, 1, bytes_before), Signal(qps, 1, flag, 0), Put(qps, 1, 50_000, qp=qp_after)]
    assert call_time_us(play(world, sender, [Wait(flag)])) == expected_us


@pytest.mark.parametrize(("qp", "expected_us"), [(0, 10 + 5 + 4), (1, 10 + 4)])
def test_a_put_and_a_get_posted_together_move_data_in_opposite_directions(world, qps, qp, expected_us):
    inbox = Buffer("inbox")
    put, get = (
        Put(qps, 1, 10_000, cargo=Payload(inbox, ints(0))),
        Get(qps, 1, 5_000, qp=qp, cargo=Payload(inbox, ints(1))),
    )
    read = Consume(inbox)
    assert (
        call_time_us(play(world, [put, get, Flush(qps), read], [Compute(12), read], destinations=[1, 0])) == expected_us
    )


def test_a_signal_behind_a_get_goes_to_the_peer(world, qps, flag):
    assert call_time_us(play(world, [Get(qps, 1, 5_000), Signal(qps, 1, flag, 0)], [Wait(flag)])) == 5 + 2


def test_a_get_loads_the_return_path_and_takes_a_round_trip(world, qps):
    record = play(world, [Get(qps, ints(1, 2), 5_000), Flush(qps)])
    assert call_time_us(record) == 10 + 4
    assert record.phases["call"].bottleneck == "nic0 in"


def test_a_doorbell_announces_earlier_requests_and_no_later_ones(world, qps):
    puts = Put(qps, ints(1, 1, 1), 8, ring=np.array([False, True, False]))
    outcome, finding, message = outcome_and_cause(play(world, [puts, Flush(qps)]))
    assert (outcome, finding) == ("hang", "doorbell-not-rung")
    assert message.startswith("rank 0, QP 0 to rank 1: 3 requests posted, doorbell rung up to 2, 1 stranded")


def test_nothing_is_sent_until_the_doorbell_rings(world, qps):
    assert (
        call_time_us(play(world, [Put(qps, ints(1), 1_000, ring=False), Compute(50), RingDoorbell(qps), Flush(qps)]))
        == 55
    )


def test_a_doorbell_on_another_qp_does_not_send_a_request(world, qps):
    record = play(world, [Put(qps, ints(1), 8, ring=False), Put(qps, ints(1), 8, qp=1), Flush(qps)])
    assert record.outcome == "hang"


@pytest.mark.parametrize(("count", "outcome"), [(4, "ok"), (5, "hang")])
def test_a_full_queue_without_a_doorbell_blocks_the_poster(world, qps, count, outcome):
    puts = Put(qps, np.ones(count, int), 8, ring=np.arange(count) == count - 1)
    assert play(world, [puts, Flush(qps)]).outcome == outcome


@pytest.mark.parametrize(
    ("count", "outcome", "findings"), [(4, "ok", []), (5, "corrupt", ["send-queue-overrun", "wrong-tokens"])]
)
def test_without_a_credit_check_a_full_queue_loses_requests(world, count, outcome, findings):
    qps, inbox = world.queue_pairs(depth=4, checks_credit=False), Buffer("inbox")
    sender = [Put(qps, np.ones(count, int), 8, cargo=Payload(inbox, np.arange(count)))]
    record = play(world, sender, [Compute(9), Consume(inbox)], destinations=[1] * count)
    assert record.outcome == outcome
    assert [finding.id for finding in record.findings] == findings

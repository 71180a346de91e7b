"""Pipelines of ring buffers, both as flows and chunk by chunk.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

import pytest

from epsim.protocol import Limit, Work
from tests.engine.toy_pipelines import on_both_ring_models, rdma_stage, run_pipeline

pytestmark = on_both_ring_models


def total_time_us(record):
    assert record.outcome == "ok", record.findings
    return record.phases["call"].time_us


def test_a_deep_ring_runs_at_the_links_rate(by_chunk):
    assert total_time_us(run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=10, capacity=40)])) == pytest.approx(100 + 2)


def test_a_ring_of_one_chunk_waits_a_round_trip_per_chunk(by_chunk):
    # Nine chunks each take 10 us to send and 4 us for the credit. The last takes 10 us and one latency.
    assert total_time_us(run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=10, capacity=10)])) == pytest.approx(
        9 * 14 + 12, rel=0.05
    )


@pytest.mark.parametrize(("chunk", "expected_us"), [(10, 100 + 10 + 4), (100, 100 + 100 + 4)])
def test_a_forwarder_adds_the_time_of_one_chunk(by_chunk, chunk, expected_us):
    stages = [rdma_stage(0, 1, chunk=chunk, capacity=4 * chunk), rdma_stage(1, 2, chunk=chunk, capacity=4 * chunk)]
    assert total_time_us(run_pipeline(by_chunk, stages)) == pytest.approx(expected_us)


def test_a_slow_receiver_is_the_bottleneck(by_chunk):
    record = run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=10, capacity=40, receiver=Work(Limit("SMs", 0.5), 1000))])
    assert total_time_us(record) == pytest.approx(10 + 2 + 200)
    assert record.phases["call"].bottleneck == "rank 2 SMs"


def test_slow_warps_set_a_rings_pace(by_chunk):
    """The warps need 1,000 us, and the link only 100. The last token then crosses the link, and takes 50 us more."""
    sms = Limit("SMs", 1000)
    stage = rdma_stage(0, 2, chunk=10, sender=Work(sms, 1000, ring_us=1000), receiver=Work(sms, 1000, delay_us=50))
    assert total_time_us(run_pipeline(by_chunk, [stage])) == pytest.approx(1000 + 2 + 50, abs=1)


@pytest.mark.parametrize(("held_slots", "outcome"), [(30, "ok"), (31, "hang")])
def test_a_receiver_that_holds_slots_must_leave_room_for_a_chunk(by_chunk, held_slots, outcome):
    receiver = Work(Limit("SMs", 1000), 1000, held_slots=held_slots, peak_held_slots=held_slots)
    assert run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=10, capacity=40, receiver=receiver)]).outcome == outcome


def test_a_chunk_larger_than_its_ring_is_never_sent(by_chunk):
    record = run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=11, capacity=10)])
    assert (record.outcome, record.findings[0].id) == ("hang", "credit-starved")
    assert "rank 0 to rank 2: the sender needs 11 free slots, and has credit for 10" in record.findings[0].message


def test_a_rank_that_does_not_join_is_named(by_chunk):
    record = run_pipeline(by_chunk, [rdma_stage(0, 2, chunk=10)], absent=[0])
    assert "rank 0 left call without entering tokens" in record.findings[0].message

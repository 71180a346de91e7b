"""CPU proxies, message rates, bonded ports and networks that deliver in any order, on a cluster worked out by hand.

In `toy_world` a NIC carries 1000 bytes per microsecond, and a message takes 2 us to arrive.
"""

from dataclasses import replace

import numpy as np
import pytest

import epsim
from epsim.protocol import (
    Buffer,
    Consume,
    Legs,
    Limit,
    Payload,
    Pipeline,
    Proxy,
    Put,
    RunPipeline,
    Signal,
    Stage,
    Wait,
    Work,
)
from tests.helpers import ints, play, toy_world


def send(world, *, messages=100, size_bytes=10, **transport):
    """Sends one token in each message, and then a signal, after which the peer reads them."""
    qps, done, inbox = world.queue_pairs(**transport), world.flags("done", [0]), Buffer("inbox")
    put = Put(qps, np.ones(messages, int), size_bytes, cargo=Payload(inbox, np.arange(messages)))
    return play(world, [put, Signal(qps, ints(1), done, 0)], [Wait(done), Consume(inbox)], destinations=[1] * messages)


def stream(world, **transport):
    """Sends 100 tokens of 10 bytes through one ring, in 10 chunks."""
    stage = Stage(Legs(ints(0), ints(0), ints(1), ints(100)), 10, chunk=10, via_nic=True, **transport)
    if world.checks_races:
        stage = replace(stage, capacity=100, receiver=Work(Limit("SMs", 1), 10))
    inbox = Buffer("inbox")
    cargo = Payload(inbox, np.arange(100), np.zeros(100, int))
    run = RunPipeline(Pipeline("ring", [stage], channels=1, cargo=cargo))
    return play(world, [run], [run, Consume(inbox)], destinations=[1] * 100)


def time_us(record):
    assert record.outcome == "ok"
    return record.phases["call"].time_us


@pytest.mark.parametrize(
    ("proxy", "expected_us"),
    [
        (None, 1 + 2),
        (Proxy(threads=1, fifo_depth=1000, command_us=1), 101 + 2),
        (Proxy(threads=4, fifo_depth=1000, command_us=1), 101 / 4 + 2),
        (Proxy(threads=1, fifo_depth=1000, command_us=1, latency_us=7), 101 + 2 + 7),
        (Proxy(threads=1, fifo_depth=1000, command_us=1, arrival_us=3), 303 + 2),
        (Proxy(threads=2, fifo_depth=1000, command_us=0, gbytes_s=0.1), 1000 / 200 + 2),
    ],
)
def test_a_proxy_takes_its_time_per_command(proxy, expected_us):
    assert time_us(send(toy_world(), proxy=proxy)) == pytest.approx(expected_us, abs=0.01)


def test_a_full_fifo_blocks_the_gpu_and_limits_the_rate_to_its_depth_per_round_trip():
    record = send(toy_world(), proxy=Proxy(threads=1, fifo_depth=10, command_us=0))
    # Ten rounds of 4 us, a round trip until the GPU may post the signal, and its share of a round and its latency.
    assert time_us(record) == pytest.approx(40 + 4 + 0.4 + 2, abs=0.01)
    assert record.phases["call"].bottleneck == "rank 0 proxy FIFO"


def test_a_proxy_rings_for_requests_that_do_not():
    world = toy_world()
    qps, done = world.queue_pairs(proxy=Proxy(threads=1, fifo_depth=8, command_us=1)), world.flags("done", [0])
    assert time_us(play(world, [Signal(qps, ints(1), done, 0, ring=False)], [Wait(done)])) == pytest.approx(1 + 2)


def test_a_message_rate_limits_small_messages_and_not_large_ones():
    slow = {"nic_million_messages_s": 0.5}
    assert time_us(send(toy_world(cluster=slow))) == pytest.approx(101 * 2 + 2)
    assert time_us(send(toy_world(cluster=slow), size_bytes=5000)) == pytest.approx(500 + 2)
    assert time_us(stream(toy_world(cluster=slow))) == pytest.approx(20 * 2 + 2)


@pytest.mark.parametrize("by_chunk", [False, True])
def test_a_ring_pays_its_proxy_per_chunk(by_chunk):
    proxy = Proxy(threads=1, fifo_depth=1000, command_us=3, latency_us=5)
    assert time_us(stream(toy_world(by_chunk=by_chunk), proxy=proxy)) == pytest.approx(20 * 3 + 2 + 5)


@pytest.mark.parametrize(("num_qps", "expected_us"), [(1, 200 + 2), (2, 100 + 2)])
def test_one_qp_uses_one_port_of_a_bond(num_qps, expected_us):
    record = send(toy_world(cluster={"ports_per_nic": 2}), size_bytes=1000, per_peer=num_qps)
    assert time_us(record) == pytest.approx(expected_us)


@pytest.mark.parametrize("schedule", [None, 0, 1])
@pytest.mark.parametrize(("transfer", "cause"), [(send, "signal-overtakes-data"), (stream, "tail-before-tokens")])
def test_on_an_unordered_network_a_signal_overtakes_its_data_unless_an_end_orders_it(transfer, cause, schedule):
    def run(ordered_delivery, ordering):
        return transfer(toy_world(cluster={"ordered_delivery": ordered_delivery}, schedule=schedule), ordering=ordering)

    broken = run(False, "network")
    assert (broken.outcome, broken.findings[0].id) == ("corrupt", cause)
    assert [run(True, "network").outcome, run(False, "sender").outcome, run(False, "receiver").outcome] == ["ok"] * 3


@pytest.mark.parametrize("transfer", [send, stream])
def test_ordering_at_the_sender_costs_a_round_trip_and_counting_at_the_receiver_does_not(transfer):
    times_us = [time_us(transfer(toy_world(), ordering=ordering)) for ordering in ("network", "receiver", "sender")]
    assert times_us == pytest.approx([3, 3, 7])


@pytest.mark.parametrize(("ordering", "outcome"), [("sender", "corrupt"), ("receiver", "ok")])
def test_without_atomics_two_signals_to_one_word_race_unless_the_receiver_counts(ordering, outcome):
    world = toy_world(3, cluster={"atomics": False}, schedule=0)
    qps, done = world.queue_pairs(ordering=ordering), world.flags("done", [1])
    signal = Signal(qps, ints(0), done, 0)
    assert play(world, [Wait(done, at_least=2)], [signal], [signal]).outcome == outcome


def test_a_bad_transport_is_refused():
    with pytest.raises(epsim.InputError, match="threads"):
        Proxy(threads=0, fifo_depth=1, command_us=1)
    with pytest.raises(epsim.InputError, match="'sender'"):
        toy_world().queue_pairs(ordering="strict")

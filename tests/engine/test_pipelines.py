"""Credit rings on `toy_world` (1000 bytes/us, 2 us a crossing), as flows and chunk by chunk."""

import numpy as np
import pytest

from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Legs, Pipeline, Stage, Work
from epsim.engine.devices.token_buffers import Buffer, Cargo
from epsim.engine.verbs import Copy, Stream
from tests.helpers import ints, play, toy_world

pytestmark = pytest.mark.parametrize("by_chunk", [False, True], ids=["coarse", "by_chunk"])


def stream(by_chunk, stages, absent=()):
    """Sends 100 tokens, each of which rank 2 must read."""
    inbox = Buffer("inbox")
    pipeline = Pipeline("tokens", stages, channels=1, cargo=Cargo(inbox, np.arange(100), np.zeros(100, int)))
    programs = [[] if rank in absent else [Stream(pipeline), Copy(0, 0, source=inbox)] for rank in range(3)]
    return play(toy_world(3, by_chunk=by_chunk), *programs, destinations=[2] * 100)


def ring(source, target, token_bytes=1000, **settings):
    return Stage(Legs(ints(0), ints(source), ints(target), ints(100)), token_bytes, via_nic=True, **settings)


def time_us(verdict):
    assert verdict.outcome == "ok", verdict.findings
    return verdict.phases["call"].time_us


def test_a_deep_ring_runs_at_the_links_rate(by_chunk):
    assert time_us(stream(by_chunk, [ring(0, 2, chunk=10, capacity=40)])) == pytest.approx(100 + 2)


def test_a_ring_of_one_chunk_waits_a_round_trip_for_each(by_chunk):
    # Nine times 10 us to send and 4 for the credit, then 10 and a crossing.
    assert time_us(stream(by_chunk, [ring(0, 2, chunk=10, capacity=10)])) == pytest.approx(9 * 14 + 12, rel=0.05)


@pytest.mark.parametrize(("chunk", "expected_us"), [(10, 100 + 10 + 4), (100, 100 + 100 + 4)])
def test_a_forwarder_adds_the_time_of_one_chunk(by_chunk, chunk, expected_us):
    stages = [ring(0, 1, chunk=chunk, capacity=4 * chunk), ring(1, 2, chunk=chunk, capacity=4 * chunk)]
    assert time_us(stream(by_chunk, stages)) == pytest.approx(expected_us)


def test_a_slow_receiver_sets_the_pace(by_chunk):
    verdict = stream(by_chunk, [ring(0, 2, chunk=10, capacity=40, receiver=Work(Limit("SMs", 0.5), 1000))])
    assert time_us(verdict) == pytest.approx(10 + 2 + 200)
    assert verdict.phases["call"].bottleneck == "rank 2 SMs"


def test_a_chunk_larger_than_its_ring_never_goes(by_chunk):
    verdict = stream(by_chunk, [ring(0, 2, chunk=11, capacity=10)])
    assert (verdict.outcome, verdict.findings[0].id) == ("hang", "credit-starved")
    assert "rank 0 to rank 2: the sender needs 11 free slots, and has credit for 10" in verdict.findings[0].message


def test_a_rank_that_stays_away_is_named(by_chunk):
    verdict = stream(by_chunk, [ring(0, 2, chunk=10)], absent=[0])
    assert "rank 0 left call without entering tokens" in verdict.findings[0].message

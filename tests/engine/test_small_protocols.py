"""Small protocols that a judge of timestamps gets wrong: it passes the broken ones and fails the correct ones."""

import numpy as np
import pytest

import epsim
from epsim.protocol import (
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Flush,
    Get,
    Launch,
    Legs,
    Payload,
    Pipeline,
    Protocol,
    Put,
    Read,
    Reset,
    RunPipeline,
    Signal,
    Stage,
    Wait,
)
from tests.helpers import scenario


def explore(programs, *, ep=3, destinations=(), num_calls=1):
    """`programs(qps, first, second, staging, inbox)` returns, by rank, a list of verbs."""

    def protocol(job, world):
        parts = world.queue_pairs(per_peer=2), world.flags("first", [0]), world.flags("second", [1])
        parts += Buffer("staging"), Buffer("inbox")
        return Protocol([Call("call", lambda rank: iter(programs(*parts).get(rank, ())), list(destinations))])

    keys = {"model": None, "hidden": 2048, "experts": 2 * ep, "topk": 2, "tokens": 4, "calls": ["call"] * num_calls}
    return epsim.explore(scenario(**keys, ep=ep, gpus_per_node=1, nics_per_node=1), schedules=10, protocol=protocol)


def verdict(result):
    return result.outcome, *(finding.id for finding in result.findings[:1])


@pytest.mark.parametrize("compute_us", [0, 5_000, 10**9])
def test_a_read_without_synchronisation_is_a_race_however_late_it_comes(compute_us):
    def programs(qps, first, second, staging, inbox):
        return {0: [Put(qps, 1, 8, cargo=Payload(inbox, [0]))], 1: [Compute(compute_us), Consume(inbox)]}

    result = explore(programs, destinations=[1])
    assert (verdict(result), result.schedules) == (("corrupt", "data-race"), 1)


def test_a_ring_without_slots_is_not_passed_in_silence():
    def programs(qps, tail, second, staging, ring):
        sender = [step for n in (0, 1) for step in (Put(qps, 1, 8, cargo=Payload(ring, [n])), Signal(qps, 1, tail, 0))]
        return {0: sender, 1: [step for n in (1, 2) for step in (Wait(tail, at_least=n), Consume(ring))]}

    result = explore(programs, destinations=[1, 1])
    assert (verdict(result), result.findings[0].severity) == (("ok", "possible-race"), "warning")


def test_one_credit_serves_only_one_of_two_takers():
    def programs(qps, credit, *_):
        takers = [iter([Wait(credit, consume=True)]) for _ in range(2)]
        return {0: [Compute(5000), Signal(qps, 1, credit, 0)], 1: [Launch("takers", takers)]}

    assert verdict(explore(programs)) == ("hang", "signal-consumed")


@pytest.mark.parametrize(("flushes_first", "expected"), [(False, ("corrupt", "source-reused")), (True, ("ok",))])
def test_a_get_must_be_complete_before_its_source_is_released(flushes_first, expected):
    def programs(qps, ready, ack, staging, inbox):
        get, release = Get(qps, 0, 2**20, source=staging, cargo=Payload(inbox, [0])), Signal(qps, 0, ack, 0, qp=1)
        last_steps = [Flush(qps), release] if flushes_first else [release, Flush(qps)]
        return {
            0: [Copy(8, 8, target=staging), Signal(qps, 1, ready, 0), Wait(ack, consume=True)],
            1: [Wait(ready, consume=True), get, *last_steps, Consume(inbox)],
        }

    assert verdict(explore(programs, destinations=[1], num_calls=4)) == expected


@pytest.mark.parametrize(("addends", "expected"), [([5], ("ok",)), ([2, 3], ("corrupt", "wrong-counts"))])
def test_a_count_is_one_signal_of_any_value(addends, expected):
    def programs(qps, count, *_):
        return {0: [Signal(qps, [1] * len(addends), count, 0, add=addends)], 1: [Wait(count), Read(count)]}

    assert verdict(explore(programs)) == expected


@pytest.mark.parametrize("forwarder", [0, 1, 2])
def test_a_rank_may_read_a_token_to_send_it_on(forwarder):
    def programs(qps, arrived, forwarded, staging, inbox):
        steps = {rank: [] for rank in range(3)}
        steps[0] += [Put(qps, forwarder, 8, cargo=Payload(staging, [0])), Signal(qps, forwarder, arrived, 0)]
        steps[forwarder] += [Wait(arrived), Consume(staging), Put(qps, 2, 8, cargo=Payload(inbox, [0]))]
        steps[forwarder] += [Signal(qps, 2, forwarded, 0)]
        steps[2] += [Wait(forwarded), Consume(inbox)]
        return steps

    assert verdict(explore(programs, destinations=[2])) == ("ok",)


def test_a_reset_is_blamed_for_the_signal_that_it_erases():
    def programs(qps, flag, *_):
        return {0: [Signal(qps, 1, flag, 0)] * 2, 1: [Wait(flag, consume=True), Compute(100), Reset(flag), Wait(flag)]}

    assert verdict(explore(programs)) == ("hang", "signal-erased")


@pytest.mark.parametrize(("num_pipelines", "ep"), [(1, 4), (2, 2)], ids=["two_of_four_ranks", "side_by_side"])
def test_a_pipeline_pairs_by_its_identity_and_its_ranks(num_pipelines, ep):
    buffers = [Buffer(f"buffer {n}") for n in range(num_pipelines)]

    def role(n):
        # Each rank builds its own Pipeline.
        cargo = Payload(buffers[n], np.arange(4) + 4 * n, np.zeros(4, int))
        yield RunPipeline(
            Pipeline("ring", [Stage(Legs(0, 0, 1, 4), 100, chunk=1, capacity=2)], channels=1, cargo=cargo)
        )
        yield Consume(buffers[n])

    def programs(*_):
        orders = range(num_pipelines), reversed(range(num_pipelines))
        return {rank: [Launch("kernel", [role(n) for n in order])] for rank, order in enumerate(orders)}

    assert verdict(explore(programs, ep=ep, destinations=[1] * 4 * num_pipelines)) == ("ok",)

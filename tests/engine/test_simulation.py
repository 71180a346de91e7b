"""Times here are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim.engine.devices.network import Limit
from epsim.engine.devices.token_buffers import Buffer, Cargo
from epsim.engine.verbs import (
    Barrier,
    Compute,
    Copy,
    Deadline,
    Flush,
    Get,
    Launch,
    Put,
    Reset,
    Ring,
    Signal,
    Wait,
)
from epsim.engine.world import COARSE, EXACT
from tests.helpers import ints, play, toy_world


@pytest.fixture
def world():
    return toy_world(3)


@pytest.fixture
def qps(world):
    return world.queue_pairs(per_peer=2, depth=4)


@pytest.fixture
def flag(world):
    """One word, which the rank before writes."""
    return world.flags("ready", writers=lambda rank: ints((rank - 1) % 3))


def time_us(verdict):
    assert verdict.outcome == "ok", verdict.findings
    return pytest.approx(verdict.phases["call"].time_us)


def cause(verdict):
    return verdict.outcome, verdict.findings[0].id, verdict.findings[0].message


def test_a_signal_arrives_after_the_data_on_its_qp(world, qps, flag):
    verdict = play(world, [Put(qps, ints(1), 10_000), Signal(qps, ints(1), flag, 0)], [Wait(flag)])
    assert time_us(verdict) == 10 + 2
    assert verdict.phases["call"].bottleneck in ("nic0 out", "nic1 in")


@pytest.mark.parametrize(("qp", "pause_us", "expected_us"), [(0, 1, 10 + 2), (1, 1, 1 + 2), (1, 0, 2)])
def test_a_later_signal_queues_only_on_its_own_qp(world, qps, flag, qp, pause_us, expected_us):
    sender = [Put(qps, ints(1), 10_000), Compute(pause_us), Signal(qps, ints(1), flag, 0, qp=qp)]
    assert time_us(play(world, sender, [Wait(flag)])) == expected_us


@pytest.mark.parametrize(("bytes_before", "qp_after", "expected_us"), [(0, 0, 2), (3_000, 0, 3 + 2), (3_000, 1, 6 + 2)])
def test_a_signal_does_not_wait_for_data_posted_after_it(world, qps, flag, bytes_before, qp_after, expected_us):
    # On another QP the later put takes half of the link.
    sender = [Put(qps, 1, bytes_before), Signal(qps, 1, flag, 0), Put(qps, 1, 50_000, qp=qp_after)]
    assert time_us(play(world, sender, [Wait(flag)])) == expected_us


@pytest.mark.parametrize(("qp", "expected_us"), [(0, 10 + 5 + 4), (1, 10 + 4)])
def test_a_put_and_a_get_of_one_instant_each_go_their_own_way(world, qps, qp, expected_us):
    inbox = Buffer("inbox")
    put, get = Put(qps, 1, 10_000, cargo=Cargo(inbox, ints(0))), Get(qps, 1, 5_000, qp=qp, cargo=Cargo(inbox, ints(1)))
    read = Copy(0, 0, source=inbox)
    assert time_us(play(world, [put, get, Flush(qps), read], [Compute(12), read], destinations=[1, 0])) == expected_us


def test_a_signal_behind_a_get_goes_to_the_peer(world, qps, flag):
    assert time_us(play(world, [Get(qps, 1, 5_000), Signal(qps, 1, flag, 0)], [Wait(flag)])) == 5 + 2


def test_a_limit_holds_only_for_its_own_put(world, qps):
    sender = [Put(qps, 1, 1_000, limit=Limit("SMs", 0.1)), Put(qps, 1, 5_000), Flush(qps)]
    assert time_us(play(world, sender)) == 10 + 5 + 4


@pytest.mark.parametrize(("at_least", "outcomes"), [(1, {"corrupt"}), (2, {"ok"})])
def test_under_a_schedule_a_wait_ends_on_the_first_signal_that_satisfies_it(at_least, outcomes):
    # The second put takes 100 ms, and no schedule stalls the reader for more than a few.
    def outcome(seed):
        world, inbox = toy_world(3, schedule=seed), Buffer("inbox")
        qps, count = world.queue_pairs(), world.flags("count", writers=ints(0))
        senders = [
            [Put(qps, 2, size_bytes, cargo=Cargo(inbox, ints(rank))), Signal(qps, 2, count, 0)]
            for rank, size_bytes in enumerate([8, 10**8])
        ]
        reader = [Wait(count, at_least=at_least), Copy(0, 0, source=inbox)]
        return play(world, *senders, reader, destinations=[2, 2]).outcome

    assert {outcome(seed) for seed in range(10)} == outcomes


def test_a_late_flow_takes_half_of_the_link(world, qps):
    # Alone for 4 us; 6000 bytes each at half rate until 16; the last 4000 alone until 20; 4 for the round trip.
    first, late = [Put(qps, ints(2), 10_000), Flush(qps)], [Compute(4), Put(qps, ints(2), 10_000), Flush(qps)]
    assert time_us(play(world, first, late)) == 24


def test_a_get_loads_the_way_back_and_takes_a_round_trip(world, qps):
    verdict = play(world, [Get(qps, ints(1, 2), 5_000), Flush(qps)])
    assert time_us(verdict) == 10 + 4
    assert verdict.phases["call"].bottleneck == "nic0 in"


def test_a_limit_slows_a_put(world, qps):
    verdict = play(world, [Put(qps, ints(1), 1_000, limit=Limit("SMs", 0.1)), Flush(qps)])
    assert time_us(verdict) == 10 + 4
    assert verdict.phases["call"].bottleneck == "rank 0 SMs"


def test_a_ring_covers_earlier_requests_and_no_later_ones(world, qps):
    puts = Put(qps, ints(1, 1, 1), 8, ring=np.array([False, True, False]))
    outcome, finding, message = cause(play(world, [puts, Flush(qps)]))
    assert (outcome, finding) == ("hang", "doorbell-not-rung")
    assert message.startswith("rank 0, QP 0 to rank 1: 3 requests posted, doorbell rung up to 2, 1 stranded")


def test_nothing_moves_until_the_ring(world, qps):
    assert time_us(play(world, [Put(qps, ints(1), 1_000, ring=False), Compute(50), Ring(qps), Flush(qps)])) == 55


@pytest.mark.parametrize(
    ("destinations", "outcome", "findings"),
    [((), "ok", ["warning doorbell-not-rung"]), ((1,), "corrupt", ["fatal doorbell-not-rung", "fatal wrong-tokens"])],
)
def test_a_post_that_is_never_rung_is_reported_though_nothing_waits(world, qps, destinations, outcome, findings):
    verdict = play(world, [Put(qps, 1, 8, ring=False)], destinations=destinations)
    assert (verdict.outcome, [f"{found.severity} {found.id}" for found in verdict.findings]) == (outcome, findings)
    assert verdict.findings[0].message.startswith("rank 0, QP 0 to rank 1: 1 request posted, doorbell rung up to 0")


def test_a_ring_on_another_qp_does_not_help(world, qps):
    verdict = play(world, [Put(qps, ints(1), 8, ring=False), Put(qps, ints(1), 8, qp=1), Flush(qps)])
    assert verdict.outcome == "hang"


@pytest.mark.parametrize(("count", "outcome"), [(4, "ok"), (5, "hang")])
def test_a_full_queue_with_nothing_rung_blocks_its_poster(world, qps, count, outcome):
    puts = Put(qps, np.ones(count, int), 8, ring=np.arange(count) == count - 1)
    assert play(world, [puts, Flush(qps)]).outcome == outcome


@pytest.mark.parametrize(("count", "outcome"), [(4, "ok"), (5, "corrupt")])
def test_without_a_credit_check_a_full_queue_loses_requests(world, count, outcome):
    qps, inbox = world.queue_pairs(depth=4, checks_credit=False), Buffer("inbox")
    sender = [Put(qps, np.ones(count, int), 8, cargo=Cargo(inbox, np.arange(count)))]
    verdict = play(world, sender, [Compute(9), Copy(0, 0, source=inbox)], destinations=[1] * count)
    assert verdict.outcome == outcome
    assert [finding.id for finding in verdict.findings] == ["send-queue-overrun", "wrong-tokens"] * (count > 4)


@pytest.mark.parametrize(
    ("peers", "tokens", "read_at_us", "message"),
    [
        ((1, 1), (0, 1), 3.9, "rank 1 read 0 of its 2 tokens"),
        ((1,), (0,), 9, "rank 1 read 1 of its 2 tokens"),
        ((1, 1, 1), (0, 1, 1), 9, "1 of them more than once"),
        ((1, 1, 2), (0, 1, 1), 9, "read by the wrong rank"),
    ],
)
def test_every_token_must_be_read_once_by_its_rank(world, qps, peers, tokens, read_at_us, message):
    inbox = Buffer("inbox")
    reader = [Compute(read_at_us), Copy(0, 0, source=inbox)]
    sender = [Put(qps, ints(*peers), 1_000, cargo=Cargo(inbox, ints(*tokens)))]
    verdict = play(world, sender, reader, reader, destinations=[1, 1])
    assert verdict.outcome == "corrupt"
    assert message in verdict.findings[0].message


def test_the_cause_comes_before_its_victims(world, qps, flag):
    unrung = [Signal(qps, ints(1), flag, 0, ring=False)]
    relay = [Wait(flag), Signal(qps, ints(2), flag, 0)]
    assert cause(play(world, unrung, relay, [Wait(flag)]))[2].splitlines() == [
        "rank 0, QP 0 to rank 1: 1 request posted, doorbell rung up to 0, 1 stranded",
        "Stuck on this in call: rank 1.",
        "Waiting on them in turn: rank 2.",
    ]


def test_a_rank_that_leaves_is_named(world, flag):
    verdict = play(world, [], [Wait(flag, deadline=Deadline(1, lambda rank, word: f"{rank} lacks {word}"))])
    assert cause(verdict)[:2] == ("timeout", "peer-never-signalled")
    assert "rank 0 left call without adding to 'ready'" in cause(verdict)[2]
    assert verdict.findings[0].signature == "1 lacks 0"
    assert verdict.phases["call"].time_us is None


def test_a_circle_is_spelled_out(world, flag):
    outcome, finding, message = cause(play(world, *[[Wait(flag)]] * 3))
    assert (outcome, finding) == ("hang", "circular-wait")
    assert message.startswith("rank 0 waits on rank 2 waits on rank 1 waits on rank 0")


@pytest.mark.parametrize(("reset_at_us", "findings"), [(1, []), (3, ["signal-erased"])])
def test_a_reset_erases_only_what_has_landed(world, qps, flag, reset_at_us, findings):
    verdict = play(world, [Signal(qps, ints(1), flag, 0)], [Compute(reset_at_us), Reset(flag), Wait(flag)])
    assert [finding.id for finding in verdict.findings] == findings


@pytest.mark.parametrize(("late_s", "outcome"), [(0.9, "ok"), (1.1, "timeout")])
def test_a_late_rank_trips_its_peers_deadline(world, qps, flag, late_s, outcome):
    late = [Compute(late_s * 1e6), Signal(qps, ints(1), flag, 0)]
    assert play(world, late, [Wait(flag, deadline=Deadline(1, lambda *_: ""))]).outcome == outcome


def test_a_barrier_ends_one_latency_after_its_last_rank(world):
    barrier = Barrier("entry", range(3), cost_us=0.5)
    assert time_us(play(world, [barrier], [Compute(7), barrier], [barrier])) == 7 + 2 + 0.5


def test_a_barriers_ranks_may_be_any_list():
    same = [Barrier("entry", ranks) for ranks in (range(0, 4, 2), [2, 0])]
    uneven = Barrier("exit", ints(0, 2, 3))
    assert time_us(play(toy_world(4), [same[0], uneven], [], [Compute(7), same[1], uneven], [uneven])) == 7 + 2 + 2


def test_lists_serve_as_arrays(world, qps):
    counts = world.flags("counts", writers=[0, 0])
    sender = [Signal(qps, [1, 1], counts, [0, 1], add=[1, 2]), Compute(5), Signal(qps, [1], counts, [1])]
    assert time_us(play(world, sender, [Wait(counts, [0, 1], at_least=[1, 3], consume=True)])) == 5 + 2


def test_a_deadlines_signature_may_be_a_string(world, flag):
    verdict = play(world, [Wait(flag, deadline=Deadline(1, "timed out"))])
    assert (verdict.outcome, verdict.findings[0].signature) == ("timeout", "timed out")


def test_collectives_pair_by_position(world):
    one, other = Barrier("one", range(2)), Barrier("other", range(2))
    assert cause(play(world, [one, other], [other, one]))[:2] == ("hang", "collective-mismatch")


@pytest.mark.parametrize(("num_sms", "outcome"), [(31, "ok"), (32, "hang")])
def test_a_waiting_kernel_keeps_its_sms(world, qps, num_sms, outcome):
    # 1 + 100 + 31 is all of an H100's 132.
    own = world.flags("own", writers=ints(0))
    waiter = Launch("waiter", [iter([Wait(own)])], num_sms=100)
    helper = Launch("helper", [iter([Signal(qps, ints(0), own, 0)])], num_sms=num_sms)
    assert play(world, [Launch("host", [iter([waiter]), iter([helper])], num_sms=1)]).outcome == outcome


@given(st.integers(0, 1000))
def test_coarse_steps_stay_near_exact_sharing(seed):
    def all_to_all(resolution):
        rng, world = np.random.default_rng(seed), toy_world(6, resolution=resolution)
        qps = world.queue_pairs()
        programs = [
            [Compute(rng.uniform(0, 30)), Put(qps, np.arange(6), rng.integers(1, 40_000, 6)), Flush(qps)]
            for _ in range(6)
        ]
        return play(world, *programs).phases["call"].time_us

    assert all_to_all(COARSE) == pytest.approx(all_to_all(EXACT), rel=0.03)

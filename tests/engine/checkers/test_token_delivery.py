"""The check that each token is read exactly once, by the right rank."""

import numpy as np
import pytest

from epsim import InputError
from epsim.engine.calls import CallInstance
from epsim.engine.checkers import token_delivery
from epsim.engine.devices.token_ledger import NO_CALL, TokenLedger
from epsim.engine.simulation import simulate
from epsim.protocol import Buffer, Call, Compute, Consume, Payload, Protocol, Put
from tests.helpers import ints, play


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
    reader = [Compute(read_at_us), Consume(inbox)]
    sender = [Put(qps, ints(*peers), 1_000, cargo=Payload(inbox, ints(*tokens)))]
    record = play(world, sender, reader, reader, destinations=[1, 1])
    assert record.outcome == "corrupt"
    assert message in record.findings[0].message


def test_a_finding_counts_the_tokens_that_share_an_id(world, qps):
    inbox = Buffer("inbox")
    sender = [Put(qps, ints(1, 1, 1, 2), 1_000, cargo=Payload(inbox, ints(0, 1, 1, 2)))]
    programs = [sender, *[[Compute(20), Consume(inbox)]] * 2]
    call = Call("call", lambda rank: iter(programs[rank]), ints(1, 1, 1), tokens_per_id=ints(100, 20, 3))
    assert simulate(world, Protocol([call])).findings[0].message.splitlines() == [
        "in call, rank 1 read 120 of its 123 tokens, 20 of them more than once",
        "3 tokens of call were read by the wrong rank or in another call",
    ]


def test_tokens_per_id_must_match_the_destinations():
    with pytest.raises(InputError, match="as long as its destinations"):
        Call("call", iter, ints(1, 1), tokens_per_id=ints(5))


def follow_one_copy(copy, copies, reads):
    """Returns the tag of the call that reads a copy, by going through all reads and all other copies."""
    tag, message, rank, slot, landed_us = copy
    for reader, time_us, read_tag, slots in reads:
        if reader == rank and time_us >= landed_us and (slot is None or slots is None or slot in slots):
            rivals = [(us, other) for t, other, r, s, us in copies if (t, r, s) == (tag, rank, slot)]
            is_replaced = slot is not None and any(
                (landed_us, message) < rival <= (time_us, np.inf) for rival in rivals
            )
            return NO_CALL if is_replaced else read_tag
    return NO_CALL


@pytest.mark.parametrize("share_with_slots", [0, 0.7, 1])
@pytest.mark.parametrize("seed", range(8))
def test_the_check_agrees_with_following_each_copy_through_the_reads(monkeypatch, seed, share_with_slots):
    monkeypatch.setattr(token_delivery, "_TOKENS_PER_BLOCK", 5)
    rng, ledger, inbox, copies = np.random.default_rng(seed), TokenLedger(), Buffer("inbox", num_slots=6), []
    for tag in rng.permutation([0, 1] * 6).tolist():
        slots = rng.choice(6, 3, replace=False) if rng.random() < share_with_slots else None
        carriers, num_messages = (rng.integers(2, size=3), 2) if rng.random() < 0.5 else (None, 3)
        tokens = sum(copy[0] == tag for copy in copies) + np.arange(3)
        payload = Payload(inbox if slots is None else inbox[slots], tokens, carriers)
        ids = ledger.record_write(tag, payload, 0, num_messages)
        ranks, times_us = rng.integers(3, size=num_messages), rng.choice([*range(30), np.inf], num_messages)
        ledger.record_landing(ids, ranks, times_us)
        for index, n in enumerate(range(3) if carriers is None else carriers):
            copies.append((tag, ids[n], ranks[n], None if slots is None else slots[index], times_us[n]))
    reads = [
        (int(rng.integers(3)), time_us, int(rng.integers(-1, 2)), rng.integers(6, size=3) if time_us % 3 else None)
        for time_us in np.sort(rng.integers(32, size=4 * seed)).tolist()
    ]
    for rank, time_us, tag, slots in reads:
        ledger.record_read(inbox if slots is None else inbox[slots], rank, time_us, tag)

    for tag in (0, 1):
        own = [copy for copy in copies if copy[0] == tag]
        read_tags = np.array([follow_one_copy(copy, copies, reads) for copy in own])
        # With these weights, the count of tokens that were read in another call says which they are.
        call = Call("call", iter, ints(*(copy[2] for copy in own)), tokens_per_id=2 ** np.arange(len(own)))
        (finding,), _ = token_delivery.check_token_delivery(ledger, [CallInstance(call, "call", tag, tag)], 3)
        rank = call.destinations[read_tags != tag].min()
        num_read = call.tokens_per_id[(call.destinations == rank) & (read_tags == tag)].sum()
        assert f"rank {rank} read {num_read} of" in finding.message
        num_misread = call.tokens_per_id[read_tags == 1 - tag].sum()
        assert f"\n{num_misread} tokens of" in finding.message if num_misread else "\n" not in finding.message

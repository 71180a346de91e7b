"""The check that each token is read exactly once, by the right rank."""

import pytest

from epsim.protocol import Buffer, Compute, Consume, Payload, Put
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

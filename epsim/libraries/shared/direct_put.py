"""The `Put` that sends a rank's tokens straight to each peer, with no forwarding."""

import numpy as np

from epsim.job.workload.token_copies import TokenCopies
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import Limit, Program, Put, QueuePairs


def put_copies(
    qps: QueuePairs,
    copies: TokenCopies,
    rank: int,
    token_bytes: int,
    area: TokenArea,
    limit: Limit | None,
    *,
    combine: bool,
    staging: TokenArea | None = None,
    message_per_token: bool = False,
) -> Program:
    """Posts one message per peer, which holds the copies of tokens that `rank` sends to that peer.

    In dispatch, a copy goes from its source to its target. With `combine`, it goes the other way. With
    `message_per_token`, a NIC and a proxy pay for each copy as a message of its own.
    """
    ids = copies.held_by[rank] if combine else copies.sent_by[rank]
    counts = copies.counts[:, rank] if combine else copies.counts[rank]
    payload, source = area.payload(ids, (copies.source if combine else copies.target)[ids]), None
    if staging:
        yield from staging.fill(ids)
        source = staging.slots_of(ids)
    peers, messages = np.arange(copies.num_ranks), counts if message_per_token else 1
    yield Put(qps, peers, counts * token_bytes, source=source, cargo=payload, limit=limit, messages=messages)

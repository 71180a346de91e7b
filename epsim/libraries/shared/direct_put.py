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
) -> Program:
    """Posts one message per peer, which holds the copies of tokens that `rank` sends to that peer.

    In dispatch, a copy goes from its source to its target. With `combine`, it goes the other way.
    """
    ids = copies.held_by[rank] if combine else copies.sent_by[rank]
    counts = copies.counts[:, rank] if combine else copies.counts[rank]
    payload, source = area.payload(ids, (copies.source if combine else copies.target)[ids]), None
    if staging:
        yield from staging.fill(ids)
        source = staging.slots_of(ids)
    yield Put(qps, np.arange(copies.num_ranks), counts * token_bytes, source=source, cargo=payload, limit=limit)

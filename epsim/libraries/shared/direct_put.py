"""The `Put` that sends a rank's tokens straight to each peer, with no forwarding."""

import numpy as np

from epsim.job.workload.token_copies import TokenCopies
from epsim.protocol import Buffer, Limit, Payload, Put, QueuePairs


def put_copies(
    qps: QueuePairs,
    copies: TokenCopies,
    rank: int,
    token_bytes: int,
    buffer: Buffer,
    limit: Limit | None,
    *,
    combine: bool,
) -> Put:
    """Returns a `Put` with one message per peer, holding the copies of tokens that `rank` sends to that peer.

    In dispatch, a copy goes from its source to its target. With `combine`, it goes the other way.
    """
    ids = copies.held_by[rank] if combine else copies.sent_by[rank]
    counts = copies.counts[:, rank] if combine else copies.counts[rank]
    payload = Payload(buffer, ids, (copies.source if combine else copies.target)[ids])
    return Put(qps, np.arange(copies.num_ranks), counts * token_bytes, cargo=payload, limit=limit)

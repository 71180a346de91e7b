"""The `Put` that sends a rank's tokens straight to each peer, with no forwarding."""

import numpy as np

from epsim.job.workload.token_copies import Copies
from epsim.protocol import Buffer, Cargo, Limit, Put, QueuePairs


def put_copies(
    qps: QueuePairs, copies: Copies, rank: int, token_bytes: int, buffer: Buffer, limit: Limit | None, *, back: bool
) -> Put:
    """All that a rank dispatches, or sends `back` in combine, as one message to each peer."""
    ids = copies.held_by[rank] if back else copies.sent_by[rank]
    counts = copies.counts[:, rank] if back else copies.counts[rank]
    cargo = Cargo(buffer, ids, (copies.source if back else copies.target)[ids])
    return Put(qps, np.arange(copies.num_ranks), counts * token_bytes, cargo=cargo, limit=limit)

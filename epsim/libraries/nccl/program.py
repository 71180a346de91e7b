"""A plain all-to-all, as a framework does it without an expert-parallel library.

Ranks exchange counts, which the host must read to size the call. Tokens are permuted into one row for each
selection, sent, and sorted by expert; combine undoes each step. No published time bears on these constants.
"""

import numpy as np

from epsim.job.constants import Constant
from epsim.libraries.nccl.settings import NcclJob
from epsim.libraries.shared import connectivity
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import straggle_us
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Copy,
    Flags,
    Launch,
    Program,
    Protocol,
    Put,
    Read,
    Signal,
    Wait,
    World,
)

NUM_SMS = 32

START_US = Constant("nccl.start_us", "A collective's set-up", "us", 2, (1, 20), empirical=True)
CPU_SYNC_US = Constant(
    "nccl.cpu_sync_us", "The host reads the counts and makes the call", "us", 30, (5, 100), empirical=True
)


class AllToAll:
    def __init__(self, job: NcclJob, world: World) -> None:
        self._job, self._copies, self._ranks = job, job.routing.per_selection, np.arange(job.workload.ep)
        self._qps = world.queue_pairs(mapped=connectivity.nccl_visible_groups(job, job.topology.peer_domain))
        self._done = {
            name: world.flags(f"the end of {name}", self._ranks) for name in ("counts", "dispatch", "combine")
        }
        self._dispatched, self._combined = Buffer("dispatch"), Buffer("combine")

    def calls(self) -> list[Call]:
        return [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]

    def dispatch(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        token_bytes = shape.hidden_bytes + shape.scale_bytes
        if not shape.cached_handle:
            yield self._all_to_all(rank, Put(self._qps, self._ranks, 8 * shape.local_experts), "counts")
            yield Compute(job.constant(CPU_SYNC_US))
        yield self._shuffle("permute", shape.tokens, shape.tokens * shape.topk, token_bytes)
        rows = put_copies(self._qps, self._copies, rank, token_bytes, self._dispatched, None, back=False)
        yield self._all_to_all(rank, rows, "dispatch")
        received = len(self._copies.held_by[rank])
        yield self._shuffle("sort by expert", received, received, token_bytes, self._dispatched)

    def combine(self, rank: int) -> Program:
        shape, held = self._job.workload, len(self._copies.held_by[rank])
        token_bytes = 2 * shape.hidden
        yield self._shuffle("sort by rank", held, held, token_bytes)
        rows = put_copies(self._qps, self._copies, rank, token_bytes, self._combined, None, back=True)
        yield self._all_to_all(rank, rows, "combine")
        yield self._shuffle("unpermute", shape.tokens * shape.topk, shape.tokens, token_bytes, self._combined)

    def _all_to_all(self, rank: int, rows: Put, name: str) -> Launch:
        num_sms = min(NUM_SMS, self._job.topology.num_sms)
        return Launch(
            "all_to_all", [self._exchange(rank, rows, self._done[name])], num_sms=num_sms, main=name != "counts"
        )

    def _exchange(self, rank: int, rows: Put, done: Flags) -> Program:
        yield Compute(straggle_us(self._job) + self._job.constant(START_US))
        # A send waits until its receive is posted.
        yield Barrier("all_to_all", range(len(self._ranks)))
        yield rows
        yield Signal(self._qps, self._ranks, done, rank)
        yield Wait(done)
        yield Read(done, consume=True)

    def _shuffle(self, name: str, read: int, written: int, token_bytes: int, source: Buffer | None = None) -> Launch:
        copy = Copy(read * token_bytes, written * token_bytes, source=source)
        return Launch(name, [iter([copy])], num_sms=self._job.topology.num_sms)


def protocol(job: NcclJob, world: World) -> Protocol:
    return Protocol(AllToAll(job, world).calls())

"""Dispatch and combine by a plain NCCL all-to-all, as a framework does them without an expert-parallel library.

Ranks exchange token counts, which the host must read to size the call. Tokens are permuted into one row per selected
expert, sent, and sorted by expert. Combine undoes each step. The constants here are estimates, since no published time
depends on them.
"""

import numpy as np

from epsim.job.time_model_constants import Constant
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.shared import connectivity
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import rank_count_delay_us
from epsim.libraries.shared.token_areas import TokenArea, packed_tensor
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

START_US = Constant("nccl.start_us", "Fixed delay at the start of each all-to-all", "us", 2, (1, 20), empirical=True)
CPU_SYNC_US = Constant(
    "nccl.cpu_sync_us", "Delay on the host after the count exchange", "us", 30, (5, 100), empirical=True
)


class NcclAllToAllPrograms:
    """The programs that each rank runs for dispatch and combine by all-to-all."""

    def __init__(self, job: NcclJob, world: World) -> None:
        self._job, self._copies, self._ranks = job, job.routing.per_selection, np.arange(job.workload.ep)
        self._qps = world.queue_pairs(mapped=connectivity.nccl_visible_groups(job, job.topology.peer_domain))
        self._done = {
            name: world.flags(f"the end of {name}", self._ranks) for name in ("counts", "dispatch", "combine")
        }
        self._dispatched, self._combined = (
            packed_tensor(phase, receivers) if world.checks_races else TokenArea(Buffer(phase))
            for phase, receivers in (("dispatch", self._copies.target), ("combine", self._copies.source))
        )

    def calls(self) -> list[Call]:
        return [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]

    def dispatch(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        token_bytes = shape.hidden_bytes + shape.scale_bytes
        if not shape.cached_handle:
            yield self._all_to_all(rank, iter([Put(self._qps, self._ranks, 8 * shape.local_experts)]), "counts")
            yield Compute(job.constant(CPU_SYNC_US))
        yield self._reorder_kernel("permute", shape.tokens, shape.tokens * shape.topk, token_bytes)
        put = put_copies(self._qps, self._copies, rank, token_bytes, self._dispatched, None, combine=False)
        yield self._all_to_all(rank, put, "dispatch")
        num_received = len(self._copies.held_by[rank])
        yield self._reorder_kernel("sort by expert", num_received, num_received, token_bytes, self._dispatched.buffer)

    def combine(self, rank: int) -> Program:
        shape, num_held = self._job.workload, len(self._copies.held_by[rank])
        token_bytes = 2 * shape.hidden
        yield self._reorder_kernel("sort by rank", num_held, num_held, token_bytes)
        put = put_copies(self._qps, self._copies, rank, token_bytes, self._combined, None, combine=True)
        yield self._all_to_all(rank, put, "combine")
        yield self._reorder_kernel(
            "unpermute", shape.tokens * shape.topk, shape.tokens, token_bytes, self._combined.buffer
        )

    def _all_to_all(self, rank: int, put: Program, name: str) -> Launch:
        num_sms = min(NUM_SMS, self._job.topology.num_sms)
        return Launch(
            "all_to_all", [self._exchange(rank, put, self._done[name])], num_sms=num_sms, main=name != "counts"
        )

    def _exchange(self, rank: int, put: Program, done: Flags) -> Program:
        yield Compute(rank_count_delay_us(self._job) + self._job.constant(START_US))
        # A send waits until its receive is posted.
        yield Barrier("all_to_all", range(len(self._ranks)))
        yield from put
        yield Signal(self._qps, self._ranks, done, rank)
        yield Wait(done)
        yield Read(done, consume=True)

    def _reorder_kernel(
        self, name: str, rows_read: int, rows_written: int, token_bytes: int, source: Buffer | None = None
    ) -> Launch:
        """Returns the launch of a kernel that permutes or sums rows in this GPU's memory."""
        copy = Copy(rows_read * token_bytes, rows_written * token_bytes, source=source)
        return Launch(name, [iter([copy])], num_sms=self._job.topology.num_sms)


def build_protocol(job: NcclJob, world: World) -> Protocol:
    return Protocol(NcclAllToAllPrograms(job, world).calls())

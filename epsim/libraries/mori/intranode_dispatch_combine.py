"""Dispatch and combine in MORI-EP's `IntraNode` and `IntraNodeLL` kernels, which store into peers over xGMI.

Dispatch reserves rows on each peer with an atomic add, stores each token once per rank, and then exchanges counts.
Combine has one barrier. It either pushes the results before the barrier, or with zero copy reads them after it.
`IntraNodeLL` differs only in dispatch, which reserves a token's rows while it stores the previous token, and has no
fence before the counts.
"""

import numpy as np

from epsim.job.time_model_constants import Constant
from epsim.libraries.mori import buffer_layout, buffer_sizes, kernel_config, kernel_work
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.libraries.shared.direct_put import put_copies
from epsim.protocol import (
    Buffer,
    Compute,
    Consume,
    Copy,
    Fence,
    Flags,
    Get,
    Launch,
    Payload,
    Program,
    Signal,
    Wait,
    World,
)

START_US = Constant(
    "mori.intranode.start_us", "Fixed delay at the start of the kernel", "us", 2, (0.1, 10), empirical=True
)
SCAN_US = Constant(
    "mori.intranode.dispatch.scan_us", "Time that a warp spends counting one selection", "us", 2, (0.2, 10)
)


class MoriIntraNodePrograms:
    """The programs that each rank runs for the intranode dispatch and combine."""

    def __init__(self, job: MoriJob, world: World) -> None:
        self._job, self._ranks = job, np.arange(job.workload.ep)
        self.copies = job.routing.per_rank if buffer_layout.needs_slots(job, world) else job.routing.per_rank.by_pair
        self._qps = world.queue_pairs(mapped=job.topology.node)
        self._counts = world.flags("the token counts", writers=self._ranks)
        self._barrier = world.flags("the barrier in combine", writers=self._ranks)
        self._num_cus = kernel_config.main_kernel_cus(job)
        self._limit = kernel_work.cu_limit(job, self._num_cus)
        self._dispatched = buffer_layout.received_rows(job, world, "dispatch output")
        place_results = buffer_layout.pushed_rows if job.options.use_external_inp_buf else buffer_layout.received_rows
        self._results = place_results(job, world, "combine input")
        self._summed, self._combined = Buffer("the sums"), buffer_layout.own_rows(job, "combine output")

    def dispatch(self, rank: int) -> Program:
        yield Launch("dispatch", [self._dispatch_kernel(rank)], num_sms=self._num_cus, main=True)

    def combine(self, rank: int) -> Program:
        kernel = self._push_and_sum if self._job.options.use_external_inp_buf else self._read_and_sum
        yield Launch("combine", [kernel(rank)], num_sms=self._num_cus, main=True)

    def _dispatch_kernel(self, rank: int) -> Program:
        job, options = self._job, self._job.options
        yield Compute(job.constant(START_US))
        if not kernel_config.is_low_latency(job):
            num_warps = self._num_cus * options.warp_num_per_block
            yield Compute(job.workload.tokens * job.workload.topk / num_warps * job.constant(SCAN_US))
        # The atomic adds that reserve the rows take one round trip.
        yield Get(self._qps, self._ranks, 4)
        yield Fence(self._qps)
        token_bytes = buffer_sizes.dispatch_token_bytes(job)
        yield from put_copies(self._qps, self.copies, rank, token_bytes, self._dispatched, self._limit, combine=False)
        yield from self._signal_and_wait(rank, self._counts, has_fence=not kernel_config.is_low_latency(job))
        yield Consume(self._dispatched.received_by(rank, self.copies, combine=False))

    def _push_and_sum(self, rank: int) -> Program:
        job, token_bytes = self._job, buffer_sizes.combine_token_bytes(self._job)
        yield Compute(job.constant(START_US))
        yield from put_copies(self._qps, self.copies, rank, token_bytes, self._results, self._limit, combine=True)
        yield from self._signal_and_wait(rank, self._barrier)
        yield kernel_work.local_copy(
            job,
            self._num_cus,
            int(self.copies.counts[rank].sum()) * token_bytes,
            job.workload.tokens * token_bytes,
            source=self._results.received_by(rank, self.copies, combine=True),
            target=self._combined,
        )

    def _read_and_sum(self, rank: int) -> Program:
        copies, ids = self.copies, self.copies.sent_by[rank]
        # The experts have left their results in MORI's buffer.
        yield Copy(0, 0, target=self._results.received_by(rank, copies, combine=False))
        yield Compute(self._job.constant(START_US))
        yield from self._signal_and_wait(rank, self._barrier)
        size_bytes = copies.counts[rank] * buffer_sizes.combine_token_bytes(self._job)
        payload, source = Payload(self._summed, ids, copies.target[ids]), self._results.slots_of(ids)
        yield Get(self._qps, self._ranks, size_bytes, source=source, cargo=payload, limit=self._limit)
        yield Fence(self._qps)
        yield Copy(0, 0, source=self._summed, target=self._combined)

    def _signal_and_wait(self, rank: int, flags: Flags, *, has_fence: bool = True) -> Program:
        """Without a fence, the kernel relies on a link to deliver its stores in order."""
        if has_fence:
            yield Fence(self._qps)
        yield Signal(self._qps, self._ranks, flags, rank, release=not has_fence)
        yield Wait(flags, consume=True)

"""DeepEP V2's dispatch and combine (`impls/`), with the direct or the hybrid kernels.

Buffers fit the worst case, so there are no ring buffers and no credits, and barriers guard their reuse. The main kernel
leaves tokens in the buffer, and an epilogue kernel copies or sums them out.
"""

import numpy as np

from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v2 import kernel_config, scale_out
from epsim.libraries.deepep_v2.buffer_layout import placed_layout, unplaced_layout
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared.all_gather import AllGather
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import rank_count_delay_us
from epsim.libraries.shared.rail_routes import forwarded_routes
from epsim.libraries.shared.token_areas import combine_call, dispatch_call, tracked_copies
from epsim.protocol import (
    Barrier,
    Call,
    Compute,
    Copy,
    Deadline,
    Flush,
    Launch,
    Limit,
    Pipeline,
    Poll,
    Program,
    Protocol,
    RunPipeline,
    Stage,
    Work,
    World,
)

TIMEOUT_S = 100.0
_ENTRY_BARRIER_TAGS = {("dispatch", False): 2, ("combine", False): 4, ("dispatch", True): 6, ("combine", True): 8}
"""The tag of a kernel's first barrier, by phase and by whether it is hybrid. Its last barrier has the next tag."""
_HYBRID_TIMEOUT_LINES = {
    "dispatch": "DeepEP hybrid dispatch (forwarding) timeout",
    "combine": "DeepEP combine (scale-out wait all) timeout",
}
_STRICT_ORDERING_FIX = "Use DeepEP 099d5f2 or later, which asks for strict ordering (stack.features.strict_ordering)."
_UNORDERED_FIX = (
    "Use the unordered kernels of amazon-contributing/DeepEP (stack.features.unordered_kernels), or GIN's CPU proxy"
    " (NCCL_GIN_TYPE=2), which keeps the order."
)
_FENCE_FIX = "Use DeepEP 2.5 or later, whose barrier fences NVLink stores (stack.features.fences_direct_barrier)."

START_US = Constant("deepep-v2.start_us", "Fixed delay at the start of the kernel", "us", 8, (2, 30), empirical=True)
CPU_SYNC_US = Constant(
    "deepep-v2.cpu_sync_us", "Delay on the host when it waits for the token counts", "us", 20, (5, 60), empirical=True
)
SM_RATE = {
    # Dispatch loads a token once for all its stores, and combine loads every copy that it stores.
    "dispatch": Constant(
        "deepep-v2.dispatch.sm_gbytes_s",
        "Rate at which one SM stores tokens by TMA",
        "GB/s",
        30,
        (15, 60),
        by_family=True,
    ),
    "combine": Constant(
        "deepep-v2.sm_gbytes_s",
        "Rate at which one SM loads and stores copies by TMA",
        "GB/s",
        28,
        (15, 60),
        by_family=True,
    ),
}
EPILOGUE_SHARE = Constant(
    "deepep-v2.epilogue.efficiency", "Share of a plain copy's rate that an epilogue reaches", "share", 0.7, (0.4, 1.0)
)


class ElasticBufferPrograms:
    """The programs that each rank runs for DeepEP V2's dispatch and combine."""

    def __init__(self, job: V2Job, world: World) -> None:
        self._job, self._ranks, self._num_scale_up_ranks = (
            job,
            range(job.workload.ep),
            kernel_config.num_scale_up_ranks(job),
        )
        self._is_hybrid = self._num_scale_up_ranks < job.workload.ep
        self._domain_ids = kernel_config.nvlink_teams(job)
        self._qps = world.queue_pairs(mapped=self._domain_ids, **scale_out.transport(job))
        self._counts = AllGather(world, self._qps, "the notify counts", domain_size=self._num_scale_up_ranks)
        self._token_bytes = {
            "dispatch": kernel_config.dispatch_token_bytes(job),
            "combine": kernel_config.combine_token_bytes(job),
        }
        self._sm_limits = {
            phase: Limit("SMs storing", job.options.num_sms * job.constant(rate)) for phase, rate in SM_RATE.items()
        }
        self._start_us = rank_count_delay_us(job) + job.constant(START_US) + scale_out.backend_latency_us(job)
        # The stores are complete before the barrier in time, so a missing fence shows only as a race.
        self._lacks_fence = world.checks_races and _lacks_fence(job)
        # Combine returns one copy of an expanded token per expert, unless a rank may sum its copies first.
        unsummed = job.options.do_expand and not job.options.allow_multiple_reduction and not self._is_hybrid
        self._copies = {
            "dispatch": tracked_copies(job.routing.per_rank, world),
            "combine": tracked_copies(job.routing.per_selection if unsummed else job.routing.per_rank, world),
        }
        self._layout = placed_layout(job, self._copies) if world.checks_races else unplaced_layout()
        self._pipelines = {phase: self._build_pipeline(phase) for phase in self._copies} if self._is_hybrid else {}

    def calls(self) -> list[Call]:
        return [
            dispatch_call(self.dispatch, self._copies["dispatch"]),
            combine_call(self.combine, self._copies["combine"]),
        ]

    def dispatch(self, rank: int) -> Program:
        job = self._job
        yield Launch("dispatch", [self._main_kernel("dispatch", rank)], num_sms=job.options.num_sms, main=True)
        if job.options.do_cpu_sync:
            yield Compute(job.constant(CPU_SYNC_US))
        rows = job.routing.per_selection if job.options.do_expand else job.routing.per_rank
        num_read, num_written = (int(copies.counts[:, rank].sum()) for copies in (job.routing.per_rank, rows))
        yield self._epilogue("dispatch", rank, num_read, num_written)

    def combine(self, rank: int) -> Program:
        job = self._job
        yield Launch("combine", [self._main_kernel("combine", rank)], num_sms=job.options.num_sms, main=True)
        summed_on_nodes = self._is_hybrid and job.options.allow_multiple_reduction
        counts = (
            job.routing.node_counts(self._num_scale_up_ranks) if summed_on_nodes else self._copies["combine"].counts
        )
        yield self._epilogue("combine", rank, counts[rank].sum(), job.workload.tokens)

    def _main_kernel(self, phase: str, rank: int) -> Program:
        tag = _ENTRY_BARRIER_TAGS[phase, self._is_hybrid]
        notifies = phase == "dispatch" and not self._job.workload.cached_handle
        yield Compute(self._start_us)
        yield self._barrier(tag, self._ranks)
        # The counts are exchanged while the tokens are being sent.
        if notifies:
            yield from self._counts.start(rank)
        if self._is_hybrid:
            yield RunPipeline(self._pipelines[phase], _deadline(_HYBRID_TIMEOUT_LINES[phase]))
        else:
            yield from put_copies(
                self._qps,
                self._copies[phase],
                rank,
                self._token_bytes[phase],
                self._layout.receive[phase],
                self._sm_limits[phase],
                combine=phase == "combine",
                staging=self._layout.send.get(phase),
                message_per_token=True,
            )
        if notifies:
            yield from self._counts.finish(rank, _deadline("DeepEP notify timeout"))
        if not self._is_hybrid:
            yield from self._flush(rank, num_requests=2 if notifies else 1)
            yield self._barrier(tag + 1, self._ranks)
        elif phase == "dispatch":
            first_rank = rank - rank % self._num_scale_up_ranks
            yield self._barrier(tag + 1, range(first_rank, first_rank + self._num_scale_up_ranks))

    def _flush(self, rank: int, *, num_requests: int) -> Program:
        """Waits for the direct kernels' requests. Without the fence, that leaves out the stores over NVLink."""
        if not self._lacks_fence:
            yield Flush(self._qps)
            return
        for peer in [rank, *np.flatnonzero(self._domain_ids != self._domain_ids[rank]).tolist()]:
            yield Poll(self._qps, peer, count=num_requests)

    def _epilogue(self, phase: str, rank: int, tokens_read: int, rows_written: int) -> Launch:
        """Returns the launch of the kernel that copies or sums the received tokens out of the buffer."""
        token_bytes, area, copies = self._token_bytes[phase], self._layout.receive[phase], self._copies[phase]
        source = area.received_by(rank, copies, combine=phase == "combine")
        # An epilogue is slower than a plain copy, and the difference counts as more bytes written.
        total_bytes = (tokens_read + rows_written) * token_bytes / self._job.constant(EPILOGUE_SHARE)
        read_bytes = min(tokens_read * token_bytes, total_bytes)
        copy = Copy(read_bytes, total_bytes - read_bytes, source=source)
        return Launch(f"{phase}_epilogue", [iter([copy])], num_sms=self._job.topology.num_sms)

    def _barrier(self, tag: int, ranks: range) -> Barrier:
        kind = "NVLink" if self._domain_ids[ranks[0]] == self._domain_ids[ranks[-1]] else "Gin"
        return Barrier(f"tag {tag}", ranks, deadline=_deadline(f"DeepEP {kind} barrier timeout, tag: {tag}"))

    def _build_pipeline(self, phase: str) -> Pipeline:
        job, token_bytes, chunk = self._job, self._token_bytes[phase], scale_out.TOKENS_PER_TAIL[phase]
        routes = forwarded_routes(job.routing, self._num_scale_up_ranks)
        area, stores = self._layout.receive[phase], Work(self._sm_limits[phase], token_bytes)
        if phase == "dispatch":
            payload = routes.dispatch_payload(area, self._copies[phase])
            stages = [
                scale_out.stage(job, phase, routes.scale_out_legs, token_bytes),
                Stage(routes.scale_up_legs, token_bytes, chunk=chunk, sender=stores),
            ]
        else:
            payload = routes.combine_payload(area, self._copies[phase])
            scale_out_legs = (
                routes.scale_out_legs if job.options.allow_multiple_reduction else routes.unsummed_scale_out_legs
            )
            stages = [
                Stage(routes.scale_up_legs.reversed(), token_bytes, chunk=chunk, sender=stores),
                scale_out.stage(job, phase, scale_out_legs.reversed(), token_bytes),
            ]
        return Pipeline(phase, stages, channels=kernel_config.num_channels(job), cargo=payload)


def _lacks_fence(job: V2Job) -> bool:
    """Returns whether the direct kernels signal a barrier by RDMA without fencing their NVLink stores."""
    return scale_out.uses_gin(job) and not (job.options.allow_hybrid_mode or job.features.fences_direct_barrier)


def _deadline(line: str) -> Deadline:
    return Deadline(TIMEOUT_S, lambda *_: f"{line}, ...")


def build_protocol(job: V2Job, world: World) -> Protocol:
    fixes = {"tail-before-tokens": _STRICT_ORDERING_FIX if job.topology.network.ordered_delivery else _UNORDERED_FIX}
    if _lacks_fence(job):
        fixes |= dict.fromkeys(("data-race", "overwrite-before-read"), _FENCE_FIX)
    return Protocol(ElasticBufferPrograms(job, world).calls(), fixes)

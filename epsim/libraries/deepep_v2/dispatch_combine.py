"""DeepEP V2's dispatch and combine (`impls/`), with the direct or the hybrid kernels.

Buffers fit the worst case, so there are no ring buffers and no credits, and barriers guard their reuse. The main kernel
leaves tokens in the buffer, and an epilogue kernel copies or sums them out.
"""

from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.buffer_layout import placed_layout, unplaced_layout
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared.all_gather import AllGather
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import rank_count_delay_us
from epsim.libraries.shared.rail_routes import forwarded_routes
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
    Program,
    Protocol,
    RunPipeline,
    Stage,
    Work,
    World,
)

TIMEOUT_S = 100.0
TOKENS_PER_TAIL = {"dispatch": 6, "combine": 3}
"""The number of tokens that the hybrid kernels send between two updates of the tail."""
_ENTRY_BARRIER_TAGS = {("dispatch", False): 2, ("combine", False): 4, ("dispatch", True): 6, ("combine", True): 8}
"""The tag of a kernel's first barrier, by phase and by whether it is hybrid. Its last barrier has the next tag."""
_HYBRID_TIMEOUT_LINES = {
    "dispatch": "DeepEP hybrid dispatch (forwarding) timeout",
    "combine": "DeepEP combine (scale-out wait all) timeout",
}

START_US = Constant("deepep-v2.start_us", "Fixed delay at the start of the kernel", "us", 8, (2, 30), empirical=True)
CPU_SYNC_US = Constant(
    "deepep-v2.cpu_sync_us", "Delay on the host when it waits for the token counts", "us", 20, (5, 60), empirical=True
)
SM_RATE = Constant(
    "deepep-v2.sm_gbytes_s", "Rate at which one SM stores tokens by TMA", "GB/s", 28, (15, 60), by_family=True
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
        self._qps = world.queue_pairs(mapped=self._domain_ids)
        self._counts = AllGather(world, self._qps, "the notify counts", domain_size=self._num_scale_up_ranks)
        self._token_bytes = {
            "dispatch": kernel_config.dispatch_token_bytes(job),
            "combine": kernel_config.combine_token_bytes(job),
        }
        self._sm_limit = Limit("SMs storing", job.options.num_sms * job.constant(SM_RATE))
        # Combine returns one copy of an expanded token per expert, unless a rank may sum its copies first.
        unsummed = job.options.do_expand and not job.options.allow_multiple_reduction and not self._is_hybrid
        self._copies = {
            "dispatch": job.routing.per_rank,
            "combine": job.routing.per_selection if unsummed else job.routing.per_rank,
        }
        self._layout = placed_layout(job, self._copies) if world.checks_races else unplaced_layout()
        self._pipelines = {phase: self._build_pipeline(phase) for phase in self._copies} if self._is_hybrid else {}

    def calls(self) -> list[Call]:
        return [
            Call("dispatch", self.dispatch, self._copies["dispatch"].target),
            Call("combine", self.combine, self._copies["combine"].source),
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
        yield Compute(rank_count_delay_us(self._job) + self._job.constant(START_US))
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
                self._sm_limit,
                combine=phase == "combine",
                staging=self._layout.send.get(phase),
            )
        if notifies:
            yield from self._counts.finish(rank, _deadline("DeepEP notify timeout"))
        if not self._is_hybrid:
            yield Flush(self._qps)
            yield self._barrier(tag + 1, self._ranks)
        elif phase == "dispatch":
            first_rank = rank - rank % self._num_scale_up_ranks
            yield self._barrier(tag + 1, range(first_rank, first_rank + self._num_scale_up_ranks))

    def _epilogue(self, phase: str, rank: int, tokens_read: int, rows_written: int) -> Launch:
        """Returns the launch of the kernel that copies or sums the received tokens out of the buffer."""
        token_bytes, area, copies = self._token_bytes[phase], self._layout.receive[phase], self._copies[phase]
        source = area.received_by(rank, copies, combine=phase == "combine")
        copy = Copy(tokens_read * token_bytes, rows_written * token_bytes, source=source)
        return Launch(f"{phase}_epilogue", [iter([copy])], num_sms=self._job.topology.num_sms)

    def _barrier(self, tag: int, ranks: range) -> Barrier:
        kind = "NVLink" if self._domain_ids[ranks[0]] == self._domain_ids[ranks[-1]] else "Gin"
        return Barrier(f"tag {tag}", ranks, deadline=_deadline(f"DeepEP {kind} barrier timeout, tag: {tag}"))

    def _build_pipeline(self, phase: str) -> Pipeline:
        job, token_bytes, chunk = self._job, self._token_bytes[phase], TOKENS_PER_TAIL[phase]
        routes = forwarded_routes(job.routing, self._num_scale_up_ranks)
        area, stores = self._layout.receive[phase], Work(self._sm_limit, token_bytes)
        if phase == "dispatch":
            payload = routes.dispatch_payload(area)
            stages = [
                Stage(
                    routes.scale_out_legs, token_bytes, chunk=chunk, via_nic=True, in_order=job.features.strict_ordering
                ),
                Stage(routes.scale_up_legs, token_bytes, chunk=chunk, sender=stores),
            ]
        else:
            payload = routes.combine_payload(area)
            scale_out_legs = (
                routes.scale_out_legs if job.options.allow_multiple_reduction else routes.unsummed_scale_out_legs
            )
            stages = [
                Stage(routes.scale_up_legs.reversed(), token_bytes, chunk=chunk, sender=stores),
                Stage(scale_out_legs.reversed(), token_bytes, chunk=chunk, via_nic=True),
            ]
        return Pipeline(phase, stages, channels=job.options.num_sms * kernel_config.channels_per_sm(job), cargo=payload)


def _deadline(line: str) -> Deadline:
    return Deadline(TIMEOUT_S, lambda *_: f"{line}, ...")


def build_protocol(job: V2Job, world: World) -> Protocol:
    fix = "Use DeepEP 099d5f2 or later, which asks for strict ordering (features.strict_ordering)."
    return Protocol(ElasticBufferPrograms(job, world).calls(), {"tail-before-tokens": fix})

"""NCCL EP's high-throughput dispatch and combine, with the flat layout (`nccl_ep.cc`, `device/hybrid_ep.cuh`).

Updating the handle gathers every rank's routing map, so every offset is known and there are no credits. Each phase has
its own buffers. Without `guards_buffers`, only a call of the other phase keeps a rank from overwriting them too early.
"""

from itertools import chain

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import routing_map_bytes
from epsim.libraries.nccl_ep.normal_pipelines import combine_pipeline, dispatch_pipeline
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared import nccl_gin
from epsim.libraries.shared.all_gather import AllGather
from epsim.libraries.shared.kernel_timing import rank_count_delay_us
from epsim.libraries.shared.token_areas import TokenArea, combine_call, dispatch_call, tracked_copies
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Launch,
    Program,
    Protocol,
    Region,
    RunPipeline,
    Signal,
    Wait,
    World,
)

_PREFIX = "nccl-ep.normal."
CALL_US = per_phase(
    _PREFIX + "{}.call_us",
    "Delay per call outside the kernel: small kernels and, in dispatch, the host's wait for the token count",
    "us",
    (100, 20),
    (3, 250),
    empirical=True,
)
GIN_US = Constant(
    _PREFIX + "gin_us", "Extra delay at the start of a kernel that uses GIN", "us", 30, (5, 100), empirical=True
)
EMPTY_TOKEN_US = per_phase(
    _PREFIX + "{}.empty_token_us",
    "Time that an SM spends on one unused token slot of one domain",
    "us",
    (0.2, 0.4),
    (0.02, 1.5),
)

_FIXES = dict.fromkeys(
    ("data-race", "overwrite-before-read", "wrong-tokens"),
    "Alternate dispatch and combine, or use NCCL EP e3a8588 or later (stack.features.guards_buffers).",
)


class NcclEpNormalPrograms:
    """The programs that each rank runs for high-throughput dispatch and combine."""

    def __init__(self, job: NcclEpJob, world: World) -> None:
        self._job, self._world, self._copies = job, world, tracked_copies(job.routing.per_rank, world)
        self._domain_size, self._num_domains = kernel_config.domain_size(job), kernel_config.num_domains(job)
        domain_ids = kernel_config.domain_ids(job)
        # The all-gather is an ordinary NCCL collective, which does not use GIN.
        collective_qps = world.queue_pairs(mapped=domain_ids, ordering="receiver")
        self._map_all_gather = AllGather(
            world, collective_qps, "the routing maps", domain_size=self._domain_size, size_bytes=routing_map_bytes(job)
        )
        self._gin_qps = world.queue_pairs(mapped=domain_ids, **nccl_gin.transport(job))
        self._output = TokenArea(Buffer("dispatch output"))
        if world.checks_races:
            rows = Buffer("dispatch output", num_slots=job.options.max_recv_tokens_per_rank)
            self._output = TokenArea(rows, sequence_numbers(self._copies.target))
        self._pipelines = {
            "dispatch": dispatch_pipeline(job, self._output, self._copies),
            "combine": combine_pipeline(job, self._copies),
        }
        self._guards = {phase: world.flags(f"{phase} guard", writers=self._rail) for phase in self._pipelines}

    def calls(self) -> list[Call]:
        return [dispatch_call(self.dispatch, self._copies), combine_call(self.combine, self._copies)]

    def dispatch(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        token_bytes = shape.hidden_bytes + shape.scale_bytes
        if not shape.cached_handle:
            yield from self._update_handle(rank)
        if self._num_domains > 1:
            yield self._stage_copy(shape.tokens * token_bytes)
        yield Launch("dispatch", [self._dispatch_kernel(rank)], num_sms=job.options.num_sms, main=True)
        yield Compute(job.constant(CALL_US["dispatch"]))
        output = self._output.received_by(rank, self._copies, combine=False)
        yield self._stage_copy(self._num_received(rank) * token_bytes, source=output)

    def combine(self, rank: int) -> Program:
        job = self._job
        yield Compute(job.constant(CALL_US["combine"]))
        yield self._stage_copy(self._num_received(rank) * 2 * job.workload.hidden)
        yield Launch("combine", [self._combine_kernel(rank)], num_sms=job.options.num_sms, main=True)

    def _update_handle(self, rank: int) -> Program:
        job = self._job
        start, finish = self._map_all_gather.start(rank), self._map_all_gather.finish(rank)
        enter = Barrier("the routing map's all-gather", range(job.workload.ep))
        yield Launch("all_gather", [chain([enter], start, finish)])
        yield Launch("scan", [iter([Copy(job.workload.ep * routing_map_bytes(job), 0)])], num_sms=job.options.num_sms)

    def _dispatch_kernel(self, rank: int) -> Program:
        if self._job.features.guards_buffers:
            yield Barrier("dispatch's guard", self._domain(rank))
        yield from self._move_tokens("dispatch", rank)
        yield Barrier("dispatch's writes", self._domain(rank), peer_atomics=True)

    def _combine_kernel(self, rank: int) -> Program:
        yield Barrier("combine's input", self._domain(rank), peer_atomics=True)
        yield from self._move_tokens("combine", rank)
        if self._job.features.guards_buffers:
            yield Barrier("combine's guard", self._domain(rank))

    def _move_tokens(self, phase: str, rank: int) -> Program:
        """Runs the phase's pipeline. With the guard, it first waits until its rail has finished the last such call."""
        guards_rail = self._job.features.guards_buffers and self._num_domains > 1
        if guards_rail and (num_earlier := self._world.call_number(rank, phase)):
            yield Wait(self._guards[phase], at_least=num_earlier)
        yield Compute(self._start_us(phase))
        yield RunPipeline(self._pipelines[phase])
        if phase == "combine":
            # The kernel has summed each token as it arrived.
            yield Consume(self._pipelines[phase].cargo.buffer)
        if guards_rail:
            yield Signal(self._gin_qps, self._rail(rank), self._guards[phase], rank // self._domain_size)

    def _start_us(self, phase: str) -> float:
        """Returns the empirical delays, and the time for the unused slots, since a kernel visits all `max_tokens`."""
        job, shape = self._job, self._job.workload
        delay_us = rank_count_delay_us(job) + (job.constant(GIN_US) if self._num_domains > 1 else 0.0)
        if num_empty := (shape.max_tokens - shape.tokens) * self._num_domains:
            delay_us += num_empty / job.options.num_sms * job.constant(EMPTY_TOKEN_US[phase])
        return delay_us

    def _stage_copy(self, size_bytes: int, source: Region | None = None) -> Copy:
        """Returns a copy between the caller's tensor and the library's buffer. A window needs none."""
        size_bytes = 0 if self._job.options.uses_windows else size_bytes
        return Copy(size_bytes, size_bytes, source=source)

    def _num_received(self, rank: int) -> int:
        return int(self._copies.counts[:, rank].sum())

    def _domain(self, rank: int) -> range:
        first = rank - rank % self._domain_size
        return range(first, first + self._domain_size)

    def _rail(self, rank: int) -> Ints:
        return np.arange(rank % self._domain_size, self._job.workload.ep, self._domain_size)


def build_protocol(job: NcclEpJob, world: World) -> Protocol:
    return Protocol(NcclEpNormalPrograms(job, world).calls(), {} if job.features.guards_buffers else _FIXES)

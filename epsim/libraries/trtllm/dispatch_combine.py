"""Dispatch and combine in TensorRT-LLM's one-sided all-to-all over NVLink.

Dispatch stores a token once per destination rank, straight into that rank's buffer, and ends with a barrier. Combine is
assumed to begin with a barrier, and then to read and sum each token's results from the peers' memory.
"""

import numpy as np

from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import rank_count_delay_us, sm_limit
from epsim.libraries.shared.token_areas import TokenArea, combine_call, dispatch_call, slots_per_source, tracked_copies
from epsim.libraries.trtllm.options_and_features import TrtllmJob
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Flush,
    Get,
    Launch,
    Payload,
    Program,
    Protocol,
    Signal,
    Wait,
    World,
)

START_US = per_phase(
    "trtllm.{}.start_us", "Fixed delay at the start of the kernel", "us", (3, 1), (0.1, 20), empirical=True
)
COPY_US = per_phase(
    "trtllm.{}.copy_us",
    "Delay at the start of the kernel, per rank that the average token goes to",
    "us",
    (0.3, 1),
    (0.02, 3),
    empirical=True,
)
BARRIER_RANK_US = Constant(
    "trtllm.combine.rank_us",
    "Delay in the barrier before combine, per rank",
    "us",
    0.2,
    (0.01, 1),
    empirical=True,
    is_later_term=True,
)
TOKEN_US = Constant("trtllm.dispatch.token_us", "Time that one SM spends per token", "us", 1.5, (0.3, 5))


class OneSidedPrograms:
    """The programs that each rank runs for the one-sided dispatch and combine."""

    def __init__(self, job: TrtllmJob, world: World) -> None:
        self._job, self._ranks = job, range(job.workload.ep)
        self._copies = tracked_copies(job.routing.per_rank, world)
        self._qps = world.queue_pairs(mapped=job.topology.nvlink_domain)
        self._stored = world.flags("the barrier after dispatch", writers=np.array(self._ranks))
        self._dispatched, self._results = (_workspace_area(job, name, world) for name in ("dispatch", "results"))
        self._combined = Buffer("combine")
        self._copies_per_token = int(self._copies.counts.sum()) / job.workload.ep / job.workload.tokens

    def calls(self) -> list[Call]:
        return [dispatch_call(self.dispatch, self._copies), combine_call(self.combine, self._copies)]

    def dispatch(self, rank: int) -> Program:
        yield Launch("dispatch", [self._dispatch_kernel(rank)], num_sms=self._job.topology.num_sms, main=True)

    def combine(self, rank: int) -> Program:
        yield Launch("combine", [self._combine_kernel(rank)], num_sms=self._job.topology.num_sms, main=True)

    def _dispatch_kernel(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        # FP8 tokens are sent without scales.
        token_bytes = shape.hidden_bytes + (shape.scale_bytes if shape.dispatch_dtype == "nvfp4" else 0)
        limit = sm_limit(
            "SMs", job.topology.num_sms, self._copies_per_token * token_bytes, token_us=job.constant(TOKEN_US)
        )
        yield self._empirical_start_delay("dispatch")
        yield from put_copies(self._qps, self._copies, rank, token_bytes, self._dispatched, limit, combine=False)
        yield Signal(self._qps, np.array(self._ranks), self._stored, rank)
        yield Wait(self._stored, consume=True)
        # The experts use the tokens where they landed.
        yield Consume(self._dispatched.received_by(rank, self._copies, combine=False))

    def _combine_kernel(self, rank: int) -> Program:
        copies, ids = self._copies, self._copies.sent_by[rank]
        size_bytes = copies.counts[rank] * 2 * self._job.workload.hidden
        # The experts have left their results where the peers can read them.
        yield Copy(0, 0, target=self._results.received_by(rank, copies, combine=False))
        yield self._empirical_start_delay("combine")
        cost_us = len(self._ranks) * self._job.constant(BARRIER_RANK_US)
        yield Barrier("the barrier before combine", self._ranks, cost_us=cost_us)
        payload = Payload(self._combined, ids, copies.target[ids])
        yield Get(self._qps, np.array(self._ranks), size_bytes, cargo=payload, source=self._results.slots_of(ids))
        yield Flush(self._qps)
        yield Consume(self._combined)

    def _empirical_start_delay(self, phase: str) -> Compute:
        job = self._job
        copies_us = self._copies_per_token * job.constant(COPY_US[phase])
        return Compute(rank_count_delay_us(job) + job.constant(START_US[phase]) + copies_us)


def _workspace_area(job: TrtllmJob, name: str, world: World) -> TokenArea:
    """Returns an area of the workspace, which has `max_tokens` slots for each source rank."""
    if not world.checks_races:
        return TokenArea(Buffer(name))
    max_tokens = job.workload.max_tokens
    buffer = Buffer(name, num_slots=job.workload.ep * max_tokens)
    return TokenArea(buffer, slots_per_source(job.routing.per_rank, max_tokens))


def build_protocol(job: TrtllmJob, world: World) -> Protocol:
    return Protocol(OneSidedPrograms(job, world).calls())

"""Dispatch by all-gather and combine by reduce-scatter, on NCCL's rings. No time depends on the routing.

In each step, a rank sends one rank's block of tokens to the next in the ring, and receives one from the previous. In a
reduce-scatter it adds its own partial sums to what it passes on. The token check follows these blocks, hop by hop.

A run under a schedule makes every step. A timed run sends the data of all steps at once, and then waits for the steps'
latencies in a barrier, since no rank of a ring can finish much before the slowest.
"""

from functools import partial

import numpy as np

from epsim.libraries.nccl_agrs.buffer_sizes import gathered_token_bytes
from epsim.libraries.nccl_agrs.kernel_config import RingPlan, RingPlanner
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob
from epsim.libraries.nccl_agrs.rings import find_hops
from epsim.libraries.shared import nccl_transport
from epsim.libraries.shared import nccl_transport_channels as channels
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Launch,
    Payload,
    Program,
    Protocol,
    Put,
    Signal,
    Wait,
    World,
)

_FIFO_CHUNKS = 2
"""A connection's FIFO has eight slots, and a chunk takes four."""


class RingPrograms:
    """The programs that each rank runs for dispatch and combine by ring collectives."""

    def __init__(self, job: AgRsJob, world: World) -> None:
        shape, options, ranks = job.workload, job.options, np.arange(job.workload.ep)
        self._job, self._hops, self._is_stepwise = job, find_hops(job), world.checks_races
        self._qps, self._num_sms = nccl_transport.connect(job, world), channels.Channels(job).num_sms
        self._tails, self._heads = world.flags("FIFO tails", ranks), world.flags("FIFO heads", ranks)
        self._fifos = Buffer("FIFOs", num_slots=_FIFO_CHUNKS * shape.ep)
        self._num_chunks_sent = [0] * shape.ep
        self._block_bytes = {
            "dispatch": shape.tokens * gathered_token_bytes(job),
            "combine": shape.tokens * 2 * shape.hidden,
        }
        planner = RingPlanner(job, self._hops)
        self._plans = {
            "dispatch": planner.plan(
                "all_gather" if options.dp_padding_mode == "max_len" else "all_reduce", self._block_bytes["dispatch"]
            ),
            "combine": planner.plan(
                "reduce_scatter" if options.use_reduce_scatter else "all_reduce", self._block_bytes["combine"]
            ),
        }

    def calls(self) -> list[Call]:
        return [
            Call(phase, partial(self._call, phase), np.tile(self._hops.receivers, self._num_rounds(plan)))
            for phase, plan in self._plans.items()
        ]

    def _num_rounds(self, plan: RingPlan) -> int:
        return plan.num_steps if self._is_stepwise else min(plan.num_steps, 1)

    def _call(self, phase: str, rank: int) -> Program:
        plan, block_bytes, num_sms = self._plans[phase], self._block_bytes[phase], self._job.topology.num_sms
        if (phase, plan.collective) == ("dispatch", "all_reduce"):
            fill = Copy(block_bytes, (self._job.workload.ep + 1) * block_bytes)
            yield Launch("zero and copy own rows", [iter([fill])], num_sms=num_sms)
        yield Launch(plan.collective, [self._ring(rank, plan)], num_sms=self._num_sms, main=True)
        if (phase, plan.collective) == ("combine", "all_reduce"):
            yield Launch("copy own rows", [iter([Copy(block_bytes, block_bytes)])], num_sms=num_sms)

    def _ring(self, rank: int, plan: RingPlan) -> Program:
        yield Compute(self._job.constant(channels.START_US))
        for number in range(self._num_rounds(plan)):
            yield from self._round(rank, plan, number)
        if not self._is_stepwise:
            yield Barrier(plan.collective, range(self._job.workload.ep), cost_us=plan.waiting_us)

    def _round(self, rank: int, plan: RingPlan, number: int) -> Program:
        """Sends a chunk to the next rank of each ring, and takes one from the previous."""
        qps, hops, num_steps = self._qps, self._hops, plan.num_steps // self._num_rounds(plan)
        own_hops, previous = np.flatnonzero(hops.senders == rank), hops.senders[hops.receivers == rank]
        following, step_bytes = hops.receivers[own_hops], plan.step_bytes * hops.shares[own_hops]
        # The heads and tails count chunks from the first call on, and are never reset.
        chunk = self._num_chunks_sent[rank]
        self._num_chunks_sent[rank] += 1
        if chunk >= _FIFO_CHUNKS:
            yield Wait(self._heads, following, at_least=chunk - _FIFO_CHUNKS + 1)
        slots = self._fifos[np.full(len(following), rank * _FIFO_CHUNKS + chunk % _FIFO_CHUNKS)]
        yield Put(
            qps,
            following,
            np.ceil(num_steps * step_bytes).astype(np.int64),
            cargo=Payload(slots, number * len(hops.senders) + own_hops),
            limit=channels.channel_limit(plan.num_steps * plan.step_bytes, plan.busy_us),
            messages=num_steps * np.ceil(step_bytes / channels.NETWORK_CHUNK_BYTES).astype(np.int64),
        )
        yield Signal(qps, following, self._tails, rank, messages=0)
        yield Wait(self._tails, previous, at_least=chunk + 1)
        yield Consume(self._fifos[previous * _FIFO_CHUNKS + chunk % _FIFO_CHUNKS])
        yield Signal(qps, previous, self._heads, rank, messages=0)


def build_protocol(job: AgRsJob, world: World) -> Protocol:
    return Protocol(RingPrograms(job, world).calls())

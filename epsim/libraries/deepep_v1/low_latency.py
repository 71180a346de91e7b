"""Low-latency dispatch and combine (`internode_ll.cu`).

There is no handshake, credit, forwarding or deduplication: a token goes straight to each expert that it
selects. A count or flag follows on the same QP for every expert, so every rank waits on every rank.
"""

import numpy as np

from epsim.arrays import sequence_numbers, stable_order
from epsim.constants import Constant
from epsim.engine.ledger import Buffer
from epsim.engine.verbs import Compute, Copy, Deadline, Launch, Program, Put, Reset, Signal, Wait
from epsim.engine.world import Call, Protocol, World
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffers import HEADER_BYTES
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.sizes import ceil_div

PUTS_PER_RING = 4
FIXED_US = Constant(
    "deepep-v1.low_latency.fixed_us",
    "Counting, grid barriers and polling",
    unit="us",
    initial=10.0,
    bounds=(1.0, 30.0),
)


def warp_groups_per_block(job: V1Job) -> int:
    return ceil_div(job.workload.experts, job.topology.gpu.num_sms)


def num_blocks(job: V1Job) -> int:
    return min(ceil_div(job.workload.experts, warp_groups_per_block(job)), job.topology.num_sms)


class LowLatency:
    def __init__(self, job: V1Job, world: World) -> None:
        self._job, self._shape = job, job.workload
        shape, experts = job.workload, np.arange(job.workload.experts)
        self._qps = transport.low_latency_queue_pairs(job, world)
        # Calls take the two sets of buffers in turn, so dispatch always has one and combine the other.
        self._counts = world.flags("the dispatch counts", writers=experts % shape.ep)
        self._flags = world.flags("the combine flags", writers=experts // shape.local_experts)
        self._dispatched, self._combined = Buffer("dispatch"), Buffer("combine")

        selected = job.routing.topk_idx.ravel()
        self._per_rank = shape.tokens * shape.topk
        self._source = np.arange(shape.ep).repeat(self._per_rank)
        self._owner = job.routing.expert_ranks.ravel()
        self._qp = selected - self._owner * shape.local_experts
        self._rings = (sequence_numbers(self._source * shape.experts + selected) + 1) % PUTS_PER_RING == 0
        self._received = np.split(stable_order(self._owner), np.bincount(self._owner, minlength=shape.ep).cumsum())
        self._every_rank, self._every_qp = np.divmod(experts, shape.local_experts)

    def calls(self) -> list[Call]:
        return [Call("dispatch", self.dispatch, self._owner), Call("combine", self.combine, self._source)]

    def dispatch(self, rank: int) -> Program:
        yield Launch("dispatch", [self._dispatch(rank)], num_sms=num_blocks(self._job), main=True)

    def combine(self, rank: int) -> Program:
        yield Launch("combine", [self._combine(rank)], num_sms=num_blocks(self._job), main=True)

    def _dispatch(self, rank: int) -> Program:
        shape, own = self._shape, np.arange(rank * self._per_rank, (rank + 1) * self._per_rank)
        message_bytes = HEADER_BYTES + shape.hidden_bytes + shape.scale_bytes
        yield Compute(self._job.constant(FIXED_US))
        yield Put(
            self._qps,
            self._owner[own],
            message_bytes,
            qp=self._qp[own],
            ring=self._rings[own],
            into=self._dispatched,
            tokens=own,
        )
        yield Reset(self._flags)
        yield Signal(self._qps, self._every_rank, self._counts, self._every_qp * shape.ep + rank, qp=self._every_qp)

        yield Wait(self._counts, deadline=self._deadline("dispatch"))
        received_bytes = len(self._received[rank]) * message_bytes
        yield Copy(received_bytes, received_bytes, source=self._dispatched)

    def _combine(self, rank: int) -> Program:
        shape, held = self._shape, self._received[rank]
        token_bytes = 2 * shape.hidden
        yield Compute(self._job.constant(FIXED_US))
        yield Put(
            self._qps,
            self._source[held],
            token_bytes,
            qp=self._qp[held],
            ring=self._rings[held],
            into=self._combined,
            tokens=held,
        )
        yield Reset(self._counts)
        own_experts = rank * shape.local_experts + self._every_qp
        yield Signal(self._qps, self._every_rank, self._flags, own_experts, qp=self._every_qp)

        yield Wait(self._flags, deadline=self._deadline("combine"))
        yield Copy(self._per_rank * token_bytes, shape.tokens * token_bytes, source=self._combined)

    def _deadline(self, call: str) -> Deadline | None:
        def warning(rank: int, word: int) -> str:
            if call == "dispatch":
                expert, source = divmod(word, self._shape.ep)
            else:
                source, expert = divmod(word, self._shape.local_experts)
            where = f"rank {rank}, local_expert_idx {expert}, src_rank {source}"
            return f"Warning: DeepEP timeout for {call} receive, {where}"

        return Deadline(transport.TIMEOUT_S, warning) if self._job.features.low_latency_timeout else None


def protocol(job: V1Job, world: World) -> Protocol:
    return Protocol(LowLatency(job, world).calls(), transport.FIXES)

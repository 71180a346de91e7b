"""Low-latency dispatch and combine (`internode_ll.cu`).

There is no handshake, credit, forwarding or deduplication: a token goes straight to each expert that it
selects. A count or flag follows on the same QP for every expert, so every rank waits on every rank.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim._util.sizes import ceil_div
from epsim.job.constants import Constant, per_phase
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffers import HEADER_BYTES
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.shared.kernel_timing import copy_us, sm_limit, straggle_us
from epsim.protocol import (
    Buffer,
    Call,
    Cargo,
    Compute,
    Copy,
    Deadline,
    Flags,
    Launch,
    Limit,
    Program,
    Protocol,
    Put,
    Reset,
    Signal,
    Wait,
    World,
)

PUTS_PER_RING = 4

_KERNEL = "deepep-v1.low_latency."
START_US = per_phase(
    _KERNEL + "{}.start_us", "Set-up, grid barriers and polling", "us", (2, 5), (0.5, 20), empirical=True
)
EXPERT_US = per_phase(
    _KERNEL + "{}.expert_us",
    "Signalling for one expert",
    "us",
    (0.02, 0.02),
    (0.001, 0.1),
    by_family=True,
    empirical=True,
)
RDMA_US = per_phase(
    _KERNEL + "{}.rdma_us", "Staging and ringing the first write", "us", (5, 8), (0.5, 30), empirical=True
)
TOKEN_US = Constant(_KERNEL + "dispatch.token_us", "A block's turn on a token, less its bytes", "us", 1.5, (0.3, 5))
CAST_RATE = Constant(_KERNEL + "dispatch.cast_gbytes_s", "A block reads and casts a token", "GB/s", 15, (2, 100))
PACK_RATE = Constant(_KERNEL + "dispatch.pack_gbytes_s", "A block packs received tokens", "GB/s", 20, (5, 100))
BLOCK_RATE = Constant(
    _KERNEL + "combine.block_gbytes_s", "A block sends tokens back", "GB/s", 30, (10, 100), by_family=True
)
GRID_RATE = Constant(
    _KERNEL + "combine.grid_gbytes_s",
    "All blocks together do",
    "GB/s",
    300,
    (150, 2000),
    by_family=True,
    family_initials={"blackwell": 1000},
)


def warp_groups_per_block(job: V1Job) -> int:
    return ceil_div(job.workload.experts, job.topology.gpu.num_sms)


def num_blocks(job: V1Job) -> int:
    return min(ceil_div(job.workload.experts, warp_groups_per_block(job)), job.topology.num_sms)


@dataclass(frozen=True)
class _BufferSet:
    """There are two, which calls take in turn, whether they dispatch or combine."""

    signals: Flags
    tokens: Buffer


class LowLatency:
    def __init__(self, job: V1Job, world: World) -> None:
        self._job, self._shape, self._copies = job, job.workload, job.routing.per_selection
        shape, experts = job.workload, np.arange(job.workload.experts)
        self._qps = transport.queue_pairs(job, world, used=shape.local_experts, mapped=transport.mapped_peers(job))
        # A word is local expert x ranks + source rank.
        self._sets = [
            _BufferSet(world.flags(f"signals {n}", experts % shape.ep), Buffer(f"buffer {n}")) for n in (0, 1)
        ]
        self._next_set = [cycle(self._sets) for _ in range(shape.ep)]
        self._open_hooks = defaultdict[tuple[str, int], deque[Program]](deque)
        self._hooks_are_listed = any(name.endswith("_hook") for name in world.call_names or ())

        selected = job.routing.topk_idx.ravel()
        self._qp = selected - self._copies.target * shape.local_experts
        slots = sequence_numbers(self._copies.source * shape.experts + selected)
        self._rings = slots % PUTS_PER_RING == PUTS_PER_RING - 1
        self._every_rank, self._every_qp = np.divmod(experts, shape.local_experts)
        self._message_bytes = HEADER_BYTES + shape.hidden_bytes + shape.scale_bytes
        self._num_blocks = num_blocks(job)
        self._start_us = {phase: self._first_write_us(phase) for phase in START_US}

    def calls(self) -> list[Call]:
        calls = [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]
        hooks = [Call(f"{call.name}_hook", partial(self._hook, call.name), completes=call.name) for call in calls]
        return calls + hooks * self._job.options.return_recv_hook

    def dispatch(self, rank: int) -> Program:
        own = next(self._next_set[rank])
        return self._kernels("dispatch", rank, self._send_tokens(rank, own), self._receive_tokens(rank, own))

    def combine(self, rank: int) -> Program:
        own = next(self._next_set[rank])
        return self._kernels("combine", rank, self._return_tokens(rank, own), self._sum_tokens(own))

    def _kernels(self, name: str, rank: int, send: Program, receive: Program) -> Program:
        """With the hook, receiving is a second kernel, and no SM is held in between."""
        hooked = self._job.options.return_recv_hook
        yield Launch(name, [send if hooked else chain(send, receive)], num_sms=self._num_blocks, main=True)
        if hooked:
            self._open_hooks[name, rank].append(receive)
            if not self._hooks_are_listed:
                yield from self._hook(name, rank)

    def _hook(self, name: str, rank: int) -> Program:
        if waiting := self._open_hooks[name, rank]:
            yield Launch(name, [waiting.popleft()], num_sms=self._num_blocks, main=True)

    def _send_tokens(self, rank: int, own: _BufferSet) -> Program:
        job, shape = self._job, self._shape
        token_us = job.constant(TOKEN_US) + copy_us(2 * shape.hidden, job.constant(CAST_RATE))
        blocks = sm_limit("SMs casting", self._num_blocks, shape.topk * self._message_bytes, token_us=token_us)
        yield Compute(self._start_us["dispatch"] + token_us)
        yield self._put(self._copies.sent_by[rank], self._copies.target, self._message_bytes, own.tokens, blocks)
        yield from self._clean_and_signal(rank, own)

    def _receive_tokens(self, rank: int, own: _BufferSet) -> Program:
        yield Wait(own.signals, deadline=self._deadline("dispatch"))
        size_bytes = len(self._copies.held_by[rank]) * self._message_bytes
        blocks = Limit("SMs packing", self._num_blocks * self._job.constant(PACK_RATE))
        yield Copy(size_bytes, size_bytes, source=own.tokens, limit=blocks)

    def _return_tokens(self, rank: int, own: _BufferSet) -> Program:
        gbytes_s = min(self._num_blocks * self._job.constant(BLOCK_RATE), self._job.constant(GRID_RATE))
        kernel = Limit("SMs returning tokens", gbytes_s)
        yield Compute(self._start_us["combine"])
        yield self._put(self._copies.held_by[rank], self._copies.source, self._result_bytes, own.tokens, kernel)
        yield from self._clean_and_signal(rank, own)

    def _sum_tokens(self, own: _BufferSet) -> Program:
        shape = self._shape
        yield Wait(own.signals, deadline=self._deadline("combine"))
        yield Copy(shape.tokens * shape.topk * self._result_bytes, shape.tokens * 2 * shape.hidden, source=own.tokens)

    def _clean_and_signal(self, rank: int, own: _BufferSet) -> Program:
        """A peer needs these signals to end its call, so it cannot write to the other set before that is clean."""
        yield Reset(self._sets[own is self._sets[0]].signals)
        words, atomic = self._every_qp * self._shape.ep + rank, self._job.features.atomic_signals
        yield Signal(self._qps, self._every_rank, own.signals, words, qp=self._every_qp, atomic=atomic)

    def _put(self, ids: Ints, peers: Ints, size_bytes: int, buffer: Buffer, limit: Limit) -> Put:
        cargo = Cargo(buffer, ids)
        return Put(self._qps, peers[ids], size_bytes, qp=self._qp[ids], ring=self._rings[ids], cargo=cargo, limit=limit)

    @property
    def _result_bytes(self) -> int:
        """LogFMT is taken to compress every block, to 10 bits a value and a scale."""
        hidden = self._shape.hidden
        return hidden * 10 // 8 + hidden // 32 if self._job.options.use_logfmt else 2 * hidden

    def _first_write_us(self, phase: str) -> float:
        job = self._job
        local_us = (
            straggle_us(job) + job.constant(START_US[phase]) + job.workload.experts * job.constant(EXPERT_US[phase])
        )
        return local_us + (job.constant(RDMA_US[phase]) if transport.needs_rdma(job) else 0.0)

    def _deadline(self, call: str) -> Deadline | None:
        def warning(rank: int, word: int) -> str:
            expert, source = divmod(word, self._shape.ep)
            where = f"rank {rank}, local_expert_idx {expert}, src_rank {source}"
            return f"Warning: DeepEP timeout for {call} receive, {where}"

        deadline = Deadline(transport.TIMEOUT_S, warning, masks=self._job.options.enable_shrink)
        return deadline if self._job.features.low_latency_timeout else None


def protocol(job: V1Job, world: World) -> Protocol:
    return Protocol(LowLatency(job, world).calls(), transport.fixes(job))

"""DeepEP V1's low-latency dispatch and combine (`internode_ll.cu`).

There is no handshake, credit, forwarding or deduplication: a token goes straight to each expert that it selects. A
count or flag follows on the same QP for every expert, so every rank waits for every rank.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle

import numpy as np

from epsim._util.arrays import Ints, sequence_numbers
from epsim._util.units_and_rounding import ceil_div
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_message_bytes
from epsim.libraries.deepep_v1.failure_fixes import fixes_by_finding
from epsim.libraries.deepep_v1.low_latency_layout import placed_sets
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared.kernel_timing import copy_us, rank_count_delay_us, sm_limit
from epsim.libraries.shared.token_areas import AreasByPhase, unplaced_areas
from epsim.protocol import (
    Call,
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

PUTS_PER_DOORBELL = 4

_PREFIX = "deepep-v1.low_latency."
START_US = per_phase(
    _PREFIX + "{}.start_us", "Fixed delay at the start of the kernel", "us", (1, 2), (0.05, 20), empirical=True
)
EXPERT_US = per_phase(
    _PREFIX + "{}.expert_us",
    "Delay at the start of the kernel, per expert",
    "us",
    (0.02, 0.02),
    (0.001, 0.1),
    by_family=True,
    empirical=True,
)
RDMA_US = per_phase(
    _PREFIX + "{}.rdma_us",
    "Extra delay at the start of a kernel that uses RDMA",
    "us",
    (5, 8),
    (0.5, 30),
    empirical=True,
)
NODES_US = Constant(
    _PREFIX + "nodes_us",
    "Delay of a kernel that uses RDMA, per doubling of the node count",
    "us",
    2,
    (0.1, 8),
    empirical=True,
    is_later_term=True,
)
NODE_RANK_US = Constant(
    _PREFIX + "node_rank_us",
    "Delay at the start of the kernel, per rank of the node",
    "us",
    0.1,
    (0.01, 1.5),
    by_family=True,
    family_initials={"blackwell": 0.5},
    empirical=True,
    is_later_term=True,
)
TOKEN_US = Constant(_PREFIX + "dispatch.token_us", "Fixed time that one block spends per token", "us", 1.5, (0.3, 5))
CAST_RATE = Constant(
    _PREFIX + "dispatch.cast_gbytes_s", "Rate at which one block reads and casts tokens", "GB/s", 15, (2, 100)
)
PACK_RATE = Constant(
    _PREFIX + "dispatch.pack_gbytes_s", "Rate at which one block packs received tokens", "GB/s", 20, (5, 100)
)
SUM_RATE = Constant(
    _PREFIX + "combine.sum_gbytes_s",
    "Rate at which one block writes the sum of a token",
    "GB/s",
    5,
    (1, 50),
    is_later_term=True,
)
BLOCK_RATE = Constant(
    _PREFIX + "combine.block_gbytes_s", "Maximum combine send rate of one block", "GB/s", 30, (10, 100), by_family=True
)
GRID_RATE = Constant(
    _PREFIX + "combine.grid_gbytes_s",
    "Maximum combine send rate of the whole grid",
    "GB/s",
    300,
    (150, 2000),
    by_family=True,
    family_initials={"blackwell": 1000},
)


def warp_groups_per_block(job: V1Job) -> int:
    """Returns the number of warp groups per block. Each group serves one expert."""
    return ceil_div(job.workload.experts, job.topology.gpu.num_sms)


def num_blocks(job: V1Job) -> int:
    """Returns the size of the kernels' grid, which has at most one block per SM."""
    return min(ceil_div(job.workload.experts, warp_groups_per_block(job)), job.topology.num_sms)


@dataclass(frozen=True)
class _BufferSet:
    """One of the two sets of signals and token slots. Calls alternate between them, whether dispatch or combine."""

    signals: Flags
    layout: AreasByPhase


class LowLatencyPrograms:
    """The programs that each rank runs for low-latency dispatch, combine and their receive hooks."""

    def __init__(self, job: V1Job, world: World, nics: transport.NicTransport) -> None:
        self._job, self._shape, self._copies = job, job.workload, job.routing.per_selection
        shape, experts = job.workload, np.arange(job.workload.experts)
        self._qps = nics.queue_pairs(world, num_used=shape.local_experts, mapped=transport.p2p_group_ids(job))
        self._pending_receives = defaultdict[tuple[str, int], deque[Program]](deque)
        self._scenario_calls_hooks = any(name.endswith("_hook") for name in world.call_names or ())

        selected_experts = job.routing.selected.ravel()
        self._qp_by_copy = selected_experts % shape.local_experts
        slots = sequence_numbers(self._copies.source * shape.experts + selected_experts)
        self._rings_doorbell = slots % PUTS_PER_DOORBELL == PUTS_PER_DOORBELL - 1
        self._rank_by_expert, self._qp_by_expert = np.divmod(experts, shape.local_experts)
        self._message_bytes = low_latency_message_bytes(job, "dispatch")
        # The index of a signal word is local expert x EP size + source rank.
        layouts = placed_sets(job, slots) if world.checks_races else [unplaced_areas(f"buffer {n}") for n in (0, 1)]
        self._sets = [
            _BufferSet(world.flags(f"signals {n}", experts % shape.ep), layout) for n, layout in enumerate(layouts)
        ]
        self._next_set = [cycle(self._sets) for _ in range(shape.ep)]
        self._num_blocks = num_blocks(job)
        self._start_us = {phase: self._empirical_start_us(phase) for phase in START_US}

    def calls(self) -> list[Call]:
        calls = [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]
        if not self._job.options.return_recv_hook:
            return calls
        hooks = [Call(f"{call.name}_hook", partial(self._run_hook, call.name), completes=call.name) for call in calls]
        return calls + hooks

    def dispatch(self, rank: int) -> Program:
        buffer_set = next(self._next_set[rank])
        return self._launch(
            "dispatch", rank, self._send_tokens(rank, buffer_set), self._receive_tokens(rank, buffer_set)
        )

    def combine(self, rank: int) -> Program:
        buffer_set = next(self._next_set[rank])
        return self._launch("combine", rank, self._return_tokens(rank, buffer_set), self._sum_tokens(rank, buffer_set))

    def _launch(self, name: str, rank: int, send: Program, receive: Program) -> Program:
        """Launches one kernel that sends and receives, or with a hook two kernels that hold no SM in between."""
        uses_hook = self._job.options.return_recv_hook
        yield Launch(name, [send if uses_hook else chain(send, receive)], num_sms=self._num_blocks, main=True)
        if uses_hook:
            self._pending_receives[name, rank].append(receive)
            if not self._scenario_calls_hooks:
                yield from self._run_hook(name, rank)

    def _run_hook(self, name: str, rank: int) -> Program:
        """Launches the receiving kernel of the oldest call named `name` whose hook has not run."""
        if pending := self._pending_receives[name, rank]:
            yield Launch(name, [pending.popleft()], num_sms=self._num_blocks, main=True)

    def _send_tokens(self, rank: int, buffer_set: _BufferSet) -> Program:
        job, shape = self._job, self._shape
        token_us = job.constant(TOKEN_US) + copy_us(2 * shape.hidden, job.constant(CAST_RATE))
        limit = sm_limit("SMs casting", self._num_blocks, shape.topk * self._message_bytes, token_us=token_us)
        # Nothing can be sent until the first token has been cast.
        yield Compute(self._start_us["dispatch"] + token_us)
        ids = self._copies.sent_by[rank]
        yield from self._put_copies("dispatch", ids, self._message_bytes, buffer_set.layout, limit)
        yield from self._clean_and_signal(rank, buffer_set)

    def _receive_tokens(self, rank: int, buffer_set: _BufferSet) -> Program:
        yield Wait(buffer_set.signals, deadline=self._deadline("dispatch"))
        ids = self._copies.held_by[rank]
        size_bytes, source = len(ids) * self._message_bytes, buffer_set.layout.receive["dispatch"].slots_of(ids)
        limit = Limit("SMs packing", self._num_blocks * self._job.constant(PACK_RATE))
        yield Copy(size_bytes, size_bytes, source=source, limit=limit)

    def _return_tokens(self, rank: int, buffer_set: _BufferSet) -> Program:
        gbytes_s = min(self._num_blocks * self._job.constant(BLOCK_RATE), self._job.constant(GRID_RATE))
        limit = Limit("SMs returning tokens", gbytes_s)
        yield Compute(self._start_us["combine"])
        ids = self._copies.held_by[rank]
        yield from self._put_copies("combine", ids, self._result_bytes, buffer_set.layout, limit)
        yield from self._clean_and_signal(rank, buffer_set)

    def _sum_tokens(self, rank: int, buffer_set: _BufferSet) -> Program:
        shape = self._shape
        yield Wait(buffer_set.signals, deadline=self._deadline("combine"))
        source = buffer_set.layout.receive["combine"].slots_of(self._copies.sent_by[rank])
        # One block sums each token, so even a single token takes that long.
        yield Compute(copy_us(2 * shape.hidden, self._job.constant(SUM_RATE)))
        yield Copy(shape.tokens * shape.topk * self._result_bytes, shape.tokens * 2 * shape.hidden, source=source)

    def _clean_and_signal(self, rank: int, buffer_set: _BufferSet) -> Program:
        """Zeroes the other set's signals, and then signals every expert's rank.

        A peer cannot finish its call without these signals, so it cannot write to the other set before that is zeroed.
        """
        other_set = self._sets[1] if buffer_set is self._sets[0] else self._sets[0]
        yield Reset(other_set.signals)
        words, atomic = self._qp_by_expert * self._shape.ep + rank, self._job.features.atomic_signals
        yield Signal(self._qps, self._rank_by_expert, buffer_set.signals, words, qp=self._qp_by_expert, atomic=atomic)

    def _put_copies(self, phase: str, ids: Ints, size_bytes: int, layout: AreasByPhase, limit: Limit) -> Program:
        if staging := layout.send.get(phase):
            yield from staging.fill(ids)
        yield Put(
            self._qps,
            (self._copies.target if phase == "dispatch" else self._copies.source)[ids],
            size_bytes,
            qp=self._qp_by_copy[ids].astype(np.int64),
            ring=self._rings_doorbell[ids],
            source=staging.slots_of(ids) if staging else None,
            cargo=layout.receive[phase].payload(ids),
            limit=limit,
        )

    @property
    def _result_bytes(self) -> int:
        """The size of a token in combine.

        LogFMT is assumed to compress every block to 10 bits per value and a scale.
        """
        hidden = self._shape.hidden
        return hidden * 10 // 8 + hidden // 32 if self._job.options.use_logfmt else 2 * hidden

    def _empirical_start_us(self, phase: str) -> float:
        """Returns the sum of the empirical delays, for which every rank sleeps before its first write."""
        job = self._job
        delay_us = (
            rank_count_delay_us(job)
            + job.constant(START_US[phase])
            + job.workload.ep / job.topology.num_nodes * job.constant(NODE_RANK_US)
            + job.workload.experts * job.constant(EXPERT_US[phase])
        )
        if transport.needs_rdma(job):
            delay_us += job.constant(RDMA_US[phase]) + job.constant(NODES_US) * math.log2(job.topology.num_nodes)
        return delay_us

    def _deadline(self, call: str) -> Deadline | None:
        """Returns the deadline of a receive, or None in builds that wait forever."""

        def timeout_line(rank: int, word: int) -> str:
            expert, source = divmod(word, self._shape.ep)
            where = f"rank {rank}, local_expert_idx {expert}, src_rank {source}"
            return f"Warning: DeepEP timeout for {call} receive, {where}"

        deadline = Deadline(transport.TIMEOUT_S, timeout_line, masks=self._job.options.enable_shrink)
        return deadline if self._job.features.low_latency_timeout else None


def build_protocol(job: V1Job, world: World) -> Protocol:
    return Protocol(LowLatencyPrograms(job, world, transport.nic_transport(job)).calls(), fixes_by_finding(job))

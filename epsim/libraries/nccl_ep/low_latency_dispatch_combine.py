"""NCCL EP's low-latency dispatch and combine (`device/low_latency.cu`).

The kernels are DeepEP V1's on GIN, and use its fitted constants. Unlike V1, dispatch sends a token once per rank, and
the receiver copies it to each of its experts. Each peer then gets one signal per local expert, so that one follows the
data on every GIN context.
"""

from collections import defaultdict, deque
from functools import partial
from itertools import chain, cycle

import numpy as np

from epsim._util.arrays import Bools, Ints, sequence_numbers
from epsim._util.units_and_rounding import ceil_div
from epsim.job.time_model_constants import per_phase
from epsim.libraries.deepep_v1 import low_latency_dispatch_combine as v1
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import header_bytes
from epsim.libraries.nccl_ep.low_latency_layout import placed_set
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared import nccl_gin
from epsim.libraries.shared.kernel_timing import copy_us, rank_count_delay_us, sm_limit
from epsim.libraries.shared.token_areas import unplaced_areas
from epsim.protocol import (
    Call,
    Compute,
    Consume,
    Copy,
    Deadline,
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

_PHASES = ("dispatch", "combine")
_MAX_CONTEXTS = 4
_DEFAULT_TIMEOUT_MS = 100_000
"""This is 2e11 cycles at about 2 GHz."""

GIN_US = per_phase(
    "nccl-ep.low_latency.{}.gin_us",
    "Extra delay at the start of a kernel that uses GIN",
    "us",
    (10, 10),
    (1, 50),
    empirical=True,
)

_FIXES = {
    "reset-race": (
        "Alternate dispatch and combine, or use NCCL EP 33c183a or later (stack.features.alternates_signals)."
    ),
}


class NcclEpLowLatencyPrograms:
    """The programs that each rank runs for low-latency dispatch, combine and `ncclEpComplete`."""

    def __init__(self, job: NcclEpJob, world: World) -> None:
        self._job, self._shape, self._domain_ids = job, job.workload, kernel_config.domain_ids(job)
        shape, routing, num_contexts = job.workload, job.routing, min(job.workload.local_experts, _MAX_CONTEXTS)
        self._qps = world.queue_pairs(
            per_peer=num_contexts, mapped=self._domain_ids, **nccl_gin.transport(job, num_contexts=num_contexts)
        )
        is_rank_major = kernel_config.is_rank_major(job)
        self._copies = {
            "dispatch": routing.per_rank,
            "combine": routing.per_rank if is_rank_major else routing.per_selection,
        }
        self._message_bytes = {
            "dispatch": header_bytes(job) + shape.hidden_bytes + shape.scale_bytes,
            "combine": 2 * shape.hidden,
        }
        # A channel is a local expert's index. Each has a signal, and a context that it may share with others.
        slots = sequence_numbers(routing.per_rank.source * shape.ep + routing.per_rank.target)
        channels = {"dispatch": slots, "combine": slots if is_rank_major else routing.topk_idx.ravel()}
        self._contexts = {phase: channels[phase] % shape.local_experts % _MAX_CONTEXTS for phase in _PHASES}
        self._peers, self._channels = np.divmod(np.arange(shape.experts), shape.local_experts)
        self._signals = world.flags("signals", np.tile(self._peers, 4))
        self._sets = [
            placed_set(job, number, self._copies["combine"])
            if world.checks_races
            else unplaced_areas(f"buffer {number}")
            for number in (0, 1)
        ]
        self._next_set = [cycle((0, 1)) for _ in range(shape.ep)]
        self._pending_receives = defaultdict[tuple[str, int], deque[Program]](deque)
        self._scenario_completes = any(name.endswith("_complete") for name in world.call_names or ())
        self._num_blocks = ceil_div(shape.experts, kernel_config.warp_groups_per_block(job))

    def calls(self) -> list[Call]:
        calls = [
            Call("dispatch", partial(self._call, "dispatch"), self._copies["dispatch"].target),
            Call("combine", partial(self._call, "combine"), self._copies["combine"].source),
        ]
        if self._job.options.send_only:
            calls += [Call(f"{phase}_complete", partial(self._complete, phase), completes=phase) for phase in _PHASES]
        return calls

    def _call(self, phase: str, rank: int) -> Program:
        number, send_only = next(self._next_set[rank]), self._job.options.send_only
        send, receive = self._send(phase, rank, number), self._receive(phase, rank, number)
        yield Launch(phase, [send if send_only else chain(send, receive)], num_sms=self._num_blocks, main=True)
        if send_only:
            self._pending_receives[phase, rank].append(receive)
            if not self._scenario_completes:
                yield from self._complete(phase, rank)

    def _complete(self, phase: str, rank: int) -> Program:
        if pending := self._pending_receives[phase, rank]:
            yield Launch(phase, [pending.popleft()], num_sms=self._num_blocks, main=True)

    def _send(self, phase: str, rank: int, number: int) -> Program:
        copies, areas = self._copies[phase], self._sets[number]
        sent = (copies.sent_by if phase == "dispatch" else copies.held_by)[rank]
        yield Compute(self._start_us(phase))
        if staging := areas.send.get(phase):
            yield from staging.fill(sent)
        yield Put(
            self._qps,
            (copies.target if phase == "dispatch" else copies.source)[sent],
            self._message_bytes[phase],
            qp=self._contexts[phase][sent],
            source=staging.slots_of(sent) if staging else None,
            cargo=areas.receive[phase].payload(sent),
            limit=self._send_limit(phase),
        )
        # A peer needs this rank's signals to finish, so it cannot write to the other set before that is zeroed.
        yield Reset(self._signals, (1 - number) * self._shape.experts + np.flatnonzero(~self._uses_gin(rank)))
        words = self._first_words(phase, rank, number) + rank * self._shape.local_experts + self._channels
        yield Signal(self._qps, self._peers, self._signals, words, qp=self._channels % _MAX_CONTEXTS)

    def _receive(self, phase: str, rank: int, number: int) -> Program:
        shape, copies, size_bytes = self._shape, self._copies[phase], self._message_bytes[phase]
        words = self._first_words(phase, rank, number) + np.arange(shape.experts)
        yield Wait(self._signals, words, deadline=self._deadline(phase))
        if len(gin_words := words[self._uses_gin(rank)]):
            yield Reset(self._signals, gin_words)
        source = self._sets[number].receive[phase].received_by(rank, copies, combine=phase == "combine")
        if phase == "dispatch":
            # A token is read and written once for each row of the output, which has the copies that combine returns.
            output_bytes = int(self._copies["combine"].counts[:, rank].sum()) * size_bytes
            limit = Limit("SMs packing", self._num_blocks * self._job.constant(v1.PACK_RATE))
            yield Copy(output_bytes, output_bytes, limit=limit)
            yield Consume(source)
        else:
            yield Copy(int(copies.num_sent[rank]) * size_bytes, shape.tokens * size_bytes, source=source)

    def _uses_gin(self, rank: int) -> Bools:
        """Returns, for each signal between this rank and its peers, whether it is a GIN signal or a word in memory."""
        return np.asarray(self._domain_ids[self._peers] != self._domain_ids[rank])

    def _first_words(self, phase: str, rank: int, number: int) -> Ints:
        """Returns, for each signal between this rank and its peers, the first word of the group that holds it.

        There are four groups of one word per expert: one per set, and one per phase for GIN signals that do not
        alternate.
        """
        gin_group = number if self._job.features.alternates_signals else 2 + _PHASES.index(phase)
        return np.where(self._uses_gin(rank), gin_group, number) * self._shape.experts

    def _token_us(self) -> float:
        """Returns the time that one block takes to read a token, cast it and send its copies."""
        return self._job.constant(v1.TOKEN_US) + copy_us(2 * self._shape.hidden, self._job.constant(v1.CAST_RATE))

    def _send_limit(self, phase: str) -> Limit:
        job, shape = self._job, self._shape
        if phase == "dispatch":
            token_bytes = len(self._copies[phase].ids) / (shape.ep * shape.tokens) * self._message_bytes[phase]
            return sm_limit("SMs casting", self._num_blocks, token_bytes, token_us=self._token_us())
        gbytes_s = min(self._num_blocks * job.constant(v1.BLOCK_RATE), job.constant(v1.GRID_RATE))
        return Limit("SMs returning tokens", gbytes_s)

    def _start_us(self, phase: str) -> float:
        """Returns the time before the first write: the empirical delays, and in dispatch the first token's cast."""
        job = self._job
        return (
            rank_count_delay_us(job)
            + job.constant(v1.START_US[phase])
            + job.workload.experts * job.constant(v1.EXPERT_US[phase])
            + (job.constant(GIN_US[phase]) if self._domain_ids.any() else 0.0)
            + (self._token_us() if phase == "dispatch" else 0.0)
        )

    def _deadline(self, phase: str) -> Deadline:
        def timeout_line(rank: int, word: int) -> str:
            source, channel = divmod(word % self._shape.experts, self._shape.local_experts)
            where = f"rank {rank}, local_expert_idx {channel}, src_rank {source}"
            return f"Warning: NCCL EP timeout for {phase} receive, {where}"

        timeout_ms = self._job.stack.env_int("NCCL_EP_TIMEOUT_MS", default=0) or _DEFAULT_TIMEOUT_MS
        return Deadline(timeout_ms / 1e3, timeout_line, masks=self._job.options.enable_mask)


def build_protocol(job: NcclEpJob, world: World) -> Protocol:
    return Protocol(NcclEpLowLatencyPrograms(job, world).calls(), {} if job.features.alternates_signals else _FIXES)

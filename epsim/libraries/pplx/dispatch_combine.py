"""Dispatch and combine in pplx-garden, which has one protocol for decode and prefill.

Each call is a send kernel and a receive kernel, beside a CPU worker. A token is sent once per selected expert. The
kernels move the tokens of their own node, and pack the others into a send buffer for the worker.
"""

from functools import cache

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.units_and_rounding import ceil_div
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.pplx.buffer_layout import PhaseAreas, PplxLayout
from epsim.libraries.pplx.options_and_features import PplxJob
from epsim.libraries.pplx.worker import WorkerFlags, WorkerPrograms, make_worker_flags
from epsim.libraries.shared.kernel_timing import rank_count_delay_us, sm_limit
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import (
    Background,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Fence,
    Flush,
    Launch,
    Program,
    Protocol,
    Record,
    Signal,
    Wait,
    WaitEvent,
    World,
)

THREADS_PER_BLOCK = 512

START_US = per_phase(
    "pplx.{}.start_us", "Fixed delay at the start of the send kernel", "us", (3, 3), (0.1, 20), empirical=True
)
LOAD_US = Constant(
    "pplx.dispatch.load_us", "Time that one block takes to count 512 selected experts", "us", 0.6, (0.2, 3)
)
TOKEN_US = Constant("pplx.dispatch.token_us", "Time that one SM takes to unpack a token", "us", 0.8, (0.3, 4))


class PplxPrograms:
    """The programs that each rank runs on its GPU."""

    def __init__(self, job: PplxJob, world: World) -> None:
        self._job, self._world, self._copies = job, world, job.routing.per_selection
        self._layout = PplxLayout(job, with_slots=world.checks_races)
        self._worker = WorkerPrograms(job, world, self._layout)
        self._nvlink = world.queue_pairs(mapped=np.arange(job.workload.ep) // job.options.node_size)
        self._stored = world.flags("the stores of the node's ranks", writers=self._node_peers)
        self._fetched = TokenArea(Buffer("the tokens read from send buffers"))
        self._flags = cache(lambda phase, number: make_worker_flags(f"{phase} {number + 1}"))

    def calls(self) -> list[Call]:
        return [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]

    def dispatch(self, rank: int) -> Program:
        # The worker strictly alternates between the phases, so a call out of turn waits forever.
        number = self._world.call_number(rank, "dispatch")
        flags, previous = self._flags("dispatch", number), self._flags("combine", number - 1) if number else None
        yield Background(self._worker.dispatch(rank, flags, previous), stream="CPU worker")
        yield self._launch("dispatch_send", self._dispatch_send(rank, flags, previous))
        yield self._launch("dispatch_recv", self._dispatch_recv(rank, flags))

    def combine(self, rank: int) -> Program:
        number = self._world.call_number(rank, "combine")
        flags, previous = self._flags("combine", number), self._flags("dispatch", number)
        yield Background(self._worker.combine(rank, flags), stream="CPU worker")
        yield self._launch("combine_send", self._combine_send(rank, flags, previous))
        yield self._launch("combine_recv", self._combine_recv(rank, flags))

    def _dispatch_send(self, rank: int, flags: WorkerFlags, previous: WorkerFlags | None) -> Program:
        job, layout, areas, ids = self._job, self._layout, self._layout.dispatch, self._copies.sent_by[rank]
        yield self._empirical_start_delay("dispatch")
        yield Compute(ceil_div(len(ids), THREADS_PER_BLOCK) * job.constant(LOAD_US))
        yield Record(flags.counted)
        if previous:
            yield WaitEvent(previous.buffers_free)
        is_stored = layout.is_private[ids] & ~layout.is_remote[ids]
        packed = ids[~is_stored]
        read_bytes, written_bytes = job.workload.tokens * areas.token_bytes, len(packed) * areas.token_bytes
        yield Copy(read_bytes, written_bytes, target=areas.send.slots_of(packed))
        yield Record(flags.packed)
        yield from self._store_in_node(rank, areas, ids[is_stored])

    def _dispatch_recv(self, rank: int, flags: WorkerFlags) -> Program:
        job, layout, areas, ids = self._job, self._layout, self._layout.dispatch, self._copies.held_by[rank]
        limit = sm_limit("SMs", job.topology.num_sms, areas.token_bytes, token_us=job.constant(TOKEN_US))

        def unpack(landed: Ints) -> Copy:
            size_bytes = len(landed) * areas.token_bytes
            return Copy(size_bytes, size_bytes, source=areas.receive.slots_of(landed), limit=limit)

        remote, in_node = ids[layout.is_remote[ids]], ids[~layout.is_remote[ids]]
        yield WaitEvent(flags.routed)
        yield Wait(self._stored, consume=True)
        yield unpack(in_node[layout.is_private[in_node]])
        # The node's other tokens, and the rank's own, are still in their senders' send buffers.
        yield areas.get(self._nvlink, in_node[~layout.is_private[in_node]], self._fetched, limit)
        yield Flush(self._nvlink)
        yield Consume(self._fetched.buffer)
        yield WaitEvent(flags.arrived)
        yield unpack(remote)
        yield Record(flags.unpacked)

    def _combine_send(self, rank: int, flags: WorkerFlags, previous: WorkerFlags) -> Program:
        areas, ids = self._layout.combine, self._copies.held_by[rank]
        is_remote = self._layout.is_remote[ids]
        size_bytes = int(is_remote.sum()) * areas.token_bytes
        yield self._empirical_start_delay("combine")
        yield WaitEvent(previous.buffers_free)
        yield Copy(size_bytes, size_bytes, target=areas.send.slots_of(ids[is_remote]))
        yield Record(flags.packed)
        yield from self._store_in_node(rank, areas, ids[~is_remote])

    def _combine_recv(self, rank: int, flags: WorkerFlags) -> Program:
        areas, ids = self._layout.combine, self._copies.sent_by[rank]
        yield WaitEvent(flags.arrived)
        yield Wait(self._stored, consume=True)
        read_bytes, written_bytes = len(ids) * areas.token_bytes, self._job.workload.tokens * areas.token_bytes
        yield Copy(read_bytes, written_bytes, source=areas.receive.slots_of(ids))
        yield Record(flags.unpacked)

    def _store_in_node(self, rank: int, areas: PhaseAreas, ids: Ints) -> Program:
        """Stores these copies into the receive buffers of the rank's node, and tells each of its ranks."""
        peers = self._node_peers(rank)
        yield areas.put(self._nvlink, peers, ids, is_staged=False)
        yield Signal(self._nvlink, peers, self._stored, rank % len(peers))
        yield Fence(self._nvlink)

    def _node_peers(self, rank: int) -> Ints:
        node_size = self._job.options.node_size
        return rank - rank % node_size + np.arange(node_size)

    def _launch(self, name: str, kernel: Program) -> Launch:
        return Launch(name, [kernel], num_sms=self._job.topology.num_sms, main=True)

    def _empirical_start_delay(self, phase: str) -> Compute:
        return Compute(rank_count_delay_us(self._job) + self._job.constant(START_US[phase]))


def build_protocol(job: PplxJob, world: World) -> Protocol:
    fix = "Follow each dispatch by its combine, on every rank. Micro-batches that overlap need a P2PAllToAll each."
    return Protocol(PplxPrograms(job, world).calls(), fixes={"event-never-recorded": fix})

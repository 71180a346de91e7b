"""The CPU worker of pplx-garden, which posts every RDMA write (`p2p-all-to-all/src/a2a_worker.rs`).

Each write carries an immediate, which the receiver sees only once that write has landed. The receiver counts them, so
the protocol needs neither ordered delivery nor atomics. No request asks for a doorbell, because a `Proxy` always rings.
"""

from dataclasses import dataclass, replace

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.time_model_constants import Constant
from epsim.libraries.pplx import nic_sharing
from epsim.libraries.pplx.buffer_layout import PplxLayout
from epsim.libraries.pplx.options_and_features import PplxJob
from epsim.protocol import (
    Barrier,
    Buffer,
    Compute,
    Consume,
    Event,
    Flags,
    Flush,
    Limit,
    Program,
    Proxy,
    Put,
    QueuePairs,
    Record,
    Signal,
    Wait,
    WaitEvent,
    World,
)

COMMAND_US = {
    api: Constant(f"pplx.{api}.command_us", "Time that the CPU takes to post one write", "us", initial, (0.02, 5))
    for api, initial in (("verbs", 0.2), ("libfabric", 0.5))
}
LATENCY_US = {
    api: Constant(f"pplx.{api}.latency_us", "Fixed time added to a write of tokens", "us", initial, (0.5, 100))
    for api, initial in (("verbs", 3), ("libfabric", 40))
}
ROUTE_TOKEN_US = Constant(
    "pplx.dispatch.route_token_us", "Time that the CPU takes to place one received token", "us", 0.005, (0.001, 0.03)
)
_MAX_WRITES_IN_FLIGHT = 1024


@dataclass(frozen=True)
class WorkerFlags:
    """The flags in GPU memory by which the kernels and the worker signal each other during one call."""

    counted: Event
    packed: Event
    routed: Event
    arrived: Event
    unpacked: Event
    buffers_free: Event


def make_worker_flags(call: str) -> WorkerFlags:
    steps = (
        "tokens counted",
        "send buffer packed",
        "offsets computed",
        "tokens arrived",
        "tokens read",
        "buffers free",
    )
    return WorkerFlags(*(Event(f"{step} in {call}") for step in steps))


def _immediates(qps: QueuePairs, peers: Ints, counter: Flags, rank: int, num_writes: int) -> Signal:
    """Returns the immediates of the rank's last `num_writes` writes to each peer. They are no messages of their own."""
    return Signal(qps, peers, counter, rank, add=num_writes, messages=0, ring=False)


class WorkerPrograms:
    """What each rank's worker does during a dispatch and during a combine."""

    def __init__(self, job: PplxJob, world: World, layout: PplxLayout) -> None:
        self._job, self._layout, self._copies = job, layout, job.routing.per_selection
        self._ranks, self._num_nics = np.arange(job.workload.ep), max(nic_sharing.nics_in_use(job), 1)
        api = "libfabric" if nic_sharing.uses_libfabric(job) else "verbs"
        self._proxy = Proxy(
            threads=1,
            fifo_depth=_MAX_WRITES_IN_FLIGHT,
            command_us=job.constant(COMMAND_US[api]),
            latency_us=job.constant(LATENCY_US[api]),
        )
        self._qps = world.queue_pairs(proxy=self._proxy, ordering="receiver")
        # The counts go from host memory to host memory, and through the NICs even inside a node. A call inside one
        # node takes as long on EFA as on ConnectX, so they do not have the latency of a write of tokens.
        self._count_qps = world.queue_pairs(proxy=replace(self._proxy, latency_us=0.0), ordering="receiver")
        self._counts = Buffer("the counts", num_slots=job.workload.ep)
        # The library has one counter of each kind. A word per writer lets a hang name the rank that is missing.
        self._count_immediates, self._dispatch_immediates, self._combine_immediates = (
            world.flags(f"the immediates of {name}", writers=self._ranks) for name in ("counts", "dispatch", "combine")
        )
        self._first_round_limits = self._limit_first_round()

    def dispatch(self, rank: int, flags: WorkerFlags, previous: WorkerFlags | None) -> Program:
        job, layout, qps, others = self._job, self._layout, self._qps, np.delete(self._ranks, rank)
        peers, ids = self._remote_peers(rank), self._copies.sent_by[rank]
        ids = ids[layout.is_remote[ids]]
        if previous:
            yield WaitEvent(previous.buffers_free)
        yield WaitEvent(flags.counted)
        yield Put(self._count_qps, others, 4 * job.workload.experts, target=self._counts[rank], ring=False)
        yield _immediates(self._count_qps, others, self._count_immediates, rank, 1)

        yield WaitEvent(flags.packed)
        is_private, limit = layout.is_private[ids], self._first_round_limits[rank]
        yield layout.dispatch.put(qps, peers, ids[is_private], is_staged=True, limit=limit)
        yield _immediates(qps, peers, self._dispatch_immediates, rank, 1)

        yield Wait(self._count_immediates, others, consume=True)
        yield Consume(self._counts)
        yield Compute(len(self._copies.held_by[rank]) * job.constant(ROUTE_TOKEN_US))
        yield Record(flags.routed)

        # The second round divides each write's bytes among the NICs, and each part has its own immediate.
        overflowing = peers[self._copies.counts[rank, peers] > layout.private_slots]
        yield layout.dispatch.put(qps, overflowing, ids[~is_private], is_staged=True, messages=self._num_nics)
        yield _immediates(qps, overflowing, self._dispatch_immediates, rank, self._num_nics)
        num_due = 1 + self._num_nics * (self._copies.counts[peers, rank] > layout.private_slots)
        yield Wait(self._dispatch_immediates, peers, at_least=num_due, consume=True)
        yield from self._finish("dispatch", flags)

    def combine(self, rank: int, flags: WorkerFlags) -> Program:
        layout, peers, ids = self._layout, self._remote_peers(rank), self._copies.held_by[rank]
        yield WaitEvent(flags.packed)
        yield layout.combine.put(self._qps, peers, ids[layout.is_remote[ids]], is_staged=True, messages=self._num_nics)
        yield _immediates(self._qps, peers, self._combine_immediates, rank, self._num_nics)
        yield Wait(self._combine_immediates, peers, at_least=self._num_nics, consume=True)
        yield from self._finish("combine", flags)

    def _finish(self, phase: str, flags: WorkerFlags) -> Program:
        """Lets the receive kernel read, and then waits until no rank uses its buffers any more."""
        yield Record(flags.arrived)
        yield WaitEvent(flags.unpacked)
        cost_us = (len(self._ranks) - 1) * self._proxy.command_us
        yield Barrier(f"the workers' barrier after {phase}", range(len(self._ranks)), cost_us=cost_us)
        yield Flush(self._qps)
        yield Record(flags.buffers_free)

    def _remote_peers(self, rank: int) -> Ints:
        return nic_sharing.remote_peers(rank, len(self._ranks), self._job.options.node_size)

    def _limit_first_round(self) -> list[Limit | None]:
        """Returns each rank's rate in the first round, which loads a GPU's NICs unevenly."""
        job = self._job
        if self._num_nics == 1:
            return [None] * job.workload.ep
        # The NICs' efficiency already limits their sum, so a single one is held only to its line rate.
        nic_gbytes_s = job.topology.nic_gbit / 8
        tokens = np.minimum(self._copies.counts, self._layout.private_slots)
        multiples = nic_sharing.first_round_nic_multiples(tokens, job.options.node_size, self._num_nics)
        return [Limit("busiest NIC of the first round", multiple * nic_gbytes_s) for multiple in multiples.tolist()]

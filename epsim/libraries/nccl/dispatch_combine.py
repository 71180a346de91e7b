"""Dispatch and combine by a plain NCCL all-to-all, as a framework does them without an expert-parallel library.

Ranks exchange token counts, which the host must read to size the call. Tokens are permuted into one row per selected
expert, sent, and sorted by expert. Combine undoes each step. Only the all-to-all itself has measured times.
"""

import numpy as np

from epsim.job.time_model_constants import Constant
from epsim.job.workload.token_copies import group_indices
from epsim.libraries.nccl.all_to_all import AllToAllKernel
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.nccl.pxn import last_senders
from epsim.libraries.shared import nccl_transport
from epsim.libraries.shared.token_areas import TokenArea, combine_call, dispatch_call, packed_tensor, tracked_copies
from epsim.protocol import Buffer, Call, Compute, Consume, Copy, Launch, Program, Protocol, World

CPU_SYNC_US = Constant(
    "nccl.cpu_sync_us", "Delay on the host after the count exchange", "us", 30, (5, 100), empirical=True
)


class NcclAllToAllPrograms:
    """The programs that each rank runs for dispatch and combine by all-to-all."""

    def __init__(self, job: NcclJob, world: World) -> None:
        shape, copies = job.workload, tracked_copies(job.routing.per_selection, world)
        self._job, self._copies, self._senders = job, copies, last_senders(job)
        self._token_bytes = {"dispatch": shape.hidden_bytes + shape.scale_bytes, "combine": 2 * shape.hidden}
        size_bytes = {
            "counts": np.full_like(copies.counts, 8 * shape.local_experts),
            "dispatch": copies.counts * self._token_bytes["dispatch"],
            "combine": copies.counts.T * self._token_bytes["combine"],
        }
        qps = nccl_transport.connect(job, world)
        self._kernels = {
            name: AllToAllKernel(job, world, qps, name, sizes, self._senders) for name, sizes in size_bytes.items()
        }
        self._counts = Buffer("counts")
        self._receivers = {"dispatch": copies.target, "combine": copies.source}
        self._delivered_by = {
            phase: group_indices(self._senders[ends].astype(np.int16), shape.ep)
            for phase, ends in (
                ("dispatch", (copies.source, copies.target)),
                ("combine", (copies.target, copies.source)),
            )
        }
        self._received = {
            phase: packed_tensor(phase, receivers) if world.checks_races else TokenArea(Buffer(phase))
            for phase, receivers in self._receivers.items()
        }

    def calls(self) -> list[Call]:
        return [dispatch_call(self.dispatch, self._copies), combine_call(self.combine, self._copies)]

    def dispatch(self, rank: int) -> Program:
        shape, num_held = self._job.workload, int(self._copies.counts[:, rank].sum())
        if not shape.cached_handle:
            yield self._kernels["counts"].launch(rank, self._counts)
            yield Consume(self._counts)
            yield Compute(self._job.constant(CPU_SYNC_US))
        yield from self._reorder("permute", "dispatch", shape.tokens, shape.tokens * shape.topk)
        yield self._send_tokens(rank, "dispatch")
        yield from self._reorder("sort by expert", "dispatch", num_held, num_held, self._received["dispatch"].buffer)

    def combine(self, rank: int) -> Program:
        shape, num_held = self._job.workload, int(self._copies.counts[:, rank].sum())
        yield from self._reorder("sort by rank", "combine", num_held, num_held)
        yield self._send_tokens(rank, "combine")
        received = self._received["combine"].buffer
        yield from self._reorder("unpermute", "combine", shape.tokens * shape.topk, shape.tokens, received)

    def _send_tokens(self, rank: int, phase: str) -> Launch:
        """Returns the all-to-all, in which the rank delivers its own tokens and those that it relays."""
        ids = self._delivered_by[phase][rank]
        message_by_receiver = (self._senders == rank).any(axis=0).cumsum() - 1
        payload = self._received[phase].payload(ids, message_by_receiver[self._receivers[phase][ids]])
        return self._kernels[phase].launch(rank, payload)

    def _reorder(
        self, name: str, phase: str, rows_read: int, rows_written: int, source: Buffer | None = None
    ) -> Program:
        """Runs a kernel that permutes or sums rows in this GPU's memory."""
        if self._job.options.permute:
            token_bytes = self._token_bytes[phase]
            copy = Copy(rows_read * token_bytes, rows_written * token_bytes, source=source)
            yield Launch(name, [iter([copy])], num_sms=self._job.topology.num_sms)
        elif source:
            yield Consume(source)


def build_protocol(job: NcclJob, world: World) -> Protocol:
    return Protocol(NcclAllToAllPrograms(job, world).calls())

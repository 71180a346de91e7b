"""TensorRT-LLM's one-sided all-to-all over NVLink.

Dispatch stores a token once for each rank, straight into the peer's buffer, and ends on a barrier. Combine is
taken to begin with one, and then to read and sum each token's results where they lie.
"""

import numpy as np

from epsim.job.constants import Constant, per_phase
from epsim.libraries.shared.direct_put import put_copies
from epsim.libraries.shared.kernel_timing import sm_limit, straggle_us
from epsim.libraries.trtllm.settings import TrtllmJob
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Cargo,
    Compute,
    Copy,
    Flush,
    Get,
    Launch,
    Program,
    Protocol,
    Signal,
    Wait,
    World,
)

START_US = per_phase("trtllm.{}.start_us", "Set-up and fences", "us", (3, 1), (0.1, 20), empirical=True)
COPY_US = per_phase(
    "trtllm.{}.copy_us", "The first token's wait for each of its ranks", "us", (0.3, 1), (0.02, 3), empirical=True
)
TOKEN_US = Constant("trtllm.dispatch.token_us", "An SM's turn on a token", "us", 1.5, (0.3, 5))


class OneSided:
    def __init__(self, job: TrtllmJob, world: World) -> None:
        self._job, self._copies, self._ranks = job, job.routing.per_rank, range(job.workload.ep)
        self._qps = world.queue_pairs(mapped=job.topology.nvlink_domain)
        self._stored = world.flags("the barrier after dispatch", writers=np.array(self._ranks))
        self._dispatched, self._results, self._combined = Buffer("dispatch"), Buffer("results"), Buffer("combine")
        self._copies_per_token = len(self._copies.ids) / job.workload.ep / job.workload.tokens

    def calls(self) -> list[Call]:
        return [
            Call("dispatch", self.dispatch, self._copies.target),
            Call("combine", self.combine, self._copies.source),
        ]

    def dispatch(self, rank: int) -> Program:
        yield Launch("dispatch", [self._store(rank)], num_sms=self._job.topology.num_sms, main=True)

    def combine(self, rank: int) -> Program:
        yield Launch("combine", [self._gather(rank)], num_sms=self._job.topology.num_sms, main=True)

    def _store(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        # FP8 goes without scales.
        token_bytes = shape.hidden_bytes + (shape.scale_bytes if shape.dispatch_dtype == "nvfp4" else 0)
        sms = sm_limit(
            "SMs", job.topology.num_sms, self._copies_per_token * token_bytes, token_us=job.constant(TOKEN_US)
        )
        yield self._start("dispatch")
        yield put_copies(self._qps, self._copies, rank, token_bytes, self._dispatched, sms, back=False)
        yield Signal(self._qps, np.array(self._ranks), self._stored, rank)
        yield Wait(self._stored, consume=True)
        # The experts use the tokens where they landed.
        yield Copy(0, 0, source=self._dispatched)

    def _gather(self, rank: int) -> Program:
        copies, ids = self._copies, self._copies.sent_by[rank]
        size_bytes = copies.counts[rank] * 2 * self._job.workload.hidden
        # The experts have left their results where the peers can read them.
        yield Copy(0, 0, target=self._results)
        yield self._start("combine")
        yield Barrier("the barrier before combine", self._ranks)
        cargo = Cargo(self._combined, ids, copies.target[ids])
        yield Get(self._qps, np.array(self._ranks), size_bytes, cargo=cargo, source=self._results)
        yield Flush(self._qps)
        yield Copy(0, 0, source=self._combined)

    def _start(self, phase: str) -> Compute:
        job = self._job
        first_token_us = self._copies_per_token * job.constant(COPY_US[phase])
        return Compute(straggle_us(job) + job.constant(START_US[phase]) + first_token_us)


def protocol(job: TrtllmJob, world: World) -> Protocol:
    return Protocol(OneSided(job, world).calls())

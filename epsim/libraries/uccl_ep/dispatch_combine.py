"""UCCL-EP's programs: those of DeepEP V1, with a CPU proxy between the kernels and the NIC (`src/proxy.cpp`).

Where V1 posts a request, a warp pushes a command into one of 32 FIFOs, which four threads serve. A channel of normal
mode has its own FIFO, and so has an expert in low-latency mode. EFA has no atomics and delivers in any order, so
there the receiving thread counts the writes, and then adds to a counter in host memory.
"""

import math
from dataclasses import dataclass, replace

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div
from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v1.kernel_config import num_channels
from epsim.libraries.deepep_v1.low_latency_dispatch_combine import LowLatencyPrograms
from epsim.libraries.deepep_v1.normal_dispatch_combine import NormalPrograms
from epsim.libraries.deepep_v1.transport import NicTransport, proxied_queue_pairs
from epsim.libraries.uccl_ep.kernel_config import counts_at_receiver, forwarder_warps, kernel_job
from epsim.libraries.uccl_ep.options_and_features import UcclJob
from epsim.protocol import Protocol, Proxy, QueuePairs, Stage, World

NUM_THREADS, NUM_FIFOS = 4, 32
_INFLIGHT_PER_FIFO = {"normal": 8, "low_latency": 32}

COMMAND_US = Constant("uccl-ep.command_us", "Time that a proxy thread spends per command", "us", 0.3, (0.1, 2))
LATENCY_US = Constant("uccl-ep.latency_us", "Time that the FIFO and the proxy add to a message", "us", 10, (2, 50))
HOST_COUNTER_US = {
    phase: Constant(
        f"uccl-ep.normal.{phase}.host_counter_token_us",
        "Time per token of the rings to a rank's own node, if their counters are in host memory",
        "us",
        initial,
        (0.1, 3),
        by_family=True,
        family_initials={"blackwell": blackwell},
    )
    for phase, initial, blackwell in (("dispatch", 0.3, 0.3), ("combine", 1.5, 0.5))
}
EFA_V2_WRITE_SHARE, EFA_WRITE_SHARE = (
    Constant(
        f"uccl-ep.low_latency.{name}_write_share",
        f"Share of the line rate that writes of one token reach between two nodes with {nics}",
        "share",
        initial,
        (0.03, 1),
        empirical=True,
    )
    for name, nics, initial in (("efa_v2", "100 Gb/s EFA NICs", 0.1), ("efa", "faster EFA NICs", 0.5))
)

_FIXES = {
    "peer-atomic-lost": 'The normal kernels need NVLink or xGMI. Use a plain NCCL all-to-all (library = "nccl").',
    "signal-erased": "Run each call's receive hook before the next call on the same buffer.",
}


@dataclass(frozen=True)
class UcclTransport(NicTransport):
    job: UcclJob

    def queue_pairs(self, world: World, *, num_used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
        job, is_low_latency = self.job, self.job.workload.mode == "low_latency"
        # In normal mode, these QPs carry only counts and credits.
        proxy = self._proxy(num_used, message_bytes=2 * job.workload.hidden if is_low_latency else 8)
        if is_low_latency and counts_at_receiver(job):
            # Each byte loads a thread of the sender and one of the receiver.
            proxy = replace(proxy, gbytes_s=2 * self._token_write_gbytes_s() / proxy.threads)
        return proxied_queue_pairs(world, proxy, num_used=num_used, mapped=mapped)

    def nic_stage(self, stage: Stage, phase: str) -> Stage:
        job = self.job
        proxy = self._proxy(num_channels(kernel_job(job)), message_bytes=stage.chunk * stage.token_bytes)
        stage = replace(stage, proxy=proxy, ordering="receiver", workers=min(stage.workers, forwarder_warps(job)))
        if not (counts_at_receiver(job) and stage.sender):
            return stage
        # The GPU itself adds to the heads and tails of its own node's rings, and polls them, both across PCIe.
        local_tokens = stage.legs.tokens * (stage.legs.source == stage.legs.target)
        sender = replace(stage.sender, ring_us=local_tokens * job.constant(HOST_COUNTER_US[phase]))
        # A tail rides in the immediate of its chunk's write.
        return replace(stage, sender=sender, messages_per_chunk=1)

    def _proxy(self, num_qps: int, *, message_bytes: int) -> Proxy:
        """Returns the threads that serve that many of V1's QPs, with the commands that they may have in flight."""
        job, mode, threads = self.job, self.job.workload.mode, min(num_qps, NUM_THREADS)
        per_fifo = _read_limit(job, f"UCCL_IB_MAX_INFLIGHT_{mode.upper()}", _INFLIGHT_PER_FIFO[mode])
        # A thread takes another command while it is below its share of the bytes.
        per_thread = ceil_div(_read_limit(job, "UCCL_IB_MAX_INFLIGHT_BYTES", 2**50), NUM_THREADS * message_bytes)
        return Proxy(
            threads=threads,
            fifo_depth=min(min(num_qps, NUM_FIFOS) * per_fifo, threads * per_thread),
            command_us=job.constant(COMMAND_US),
            latency_us=job.constant(LATENCY_US),
        )

    def _token_write_gbytes_s(self) -> float:
        """Returns the rate of a rank's writes of one token on EFA, each of which has an immediate.

        The source does not show why it is far below the line rate. That it falls with the square root of the node count
        describes the measurements on 2 to 8 nodes, and the immediate allows no more than 64 ranks.
        """
        topology = self.job.topology
        share = self.job.constant(EFA_V2_WRITE_SHARE if topology.nic_gbit < 150 else EFA_WRITE_SHARE)
        return share * topology.gbit_per_gpu / 8 / math.sqrt(topology.num_nodes / 2)


def _read_limit(job: UcclJob, variable: str, default: int) -> int:
    if not (limit := job.stack.env_int(variable, default=default)):
        raise InputError(f"stack.env.{variable} = '0': the proxy would never send. Give at least 1, or leave it unset")
    return limit


def build_protocol(job: UcclJob, world: World) -> Protocol:
    programs = LowLatencyPrograms if job.workload.mode == "low_latency" else NormalPrograms
    return Protocol(programs(kernel_job(job), world, UcclTransport(job)).calls(), _FIXES)

"""How DeepEP V2's tokens cross the network: on which GIN backend, and with upstream's kernels or the unordered ones.

Upstream posts one put per token, and then moves a tail on the same context, so it needs the two to arrive in order. The
unordered kernels of amazon-contributing/DeepEP send a channel's tokens in a few parts, which the receiver counts. Their
source was not read. They follow whn09/ep-benchmarks-efa at 22d1b37, and their request counts are inferred from times.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from epsim._util.errors import InputError
from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import nccl_gin
from epsim.protocol import Legs, Stage

TOKENS_PER_TAIL = {"dispatch": 6, "combine": 3}
"""The number of tokens that upstream's hybrid kernels send between two updates of the tail."""
PARTS_PER_CHANNEL = 4

EFA_GDA_LATENCY_US = Constant(
    "deepep-v2.efa-gda.latency_us", "Time that EFA-GDA adds to a barrier and to the tokens", "us", 30, (5, 90)
)


def uses_gin(job: V2Job) -> bool:
    """Returns whether the job sends anything by RDMA."""
    return job.workload.mode == "engram" or kernel_config.domain_size(job) < job.workload.ep


def transport(job: V2Job) -> nccl_gin.Transport:
    if not uses_gin(job):
        return nccl_gin.Transport(proxy=None, ordering="network")
    return nccl_gin.transport(job, num_contexts=job.options.num_qps or job.options.num_allocated_qps)


def backend_latency_us(job: V2Job) -> float:
    """Returns the latency that the backend adds to a call, apart from that of the tokens in a proxy."""
    if proxy := transport(job)["proxy"]:
        num_barriers = 1 if kernel_config.num_scale_out_ranks(job) > 1 else 2
        return num_barriers * proxy.latency_us
    return 2 * job.constant(EFA_GDA_LATENCY_US) if uses_gin(job) and nccl_gin.backend(job) == "efa-gda" else 0.0


def stage(job: V2Job, phase: str, legs: Legs, token_bytes: int) -> Stage:
    """Returns the stage of the hybrid kernels that crosses the network."""
    chunk = TOKENS_PER_TAIL[phase]
    upstream = Stage(
        legs,
        token_bytes,
        chunk=chunk,
        via_nic=True,
        in_order=job.features.strict_ordering or phase == "combine",
        **transport(job),
    )
    if not (num_channels := kernel_config.num_channels(job)):
        raise InputError("stack.unchecked: the hybrid kernels cannot be simulated unless two tokens fit shared memory")
    ring_tokens = max(float(legs.tokens.mean()) / num_channels, 1.0)
    if not job.features.unordered_kernels:
        return replace(upstream, messages_per_chunk=ring_tokens / ceil(ring_tokens / chunk) + 1)
    if phase == "combine":
        # The NIC waits until a whole part has been summed.
        part_tokens = max(ceil(ring_tokens / PARTS_PER_CHANNEL), chunk)
        return replace(upstream, ordering="receiver", chunk=part_tokens, messages_per_chunk=1)
    # The channels' parts land in turn, so forwarding keeps up as if chunks were small. A proxy handles empty parts too.
    num_parts = PARTS_PER_CHANNEL if upstream.proxy else min(ring_tokens, PARTS_PER_CHANNEL)
    return replace(upstream, ordering="receiver", messages_per_chunk=num_parts / ceil(ring_tokens / chunk))


def why_extrapolated(job: V2Job) -> Iterator[str]:
    if not uses_gin(job) or (backend := nccl_gin.backend(job)) == "gdaki":
        return
    is_hybrid = job.workload.mode != "engram" and kernel_config.num_scale_out_ranks(job) > 1
    if not (is_hybrid and job.features.unordered_kernels and nccl_gin.needs_plugin(job)):
        yield f"on GIN's {backend} backend, only the unordered hybrid kernels have been measured, and only on EFA"

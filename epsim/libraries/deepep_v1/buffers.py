"""DeepEP V1's message and buffer sizes (`csrc/legacy/config.hpp`)."""

from epsim._util.sizes import round_up
from epsim.libraries.deepep_v1.config import NODE_RANKS, PHASES, chunks, num_channels, num_rdma_ranks, path
from epsim.libraries.deepep_v1.settings import V1Job

HEADER_BYTES = 16
ALIGNMENT_BYTES = 128
SOURCE_META_BYTES = 8
_MAX_TOPK = _MAX_SCALES = 128
"""What the size hints leave room for."""


def low_latency_layout_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """Two sets of send, receive and signal areas."""
    scale_bytes = 4 * (hidden // 128)
    dispatch = HEADER_BYTES + max(2 * hidden, hidden + scale_bytes)
    combine = 2 * hidden + scale_bytes
    send = max(max_tokens * dispatch, experts * max_tokens * combine)
    receive = experts * max_tokens * max(dispatch, combine)
    return 2 * (send + receive + round_up(4 * experts, ALIGNMENT_BYTES))


def low_latency_rdma_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """`get_low_latency_rdma_size_hint`, which adds a unit even to a size that is aligned."""
    return (low_latency_layout_bytes(max_tokens, hidden, experts) // ALIGNMENT_BYTES + 1) * ALIGNMENT_BYTES


def wire_token_bytes(job: V1Job, phase: str) -> int:
    """One ring slot of the normal kernels. Combine returns the weights, and no indices or scales."""
    shape, dispatch = job.workload, phase == "dispatch"
    payload = shape.hidden_bytes + shape.scale_bytes if dispatch else 2 * shape.hidden
    if path(job) == "intranode":
        return payload + 4 + shape.topk * (_index_bytes(job) + 4 if dispatch else 4)
    meta = SOURCE_META_BYTES if path(job) == "internode" else 0
    return round_up(payload + meta + shape.topk * (8 if dispatch else 4), 16)


def nvl_ring_bytes(job: V1Job, phase: str, slot_bytes: int) -> int:
    """The rings of every channel and local peer, with their offsets, heads and tails."""
    ring = 4 * (2 * num_rdma_ranks(job) + 3) + chunks(job, phase).nvl_recv * slot_bytes
    return num_channels(job) * min(job.workload.ep, NODE_RANKS) * ring


def rdma_ring_bytes(job: V1Job, phase: str, slot_bytes: int) -> int:
    """A send and a receive ring for every channel and RDMA peer, with their offsets."""
    peers, meta = (job.workload.ep, 16) if path(job) == "pcie" else (num_rdma_ranks(job), 144)
    return num_channels(job) * peers * (meta + 2 * chunks(job, phase).rdma_recv * slot_bytes)


def intranode_layout_bytes(job: V1Job, phase: str) -> int:
    ranks, rings = job.workload.ep, num_channels(job) * job.workload.ep
    counters = 4 * ranks**2 + 16 * rings if phase == "dispatch" else 8 * rings
    return counters + rings * chunks(job, phase).nvl_recv * wire_token_bytes(job, phase)


def nvl_hint(job: V1Job, phase: str) -> int:
    """`get_nvl_buffer_size_hint`."""
    meta = SOURCE_META_BYTES if job.features.built_with_nvshmem else 0
    return round_up(nvl_ring_bytes(job, phase, _largest_token_bytes(job) + meta), ALIGNMENT_BYTES)


def rdma_hint(job: V1Job, phase: str) -> int:
    """`get_rdma_buffer_size_hint`, or on the PCIe path `get_pcie_buffer_size_hint`."""
    if path(job) == "intranode":
        return 0
    meta = SOURCE_META_BYTES if path(job) == "internode" else 0
    return round_up(rdma_ring_bytes(job, phase, _largest_token_bytes(job) + meta + 16), ALIGNMENT_BYTES)


def hinted_sizes(job: V1Job) -> tuple[int, int]:
    """`num_nvl_bytes` and `num_rdma_bytes`, by the usual loop over both phases."""
    shape = job.workload
    if path(job) == "low_latency":
        return 0, low_latency_rdma_bytes(shape.max_tokens, shape.hidden, shape.experts)
    nvl_bytes = 0 if path(job) == "pcie" else max(nvl_hint(job, phase) for phase in PHASES)
    return nvl_bytes, max(rdma_hint(job, phase) for phase in PHASES)


def buffer_bytes(job: V1Job) -> int:
    return job.options.num_nvl_bytes + job.options.num_rdma_bytes


def _largest_token_bytes(job: V1Job) -> int:
    """Sized for BF16, which combine sends whatever dispatch does."""
    return 2 * job.workload.hidden + _MAX_TOPK * (_index_bytes(job) + 4) + _MAX_SCALES * 4


def _index_bytes(job: V1Job) -> int:
    bits = job.stack.number("EP_NUM_TOPK_IDX_BITS", default=job.stack.number("TOPK_IDX_BITS", default=64))
    return 4 if bits == 32 else 8

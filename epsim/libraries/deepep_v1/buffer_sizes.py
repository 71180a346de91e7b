"""DeepEP V1's message and buffer sizes (`csrc/legacy/config.hpp`)."""

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v1.kernel_config import (
    PHASES,
    RANKS_PER_NODE,
    chunk_config,
    kernel_path,
    num_channels,
    num_rdma_ranks,
)
from epsim.libraries.deepep_v1.options_and_features import V1Job

HEADER_BYTES = 16
"""The size of the header of a low-latency dispatch message."""
ALIGNMENT_BYTES = 128
SOURCE_META_BYTES = 8
"""The size of `SourceMeta`, which the internode kernels send with each token."""
_MAX_TOPK = _MAX_SCALES = 128
"""The largest top-k and the most scales per token that the size hints leave room for."""


def low_latency_area_bytes(max_tokens: int, hidden: int, experts: int) -> tuple[int, int, int]:
    """Returns the sizes of a signal area, a send area and a receive area."""
    scale_bytes = 4 * (hidden // 128)
    dispatch_bytes = HEADER_BYTES + max(2 * hidden, hidden + scale_bytes)
    combine_bytes = 2 * hidden + scale_bytes
    send_bytes = max(max_tokens * dispatch_bytes, experts * max_tokens * combine_bytes)
    receive_bytes = experts * max_tokens * max(dispatch_bytes, combine_bytes)
    return round_up(4 * experts, ALIGNMENT_BYTES), send_bytes, receive_bytes


def low_latency_layout_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """Returns the size of the low-latency layout, which has two of each area."""
    return 2 * sum(low_latency_area_bytes(max_tokens, hidden, experts))


def low_latency_message_bytes(job: V1Job, phase: str) -> int:
    """Returns the distance between two slots of an area. In combine, a slot has room for LogFMT's scales."""
    shape = job.workload
    if phase == "dispatch":
        return HEADER_BYTES + shape.hidden_bytes + shape.scale_bytes
    return 2 * shape.hidden + 4 * (shape.hidden // 128)


def low_latency_rdma_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """Returns `get_low_latency_rdma_size_hint`, which adds 128 bytes even to a size that is already aligned."""
    return (low_latency_layout_bytes(max_tokens, hidden, experts) // ALIGNMENT_BYTES + 1) * ALIGNMENT_BYTES


def wire_token_bytes(job: V1Job, phase: str) -> int:
    """Returns the largest size of a ring buffer slot in normal mode, which has room for the top-k weights."""
    return _slot_bytes(job, phase, job.workload.topk)


def message_bytes(job: V1Job, phase: str) -> int:
    """Returns the bytes that normal mode sends per token.

    Only a dispatch without a cached handle sends top-k indices and weights. Combine's weights are optional, and a
    forward pass and DeepEP's timed benchmark leave them out.
    """
    sends_topk = phase == "dispatch" and not job.workload.cached_handle
    return _slot_bytes(job, phase, job.workload.topk if sends_topk else 0)


def _slot_bytes(job: V1Job, phase: str, topk: int) -> int:
    shape, is_dispatch = job.workload, phase == "dispatch"
    payload_bytes = shape.hidden_bytes + shape.scale_bytes if is_dispatch else 2 * shape.hidden
    if kernel_path(job) == "intranode":
        return payload_bytes + 4 + topk * (_index_bytes(job) + 4 if is_dispatch else 4)
    meta_bytes = SOURCE_META_BYTES if kernel_path(job) == "internode" else 0
    return round_up(payload_bytes + meta_bytes + topk * (8 if is_dispatch else 4), 16)


def nvl_ring_bytes(job: V1Job, phase: str, slot_bytes: int) -> int:
    """Returns the size of the NVLink ring buffers of all channels and local peers, with offsets, heads and tails."""
    ring_bytes = 4 * (2 * num_rdma_ranks(job) + 3) + chunk_config(job, phase).nvl_recv * slot_bytes
    return num_channels(job) * min(job.workload.ep, RANKS_PER_NODE) * ring_bytes


def rdma_ring_bytes(job: V1Job, phase: str, slot_bytes: int) -> int:
    """Returns the size of the RDMA send and receive ring buffers of all channels and peers, with their offsets."""
    num_peers, meta_bytes = (job.workload.ep, 16) if kernel_path(job) == "pcie" else (num_rdma_ranks(job), 144)
    return num_channels(job) * num_peers * (meta_bytes + 2 * chunk_config(job, phase).rdma_recv * slot_bytes)


def intranode_layout_bytes(job: V1Job, phase: str) -> int:
    """Returns how much of the NVLink buffer the intranode kernel of `phase` uses."""
    num_ranks, num_rings = job.workload.ep, num_channels(job) * job.workload.ep
    counter_bytes = 4 * num_ranks**2 + 16 * num_rings if phase == "dispatch" else 8 * num_rings
    return counter_bytes + num_rings * chunk_config(job, phase).nvl_recv * wire_token_bytes(job, phase)


def _nvl_hint_bytes(job: V1Job, phase: str) -> int:
    """Returns `get_nvl_buffer_size_hint`."""
    meta_bytes = SOURCE_META_BYTES if job.features.built_with_nvshmem else 0
    return round_up(
        nvl_ring_bytes(job, phase, _largest_token_bytes(job, 2 * job.workload.hidden) + meta_bytes), ALIGNMENT_BYTES
    )


def rdma_hint_bytes(job: V1Job, phase: str, hidden_bytes: int) -> int:
    """Returns `get_rdma_buffer_size_hint`, or on the PCIe path `get_pcie_buffer_size_hint`."""
    if kernel_path(job) == "intranode":
        return 0
    meta_bytes = SOURCE_META_BYTES if kernel_path(job) == "internode" else 0
    return round_up(
        rdma_ring_bytes(job, phase, _largest_token_bytes(job, hidden_bytes) + meta_bytes + 16), ALIGNMENT_BYTES
    )


def size_hints_bytes(job: V1Job) -> tuple[int, int]:
    """Returns `num_nvl_bytes` and `num_rdma_bytes` as callers compute them: the larger phase's hint for BF16."""
    shape = job.workload
    if kernel_path(job) == "low_latency":
        return 0, low_latency_rdma_bytes(shape.max_tokens, shape.hidden, shape.experts)
    nvl_bytes = 0 if kernel_path(job) == "pcie" else max(_nvl_hint_bytes(job, phase) for phase in PHASES)
    return nvl_bytes, max(rdma_hint_bytes(job, phase, 2 * shape.hidden) for phase in PHASES)


def buffer_bytes(job: V1Job) -> int:
    return job.options.num_nvl_bytes + job.options.num_rdma_bytes


def _largest_token_bytes(job: V1Job, hidden_bytes: int) -> int:
    """Returns the token size that the hints assume."""
    return hidden_bytes + _MAX_TOPK * (_index_bytes(job) + 4) + _MAX_SCALES * 4


def _index_bytes(job: V1Job) -> int:
    """Returns the size of an expert index, which is chosen when DeepEP is built."""
    bits = job.stack.env_int("EP_NUM_TOPK_IDX_BITS", default=job.stack.env_int("TOPK_IDX_BITS", default=64))
    return 4 if bits == 32 else 8

"""The checks in normal mode's internode kernels, which run on more than 8 ranks."""

from collections.abc import Callable

import numpy as np

from epsim._util.units_and_rounding import INT32_MAX
from epsim.libraries.deepep_v1.buffer_sizes import nvl_ring_bytes, rdma_ring_bytes, wire_token_bytes
from epsim.libraries.deepep_v1.kernel_config import (
    PHASES,
    RANKS_PER_NODE,
    chunk_config,
    kernel_path,
    num_channels,
    num_rdma_ranks,
)
from epsim.libraries.deepep_v1.normal_pipelines import forwarder_warps
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rules, join_numbers
from epsim.libraries.shared import workload_rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert, python_assert

rules = Rules[V1Job](
    "Normal mode: internode",
    source="DeepEP dd758ca, internode.cu and csrc/legacy/buffer.hpp",
    applies=lambda job: kernel_path(job) == "internode",
)

_NODE_COUNTS = (2, 4, 8, 16, 18, 20)


@rules.add(
    "worst-tokens-across-nodes",
    python_assert,
    "Internode dispatch does not support `num_worst_tokens > 0`",
    fix="Leave num_worst_tokens at 0, or use deepep-v2 with do_cpu_sync = false.",
)
def check_num_worst_tokens_is_zero(job: V1Job) -> str | None:
    """`num_worst_tokens` is 0."""
    return "only intranode dispatch can skip the CPU wait" if job.options.num_worst_tokens else None


@rules.add(
    "rdma-buffer-too-small",
    host_assert,
    "(rdma_clean_meta.first + rdma_clean_meta.second) * sizeof(int) <= num_rdma_bytes",
    fix="Take num_rdma_bytes from its size hint, which grows with ep.",
)
def check_rdma_rings_fit_buffer(job: V1Job) -> str | None:
    """The RDMA ring buffers fit in `num_rdma_bytes`."""
    return _overflow_problem(job, rdma_ring_bytes, "num_rdma_bytes")


@rules.add(
    "buffer-too-small",
    host_assert,
    "(nvl_clean_meta.first + nvl_clean_meta.second) * sizeof(int) <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint.",
)
def check_nvl_rings_fit_buffer(job: V1Job) -> str | None:
    """The NVLink ring buffers fit in `num_nvl_bytes`."""
    return _overflow_problem(job, nvl_ring_bytes, "num_nvl_bytes")


def _overflow_problem(job: V1Job, ring_bytes: Callable[[V1Job, str, int], int], option: str) -> str | None:
    needed_bytes = max(ring_bytes(job, phase, wire_token_bytes(job, phase)) for phase in PHASES)
    given_bytes = getattr(job.options, option)
    return f"the rings take {needed_bytes} bytes, and {option} is {given_bytes}" if needed_bytes > given_bytes else None


@rules.add(
    "buffer-exceeds-int32",
    host_assert,
    "num_rdma_bytes < std::numeric_limits<int>::max()",
    fix="Lower num_sms or the ring sizes, and give low-latency mode a buffer of its own.",
)
def check_offsets_fit_int32(job: V1Job) -> str | None:
    """Both buffers are below 2 GiB, even if low-latency mode shares them."""
    size_bytes = max(job.options.num_nvl_bytes, job.options.num_rdma_bytes)
    return f"the normal kernels cannot address a buffer of {size_bytes} bytes" if size_bytes >= INT32_MAX else None


@rules.add(
    "unsupported-node-count",
    host_assert,
    'false and "Unsupported RDMA ranks"',
    fix="Choose a node count that has a kernel, or use low-latency mode or deepep-v2.",
    source="DeepEP dd758ca, launch.cuh",
)
def check_node_count_has_kernel(job: V1Job) -> str | None:
    """The node count, `ep` / 8, is 2, 4, 8, 16, 18 or 20. 2.1.0 adds 3, 6 and 12."""
    counts = sorted((*_NODE_COUNTS, 3, 6, 12) if job.stack.version.major >= 2 else _NODE_COUNTS)
    if num_rdma_ranks(job) in counts:
        return None
    return f"there are kernels for {join_numbers(counts)} nodes of 8, and not for {job.workload.ep} ranks"


@rules.add("too-many-experts-per-node", device_assert, "num_rdma_experts <= num_threads", fix="Raise ep.")
def check_node_has_at_most_512_experts(job: V1Job) -> str | None:
    """A node has at most 512 experts."""
    count = job.workload.experts // num_rdma_ranks(job)
    return f"{count} experts on a node are above the notify kernel's 512 threads" if count > 512 else None


@rules.add(
    "too-few-qps",
    device_assert,
    "ibgda_get_state()->num_rc_per_pe == num_channels or ibgda_get_state()->num_rc_per_pe >= num_sms",
    fix="Set num_qps_per_rank to num_sms.",
)
def check_qps_match_channels(job: V1Job) -> str | None:
    """`num_qps_per_rank` is half of `num_sms`, or at least `num_sms`."""
    qps, sms = job.options.num_qps_per_rank, job.options.num_sms
    fits = qps == num_channels(job) or qps >= sms
    return None if fits else f"{qps} QPs are neither one nor two for each of {num_channels(job)} channels"


@rules.add(
    "token-exceeds-tma-buffer",
    device_assert,
    "num_bytes_per_token + sizeof(uint64_t) <= kNumTMABytesPerWarp",
    fix="Combine sends BF16, so FP8 does not help. Use deepep-v2, or low-latency mode.",
)
def check_token_fits_tma_buffer(job: V1Job) -> str | None:
    """A token with its metadata takes at most 16376 bytes in both phases, so hidden size 8192 fails."""
    for phase in PHASES:
        if (size_bytes := wire_token_bytes(job, phase)) + 8 > 16384:
            return f"a {phase} token of {size_bytes} bytes does not fit a warp's 16 KiB with its barrier"
    return None


@rules.add(
    "token-reaches-too-many-nodes",
    device_assert,
    "num_topk_ranks <= kNumTopkRDMARanks",
    fix="Limit each token's experts to 8 nodes (workload.groups and topk_groups).",
)
def check_token_reaches_at_most_8_nodes(job: V1Job) -> str | None:
    """No token goes to more than 8 nodes. This depends on the routing."""
    return too_many_peers_problem(job, RANKS_PER_NODE, "nodes")


def too_many_peers_problem(job: V1Job, ranks_per_peer: int, peer_noun: str) -> str | None:
    """Returns a message if a token goes to more than 8 peers, where a peer is `ranks_per_peer` consecutive ranks."""
    shape = job.workload
    if min(shape.topk, shape.ep // ranks_per_peer) <= 8 or shape.experts % shape.ep:
        return None
    reached = np.sort(job.routing.expert_ranks // ranks_per_peer, axis=-1)
    max_peers = int(np.count_nonzero(np.diff(reached, axis=-1), axis=-1).max()) + 1
    return f"a token goes to {max_peers} {peer_noun}, and the kernel keeps track of 8" if max_peers > 8 else None


@rules.add("too-few-sms", host_assert, "num_channels * 2 > 3", fix="Use at least 4 SMs.")
def check_num_sms_is_at_least_4(job: V1Job) -> str | None:
    """`num_sms` is at least 4."""
    return f"combine needs 4 SMs, and has {job.options.num_sms}" if job.options.num_sms < 4 else None


def _combine_slots_per_node(job: V1Job) -> int:
    """Returns one node's share of combine's NVLink ring buffer. Separate shares keep nodes from blocking each other."""
    return chunk_config(job, "combine").nvl_recv // num_rdma_ranks(job)


@rules.add(
    "combine-ring-not-divisible",
    host_assert,
    "config.num_max_nvl_chunked_recv_tokens % num_rdma_ranks == 0",
    fix="Make combine's NVLink ring a multiple of the node count.",
)
def check_node_count_divides_combine_ring(job: V1Job) -> str | None:
    """The number of slots in combine's NVLink ring buffer is a multiple of the node count."""
    num_slots, nodes = chunk_config(job, "combine").nvl_recv, num_rdma_ranks(job)
    return f"combine's NVLink ring of {num_slots} does not divide among {nodes} nodes" if num_slots % nodes else None


@rules.add(
    "combine-chunk-exceeds-ring-part",
    host_assert,
    "num_max_nvl_chunked_recv_tokens / num_rdma_ranks > std::max(...)",
    fix="Enlarge combine's NVLink ring, or shrink its chunks.",
)
def check_combine_chunks_fit_slots_per_node(job: V1Job) -> str | None:
    """Combine's NVLink ring buffer has more slots per node than its NVLink chunk or its RDMA chunk has tokens."""
    config, slots = chunk_config(job, "combine"), _combine_slots_per_node(job)
    chunk = max(config.rdma_send, config.nvl_send)
    return f"combine has a chunk of {chunk} tokens, and {slots} NVLink slots for each node" if slots <= chunk else None


@rules.add(
    "combine-ring-part-too-small",
    host_assert,
    "- num_warps_per_forwarder >= num_max_nvl_chunked_send_tokens",
    fix="Enlarge combine's NVLink ring, or shrink its NVLink chunk.",
)
def check_combine_slots_cover_forwarder_warps(job: V1Job) -> str | None:
    """Combine's NVLink ring buffer has, per node, the slots for an NVLink chunk plus one token per forwarder warp.

    A forwarder has max(24 / nodes, 1) warps.
    """
    chunk, slots, warps = (
        chunk_config(job, "combine").nvl_send,
        _combine_slots_per_node(job),
        forwarder_warps(num_rdma_ranks(job)),
    )
    if slots - warps >= chunk:
        return None
    return f"{slots} NVLink slots for each node do not hold a chunk of {chunk} beside {warps} warps' tokens"


@rules.add(
    "combine-rdma-chunk-too-small",
    host_assert,
    "num_max_rdma_chunked_send_tokens >= num_warps_per_forwarder",
    fix="Raise combine's num_max_rdma_chunked_send_tokens.",
)
def check_combine_rdma_chunk_covers_forwarder_warps(job: V1Job) -> str | None:
    """Combine's RDMA chunk has at least one token per forwarder warp. A forwarder has max(24 / nodes, 1) warps."""
    chunk, warps = chunk_config(job, "combine").rdma_send, forwarder_warps(num_rdma_ranks(job))
    return f"combine's RDMA chunk has {chunk} tokens for {warps} warps" if chunk < warps else None


rules.add_shared(workload_rules.check_hidden_is_multiple_of_256, device_assert, "hidden_int4 % 32 == 0")

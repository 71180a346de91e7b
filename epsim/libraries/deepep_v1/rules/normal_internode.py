"""The checks in normal mode's internode kernels, which run on more than 8 ranks."""

import numpy as np

from epsim._util.units_and_rounding import INT32_MAX, round_up
from epsim.libraries.deepep_v1.buffer_sizes import SOURCE_META_BYTES, rdma_hint_bytes, rdma_ring_bytes, wire_token_bytes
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
from epsim.libraries.deepep_v1.rules.normal_arguments import add_dispatch_launch_rules
from epsim.libraries.deepep_v1.upstream_history import allows_worst_tokens_across_nodes, includes_73b6ea4
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import gpu_rules, workload_rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert, python_assert

rules = Rules[V1Job](
    "Normal mode: internode",
    source="DeepEP dd758ca, internode.cu and csrc/legacy/buffer.hpp",
    applies=lambda job: kernel_path(job) == "internode",
)

_NODE_COUNTS = (2, 4, 8, 16, 18, 20)
_HIDDEN_RULE = workload_rules.check_hidden_is_multiple_of_256
_RDMA_BUFFER_UNCHECKED = (
    "DeepEP's check that they are <= num_rdma_bytes is given the size hint and not the real size, so it writes past the"
    " buffer's end"
)
_HEAP_GRANULE_BYTES = 2**29
"""DeepEP has NVSHMEM map its heap in steps of this size. NVSHMEM keeps up to half of the first step for itself."""
_RDMA_BUFFER_FIX = "Take num_rdma_bytes from its size hint, which grows with ep."
_NVL_BUFFER_CHECK = "(nvl_clean_meta.first + nvl_clean_meta.second) * sizeof(int) <= num_nvl_bytes"
_NVL_BUFFER_FIX = "Take num_nvl_bytes from get_nvl_buffer_size_hint."
_LARGE_TOKEN_FIX = "Combine sends BF16, so FP8 does not help. Use deepep-v2, or low-latency mode."
_COMBINE_RING_FIX = "Enlarge combine's NVLink ring, or shrink its chunks."


@rules.add(
    "worst-tokens-across-nodes",
    python_assert,
    "Internode dispatch does not support `num_worst_tokens > 0`",
    fix="Leave num_worst_tokens at 0, or use deepep-v2 with do_cpu_sync = false.",
)
def check_num_worst_tokens_is_zero(job: V1Job) -> str | None:
    """`num_worst_tokens` is 0, except in a build of 1.2.1 that has 92fe2de (`has_use_fabric`)."""
    refused = job.options.num_worst_tokens and not allows_worst_tokens_across_nodes(job)
    return "only intranode dispatch can skip the CPU wait" if refused else None


def _rdma_bytes(job: V1Job, phase: str) -> int:
    """Returns how much of the RDMA buffer a phase uses, by `get_rdma_clean_meta`. The size hint counts otherwise."""
    if kernel_path(job) == "pcie":
        return rdma_ring_bytes(job, phase, wire_token_bytes(job, phase))
    ring_bytes = chunk_config(job, phase).rdma_recv * wire_token_bytes(job, phase) + 4 * (2 * RANKS_PER_NODE + 4)
    return 2 * num_channels(job) * num_rdma_ranks(job) * ring_bytes


def _nvl_bytes(job: V1Job, phase: str) -> int:
    """Returns how much of the NVLink buffer a phase uses, by `get_nvl_clean_meta`."""
    ring_bytes = chunk_config(job, phase).nvl_recv * wire_token_bytes(job, phase) + 4 * (2 * num_rdma_ranks(job) + 2)
    return num_channels(job) * RANKS_PER_NODE * ring_bytes


def _overflow_problem(job: V1Job, needed_bytes: int, option: str) -> str | None:
    given_bytes = getattr(job.options, option)
    return f"the rings take {needed_bytes} bytes, and {option} is {given_bytes}" if needed_bytes > given_bytes else None


def _nvl_rings_problem(job: V1Job, phase: str) -> str | None:
    """Returns a message if `phase` is the first that overflows the buffer. It gives the size that both phases need."""
    sizes_bytes = {name: _nvl_bytes(job, name) for name in PHASES}
    first = next((name for name, size in sizes_bytes.items() if size > job.options.num_nvl_bytes), None)
    return _overflow_problem(job, max(sizes_bytes.values()), "num_nvl_bytes") if first == phase else None


def _rdma_overrun(job: V1Job, *, leaves_mapped_heap: bool) -> str | None:
    """Returns a message if the rings overrun the RDMA buffer, and either may leave the mapped heap or cannot."""
    needed_bytes, given_bytes = max(_rdma_bytes(job, phase) for phase in PHASES), job.options.num_rdma_bytes
    is_in_first_step = given_bytes <= _HEAP_GRANULE_BYTES
    mapped_bytes = _HEAP_GRANULE_BYTES // 2 if is_in_first_step else round_up(given_bytes, _HEAP_GRANULE_BYTES)
    problem = _overflow_problem(job, needed_bytes, "num_rdma_bytes")
    if problem and (needed_bytes > mapped_bytes or not given_bytes) == leaves_mapped_heap:
        return f"{problem}. {_RDMA_BUFFER_UNCHECKED}"
    return None


@rules.add("rdma-buffer-too-small", verbatim, "", fix=_RDMA_BUFFER_FIX, inferred=True)
def check_rdma_rings_fit_mapped_heap(job: V1Job) -> str | None:
    """The RDMA ring buffers fit in `num_rdma_bytes`, or in the heap that NVSHMEM is sure to map around it."""
    problem = _rdma_overrun(job, leaves_mapped_heap=True)
    return problem and f"{problem}. Expect an illegal memory access, a NIC's protection error, or a timeout after one"


@rules.add("rdma-buffer-overrun", verbatim, "", fix=_RDMA_BUFFER_FIX, severity="warning")
def check_rdma_rings_fit_buffer(job: V1Job) -> str | None:
    """The RDMA ring buffers fit in `num_rdma_bytes`."""
    problem = _rdma_overrun(job, leaves_mapped_heap=False)
    return problem and f"{problem}. That memory is mapped, so the run works unless something else is allocated there"


@rules.add("buffer-too-small", host_assert, _NVL_BUFFER_CHECK, fix=_NVL_BUFFER_FIX)
def check_nvl_rings_fit_buffer(job: V1Job) -> str | None:
    """Dispatch's NVLink ring buffers fit in `num_nvl_bytes`."""
    return _nvl_rings_problem(job, "dispatch")


@rules.add(
    "buffer-exceeds-int32",
    host_assert,
    "num_rdma_bytes < std::numeric_limits<int>::max()",
    fix="Lower num_sms or the RDMA ring's size.",
)
def check_offsets_fit_int32(job: V1Job) -> str | None:
    """The RDMA size hint of each phase is below 2 GiB. A buffer that low-latency mode shares may be larger."""
    dispatch_bytes = rdma_hint_bytes(job, "dispatch", job.workload.hidden_bytes)
    size_bytes = max(dispatch_bytes, rdma_hint_bytes(job, "combine", 2 * job.workload.hidden))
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
    counts = sorted((*_NODE_COUNTS, 3, 6, 12) if includes_73b6ea4(job) else _NODE_COUNTS)
    if num_rdma_ranks(job) in counts:
        return None
    return f"there are kernels for {join_numbers(counts)} nodes of 8, and not for {job.workload.ep} ranks"


@rules.add("too-many-experts-per-node", device_assert, "num_rdma_experts <= num_threads", fix="Raise ep.")
def check_node_has_at_most_512_experts(job: V1Job) -> str | None:
    """A node has at most 512 experts."""
    count = job.workload.experts // num_rdma_ranks(job)
    return f"{count} experts on a node are above the notify kernel's 512 threads" if count > 512 else None


add_dispatch_launch_rules(rules)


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
    fix=_LARGE_TOKEN_FIX,
)
def check_token_fits_tma_buffer(job: V1Job) -> str | None:
    """A dispatched token with its metadata takes at most 16376 bytes, so BF16 at hidden size 8192 fails."""
    return _large_token_problem(job, "dispatch")


def _large_token_problem(job: V1Job, phase: str) -> str | None:
    if (size_bytes := wire_token_bytes(job, phase)) + 8 <= 16384:
        return None
    return f"a {phase} token of {size_bytes} bytes does not fit a warp's 16 KiB with its barrier"


def _has_misaligned_metadata(job: V1Job) -> bool:
    """Returns whether the 8 bytes of `SourceMeta`, which are stored as one word, follow an odd number of scales."""
    return bool(job.workload.scale_bytes % SOURCE_META_BYTES)


@rules.add(
    _HIDDEN_RULE.id,
    # Any kernel can cause this error, so the rule has no text to find in a log.
    lambda job, _: "misaligned address",
    "",
    fix=_HIDDEN_RULE.fix,
    inferred=True,
)
def check_metadata_is_aligned(job: V1Job) -> str | None:
    """With FP8, a token has an even number of scales, so that the metadata after them is aligned."""
    return _HIDDEN_RULE.find_problem(job) if _has_misaligned_metadata(job) else None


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


def _combine_chunk_problem(job: V1Job) -> str | None:
    config, slots = chunk_config(job, "combine"), _combine_slots_per_node(job)
    chunk = max(config.rdma_send, config.nvl_send)
    return f"combine has a chunk of {chunk} tokens, and {slots} NVLink slots for each node" if slots <= chunk else None


def _nvl_chunk_fits_slots(job: V1Job) -> bool:
    return chunk_config(job, "combine").nvl_send <= _combine_slots_per_node(job)


@rules.add(
    "combine-chunk-exceeds-ring-part",
    host_assert,
    "config.num_max_nvl_chunked_send_tokens <= config.num_max_nvl_chunked_recv_tokens / num_rdma_ranks",
    fix=_COMBINE_RING_FIX,
)
def check_combine_nvl_chunk_fits_slots_per_node(job: V1Job) -> str | None:
    """Combine's NVLink ring buffer has at least as many slots per node as its NVLink chunk has tokens."""
    return None if _nvl_chunk_fits_slots(job) else _combine_chunk_problem(job)


@rules.add("buffer-too-small", host_assert, _NVL_BUFFER_CHECK, fix=_NVL_BUFFER_FIX)
def check_combine_nvl_rings_fit_buffer(job: V1Job) -> str | None:
    """Combine's NVLink ring buffers fit in `num_nvl_bytes`."""
    return _nvl_rings_problem(job, "combine")


@rules.add("too-few-sms", host_assert, "num_channels * 2 > 3", fix="Use at least 4 SMs.")
def check_num_sms_is_at_least_4(job: V1Job) -> str | None:
    """`num_sms` is at least 4."""
    return f"combine needs 4 SMs, and has {job.options.num_sms}" if job.options.num_sms < 4 else None


@rules.add(
    "combine-chunk-exceeds-ring-part",
    host_assert,
    "num_max_nvl_chunked_recv_tokens / num_rdma_ranks > std::max(...)",
    fix=_COMBINE_RING_FIX,
)
def check_combine_chunks_fit_slots_per_node(job: V1Job) -> str | None:
    """Combine's NVLink ring buffer has more slots per node than its NVLink chunk or its RDMA chunk has tokens."""
    return _combine_chunk_problem(job) if _nvl_chunk_fits_slots(job) else None


@rules.add(
    "combine-ring-part-too-small",
    host_assert,
    "... - num_warps_per_forwarder >= num_max_nvl_chunked_send_tokens",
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


@rules.add(
    "token-exceeds-tma-buffer",
    device_assert,
    "num_bytes_per_token + sizeof(uint64_t) <= kNumTMABytesPerSenderWarp",
    fix=_LARGE_TOKEN_FIX,
)
def check_combined_token_fits_tma_buffer(job: V1Job) -> str | None:
    """A token in combine, which is BF16, takes at most 16376 bytes with its metadata, so hidden size 8192 fails."""
    return None if _large_token_problem(job, "dispatch") else _large_token_problem(job, "combine")


@rules.add(_HIDDEN_RULE.id, device_assert, "hidden_int4 % 32 == 0", fix=_HIDDEN_RULE.fix)
def check_hidden_is_multiple_of_256(job: V1Job) -> str | None:
    """`hidden` is a multiple of 256."""
    return None if _has_misaligned_metadata(job) else _HIDDEN_RULE.find_problem(job)


@rules.add(
    "combine-sends-padding",
    verbatim,
    "",
    fix="Pass combine only the rows that were received, or leave num_worst_tokens at 0.",
    source="DeepEP 567632d, internode.cu",
    severity="warning",
    inferred=True,
)
def check_padding_fits_combine_ring(job: V1Job) -> str | None:
    """The unused rows of `num_worst_tokens` fit one node's share of combine's NVLink ring buffer."""
    padding, slots = job.options.num_worst_tokens - gpu_rules.mean_received_tokens(job), _combine_slots_per_node(job)
    if padding <= slots or not allows_worst_tokens_across_nodes(job):
        return None
    return (
        f"combine's last channel sends all of about {padding} unused rows into {slots} slots that nothing empties,"
        " so it may time out. The simulator leaves those rows out"
    )

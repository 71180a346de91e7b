"""The checks in UCCL-EP's normal mode, most of which are DeepEP V1's, and the hangs that are known there."""

from epsim._util.units_and_rounding import KIB, ceil_div
from epsim.libraries.deepep_v1.buffer_sizes import intranode_layout_bytes, rdma_ring_bytes, wire_token_bytes
from epsim.libraries.deepep_v1.kernel_config import PHASES, RANKS_PER_NODE, chunk_config, num_channels
from epsim.libraries.deepep_v1.rules import normal_arguments, normal_config, normal_internode, normal_intranode
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import gpu_rules, workload_rules
from epsim.libraries.shared.deepep_errors import cuda_error, device_assert, host_assert
from epsim.libraries.uccl_ep.kernel_config import (
    counts_at_receiver,
    forwarder_warps,
    is_amd,
    kernel_job,
    needs_strict_flow_control,
    uses_tma,
)
from epsim.libraries.uccl_ep.options_and_features import UcclJob
from epsim.libraries.uccl_ep.rules.kept_from_v1 import keep

config_rules = Rules[UcclJob](
    "Normal mode: config and arguments",
    source="uccl da914a2, ep/include/ep_config.hpp and ep/bench/buffer.py",
    applies=lambda job: job.workload.mode == "normal",
)
intranode_rules = Rules[UcclJob](
    "Normal mode: intranode",
    source="uccl da914a2, ep/src/intranode.cu",
    applies=lambda job: job.workload.mode == "normal" and job.workload.ep <= RANKS_PER_NODE,
)
internode_rules = Rules[UcclJob](
    "Normal mode: internode",
    source="uccl da914a2, ep/src/internode.cu",
    applies=lambda job: job.workload.mode == "normal" and job.workload.ep > RANKS_PER_NODE,
)

_NODE_COUNTS = (2, 3, 4, 8, 16)
_WINDOW_TOKENS = 32

keep(config_rules, normal_config.check_num_sms_is_even)
keep(
    config_rules,
    normal_config.check_ep_has_default_config,
    must_hold="Unless chunk options are given, `ep` is 2, 4, 8, 16, 24, 32, 64, 128, 144 or 160.",
)
keep(
    config_rules,
    normal_config.check_nvl_chunk_is_not_empty,
    normal_config.check_nvl_chunk_fits_ring,
    normal_config.check_rdma_chunk_is_not_empty,
    normal_config.check_rdma_chunk_fits_ring,
    normal_config.check_rdma_chunk_fits_half_ring,
)
keep(
    config_rules,
    normal_arguments.check_token_is_multiple_of_16_bytes,
    text="(hidden * x_element_size) % static_cast<int>(sizeof(int4)) == 0",
)
config_rules.add_shared(
    gpu_rules.check_num_sms_fits_gpu, cuda_error, "too many blocks in cooperative launch", inferred=True
)


@config_rules.add("topk-too-large", device_assert, "num_topk <= WARP_SIZE", fix="Select fewer experts, or use nccl.")
def check_topk_fits_warp(job: UcclJob) -> str | None:
    """`topk` is at most the number of lanes in a warp."""
    topk, lanes = job.workload.topk, job.topology.gpu.warp_size
    return f"top-{topk} is above a warp's {lanes} lanes" if topk > lanes else None


@config_rules.add(
    "stale-tail-over-xgmi",
    verbatim,
    "",
    fix="Set UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC=1, which is the default on AMD GPUs from PR 921 on.",
    source="uccl 886d25d; da914a2, ep/include/common.hpp",
)
def check_amd_drains_stores_before_tail(job: UcclJob) -> str | None:
    """On AMD GPUs, `UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC` is not 0."""
    if not is_amd(job) or job.stack.env_int("UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC", default=1):
        return None
    return "combine's receiver sooner or later misses a tail that was stored over xGMI, and hangs until its timeout"


keep(intranode_rules, normal_intranode.check_local_experts_are_at_most_128, normal_intranode.check_ep_is_2_4_or_8)


@intranode_rules.add(
    "buffer-too-small", verbatim, "", fix="Take num_nvl_bytes from get_nvl_buffer_size_hint.", inferred=True
)
def check_rings_fit_buffer(job: UcclJob) -> str | None:
    """The ring buffers fit in `num_nvl_bytes`. UCCL-EP checks only that their counters do."""
    needed = max(intranode_layout_bytes(kernel_job(job), phase) for phase in PHASES)
    given = job.options.num_nvl_bytes
    return f"the rings take {needed} bytes, and num_nvl_bytes is {given}" if needed > given else None


keep(intranode_rules, normal_intranode.check_token_fits_tma_buffer)

keep(internode_rules, normal_internode.check_nvl_rings_fit_buffer, normal_internode.check_combine_nvl_rings_fit_buffer)


@internode_rules.add(
    "unsupported-node-count",
    host_assert,
    'false && "Unsupported RDMA ranks"',
    fix="Choose a node count that has a kernel, or use low-latency mode.",
    source="uccl da914a2, ep/include/ep_launch.cuh",
)
def check_node_count_has_kernel(job: UcclJob) -> str | None:
    """The node count, `ep` / 8, is 2, 3, 4, 8 or 16."""
    if (ep := job.workload.ep) // RANKS_PER_NODE in _NODE_COUNTS:
        return None
    return f"there are kernels for {join_numbers(_NODE_COUNTS)} nodes of 8, and not for {ep} ranks"


keep(internode_rules, normal_internode.check_node_has_at_most_512_experts)


@internode_rules.add(
    "token-exceeds-tma-buffer",
    device_assert,
    "num_bytes_per_token + sizeof(uint64_t) <= kNumTMABytesPer",
    fix="Use a build with PR 1020"
    " (stack.features.has_large_tma_buffer), which fits hidden size 8192, or low-latency mode.",
    source="uccl 822a8fc",
)
def check_token_fits_tma_buffer(job: UcclJob) -> str | None:
    """In an SM90 build, a BF16 token with its metadata fits 20 KiB, or 16 KiB without `has_large_tma_buffer`."""
    size_bytes = max(wire_token_bytes(kernel_job(job), phase) for phase in PHASES)
    limit_kib = 20 if job.features.has_large_tma_buffer else 16
    if not uses_tma(job) or size_bytes + 8 <= limit_kib * KIB:
        return None
    return f"a token of {size_bytes} bytes does not fit a warp's {limit_kib} KiB with its barrier"


keep(internode_rules, normal_internode.check_token_reaches_at_most_8_nodes)


@internode_rules.add(
    "rdma-buffer-too-small",
    verbatim,
    "[ERROR] Remote write OOB",
    fix="Take num_rdma_bytes from its size hint, which grows with ep.",
    source="uccl PR 670; da914a2, ep/src/rdma.cpp",
)
def check_rdma_rings_fit_buffer(job: UcclJob) -> str | None:
    """The RDMA ring buffers fit in `num_rdma_bytes`."""
    kernels, given = kernel_job(job), job.options.num_rdma_bytes
    needed = max(rdma_ring_bytes(kernels, phase, wire_token_bytes(kernels, phase)) for phase in PHASES)
    return f"the rings take {needed} bytes, and num_rdma_bytes is {given}" if needed > given else None


@internode_rules.add(
    "sender-lock-livelock",
    # DeepEP V1's timeout formats find this line in a log.
    lambda job, _: "DeepEP RDMA sender coordinator timeout, channel: ...",
    "",
    fix="Use a build with PR 903 (stack.features.yields_in_sender_lock).",
    source="uccl PR 903 (605e8f2). The bound on the tokens and the line that is printed are inferred",
    inferred=True,
)
def check_sender_yields_its_lock(job: UcclJob) -> str | None:
    """On EFA with more than 32 tokens per channel, the build has `yields_in_sender_lock`."""
    per_channel = ceil_div(job.workload.tokens, max(num_channels(kernel_job(job)), 1))
    if (
        job.features.yields_in_sender_lock
        or is_amd(job)
        or per_channel <= _WINDOW_TOKENS
        or not counts_at_receiver(job)
    ):
        return None
    return (
        f"a sender warp that is {_WINDOW_TOKENS} tokens ahead retakes its channel's lock without a pause, and starves"
        " the warp that it waits for. This livelock ends in a timeout. Short runs may pass, but training meets it"
    )


@internode_rules.add(
    "too-many-writes-in-flight",
    verbatim,
    "",
    fix="Set UCCL_IB_MAX_INFLIGHT_NORMAL=1, and UCCL_IB_MAX_INFLIGHT_BYTES to 1572864 (Thor 2) or 2097152 (Pollara).",
    source="uccl da914a2, ep/README.md",
    severity="warning",
)
def check_flow_control_suits_nic(job: UcclJob) -> str | None:
    """On Thor 2 and Pollara, a FIFO has one write in flight."""
    writes = job.stack.env_int("UCCL_IB_MAX_INFLIGHT_NORMAL", default=8)
    if writes <= 1 or not needs_strict_flow_control(job):
        return None
    return f"with {writes} writes in flight per FIFO, Thor 2 is known to run out of retries (CQE error 12)"


keep(
    internode_rules,
    normal_internode.check_node_count_divides_combine_ring,
    text="num_max_nvl_chunked_recv_tokens % num_rdma_ranks == 0",
)
keep(
    internode_rules,
    normal_internode.check_combine_nvl_chunk_fits_slots_per_node,
    normal_internode.check_combine_chunks_fit_slots_per_node,
    text=normal_internode.check_combine_chunks_fit_slots_per_node.text,
)
keep(internode_rules, normal_internode.check_num_sms_is_at_least_4)


@internode_rules.add(
    "combine-rdma-chunk-too-small",
    host_assert,
    "num_max_rdma_chunked_send_tokens >= num_warps_per_forwarder",
    fix="Raise combine's num_max_rdma_chunked_send_tokens.",
)
def check_combine_rdma_chunk_covers_forwarder_warps(job: UcclJob) -> str | None:
    """Combine's RDMA chunk has at least one token per forwarder warp. A forwarder has max(16 / nodes, 1) warps."""
    chunk, warps = chunk_config(kernel_job(job), "combine").rdma_send, forwarder_warps(job)
    return f"combine's RDMA chunk has {chunk} tokens for {warps} warps" if chunk < warps else None


internode_rules.add_shared(workload_rules.check_hidden_is_multiple_of_256, device_assert, "hidden_int4 % 32 == 0")

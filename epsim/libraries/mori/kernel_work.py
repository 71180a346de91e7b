"""The time that MORI-EP's CUs and warps spend on tokens.

A warp of the internode kernels takes one token at a time, and waits for each access to memory before it makes the next.
So the warps work through the tokens in *rounds*, and a round takes as long as one warp's accesses.
"""

import math
from typing import NamedTuple

from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.mori import buffer_sizes, kernel_config
from epsim.libraries.mori.kernel_config import CHUNK_TOKENS, WARP_SIZE
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.protocol import Copy, Limit, Region

CU_RATE = Constant("mori.cu_gbytes_s", "Rate at which one CU reads and writes MORI's buffers", "GB/s", 20, (5, 80))
STEP_US = per_phase(
    "mori.internode.{}.step_us", "Time that a warp waits for one access to a peer's memory", "us", (3, 1), (0.2, 10)
)

_BLOCKS_PER_CHUNK = 8
_LOW_LATENCY_WARPS_PER_SUM = 4
_COPY_STEP_BYTES = WARP_SIZE * 16 * 4
"""A copy has four accesses of 16 bytes in flight per lane."""
_SUM_STEP_BYTES = WARP_SIZE * 4
_METADATA_STEPS = 4
"""A copy also takes a slot with an atomic, and stores the indices, the weights and the scales."""


class WarpRounds(NamedTuple):
    """The rounds in which some warps work through their tokens."""

    number: int
    each_us: float


def cu_limit(job: MoriJob, num_cus: int) -> Limit:
    """Returns the rate at which CUs move tokens, each byte of which they both read and write."""
    return Limit("CUs", num_cus * job.constant(CU_RATE) / 2)


def local_copy(
    job: MoriJob, num_cus: int, read_bytes: int, written_bytes: int, *, source: Region | None = None, target: Region
) -> Copy:
    """Returns a copy or a sum within the GPU, for which reads and writes share the CUs' rate."""
    read_share = (read_bytes + 1) / (read_bytes + written_bytes + 1)
    limit = Limit("CUs", num_cus * job.constant(CU_RATE) * read_share)
    return Copy(read_bytes, written_bytes, source=source, target=target, limit=limit)


def rdma_block_rounds(job: MoriJob, phase: str) -> WarpRounds:
    """Returns the rounds in which the RDMA blocks forward, or sum, the tokens of all other nodes."""
    options, shape, other_nodes = job.options, job.workload, kernel_config.num_nodes(job) - 1
    num_warps = options.rdma_block_num * options.warp_num_per_block
    if kernel_config.is_low_latency(job):
        if phase == "dispatch":  # Each selection has its own warp.
            return WarpRounds(math.ceil(other_nodes * shape.tokens * shape.topk / num_warps), _copy_us(job))
        per_node = math.ceil(shape.tokens * _LOW_LATENCY_WARPS_PER_SUM / num_warps)
        return WarpRounds(other_nodes * per_node, _sum_us(job) / _LOW_LATENCY_WARPS_PER_SUM)
    tokens_sent = job.routing.node_counts(kernel_config.ranks_per_node(job))
    # A warp makes all copies of its token, one after another.
    token_us = (
        _copy_us(job) * job.routing.per_rank.num_sent.sum() / tokens_sent.sum() if phase == "dispatch" else _sum_us(job)
    )
    tokens_per_warp = math.ceil(min(shape.tokens, CHUNK_TOKENS) / (_BLOCKS_PER_CHUNK * options.warp_num_per_block))
    number = math.ceil(other_nodes * kernel_config.num_chunks(job) * _BLOCKS_PER_CHUNK / options.rdma_block_num)
    return WarpRounds(number, tokens_per_warp * token_us)


def xgmi_block_rounds(job: MoriJob, phase: str, num_copies: int) -> WarpRounds:
    """Returns the rounds in which the other blocks handle the `num_copies` copies that stay in the rank's node."""
    options, tokens = job.options, job.workload.tokens
    num_warps = (options.block_num - options.rdma_block_num) * options.warp_num_per_block
    if phase == "dispatch":
        return WarpRounds(max(math.ceil(num_copies / num_warps), 1), _copy_us(job))
    warps_per_token = math.ceil(num_warps / tokens) if kernel_config.is_low_latency(job) else 1
    return WarpRounds(math.ceil(tokens * warps_per_token / num_warps), _sum_us(job) / warps_per_token)


def _copy_us(job: MoriJob) -> float:
    """Returns the time that one warp takes to copy a token to one peer."""
    return (_METADATA_STEPS + job.workload.hidden_bytes / _COPY_STEP_BYTES) * job.constant(STEP_US["dispatch"])


def _sum_us(job: MoriJob) -> float:
    """Returns the time that one warp takes to read a token's results from the node's ranks, all at once."""
    return buffer_sizes.combine_token_bytes(job) / _SUM_STEP_BYTES * job.constant(STEP_US["combine"])

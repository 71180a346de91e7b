"""The checks that MORI makes, and the limits that its kernels have without checking them."""

import numpy as np

from epsim._util.units_and_rounding import GIB
from epsim.libraries.mori import buffer_sizes, kernel_config, known_bugs
from epsim.libraries.mori.kernel_config import CHUNK_TOKENS, SAFE_MAX_TOKENS, WARP_SIZE
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, rdma_core, workload_rules

_MAX_RANKS_PER_NODE = 8
_SOURCE = "ROCm/mori @624002c, "

start_up = Rules[MoriJob]("Start-up", source=_SOURCE + "src/application/context/context.cpp")
constructor = Rules[MoriJob]("Constructor", source=_SOURCE + "src/ops/dispatch_combine/dispatch_combine.cpp")
kernels = Rules[MoriJob]("Kernels", source=_SOURCE + "src/ops/dispatch_combine/")


@start_up.add("too-many-ranks-per-node", verbatim, "rankInNode < 8", fix="Run at most 8 ranks per node.", inferred=True)
def check_node_has_at_most_8_ranks(job: MoriJob) -> str | None:
    """A node has at most 8 ranks."""
    size = kernel_config.ranks_per_node(job)
    return f"a node has {size} ranks, and MORI is built for 8" if size > _MAX_RANKS_PER_NODE else None


@start_up.add(
    "no-rdma-between-nodes",
    verbatim,
    "no transport available for peer",
    fix="Keep ep within one node, add RDMA NICs that can reach GPU memory, or use a library of collectives.",
    inferred=True,
)
def check_rdma_joins_the_nodes(job: MoriJob) -> str | None:
    """Across nodes, every rank has an RDMA NIC that reaches GPU memory and the other NICs of its rail."""
    if kernel_config.num_nodes(job) == 1:
        return None
    if not (connectivity.has_gpudirect_nics(job) and job.topology.network.rdma):
        return "MORI crosses nodes only by RDMA from GPU memory, which not every rank has"
    pair = connectivity.first_disconnected_rail_pair(job, kernel_config.ranks_per_node(job))
    return f"no network joins ranks {pair[0]} and {pair[1]}, which are on one rail" if pair else None


@start_up.add(
    "unsupported-network",
    verbatim,
    "",
    fix="Use ConnectX-7, Pollara or Thor 2 NICs, or a library that sends through a CPU proxy.",
    source=_SOURCE + "src/ops/dispatch_combine/internode_v1.cpp",
    inferred=True,
)
def check_network_orders_atomics_after_writes(job: MoriJob) -> str | None:
    """Across nodes, the GPU can post to the NIC, and the network delivers writes and atomics in order."""
    network = job.topology.network
    is_supported = network.gpu_can_post and network.atomics and network.ordered_delivery
    if kernel_config.num_nodes(job) == 1 or not network.rdma or is_supported:
        return None
    return "the kernels post a write and then an atomic that must follow it, which these NICs cannot do"


@start_up.add(
    "no-peer-access", verbatim, "", fix="Use GPUs that xGMI joins, or enable PCIe peer access.", inferred=True
)
def check_node_has_peer_access(job: MoriJob) -> str | None:
    """The ranks of a node can map each other's memory."""
    pair = connectivity.first_split_pair(job.topology.peer_domain, kernel_config.ranks_per_node(job))
    return f"the kernels store into peers, and rank {pair[0]} cannot map the memory of rank {pair[1]}" if pair else None


@constructor.add(
    "unequal-nodes",
    verbatim,
    "config.worldSize % config.gpuPerNode == 0",
    fix="Choose an ep that fits in one node, or fills each node that it uses.",
)
def check_nodes_have_equal_ranks(job: MoriJob) -> str | None:
    """The number of ranks per node divides `ep`."""
    ep, size = job.workload.ep, kernel_config.ranks_per_node(job)
    return f"{ep} ranks do not make whole nodes of {size}" if ep % size else None


@constructor.add(
    "node-size-not-power-of-2", verbatim, "", fix="Run 1, 2, 4 or 8 ranks per node.", severity="warning", inferred=True
)
def check_node_size_is_power_of_2(job: MoriJob) -> str | None:
    """The number of ranks per node is a power of 2."""
    size = kernel_config.ranks_per_node(job)
    return f"a node has {size} ranks, which a build with asserts refuses" if size.bit_count() > 1 else None


constructor.add_shared(workload_rules.check_ep_divides_experts, inferred=True)
# The experts' output is a tensor of their own, unless combine is zero-copy.
gpu_rules.add_memory_rule(
    constructor,
    lambda _, text: f"[<file>:<line>] hip failed with {text}",
    buffer_sizes.buffer_bytes,
    lambda job: gpu_rules.mean_received_tokens(job) if job.options.use_external_inp_buf else 0,
)


@constructor.add(
    "symmetric-heap-too-small",
    verbatim,
    "Out of static heap memory! Requested:",
    fix="Raise MORI_SHMEM_HEAP_SIZE before MORI starts, or lower max_tokens.",
    source=_SOURCE + "src/shmem/memory.cpp",
)
def check_buffers_fit_heap(job: MoriJob) -> str | None:
    """The buffers fit the heap, whose size is `MORI_SHMEM_HEAP_SIZE`."""
    needed_bytes, heap_bytes = buffer_sizes.symmetric_bytes(job), buffer_sizes.static_heap_bytes(job)
    if heap_bytes is None or needed_bytes <= heap_bytes:
        return None
    return f"the buffers take {needed_bytes / GIB:.2f} GiB, and the heap has {heap_bytes / GIB:.2f} GiB"


@kernels.add(
    "intranode-kernel-across-nodes",
    verbatim,
    "",
    fix="Set kernel_type to InterNodeV1 or InterNodeV1LL, or keep ep within one node.",
    inferred=True,
)
def check_intranode_kernel_has_one_node(job: MoriJob) -> str | None:
    """The intranode kernels run within one node."""
    num_nodes = kernel_config.num_nodes(job)
    if kernel_config.is_internode(job) or num_nodes == 1:
        return None
    return f"{job.options.kernel_type} has no RDMA path, and the ranks are on {num_nodes} nodes"


@kernels.add("bad-rdma-block-num", verbatim, "", fix="Set rdma_block_num to about half of block_num.", inferred=True)
def check_both_kinds_of_block_exist(job: MoriJob) -> str | None:
    """For the internode kernels, `rdma_block_num` is above 0 and below `block_num`."""
    rdma, total = job.options.rdma_block_num, job.options.block_num
    if not kernel_config.is_internode(job) or 0 < rdma < total:
        return None
    return f"{rdma} of {total} blocks are RDMA blocks, so none sends to {'this node' if rdma else 'other nodes'}"


@kernels.add("topk-too-large", verbatim, "numExpertPerToken < warpSize", fix="Select at most 63 experts.")
def check_topk_is_below_warp_size(job: MoriJob) -> str | None:
    """`topk` is below 64, the number of lanes in a warp."""
    return f"top-{job.workload.topk} is not below a warp's 64 lanes" if job.workload.topk >= WARP_SIZE else None


@kernels.add(
    "receive-buffer-overflow",
    verbatim,
    "Total recv token overflow: increase maxTotalRecvTokens",
    fix="Raise max_total_recv_tokens or leave it at 0, and keep max_tokens at or above tokens.",
)
def check_received_tokens_have_slots(job: MoriJob) -> str | None:
    """Where dispatch asserts it, no rank receives more tokens than it has slots."""
    shape, slots = job.workload, buffer_sizes.receive_slots(job)
    if not (job.features.asserts_receive_fits and buffer_sizes.may_overflow(job)) or shape.experts % shape.ep:
        return None
    received = job.routing.per_rank.counts.sum(axis=0)
    rank = int(np.argmax(received))
    return f"rank {rank} receives {received[rank]} tokens, and has {slots} slots" if received[rank] > slots else None


@kernels.add(
    "small-max-tokens",
    verbatim,
    "",
    fix="Set max_tokens (SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK in SGLang) to 256 or more, and check accuracy.",
    source="sgl-project/sglang issue 27194, as SemiAnalysisAI/InferenceX @998408b describes it",
    severity="warning",
)
def check_max_tokens_is_at_least_256(job: MoriJob) -> str | None:
    """`max_tokens` is at least 256, which is also epsim's default for smaller batches."""
    if job.workload.max_tokens >= SAFE_MAX_TOKENS:
        return None
    return (
        f"max_tokens is {job.workload.max_tokens}. On MI355X, SGLang's output was silently corrupt with 32 and 64, and"
        " correct with 256. The cause is not settled, but any batch above the limit overwrites other buffers"
    )


@kernels.add(
    "max-tokens-splits-chunk",
    verbatim,
    "",
    fix="Round max_tokens up to a multiple of 64.",
    severity="warning",
    inferred=True,
)
def check_whole_chunks_fit_max_tokens(job: MoriJob) -> str | None:
    """Across nodes, a batch of several chunks fits `max_tokens` when it is rounded up to whole chunks of 64."""
    shape, slots = job.workload, kernel_config.num_chunks(job) * CHUNK_TOKENS
    if kernel_config.num_nodes(job) == 1 or not CHUNK_TOKENS < shape.tokens <= shape.max_tokens < slots:
        return None
    return (
        f"chunks take their slots in any order, so a full one may end at slot {slots} of {shape.max_tokens} and corrupt"
        " another node's tokens"
    )


@kernels.add(
    "intranode-ll-topk-above-8", verbatim, "", fix="Set kernel_type to IntraNode.", severity="warning", inferred=True
)
def check_intranode_ll_topk_is_at_most_8(job: MoriJob) -> str | None:
    """For `IntraNodeLL`, `topk` is at most 8."""
    if job.options.kernel_type != "IntraNodeLL" or job.workload.topk <= _MAX_RANKS_PER_NODE:
        return None
    return f"IntraNodeLL routes a token by the first 8 of its {job.workload.topk} experts, so the output may be corrupt"


RULES = [*rdma_core.rules, *start_up, *constructor, *kernels, *known_bugs.bugs]

"""The checks in UCCL-EP's `Buffer` constructor and proxies, and at the launch of any kernel."""

import numpy as np

from epsim._util.units_and_rounding import INT32_MAX
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE, kernel_path
from epsim.libraries.deepep_v1.rules import buffer_constructor as v1
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules, workload_rules
from epsim.libraries.shared.deepep_errors import cuda_error, host_assert, python_assert
from epsim.libraries.uccl_ep.buffer_sizes import buffer_bytes
from epsim.libraries.uccl_ep.kernel_config import crosses_nodes, is_amd, kernel_job, uses_tma
from epsim.libraries.uccl_ep.options_and_features import UcclJob
from epsim.libraries.uccl_ep.rules.kept_from_v1 import keep

rules = Rules[UcclJob]("Buffer", source="uccl da914a2, ep/src/uccl_ep.cc and ep/bench/buffer.py")

_SHARED_MEMORY_KIB = {"intranode": 192, "internode": 160, "low_latency": 198}


def _expert_rows(job: UcclJob) -> int:
    shape = job.workload
    return shape.experts * shape.max_tokens if shape.mode == "low_latency" else gpu_rules.mean_received_tokens(job)


gpu_rules.add_memory_rule(rules, cuda_error, buffer_bytes, _expert_rows)


@rules.add(
    "peer-needs-rdma",
    verbatim,
    "",
    fix="Give every node RDMA NICs on one network, or stay within one node, or use nccl.",
    source="uccl da914a2, ep/src/rdma.cpp",
)
def check_every_node_is_reachable(job: UcclJob) -> str | None:
    """Ranks on different nodes are joined by RDMA. UCCL-EP has no TCP path, and uses no NVLink between hosts."""
    if job.workload.mode == "low_latency":
        peer = connectivity.first_unreachable_rank(job, job.topology.node)
        pair = None if peer is None else (0, peer)
    else:
        pair = connectivity.first_disconnected_rail_pair(job, RANKS_PER_NODE)
    return f"rank {pair[0]} can reach rank {pair[1]} only by RDMA, and no RDMA network joins them" if pair else None


rules.add_shared(nvlink_rules.check_pcie_gpus_are_at_most_2, python_assert, source="uccl da914a2, ep/bench/utils.py")


@rules.add(
    "rdma-bytes-invalid",
    host_assert,
    "num_rdma_bytes % NUM_BUFFER_ALIGNMENT_BYTES == 0 && ...",
    fix="Take num_rdma_bytes from its size hint. If that is too large, lower num_sms or the RDMA ring.",
)
def check_rdma_bytes_are_valid(job: UcclJob) -> str | None:
    """`num_rdma_bytes` is a multiple of 128. In normal mode on NVIDIA GPUs, it is also below 2 GiB."""
    size_bytes = job.options.num_rdma_bytes
    if size_bytes % 128:
        return f"num_rdma_bytes is {size_bytes}, which is no multiple of 128"
    too_large = size_bytes > INT32_MAX and job.workload.mode == "normal" and not is_amd(job)
    return f"num_rdma_bytes is {size_bytes}, above 2^31 - 1" if too_large else None


@rules.add(
    "too-many-ranks",
    host_assert,
    "... (num_ranks <= max_nvl_peers * NUM_MAX_RDMA_PEERS || low_latency_mode)",
    fix="Use at most 128 ranks.",
)
def check_ep_is_at_most_160(job: UcclJob) -> str | None:
    """In normal mode, `ep` is at most 160."""
    ep = job.workload.ep
    return f"{ep} ranks are above 20 nodes of 8" if ep > 160 and job.workload.mode == "normal" else None


@rules.add(
    "ranks-not-multiple-of-8",
    host_assert,
    "num_ranks < max_nvl_peers || (num_ranks % max_nvl_peers) == 0",
    fix="Use whole nodes. In normal mode, a node has 8 ranks.",
)
def check_ranks_make_whole_nodes(job: UcclJob) -> str | None:
    """Every node has the same number of ranks, and in normal mode an `ep` above 8 is a multiple of 8."""
    ep, is_normal = job.workload.ep, job.workload.mode == "normal"
    per_node = RANKS_PER_NODE if is_normal else int(np.bincount(job.topology.node).max())
    return f"{ep} ranks do not make whole nodes of {per_node}" if ep > per_node and ep % per_node else None


keep(
    rules,
    v1.check_nvl_buffer_can_be_shared,
    must_hold="In normal mode, each group of 8 consecutive ranks is on one host.",
    fix="Run 8 ranks per host, or use low-latency mode. epsim does not model a build with another NUM_MAX_NVL_PEERS.",
    inferred=True,
)


@rules.add(
    "no-peer-access",
    cuda_error,
    "peer access is not supported between these two devices",
    fix="Use a host with peer access between all pairs, or nccl.",
    inferred=True,
)
def check_node_has_peer_access(job: UcclJob) -> str | None:
    """The ranks of a node can map each other's memory, in both modes."""
    node, domain = job.topology.node, job.topology.peer_domain
    cut_off = np.flatnonzero((node[1:] == node[:-1]) & (domain[1:] != domain[:-1]))
    return f"rank {cut_off[0]} cannot map the memory of rank {cut_off[0] + 1}" if len(cut_off) else None


@rules.add("nvlink-check-skipped", verbatim, "", fix="Use nccl.", severity="warning", inferred=True)
def check_peers_have_nvlink(job: UcclJob) -> str | None:
    """The ranks of a node are joined by NVLink or xGMI."""
    if job.topology.has_full_nvlink:
        return None
    return "the kernels count on NVLink's ordering and atomics within a node, which PCIe peers may lack"


@rules.add("shared-memory-too-small", host_assert, "", fix="Use nccl.", inferred=True)
def check_kernels_fit_shared_memory(job: UcclJob) -> str | None:
    """The kernels of an SM90 build fit the GPU's shared memory. They need 160 to 198 KiB."""
    gpu, needed_kib = job.topology.gpu, _SHARED_MEMORY_KIB[kernel_path(kernel_job(job))]
    if not uses_tma(job) or needed_kib <= gpu.shared_memory_kib:
        return None
    return f"a block asks for {needed_kib} KiB of shared memory, and the {gpu.name} has {gpu.shared_memory_kib} KiB"


rules.add_shared(workload_rules.check_dtype_is_bf16_or_fp8)
rules.add_shared(workload_rules.check_ep_divides_experts, host_assert, "num_experts % num_ranks == 0")


@rules.add(
    "ampere-build-incomplete",
    verbatim,
    "",
    fix="Dispatch BF16, within one node or in low-latency mode, or use nccl.",
    source="uccl c1c3c3f, ep/src/internode.cu and ep/include/ep_configs.cuh",
    severity="warning",
    inferred=True,
)
def check_ampere_build_has_the_code(job: UcclJob) -> str | None:
    """On NVIDIA GPUs before Hopper, the job needs neither FP8 nor normal mode across nodes."""
    if uses_tma(job) or is_amd(job):
        return None
    if job.workload.mode == "normal" and crosses_nodes(job):
        return "the build without TMA has no code with which combine's forwarders sum tokens, so expect wrong results"
    return "before CUDA 13, the build without TMA casts every value to an FP8 zero" if _casts_to_fp8(job) else None


def _casts_to_fp8(job: UcclJob) -> bool:
    return job.workload.mode == "low_latency" and job.workload.dispatch_dtype == "fp8"

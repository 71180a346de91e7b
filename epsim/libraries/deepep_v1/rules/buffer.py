"""Checks in the `Buffer` constructor."""

from epsim._util.sizes import INT32_MAX, ceil_div
from epsim.libraries.deepep_v1.buffers import ALIGNMENT_BYTES, buffer_bytes
from epsim.libraries.deepep_v1.config import NODE_RANKS, path
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules, nvlink_domains
from epsim.libraries.shared.deepep_errors import cuda, cuda_driver, host, python

nvlink_check = Rules[V1Job](
    "The check for NVLink, which the PCIe path skips",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
    applies=lambda job: path(job) != "pcie",
)
rules = Rules[V1Job]("Buffer", source="DeepEP dd758ca, csrc/legacy/buffer.hpp")

_SMALLER = "Lower max_tokens in low-latency mode, or num_sms or the rings' sizes in normal mode."
_FABRIC_FIX = "Set use_fabric, which needs DeepEP 9249c25 or later (features.has_use_fabric), or give a host 8 ranks."

nvlink_check.adopt(common_rules.pcie_gpus_are_a_pair, python)
nvlink_check.adopt(common_rules.pcie_pair_is_bridged, python)


@nvlink_check.add(
    "nvlink-check-skipped",
    verbatim,
    "",
    fix="Use nccl, or on Hopper send through the NIC: allow_nvlink_for_normal_mode or"
    " allow_nvlink_for_low_latency_mode = false.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py; issues 7 and 307",
    severity="warning",
)
def _(job: V1Job) -> str | None:
    """Ranks of a host that store into each other's memory have NVLink. DeepEP checks only if the name has `PCIE`."""
    name = job.topology.gpu.name
    by_nic = path(job) == "low_latency" and not job.options.allow_nvlink_for_low_latency_mode
    if job.topology.has_full_nvlink or "PCIE" in name or by_nic:
        return None
    return (
        f'DeepEP does not notice that NVLink is missing, since "{name}" has no "PCIE" in it. Its kernels count on'
        " NVLink's ordering and atomics, which PCIe peers may lack"
    )


@rules.add(
    "deterministic-fill",
    python,
    "",
    fix="Set torch.utils.deterministic.fill_uninitialized_memory = False.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """torch does not fill new tensors."""
    return "torch's fill of new tensors would race with the kernels" if job.features.fills_new_tensors else None


@rules.add(
    "shrink-unknown",
    verbatim,
    "unexpected keyword argument 'enable_shrink'",
    fix="Use DeepEP c475ec6 or later (features.low_latency_timeout).",
    source="DeepEP c475ec6",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """`enable_shrink` is set only in a build that has it."""
    unknown = job.options.enable_shrink and not job.features.low_latency_timeout
    return "this build is from before ranks could be masked" if unknown else None


@rules.add(
    "use-fabric-unknown",
    verbatim,
    "unexpected keyword argument 'use_fabric'",
    fix="Use DeepEP 9249c25 or later (features.has_use_fabric).",
    source="DeepEP 9249c25",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """`use_fabric` is set only in a build that has it."""
    unknown = job.options.use_fabric and not job.features.has_use_fabric
    return "this build is from before fabric handles were added" if unknown else None


@rules.add(
    "nvl-bytes-invalid",
    host,
    "num_nvl_bytes % NUM_BUFFER_ALIGNMENT_BYTES == 0 and ...",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint; if that is too large, lower num_sms or the NVLink ring.",
)
def _(job: V1Job) -> str | None:
    """`num_nvl_bytes` is a multiple of 128, and below 2 GiB beside an RDMA buffer."""
    return _invalid("num_nvl_bytes", job.options.num_nvl_bytes, limited=job.options.num_rdma_bytes > 0)


@rules.add(
    "rdma-bytes-invalid",
    host,
    "num_rdma_bytes % NUM_BUFFER_ALIGNMENT_BYTES == 0 and ...",
    fix="Take num_rdma_bytes from its size hint; if that is too large, lower num_sms or the RDMA ring.",
)
def _(job: V1Job) -> str | None:
    """`num_rdma_bytes` is a multiple of 128, and below 2 GiB unless `low_latency_mode`."""
    return _invalid("num_rdma_bytes", job.options.num_rdma_bytes, limited=not job.options.low_latency_mode)


def _invalid(name: str, size_bytes: int, *, limited: bool) -> str | None:
    if size_bytes % ALIGNMENT_BYTES:
        return f"{name} is {size_bytes}, which is no multiple of {ALIGNMENT_BYTES}"
    return f"{name} is {size_bytes}, above 2^31 - 1" if limited and size_bytes > INT32_MAX else None


@rules.add(
    "buffer-too-large",
    host,
    "num_rdma_bytes / sizeof(int4) < std::numeric_limits<int>::max()",
    fix=_SMALLER,
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """Each buffer is below 32 GiB."""
    size = max(job.options.num_nvl_bytes, job.options.num_rdma_bytes)
    return (
        f"a buffer of {size} bytes has too many 16-byte words for a 32-bit index" if size // 16 >= INT32_MAX else None
    )


@rules.add(
    "channel-too-large",
    host,
    "ceil_div<int64_t>(num_rdma_bytes, num_device_sms / 2) < ...",
    fix=_SMALLER,
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """Each buffer has less than 2 GiB for each pair of the GPU's SMs."""
    share = ceil_div(max(job.options.num_nvl_bytes, job.options.num_rdma_bytes), job.topology.gpu.num_sms // 2)
    return f"{share} bytes for each pair of SMs are too many for a 32-bit offset" if share >= INT32_MAX else None


@rules.add(
    "too-many-ranks",
    host,
    "num_ranks <= NUM_MAX_NVL_PEERS * NUM_MAX_RDMA_PEERS or low_latency_mode",
    fix="Use at most 160 ranks, low-latency mode, or deepep-v2.",
)
def _(job: V1Job) -> str | None:
    """`ep` is at most 160 unless `low_latency_mode`."""
    ep = job.workload.ep
    return f"{ep} ranks are above 20 nodes of 8" if ep > 160 and not job.options.low_latency_mode else None


@rules.add(
    "ranks-not-multiple-of-8",
    host,
    "num_ranks < NUM_MAX_NVL_PEERS or num_ranks % NUM_MAX_NVL_PEERS == 0",
    fix="Use fewer than 8 ranks, or a multiple of 8.",
)
def _(job: V1Job) -> str | None:
    """`ep` is below 8 or a multiple of 8."""
    ep = job.workload.ep
    return f"{ep} ranks do not make whole nodes of 8" if ep > NODE_RANKS and ep % NODE_RANKS else None


@rules.add(
    "rdma-buffer-on-one-node",
    host,
    "num_ranks > NUM_MAX_NVL_PEERS or low_latency_mode",
    fix="Use 8 consecutive ranks on each host, or low-latency mode. On one host, pass num_rdma_bytes = 0.",
    source="DeepEP issue 477",
)
def _(job: V1Job) -> str | None:
    """There is an RDMA buffer only for more than 8 ranks, or with `low_latency_mode`."""
    if path(job) != "intranode" or job.options.low_latency_mode or not job.options.num_rdma_bytes:
        return None
    return f"DeepEP takes {job.workload.ep} ranks for one node, on whatever hosts they are, and refuses it RDMA"


@rules.add(
    "too-many-visible-gpus",
    host,
    "0 < device_count and device_count <= kMaxDeviceCount",
    fix="Set CUDA_VISIBLE_DEVICES to at most 8 GPUs, or turn allow_mnnvl and use_fabric off.",
    source="DeepEP dd758ca, csrc/utils/shared_memory.hpp",
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """With fabric handles, at most 8 GPUs are visible."""
    if not job.options.use_fabric:
        return None
    devices = job.topology.graph.nodes.values()
    count = sum(device["kind"] == "gpu" and device["node"] == job.topology.node[0] for device in devices)
    if visible := job.stack.env.get("CUDA_VISIBLE_DEVICES"):
        count = min(count, len(visible.split(",")))
    return f"{count} GPUs are visible" if count > 8 else None


@rules.add(
    "fabric-not-permitted",
    cuda_driver,
    "800 (CUDA_ERROR_NOT_PERMITTED, operation not permitted)",
    fix=f"{common_rules.IMEX_FIX}, or turn allow_mnnvl and use_fabric off.",
    source="DeepEP dd758ca, csrc/utils/shared_memory.hpp; CUDA 13.0 cuda.h, cuMemCreate",
)
def _(job: V1Job) -> str | None:
    """With fabric handles there is an IMEX channel. There is no fallback."""
    return common_rules.fabric_refusal(job) if job.options.use_fabric else None


def _expert_rows(job: V1Job) -> int:
    """A low-latency tensor has room for every token to select every local expert. `zero_copy` leaves dispatch's."""
    shape = job.workload
    if shape.mode != "low_latency":
        return job.options.num_worst_tokens or common_rules.received_tokens(job)
    slots = shape.experts * shape.max_tokens
    return slots * shape.hidden_bytes // (2 * shape.hidden) if job.options.zero_copy else slots


rules.adopt(common_rules.fits_gpu(buffer_bytes, _expert_rows), cuda)


def _ipc_across_hosts(job: V1Job) -> str | None:
    topology = job.topology
    can_use_fabric = job.options.use_fabric and topology.nvlink_spans_nodes
    if not (
        pair := nvlink_domains.first_split(topology.nvlink_domain if can_use_fabric else topology.node, NODE_RANKS)
    ):
        return None
    reason = (
        "are in different NVLink domains" if can_use_fabric else "are on different hosts, which CUDA IPC cannot join"
    )
    return f"each 8 consecutive ranks map each other's NVLink buffer, and ranks {pair[0]} and {pair[1]} {reason}"


@rules.add(
    "ipc-handle-across-hosts",
    cuda,
    "invalid resource handle",
    fix=_FABRIC_FIX,
    source="vLLM issue 37931; DeepEP 9249c25",
)
def _(job: V1Job) -> str | None:
    """With an NVLink buffer, each 8 consecutive ranks share a host, or with `use_fabric` an NVLink domain."""
    return _ipc_across_hosts(job) if job.options.num_nvl_bytes else None


@rules.add(
    "nvl-buffer-would-fail",
    cuda,
    "invalid resource handle",
    fix=_FABRIC_FIX,
    source="vLLM issue 37931",
    severity="warning",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """The same holds with `allow_mnnvl` in low-latency mode, if the caller asks for an NVLink buffer as vLLM does."""
    if job.options.num_nvl_bytes or not job.options.allow_mnnvl or not (problem := _ipc_across_hosts(job)):
        return None
    return f"this runs only with num_nvl_bytes = 0: {problem}"


@rules.add(
    "no-peer-access",
    cuda,
    "peer access is not supported between these two devices",
    fix="Use a host with peer access between all pairs, or nccl.",
    source="DeepEP issue 584",
)
def _(job: V1Job) -> str | None:
    """With an NVLink buffer, every pair among 8 consecutive ranks has peer access."""
    if not job.options.num_nvl_bytes or _ipc_across_hosts(job):
        return None
    pair = nvlink_domains.first_split(job.topology.peer_domain, NODE_RANKS)
    return f"rank {pair[0]} cannot map the memory of rank {pair[1]}" if pair else None


@rules.add(
    "needs-nvshmem",
    host,
    'false and "NVSHMEM is disabled during compilation"',
    fix="Build with NVSHMEM, which takes Hopper or later. Otherwise use normal mode on one NVLink node, or nccl.",
    source="DeepEP v1.2.1, csrc/deep_ep.cpp",
    versions="<2",
)
def _(job: V1Job) -> str | None:
    """A build without NVSHMEM runs only normal mode in one node."""
    needed = path(job) != "intranode" or job.options.low_latency_mode
    if job.features.built_with_nvshmem or not needed:
        return None
    lacking = "a build without NVSHMEM" if job.features.built_with_sm90 else "the Ampere build, which excludes NVSHMEM,"
    return f"{lacking} has only the intranode kernels"

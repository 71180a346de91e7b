"""The checks in DeepEP V1's `Buffer` constructor."""

from dataclasses import replace

from epsim._util.units_and_rounding import INT32_MAX, ceil_div
from epsim.libraries.deepep_v1.buffer_sizes import ALIGNMENT_BYTES, buffer_bytes
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE, kernel_path
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.upstream_history import includes_73b6ea4
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules
from epsim.libraries.shared.deepep_errors import bare_python_assert, cuda_driver_error, cuda_error, host_assert

rules = Rules[V1Job]("Buffer", source="DeepEP dd758ca, csrc/legacy/buffer.hpp")

_SMALLER_BUFFER_FIX = "Lower max_tokens in low-latency mode, or lower num_sms or the ring sizes in normal mode."
_FABRIC_FIX = (
    "Set use_fabric, which needs DeepEP 9249c25 or later (stack.features.has_use_fabric), or run 8 ranks per host."
)


@rules.add(
    "deterministic-fill",
    bare_python_assert,
    "assert not (torch.are_deterministic_algorithms_enabled() and ...)",
    fix="Set torch.utils.deterministic.fill_uninitialized_memory = False.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
    versions=">=2",
)
def check_torch_does_not_fill_new_tensors(job: V1Job) -> str | None:
    """torch's deterministic mode does not fill new tensors (`fills_new_tensors`)."""
    return "torch's fill of new tensors would race with the kernels" if job.features.fills_new_tensors else None


@rules.add(
    "shrink-unknown",
    verbatim,
    "unexpected keyword argument 'enable_shrink'",
    fix="Use DeepEP c475ec6 or later (stack.features.low_latency_timeout).",
    source="DeepEP c475ec6",
    inferred=True,
)
def check_build_has_enable_shrink(job: V1Job) -> str | None:
    """`enable_shrink` is set only in a build that has it."""
    is_missing = job.options.enable_shrink and not job.features.low_latency_timeout
    return "this build is from before ranks could be masked" if is_missing else None


@rules.add(
    "use-fabric-unknown",
    verbatim,
    "unexpected keyword argument 'use_fabric'",
    fix="Use DeepEP 9249c25 or later (stack.features.has_use_fabric).",
    source="DeepEP 9249c25",
    inferred=True,
)
def check_build_has_use_fabric(job: V1Job) -> str | None:
    """`use_fabric` is set only in a build that has it."""
    is_missing = job.options.use_fabric and not job.features.has_use_fabric
    return "this build is from before fabric handles were added" if is_missing else None


@rules.add(
    "nvl-bytes-invalid",
    host_assert,
    "num_nvl_bytes % NUM_BUFFER_ALIGNMENT_BYTES == 0 and ...",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint; if that is too large, lower num_sms or the NVLink ring.",
)
def check_nvl_bytes_are_valid(job: V1Job) -> str | None:
    """`num_nvl_bytes` is a multiple of 128, and is below 2 GiB if there is also an RDMA buffer."""
    return _buffer_size_problem(
        "num_nvl_bytes", job.options.num_nvl_bytes, must_fit_int32=job.options.num_rdma_bytes > 0
    )


@rules.add(
    "rdma-bytes-invalid",
    host_assert,
    "num_rdma_bytes % NUM_BUFFER_ALIGNMENT_BYTES == 0 and ...",
    fix="Take num_rdma_bytes from its size hint; if that is too large, lower num_sms or the RDMA ring.",
)
def check_rdma_bytes_are_valid(job: V1Job) -> str | None:
    """`num_rdma_bytes` is a multiple of 128, and is below 2 GiB unless `low_latency_mode` is set."""
    return _buffer_size_problem(
        "num_rdma_bytes", job.options.num_rdma_bytes, must_fit_int32=not job.options.low_latency_mode
    )


def _buffer_size_problem(name: str, size_bytes: int, *, must_fit_int32: bool) -> str | None:
    if size_bytes % ALIGNMENT_BYTES:
        return f"{name} is {size_bytes}, which is no multiple of {ALIGNMENT_BYTES}"
    return f"{name} is {size_bytes}, above 2^31 - 1" if must_fit_int32 and size_bytes > INT32_MAX else None


def _larger_buffer_assert(job: V1Job, condition: str) -> str:
    """Formats an assertion that DeepEP makes on each of the two buffers, for the larger one."""
    is_nvl = job.options.num_nvl_bytes >= job.options.num_rdma_bytes
    return host_assert(job, condition.replace("num_rdma_bytes", "num_nvl_bytes") if is_nvl else condition)


@rules.add(
    "buffer-too-large",
    _larger_buffer_assert,
    "num_rdma_bytes / sizeof(int4) < std::numeric_limits<int>::max()",
    fix=_SMALLER_BUFFER_FIX,
    source="DeepEP 4623c67",
)
def check_buffers_are_below_32_gib(job: V1Job) -> str | None:
    """Each buffer is below 32 GiB. The tag v1.2.1 does not check this."""
    size_bytes = max(job.options.num_nvl_bytes, job.options.num_rdma_bytes)
    return (
        f"a buffer of {size_bytes} bytes has too many 16-byte words for a 32-bit index"
        if size_bytes // 16 >= INT32_MAX and includes_73b6ea4(job)
        else None
    )


@rules.add(
    "channel-too-large",
    _larger_buffer_assert,
    "ceil_div<int64_t>(num_rdma_bytes, num_device_sms / 2) < ...",
    fix=_SMALLER_BUFFER_FIX,
    source="DeepEP 4623c67",
)
def check_channel_offsets_fit_int32(job: V1Job) -> str | None:
    """Each buffer has less than 2 GiB per pair of the GPU's SMs. The tag v1.2.1 does not check this."""
    bytes_per_sm_pair = ceil_div(
        max(job.options.num_nvl_bytes, job.options.num_rdma_bytes), job.topology.gpu.num_sms // 2
    )
    return (
        f"{bytes_per_sm_pair} bytes for each pair of SMs are too many for a 32-bit offset"
        if bytes_per_sm_pair >= INT32_MAX and includes_73b6ea4(job)
        else None
    )


@rules.add(
    "too-many-ranks",
    host_assert,
    "... and (num_ranks <= NUM_MAX_NVL_PEERS * NUM_MAX_RDMA_PEERS or low_latency_mode)",
    fix="Use at most 160 ranks, low-latency mode, or deepep-v2.",
)
def check_ep_is_at_most_160(job: V1Job) -> str | None:
    """`ep` is at most 160, unless `low_latency_mode` is set."""
    ep = job.workload.ep
    return f"{ep} ranks are above 20 nodes of 8" if ep > 160 and not job.options.low_latency_mode else None


@rules.add(
    "ranks-not-multiple-of-8",
    host_assert,
    "num_ranks < NUM_MAX_NVL_PEERS or num_ranks % NUM_MAX_NVL_PEERS == 0",
    fix="Use fewer than 8 ranks, or a multiple of 8.",
)
def check_ep_is_below_8_or_multiple_of_8(job: V1Job) -> str | None:
    """`ep` is below 8 or a multiple of 8."""
    ep = job.workload.ep
    return f"{ep} ranks do not make whole nodes of 8" if ep > RANKS_PER_NODE and ep % RANKS_PER_NODE else None


@rules.add(
    "rdma-buffer-on-one-node",
    host_assert,
    "num_ranks > NUM_MAX_NVL_PEERS or low_latency_mode",
    fix="Use 8 consecutive ranks on each host, or low-latency mode. On one host, pass num_rdma_bytes = 0.",
    source="DeepEP issue 477",
)
def check_rdma_buffer_is_allowed(job: V1Job) -> str | None:
    """There is an RDMA buffer only for more than 8 ranks, or with `low_latency_mode`."""
    is_one_node = job.workload.ep <= RANKS_PER_NODE and kernel_path(job) != "pcie"
    if not is_one_node or job.options.low_latency_mode or not job.options.num_rdma_bytes:
        return None
    return f"DeepEP takes {job.workload.ep} ranks for one node, on whatever hosts they are, and refuses it RDMA"


def _no_nvshmem_assert(job: V1Job, text: str) -> str:
    """The constructor's assertion fails first. Several later ones end in the same text."""
    return host_assert(job, f"num_rdma_ranks == 1 and not low_latency_mode and {text}")


@rules.add(
    "needs-nvshmem",
    _no_nvshmem_assert,
    '"NVSHMEM is disabled during compilation"',
    fix="Build with NVSHMEM, which takes Hopper or later. Otherwise use normal mode on one NVLink node, or nccl.",
    source="DeepEP v1.2.1, csrc/deep_ep.cpp",
    versions="<2",
)
def check_nvshmem_is_built_where_needed(job: V1Job) -> str | None:
    """A build without NVSHMEM is used only for normal mode within one node."""
    needed = kernel_path(job) != "intranode" or job.options.low_latency_mode
    if job.features.built_with_nvshmem or not needed:
        return None
    lacking = "a build without NVSHMEM" if job.features.built_with_sm90 else "the Ampere build, which excludes NVSHMEM,"
    return f"{lacking} has only the intranode kernels"


@rules.add(
    "too-many-visible-gpus",
    host_assert,
    "0 < device_count and device_count <= kMaxDeviceCount",
    fix="Set CUDA_VISIBLE_DEVICES to at most 8 GPUs, or turn allow_mnnvl and use_fabric off.",
    source="DeepEP dd758ca, csrc/utils/shared_memory.hpp",
    versions=">=2",
)
def check_at_most_8_gpus_are_visible(job: V1Job) -> str | None:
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
    cuda_driver_error,
    "800 (CUDA_ERROR_NOT_PERMITTED, operation not permitted)",
    fix=f"{nvlink_rules.IMEX_FIX}, or turn allow_mnnvl and use_fabric off.",
    source="DeepEP dd758ca, csrc/utils/shared_memory.hpp; CUDA 13.0 cuda.h, cuMemCreate",
    versions=">=2",
)
def check_fabric_handles_are_permitted(job: V1Job) -> str | None:
    """If `use_fabric` is set, the process has an IMEX channel. DeepEP has no fallback."""
    return nvlink_rules.fabric_handle_problem(job) if job.options.use_fabric else None


def _fabric_refused_error(job: V1Job, _: str) -> str:
    """Before 2.0 the line has only words that any program might print, so its rule has no text to find in a log."""
    return cuda_driver_error(job, "operation not permitted")


rules.append(
    replace(
        check_fabric_handles_are_permitted,
        text="",
        printer=_fabric_refused_error,
        versions="<2",
        source="DeepEP 9249c25",
    )
)


def _expert_rows(job: V1Job) -> int:
    """Returns the size of the experts' output tensor, in BF16 rows.

    A low-latency tensor has room for every token to select every local expert. With `zero_copy`, the experts write into
    the RDMA buffer, so only the output of dispatch counts.
    """
    shape = job.workload
    if shape.mode != "low_latency":
        return job.options.num_worst_tokens or gpu_rules.mean_received_tokens(job)
    slots = shape.experts * shape.max_tokens
    return slots * shape.hidden_bytes // (2 * shape.hidden) if job.options.zero_copy else slots


def _allocation_error(job: V1Job, text: str) -> str:
    """NVSHMEM returns null for an RDMA buffer that does not fit, and DeepEP passes that to `cudaMemset`."""
    nvl_buffer_fits = job.options.num_nvl_bytes <= gpu_rules.available_bytes(job)
    return cuda_error(job, "invalid argument" if nvl_buffer_fits else text)


gpu_rules.add_memory_rule(rules, _allocation_error, buffer_bytes, _expert_rows)


def _nvl_sharing_problem(job: V1Job) -> str | None:
    """Returns why some group of 8 consecutive ranks cannot share an NVLink buffer, or None if all can."""
    topology = job.topology
    can_use_fabric = job.options.use_fabric and topology.nvlink_spans_nodes
    groups = topology.nvlink_domain if can_use_fabric else topology.node
    if not (pair := connectivity.first_split_pair(groups, RANKS_PER_NODE)):
        return None
    reason = (
        "are in different NVLink domains" if can_use_fabric else "are on different hosts, which CUDA IPC cannot join"
    )
    return f"each 8 consecutive ranks map each other's NVLink buffer, and ranks {pair[0]} and {pair[1]} {reason}"


@rules.add(
    "ipc-handle-across-hosts",
    cuda_error,
    "invalid resource handle",
    fix=_FABRIC_FIX,
    source="vLLM issue 37931; DeepEP 9249c25",
)
def check_nvl_buffer_can_be_shared(job: V1Job) -> str | None:
    """With an NVLink buffer, each group of 8 consecutive ranks is on one host, or with `use_fabric` in one NVLink
    domain.
    """
    return _nvl_sharing_problem(job) if job.options.num_nvl_bytes else None


@rules.add(
    "nvl-buffer-would-fail",
    cuda_error,
    "invalid resource handle",
    fix=_FABRIC_FIX,
    source="vLLM issue 37931",
    severity="warning",
    inferred=True,
)
def check_nvl_buffer_could_be_added(job: V1Job) -> str | None:
    """With `allow_mnnvl` and no NVLink buffer, each group of 8 consecutive ranks could still share one.

    Callers such as vLLM ask for that buffer in low-latency mode too.
    """
    if job.options.num_nvl_bytes or not job.options.allow_mnnvl or not (problem := _nvl_sharing_problem(job)):
        return None
    return f"this runs only with num_nvl_bytes = 0: {problem}"


@rules.add(
    "no-peer-access",
    cuda_error,
    "peer access is not supported between these two devices",
    fix="Use a host with peer access between all pairs, or nccl.",
    source="DeepEP issue 584",
)
def check_node_has_peer_access(job: V1Job) -> str | None:
    """With an NVLink buffer, every pair of ranks in a group of 8 consecutive ranks has peer access."""
    if not job.options.num_nvl_bytes or _nvl_sharing_problem(job):
        return None
    pair = connectivity.first_split_pair(job.topology.peer_domain, RANKS_PER_NODE)
    return f"rank {pair[0]} cannot map the memory of rank {pair[1]}" if pair else None

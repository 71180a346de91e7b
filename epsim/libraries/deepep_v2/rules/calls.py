"""The checks in DeepEP V2's dispatch, combine and Engram fetch, including those made as their kernels are compiled."""

from epsim.libraries.deepep_v2 import kernel_config, sm_and_qp_counts
from epsim.libraries.deepep_v2.buffer_sizes import needed_bytes
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import gpu_rules, nccl_gin, workload_rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert, python_assert, static_assert

_SOURCE = "DeepEP dd758ca, csrc/elastic/buffer.hpp, elastic.py and impls/"
_SOURCE_2_5 = "sgl-deep-ep-v25 0.1.0rc0, csrc/buffers/ep.hpp and layout/ep/workspace.cuh"


def _is_dispatch_combine(job: V2Job) -> bool:
    return job.workload.mode != "engram"


every_call = Rules[V2Job]("Every call", source=_SOURCE)
dispatch_combine = Rules[V2Job]("Dispatch and combine", source=_SOURCE, applies=_is_dispatch_combine)
direct_kernels = Rules[V2Job](
    "Direct kernels",
    source=_SOURCE,
    applies=lambda job: _is_dispatch_combine(job) and kernel_config.num_scale_out_ranks(job) == 1,
)
hybrid_kernels = Rules[V2Job](
    "Hybrid kernels",
    source=_SOURCE,
    applies=lambda job: _is_dispatch_combine(job) and kernel_config.num_scale_out_ranks(job) > 1,
)


@every_call.add(
    "too-few-qps", python_assert, "Allocated QPs are not enough", fix="Raise num_allocated_qps, or lower num_qps."
)
def check_qps_are_allocated(job: V2Job) -> str | None:
    """`num_qps` is at most `num_allocated_qps`."""
    used, allocated = job.options.num_qps, job.options.num_allocated_qps
    return f"{used} QPs asked for, and {allocated} allocated" if used > allocated else None


every_call.add_shared(workload_rules.check_dtype_is_bf16_or_fp8, inferred=True)
every_call.add_shared(
    workload_rules.check_tokens_are_at_most_max_tokens, host_assert, "num_tokens <= num_max_tokens_per_rank"
)


def _buffer_size_assert(job: V2Job, text: str) -> str:
    """Formats the failed buffer size assertion, whose condition is a different one in Engram fetch."""
    return host_assert(job, text if _is_dispatch_combine(job) else "... <= num_gpu_buffer_bytes")


@every_call.add(
    "buffer-too-small",
    _buffer_size_assert,
    "get_dispatch_buffer_size(...) <= ...",
    fix="Take num_bytes from get_buffer_size_hint.",
)
def check_layout_fits_buffer(job: V2Job) -> str | None:
    """The token layout, or the entries that Engram fetches, fit in `num_bytes`."""
    needed, given = needed_bytes(job), job.options.num_bytes
    return f"the layout takes {needed} bytes, and num_bytes is {given}" if needed > given else None


dispatch_combine.add_shared(
    workload_rules.check_ep_divides_experts, host_assert, "num_experts % nccl_context->num_ranks == 0"
)


@dispatch_combine.add(
    "cpu-sync-with-cached-handle",
    python_assert,
    "Cannot do CPU sync with cached handle",
    fix="Set do_cpu_sync = false.",
)
def check_cached_handle_excludes_cpu_sync(job: V2Job) -> str | None:
    """`do_cpu_sync` and `cached_handle` are not both set."""
    both = job.options.do_cpu_sync and job.workload.cached_handle
    return "a cached handle exchanges no counts for the CPU to wait on" if both else None


@dispatch_combine.add("padding-without-expand", host_assert, "not do_zero_padding or do_expand", fix="Set do_expand.")
def check_zero_padding_has_expand(job: V2Job) -> str | None:
    """If `do_zero_padding` is set, so is `do_expand`."""
    unexpanded = job.options.do_zero_padding and not job.options.do_expand
    return "only an expanded output has padding" if unexpanded else None


dispatch_combine.add_shared(
    gpu_rules.check_num_sms_fits_gpu, host_assert, "num_sms <= jit::device_runtime->get_num_sms()"
)


@dispatch_combine.add(
    "token-not-multiple-of-32-bytes",
    host_assert,
    "num_hidden_bytes % ptx::kNumTMAAlignBytes == 0",
    fix="Pad the hidden size.",
)
def check_token_is_multiple_of_32_bytes(job: V2Job) -> str | None:
    """A token's values take a multiple of 32 bytes."""
    size = job.workload.hidden_bytes
    return f"TMA cannot move a token of {size} bytes" if size % kernel_config.TMA_ALIGNMENT_BYTES else None


@dispatch_combine.add(
    "too-many-experts", host_assert, "num_experts <= kNumMaxExperts", fix="Use at most 2048 experts, or nccl."
)
def check_experts_are_at_most_2048(job: V2Job) -> str | None:
    """There are at most 2048 experts."""
    count = job.workload.experts
    return f"the workspace has room for 2048 experts, and not {count}" if count > 2048 else None


@dispatch_combine.add(
    "too-many-local-experts",
    host_assert,
    "num_experts_per_rank <= kNumMaxExpertsPerRank",
    fix="Raise ep.",
    versions="<2.5",
)
def check_local_experts_fit_workspace(job: V2Job) -> str | None:
    """A rank has at most 256 experts, or 512 from 2.5."""
    count, limit = job.workload.local_experts, job.features.max_local_experts
    return f"the workspace has room for {limit} experts on a rank, and not {count}" if count > limit else None


dispatch_combine.add_shared(
    check_local_experts_fit_workspace,
    host_assert,
    "num_experts_per_rank <= EPSignals::kNumMaxExpertsPerRank",
    source=_SOURCE_2_5,
    versions=">=2.5",
)
dispatch_combine.add_shared(workload_rules.check_topk_is_at_most_32, static_assert, "Insufficient lanes")


@dispatch_combine.add(
    "token-exceeds-shared-memory", verbatim, "", fix="Use a smaller hidden size, or nccl.", inferred=True
)
def check_token_fits_shared_memory(job: V2Job) -> str | None:
    """Shared memory holds at least one token in each phase, or two for the hybrid kernels."""
    needed = 1 if kernel_config.num_scale_out_ranks(job) == 1 else 2
    if min(kernel_config.dispatch_warps(job), kernel_config.combine_warps(job)) >= needed:
        return None
    return f"tokens of hidden size {job.workload.hidden} do not fit {job.topology.gpu.shared_memory_kib} KiB"


dispatch_combine.add_shared(workload_rules.check_hidden_is_multiple_of_256, static_assert, "Invalid hidden")


@direct_kernels.add("too-few-threads", static_assert, "Insufficient threads", fix="Allow hybrid mode, or lower ep.")
def check_block_has_thread_per_rank(job: V2Job) -> str | None:
    """A block has at least one thread per rank."""
    threads = 32 * (kernel_config.NOTIFY_WARPS + kernel_config.dispatch_warps(job))
    return f"a block of {threads} threads cannot signal {job.workload.ep} ranks" if job.workload.ep > threads else None


@hybrid_kernels.add("link-speed-unknown", verbatim, "ZeroDivisionError", fix="Set num_sms yourself.", inferred=True)
def check_link_speeds_are_known(job: V2Job) -> str | None:
    """With `num_sms = 0`, DeepEP can read the speeds of NVLink and of the NIC."""
    if job.stated.stack.options.get("num_sms") != 0:
        return None
    if not sm_and_qp_counts.nvlink_gbytes_s(job):
        return "the SM estimate divides by the NVLink speed, and there is no NVLink"
    if nccl_gin.needs_plugin(job) and not job.features.unordered_kernels:
        return "the SM estimate divides by the rate that ibstat shows, and ibstat fails on EFA"
    return None


@hybrid_kernels.add(
    "bond-misleads-sm-estimate",
    verbatim,
    "",
    fix="Set num_sms yourself, or pass the whole bond's rate to get_theoretical_num_sms as rdma_gbs.",
    source="DeepEP issue 614; dd758ca, deep_ep/utils/envs.py",
    severity="warning",
)
def check_sm_estimate_sees_whole_nic(job: V2Job) -> str | None:
    """If a NIC is a bond of several ports, `num_sms` is set."""
    hosts, port_gbytes_s = job.topology.hosts, sm_and_qp_counts.port_gbytes_s(job)
    bonds = [name for name in hosts.nic_names if "bond" in name]
    if job.stated.stack.options.get("num_sms") or not (bonds or hosts.ports_per_nic > 1):
        return None
    num_ports = max(hosts.ports_per_nic, 2)
    needed = sm_and_qp_counts.theoretical_num_sms(job, rdma_gbytes_s=num_ports * port_gbytes_s)
    if needed == job.options.num_sms:
        return None
    effect = (
        f"ibstat shows one port of a bond, so DeepEP takes {job.options.num_sms} SMs for {8 * port_gbytes_s:g} Gb/s,"
        f" and not {needed} for {num_ports} ports"
    )
    if hosts.ports_per_nic > 1:
        return effect
    return f"{bonds[0]} is named like a bond. If it is one, set cluster.nic_gbit and cluster.ports_per_nic: {effect}"


@hybrid_kernels.add("too-many-hybrid-sms", host_assert, "num_sms <= kNumMaxSMs", fix="Use at most 160 SMs.")
def check_num_sms_is_at_most_160(job: V2Job) -> str | None:
    """`num_sms` is at most 160."""
    return f"there are channels for 160 SMs, and not {job.options.num_sms}" if job.options.num_sms > 160 else None


@hybrid_kernels.add(
    "too-many-domains",
    static_assert,
    "Invalid number of scale-out ranks",
    fix="Lower ep, or set allow_hybrid_mode = false.",
)
def check_domains_are_at_most_32(job: V2Job) -> str | None:
    """There are at most 32 NVLink domains."""
    count = kernel_config.num_scale_out_ranks(job)
    return f"{count} NVLink domains are above a warp's 32 lanes" if count > 32 else None


@hybrid_kernels.add(
    "domain-too-large",
    static_assert,
    "Invalid number of scale-up peers",
    fix="Place at most 64 ranks in each domain, keep to one domain, or set allow_hybrid_mode = false.",
)
def check_domain_has_at_most_64_ranks(job: V2Job) -> str | None:
    """An NVLink domain has at most 64 ranks, so a job on several full NVL72 racks fails."""
    size = kernel_config.num_scale_up_ranks(job)
    return f"the hybrid kernels forward to 64 ranks, and a domain has {size}" if size > 64 else None


@hybrid_kernels.add(
    "too-few-sms",
    device_assert,
    '... "At least 2 SMs for a hybrid barrier"',
    fix="Use at least 2 SMs.",
    versions="<2.5",
)
def check_num_sms_is_at_least_2(job: V2Job) -> str | None:
    """`num_sms` is at least 2."""
    return "the barrier's two levels each take an SM" if job.options.num_sms < 2 else None


hybrid_kernels.add_shared(
    check_num_sms_is_at_least_2,
    host_assert,
    '... "Hybrid dispatch requires at least 2 SMs"',
    source=_SOURCE_2_5,
    versions=">=2.5",
)

"""The checks that NCCL EP makes up to the end of `ncclEpCreateGroup`."""

from packaging.version import Version

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import buffer_bytes
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.nccl_ep.rules.error_lines import c_assert, host_assert
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nccl_gin, nvlink_rules

SOURCE = "NCCL 5067397, contrib/nccl_ep/nccl_ep.cc"
_README = "NCCL 5067397, contrib/nccl_ep/README.md"
_NO_DEVICE_API = "Error: NCCL EP requires NCCL Device API support, but Device API is not supported"
_DEVICE_API_SOURCE = f"{SOURCE} and src/init.cc"
_MAX_WARP_GROUPS = 14

RULES = rules = Rules[NcclEpJob]("Group", source=SOURCE)

rules.add_shared(gpu_rules.check_gpu_has_sm90, source=_README, inferred=True)
rules.add_shared(gpu_rules.check_gpu_is_for_data_centres)
rules.add_shared(gpu_rules.check_nccl_ranks_have_own_gpus)


@rules.add("nccl-too-old", verbatim, "", fix="Install NCCL 2.29 or later.", source=_README)
def check_nccl_is_recent_enough(job: NcclEpJob) -> str | None:
    """NCCL is 2.29 or later."""
    return f"NCCL EP does not build against NCCL {job.stack.nccl}" if job.stack.nccl < Version("2.29") else None


@rules.add(
    "untested-configuration",
    verbatim,
    "",
    fix="Try the job on a few nodes before you rely on it.",
    source="NCCL 5067397, contrib/nccl_ep/RELEASE.md and device/hybridep_configs.cuh",
    severity="warning",
)
def check_configuration_is_supported(job: NcclEpJob) -> str | None:
    """There are at most 64 ranks."""
    return (
        f"NCCL EP's release notes support 64 GPUs, and this job has {job.workload.ep}" if job.workload.ep > 64 else None
    )


rules.add_shared(nvlink_rules.check_nccl_has_imex_channel)


@rules.add(
    "max-tokens-above-8192",
    c_assert,
    "HT max_dispatch_tokens_per_rank exceeds build-time MAX_SUPPORTED_TOKENS_PER_RANK",
    fix="Split the batch, or use NCCL EP 0d22cfa or later (stack.features.sized_at_run_time).",
)
def check_max_tokens_fit_the_build(job: NcclEpJob) -> str | None:
    """In normal mode, `max_tokens` is at most 8192, unless the kernels are sized at run time."""
    shape, limit = job.workload, kernel_config.compiled_max_tokens(job)
    exceeds = shape.mode == "normal" and shape.max_tokens > limit
    return f"max_tokens is {shape.max_tokens}, and the kernels are built for {limit}" if exceeds else None


rules.add_shared(gpu_rules.check_num_sms_fits_gpu, text="Error: NCCL EP requires max_num_sms <= device_sm_count")


@rules.add("too-few-sms", verbatim, "In Low-Latency mode, NCCL EP requires at least", fix="Raise num_sms.")
def check_each_sm_has_at_most_14_experts(job: NcclEpJob) -> str | None:
    """In low-latency mode, there is an SM for every 14 experts."""
    if job.workload.mode == "normal" or kernel_config.warp_groups_per_block(job) <= _MAX_WARP_GROUPS:
        return None
    experts = job.workload.experts
    return f"{experts} experts need {ceil_div(experts, _MAX_WARP_GROUPS)} SMs, and num_sms is {job.options.num_sms}"


@rules.add(
    "receive-budget-below-max-tokens",
    host_assert,
    "HT mode requires max_recv_tokens_per_rank >= max_dispatch_tokens_per_rank",
    fix="Raise max_recv_tokens_per_rank.",
)
def check_receive_budget_is_at_least_max_tokens(job: NcclEpJob) -> str | None:
    """In normal mode, `max_recv_tokens_per_rank` is at least `max_tokens`."""
    shape, budget = job.workload, job.options.max_recv_tokens_per_rank
    is_short = shape.mode == "normal" and budget < shape.max_tokens
    return f"max_recv_tokens_per_rank is {budget}, and max_tokens is {shape.max_tokens}" if is_short else None


@rules.add(
    "no-device-api",
    verbatim,
    _NO_DEVICE_API,
    fix="Leave NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE on, and use GPUs that have peer access within each host.",
    source=_DEVICE_API_SOURCE,
)
def check_nccl_has_symmetric_memory(job: NcclEpJob) -> str | None:
    """The GPUs of a host have peer access, and neither `NCCL_CUMEM_ENABLE` nor `NCCL_WIN_ENABLE` is 0."""
    for variable in ("NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE"):
        if not job.stack.env_flag(variable, default=True):
            return f"{variable}=0 turns NCCL's device API off"
    pair = connectivity.first_split_pair(job.topology.peer_domain, kernel_config.domain_size(job))
    return f"rank {pair[0]} cannot map the memory of rank {pair[1]}" if pair else None


@rules.add(
    "gin-unavailable",
    verbatim,
    _NO_DEVICE_API,
    fix="Give every rank an RDMA NIC with GPUDirect. Leave NCCL_GIN_ENABLE, NCCL_GIN_TYPE and NCCL_IB_DISABLE unset."
    f" On EFA, use NCCL {nccl_gin.NCCL_FOR_EFA} or later. Otherwise keep to one NVLink domain, or use nccl.",
    source=_DEVICE_API_SOURCE,
)
def check_gin_joins_the_rails(job: NcclEpJob) -> str | None:
    """With several NVLink domains, GIN joins the ranks of each rail. Without it, NCCL turns its device API off."""
    if kernel_config.num_domains(job) == 1:
        return None
    if pair := connectivity.first_disconnected_rail_pair(job, kernel_config.domain_size(job)):
        return f"rank {pair[0]} can reach rank {pair[1]} only by RDMA, and no network joins them"
    return (
        None if nccl_gin.backend(job) else "this job sends between NVLink domains, and NCCL has no GIN backend for it"
    )


@rules.add(
    "gin-only-along-rails",
    verbatim,
    "[LL] Error: NCCL EP requires GIN, but GIN is not supported",
    fix="Use normal mode, which sends only along the rails.",
    inferred=True,
)
def check_gin_joins_all_ranks(job: NcclEpJob) -> str | None:
    """In low-latency mode, the network joins each rank to all ranks of the other NVLink domains."""
    if job.workload.mode == "normal" or check_gin_joins_the_rails.find_problem(job):
        return None
    rank = connectivity.first_unreachable_rank(job, kernel_config.domain_ids(job))
    return None if rank is None else f"no network joins rank 0 to rank {rank}, which is on another rail"


@rules.add(
    "signals-can-overtake-data",
    verbatim,
    "",
    fix=f"Set NCCL_GIN_TYPE={nccl_gin.GIN_TYPES['proxy']}, whose proxy keeps each signal behind its data.",
    source="NCCL 5067397, contrib/nccl_ep/device/hybrid_ep.cuh",
    severity="warning",
    inferred=True,
)
def check_gin_keeps_signals_in_order(job: NcclEpJob) -> str | None:
    """GIN's backend is not EFA-GDA."""
    if kernel_config.num_domains(job) == 1 or nccl_gin.backend(job) != "efa-gda":
        return None
    return "NCCL EP takes a signal to mean that the earlier puts have landed, and EFA-GDA delivers them in any order"


@rules.add(
    "too-few-qps", verbatim, "for dedicated N2N warp contexts", fix="Raise num_qp_per_rank, or leave it to its default."
)
def check_each_sm_has_two_contexts(job: NcclEpJob) -> str | None:
    """In normal mode across NVLink domains, `num_qp_per_rank` is at least twice `num_sms`."""
    options, needed = job.options, kernel_config.CONTEXTS_PER_SM * job.options.num_sms
    is_short = job.workload.mode == "normal" and kernel_config.num_domains(job) > 1 and options.num_qp_per_rank < needed
    return (
        f"{options.num_sms} SMs need {needed} GIN contexts, and there are {options.num_qp_per_rank}"
        if is_short
        else None
    )


def _expert_rows(job: NcclEpJob) -> int:
    """Returns the rows of combine's input, which has room for the worst case."""
    shape = job.workload
    if shape.mode == "normal":
        return job.options.max_recv_tokens_per_rank
    return shape.max_tokens * (shape.ep if kernel_config.is_rank_major(job) else shape.experts)


gpu_rules.add_memory_rule(rules, lambda _, text: f"NCCL WARN Cuda failure 2 '{text}'", buffer_bytes, _expert_rows)

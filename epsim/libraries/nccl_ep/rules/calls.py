"""The checks that NCCL EP makes when it creates a handle, and in dispatch and combine."""

from itertools import pairwise

from epsim._util.units_and_rounding import round_up
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import low_latency_buffer_bytes, probability_bytes
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.nccl_ep.rules.error_lines import c_assert, host_assert
from epsim.libraries.nccl_ep.rules.group import SOURCE
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import workload_rules

_LOW_LATENCY_SOURCE = "NCCL 5067397, contrib/nccl_ep/device/low_latency.cu"
_KERNEL_SOURCE = "NCCL 5067397, contrib/nccl_ep/device/hybrid_ep.cuh and hybridep_adapter.cu"
_BUILT_HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
_SHARED_MEMORY_BYTES = 227 * 1024
_SHARED_MEMORY_FIX = "Use NCCL EP 70aa291 or later (stack.features.fits_shared_memory), or low-latency mode."
_MAX_DOMAINS = 33

handle = Rules[NcclEpJob]("Handle", source=SOURCE)
low_latency = Rules[NcclEpJob]("Low-latency mode", source=SOURCE, applies=lambda job: job.workload.mode != "normal")
normal = Rules[NcclEpJob]("Normal mode", source=SOURCE, applies=lambda job: job.workload.mode == "normal")

handle.add_shared(
    workload_rules.check_ep_divides_experts, c_assert, "ep_group->config.num_experts % ep_group->nRanks == 0"
)
handle.add_shared(
    workload_rules.check_tokens_are_at_most_max_tokens,
    c_assert,
    "x->sizes[0] <= group->config.max_dispatch_tokens_per_rank",
)
handle.add_shared(workload_rules.check_dtype_is_bf16_or_fp8)


@low_latency.add(
    "token-slots-not-multiple-of-4",
    c_assert,
    "(ep_group->config.max_dispatch_tokens_per_rank * ep_group->num_local_experts) % 4 == 0",
    fix="Round max_tokens up to a multiple of 4, or use NCCL EP dd8c389 or later"
    " (stack.features.allows_any_token_count).",
)
def check_token_slots_are_multiple_of_4(job: NcclEpJob) -> str | None:
    """`max_tokens` times the experts per rank is a multiple of 4, unless the build allows any count."""
    shape = job.workload
    if job.features.allows_any_token_count or shape.max_tokens * shape.local_experts % 4 == 0:
        return None
    return f"{shape.max_tokens} tokens times {shape.local_experts} experts per rank is no multiple of 4"


@low_latency.add(
    "rdma-buffer-too-small",
    verbatim,
    "bytes but user-specified rdma_buffer_size is",
    fix="Raise rdma_buffer_size, or leave it to its default.",
)
def check_rdma_buffer_holds_the_layout(job: NcclEpJob) -> str | None:
    """`rdma_buffer_size` holds the two sets of slots."""
    given, needed = job.options.rdma_buffer_size, low_latency_buffer_bytes(job)
    return f"the layout needs {needed} bytes, and rdma_buffer_size is {given}" if given and given < needed else None


@low_latency.add(
    "topk-too-large",
    host_assert,
    "numTopk <= kNumMaxTopK",
    fix="Use normal mode. NCCL EP ea81c51 and later take up to 32 (stack.features.allows_topk_32).",
    source=f"{_LOW_LATENCY_SOURCE}; nccl-extensions ea81c51",
)
def check_topk_fits_the_kernel(job: NcclEpJob) -> str | None:
    """`topk` is at most 9, or 32 in later builds."""
    topk, limit = job.workload.topk, 32 if job.features.allows_topk_32 else 9
    return f"the kernels take up to top-{limit}, and this is top-{topk}" if topk > limit else None


@low_latency.add(
    "unsupported-hidden",
    host_assert,
    'false and "Unsupported hidden"',
    fix="Pad the hidden size, or use normal mode.",
    source="NCCL 5067397, contrib/nccl_ep/device/macros.cuh; nccl-extensions 44d2de0, nccl_ep/device/ll_ep.cuh",
)
def check_hidden_has_a_kernel(job: NcclEpJob) -> str | None:
    """`hidden` is one of seven built sizes, or a multiple of 512 if the kernels are compiled at run time."""
    hidden = job.workload.hidden
    if job.features.compiles_low_latency:
        return f"hidden size {hidden} is no multiple of 512" if hidden % 512 else None
    return None if hidden in _BUILT_HIDDEN_SIZES else f"hidden size {hidden} is not {join_numbers(_BUILT_HIDDEN_SIZES)}"


@normal.add(
    "receive-budget-exceeded",
    verbatim,
    "ncclEpUpdateHandle: HT FLAT actual recv tokens",
    fix="Raise max_recv_tokens_per_rank. No routing can exceed ep x max_tokens.",
    source="NCCL 5067397, contrib/nccl_ep/device/scan_kernel.cuh",
)
def check_received_tokens_fit_the_budget(job: NcclEpJob) -> str | None:
    """No rank receives more than `max_recv_tokens_per_rank` tokens."""
    shape, budget = job.workload, job.options.max_recv_tokens_per_rank
    if budget >= shape.ep * shape.tokens or shape.experts % shape.ep:
        return None
    received = job.routing.per_rank.counts.sum(axis=0)
    rank = int(received.argmax())
    return f"rank {rank} receives {received[rank]} tokens, with room for {budget}" if received[rank] > budget else None


@normal.add(
    "domain-experts-not-multiple-of-4",
    c_assert,
    "HT dispatch requires experts_per_node to be multiple of 4",
    fix="Change ep, or add redundant experts.",
)
def check_domain_experts_are_multiple_of_4(job: NcclEpJob) -> str | None:
    """The number of experts per NVLink domain is a multiple of 4."""
    count = job.workload.local_experts * kernel_config.domain_size(job)
    return f"a domain has {count} experts, which is no multiple of 4" if count % 4 else None


@normal.add(
    "hidden-not-multiple-of-8",
    c_assert,
    "HT dispatch requires token bytes per token to be 16B aligned for TMA",
    fix="Pad the hidden size.",
)
def check_hidden_is_multiple_of_8(job: NcclEpJob) -> str | None:
    """`hidden` is a multiple of 8."""
    return f"hidden size {job.workload.hidden} is no multiple of 8" if job.workload.hidden % 8 else None


normal.add_shared(workload_rules.check_fp8_hidden_is_multiple_of_512, c_assert, "HT dispatch FP8 requires")


@normal.add(
    "token-map-not-aligned",
    c_assert,
    "Dispatch S2D cp.async.bulk: num_tokens_per_rank * s2d_inner_dim must be a",
    fix="Round max_tokens up to a multiple of 4.",
    source=_KERNEL_SOURCE,
)
def check_token_map_is_aligned(job: NcclEpJob) -> str | None:
    """`max_tokens` times the ranks per NVLink domain is a multiple of 4."""
    max_tokens, domain_size = job.workload.max_tokens, kernel_config.domain_size(job)
    return (
        f"{max_tokens} tokens times {domain_size} ranks is no multiple of 4" if max_tokens * domain_size % 4 else None
    )


@normal.add(
    "dispatch-exceeds-shared-memory",
    verbatim,
    "[nccl_ep] dispatch dynamic shared memory exceeds device limit",
    fix=_SHARED_MEMORY_FIX,
    source=_KERNEL_SOURCE,
)
def check_dispatch_fits_shared_memory(job: NcclEpJob) -> str | None:
    """Dispatch's 12 tokens and 4 maps of a chunk's ranks fit in 227 KiB, unless the build uses fewer stages."""
    shape = job.workload
    stage_bytes = round_up(shape.hidden_bytes, 128) + shape.scale_bytes + probability_bytes(job)
    map_bytes = 4 * kernel_config.CHUNK_TOKENS * kernel_config.domain_size(job)
    return _shared_memory_problem(job, "dispatch", 12 * stage_bytes + 4 * map_bytes)


@normal.add("combine-exceeds-shared-memory", verbatim, "", fix=_SHARED_MEMORY_FIX, source=_KERNEL_SOURCE, inferred=True)
def check_combine_fits_shared_memory(job: NcclEpJob) -> str | None:
    """Combine's 14 tokens, or 12 across NVLink domains, fit in 227 KiB, unless the build uses fewer stages."""
    num_stages = 14 if kernel_config.num_domains(job) == 1 else 12
    return _shared_memory_problem(job, "combine", num_stages * 2 * job.workload.hidden)


@normal.add(
    "too-many-domains",
    verbatim,
    "NUM_LSA_TEAMS must fit in a single warp pass for RDMA parallelization",
    fix="Lower ep, or use low-latency mode.",
    source=_KERNEL_SOURCE,
)
def check_domains_are_at_most_33(job: NcclEpJob) -> str | None:
    """There are at most 33 NVLink domains."""
    count = kernel_config.num_domains(job)
    return f"a warp has one lane per other domain, and there are {count} domains" if count > _MAX_DOMAINS else None


@normal.add(
    "repeated-call-not-guarded",
    verbatim,
    "",
    fix="Alternate dispatch and combine, or use NCCL EP e3a8588 or later (stack.features.guards_buffers).",
    source="nccl-extensions 0271aed and e3a8588",
    severity="warning",
)
def check_repeated_calls_are_guarded(job: NcclEpJob) -> str | None:
    """Dispatch and combine alternate, unless the build guards its buffers."""
    repeated = [call for call, following in pairwise(job.stated.workload.calls or ()) if call == following]
    if job.features.guards_buffers or not repeated:
        return None
    return f"a second {repeated[0]} in a row can overwrite buffers that a peer is still reading"


def _shared_memory_problem(job: NcclEpJob, phase: str, size_bytes: int) -> str | None:
    if job.features.fits_shared_memory or size_bytes <= _SHARED_MEMORY_BYTES:
        return None
    return f"{phase} needs {size_bytes} bytes of shared memory, and a block can have {_SHARED_MEMORY_BYTES}"


RULES = [*handle, *low_latency, *normal]

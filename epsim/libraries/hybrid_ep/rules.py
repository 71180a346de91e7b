"""hybrid-ep's rules, in the order in which the library checks them."""

from epsim.libraries.hybrid_ep import kernel_config, known_bugs
from epsim.libraries.hybrid_ep.buffer_sizes import buffer_bytes
from epsim.libraries.hybrid_ep.options_and_features import HybridJob
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules, rdma_core, workload_rules
from epsim.libraries.shared.deepep_errors import python_assert

_SOURCE = "DeepEP 94a9f8f, csrc/hybrid_ep/config.cuh and deep_ep/hybrid_ep_buffer.py"
_INVALID_CONFIG = "[Error] Invalid BufferConfig: hidden_dim="
_MAX_DOMAIN_RANKS = 72
_MAX_TOKENS_ACROSS_DOMAINS = 21844
"""A QP's 65535 slots must hold three writes per token, and a flag."""

constructor = Rules[HybridJob]("Buffer", source=_SOURCE)
across_domains = Rules[HybridJob]("Across NVLink domains", source=_SOURCE, applies=kernel_config.spans_domains)
calls = Rules[HybridJob]("Dispatch and combine", source=_SOURCE)

constructor.add_shared(gpu_rules.check_gpu_has_sm90, inferred=True)
constructor.add_shared(gpu_rules.check_gpu_is_for_data_centres)


@constructor.add(
    "fabric-not-permitted",
    verbatim,
    "CU error encountered at: file=<file> line=<line>, call='cuMemCreate(&handle, size, &fabric_prop_, 0)'"
    " Reason=operation not permitted.",
    fix=f"{nvlink_rules.IMEX_FIX}, or use a484936 or later, which falls back to CUDA IPC"
    " (stack.features.fabric_fallback).",
    source="DeepEP issue 487 and 861e8c2, csrc/hybrid_ep/allocator/allocator.cu; CUDA 13.0 cuda.h, cuMemCreate",
)
def check_fabric_handles_are_permitted(job: HybridJob) -> str | None:
    """The process has an IMEX channel, or the build falls back to CUDA IPC."""
    return nvlink_rules.fabric_handle_problem(job) if kernel_config.uses_fabric_handles(job) else None


@constructor.add(
    "fabric-fell-back",
    verbatim,
    "",
    fix=f"{nvlink_rules.IMEX_FIX}.",
    source="DeepEP a484936",
    severity="warning",
)
def check_nvlink_across_hosts_is_used(job: HybridJob) -> str | None:
    """Where NVLink spans hosts, the process has an IMEX channel, so that hybrid-ep does not fall back to CUDA IPC."""
    if not (job.features.fabric_fallback and (reason := nvlink_rules.missing_imex_problem(job))):
        return None
    return f"{reason}, so each host is a domain of its own, and tokens cross hosts by RDMA"


@constructor.add(
    "unequal-domains",
    python_assert,
    "should be divisible by the number of ranks per node",
    fix="Choose an ep that fits in one NVLink domain, or fills each that it uses.",
)
def check_domain_size_divides_ep(job: HybridJob) -> str | None:
    """The number of ranks per NVLink domain divides `ep`."""
    ep, domain_size = job.workload.ep, kernel_config.domain_size(job)
    return f"{ep} ranks do not make whole domains of {domain_size}" if ep % domain_size else None


@constructor.add(
    "no-peer-access",
    verbatim,
    "",
    fix=f"Set {kernel_config.DOMAIN_OVERRIDE} to a number of consecutive ranks that can map each other's memory.",
    inferred=True,
)
def check_domain_has_peer_access(job: HybridJob) -> str | None:
    """The ranks of a domain can map each other's memory."""
    domain_size = kernel_config.domain_size(job)
    pair = connectivity.first_split_pair(
        kernel_config.detected_domains(job), domain_size
    ) or connectivity.first_split_pair(job.topology.peer_domain, domain_size)
    return f"rank {pair[0]} cannot map the memory of rank {pair[1]}, in its domain of {domain_size}" if pair else None


@constructor.add("domain-too-large", verbatim, "", fix=f"Set {kernel_config.DOMAIN_OVERRIDE} to 72 or less.")
def check_domain_has_at_most_72_ranks(job: HybridJob) -> str | None:
    """A domain has at most 72 ranks."""
    domain_size = kernel_config.domain_size(job)
    return (
        f"a domain has {domain_size} ranks, and the limit is {_MAX_DOMAIN_RANKS}"
        if domain_size > _MAX_DOMAIN_RANKS
        else None
    )


constructor.add_shared(workload_rules.check_ep_divides_experts, inferred=True)
constructor.add_shared(workload_rules.check_dtype_is_bf16_or_fp8)
constructor.add_shared(workload_rules.check_fp8_hidden_is_multiple_of_512, text=_INVALID_CONFIG)


@constructor.add("hidden-not-multiple-of-16", verbatim, _INVALID_CONFIG, fix="Pad the hidden size.")
def check_hidden_is_multiple_of_16(job: HybridJob) -> str | None:
    """`hidden` is a multiple of 16."""
    return f"hidden size {job.workload.hidden} is no multiple of 16" if job.workload.hidden % 16 else None


@constructor.add(
    "domain-experts-not-multiple-of-4", verbatim, _INVALID_CONFIG, fix="Change ep, or add redundant experts."
)
def check_domain_experts_are_multiple_of_4(job: HybridJob) -> str | None:
    """The number of experts per NVLink domain is a multiple of 4."""
    count = job.workload.local_experts * kernel_config.domain_size(job)
    return f"a domain has {count} experts, which is no multiple of 4" if count % 4 else None


@constructor.add("chunk-not-aligned", verbatim, _INVALID_CONFIG, fix="Use chunks of a multiple of 4 tokens.")
def check_chunk_is_aligned(job: HybridJob) -> str | None:
    """The number of tokens per chunk times the number of ranks per NVLink domain is a multiple of 4."""
    for phase in ("dispatch", "combine"):
        chunk, domain_size = kernel_config.chunk_tokens(job, phase), kernel_config.domain_size(job)
        if chunk * domain_size % 4:
            return f"{phase}'s chunk of {chunk} tokens times {domain_size} ranks is no multiple of 4"
    return None


def _allocation_error(job: HybridJob, text: str) -> str:
    if kernel_config.uses_fabric_handles(job):
        return f"CU error encountered at: file=<file> line=<line>, call='cuMemCreate(...)' Reason={text}."
    return f"CUDA error encountered at: file=<file>, line=<line>, call='cudaMalloc(...)', Reason=...:{text}"


gpu_rules.add_memory_rule(constructor, _allocation_error, buffer_bytes, gpu_rules.mean_received_tokens)


@across_domains.add(
    "built-for-one-domain",
    verbatim,
    "",
    fix="Build with HYBRID_EP_MULTINODE=1 (stack.features.built_with_multinode), or keep to one NVLink domain.",
    source="DeepEP 94a9f8f, docs/Hybrid-EP_Implementation.md",
)
def check_build_has_multinode(job: HybridJob) -> str | None:
    """The library was built with `HYBRID_EP_MULTINODE=1`."""
    return None if job.features.built_with_multinode else "this build has no RDMA warps, and there are several domains"


@across_domains.add(
    "too-many-tokens-across-domains",
    verbatim,
    f"exceeds the supported maximum number of {_MAX_TOKENS_ACROSS_DOMAINS} tokens in multi-node mode",
    fix="Lower max_tokens to 21824, which is a whole number of chunks, or split the batch.",
)
def check_tokens_fit_qp(job: HybridJob) -> str | None:
    """`max_tokens`, rounded up to whole chunks, is at most 21844."""
    padded = kernel_config.padded_tokens(job)
    return f"the writes of {padded} tokens do not fit a QP" if padded > _MAX_TOKENS_ACROSS_DOMAINS else None


@across_domains.add(
    "peer-needs-rdma",
    verbatim,
    "",
    fix="Give every rank an RDMA NIC with GPUDirect on one network, or keep all ranks in one NVLink domain.",
    inferred=True,
)
def check_rails_have_rdma(job: HybridJob) -> str | None:
    """RDMA joins the ranks with the same index in their domains."""
    if pair := connectivity.first_disconnected_rail_pair(job, kernel_config.domain_size(job)):
        return f"rank {pair[0]} can reach rank {pair[1]} only by RDMA, and no network joins them"
    return None if connectivity.has_gpudirect_nics(job) else "the NICs cannot reach GPU memory"


@across_domains.add(
    "needs-connectx",
    verbatim,
    "",
    fix="Keep all ranks in one NVLink domain, use ConnectX NICs, or choose a library that has a CPU proxy.",
    source="DeepEP 94a9f8f, csrc/hybrid_ep/buffer/internode_doca.cu",
    inferred=True,
)
def check_nics_have_mlx5_queues(job: HybridJob) -> str | None:
    """The NICs take ConnectX's work queues, which the RDMA warps write through DOCA GPUNetIO."""
    if job.topology.network.supports_ibgda:
        return None
    return f"the RDMA warps write ConnectX's work queues, which these {job.topology.network_name} NICs do not take"


calls.add_shared(workload_rules.check_tokens_are_at_most_max_tokens, inferred=True)
calls.add_shared(gpu_rules.check_num_sms_fits_gpu, inferred=True)

RULES = [*constructor, *across_domains, *rdma_core.rules, *calls, *known_bugs.bugs]

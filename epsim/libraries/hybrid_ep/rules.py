"""hybrid-ep's checks, in the order in which a job meets them."""

from epsim.libraries.hybrid_ep import layout
from epsim.libraries.hybrid_ep.buffers import buffer_bytes
from epsim.libraries.hybrid_ep.settings import HybridJob
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules, nvlink_domains
from epsim.libraries.shared.deepep_errors import python

_SOURCE = "DeepEP 94a9f8f, csrc/hybrid_ep/config.cuh and deep_ep/hybrid_ep_buffer.py"
_INVALID_CONFIG = "[Error] Invalid BufferConfig: hidden_dim="
_MAX_DOMAIN_RANKS = 72
_MAX_TOKENS_ACROSS_DOMAINS = 21844
"""A QP's 65535 slots must hold three writes for each token, and a flag."""

setup = Rules[HybridJob]("Buffer", source=_SOURCE)
across = Rules[HybridJob]("Across NVLink domains", source=_SOURCE, applies=layout.spans_domains)
calls = Rules[HybridJob]("Dispatch and combine", source=_SOURCE)

setup.adopt(common_rules.gpu_has_sm90, inferred=True)


@setup.add(
    "fabric-not-permitted",
    verbatim,
    "CU error encountered at: file=<file> line=<line>, call='cuMemCreate(&handle, size, &fabric_prop_, 0)'"
    " Reason=operation not permitted.",
    fix=f"{common_rules.IMEX_FIX}, or use a484936 or later, which falls back to CUDA IPC (features.fabric_fallback).",
    source="DeepEP issue 487 and 861e8c2, csrc/hybrid_ep/allocator/allocator.cu; CUDA 13.0 cuda.h, cuMemCreate",
)
def _(job: HybridJob) -> str | None:
    """There is an IMEX channel, or the fallback to CUDA IPC."""
    return common_rules.fabric_refusal(job) if layout.uses_fabric_handles(job) else None


@setup.add(
    "fabric-fell-back",
    verbatim,
    "",
    fix=f"{common_rules.IMEX_FIX}.",
    source="DeepEP a484936",
    severity="warning",
)
def _(job: HybridJob) -> str | None:
    """Where NVLink spans hosts, it does not fall back for want of a channel."""
    if not (job.features.fabric_fallback and (reason := common_rules.nvlink_without_imex(job))):
        return None
    return f"{reason}, so each host is a domain of its own, and tokens cross hosts by RDMA"


@setup.add(
    "unequal-domains",
    python,
    "should be divisible by the number of ranks per node",
    fix="Choose an ep that fits in one NVLink domain, or fills each that it uses.",
)
def _(job: HybridJob) -> str | None:
    """The domain size divides `ep`."""
    ep, size = job.workload.ep, layout.domain_size(job)
    return f"{ep} ranks do not make whole domains of {size}" if ep % size else None


@setup.add(
    "no-peer-access",
    verbatim,
    "",
    fix=f"Set {layout.DOMAIN_OVERRIDE} to a number of consecutive ranks that can map each other's memory.",
    inferred=True,
)
def _(job: HybridJob) -> str | None:
    """The ranks of a domain can map each other's memory."""
    size = layout.domain_size(job)
    pair = nvlink_domains.first_split(layout.detected_domains(job), size) or nvlink_domains.first_split(
        job.topology.peer_domain, size
    )
    return f"rank {pair[0]} cannot map the memory of rank {pair[1]}, in its domain of {size}" if pair else None


@setup.add("domain-too-large", verbatim, "", fix=f"Set {layout.DOMAIN_OVERRIDE} to 72 or less.")
def _(job: HybridJob) -> str | None:
    """A domain has at most 72 ranks."""
    size = layout.domain_size(job)
    return f"a domain has {size} ranks, and the limit is {_MAX_DOMAIN_RANKS}" if size > _MAX_DOMAIN_RANKS else None


setup.adopt(common_rules.experts_divide, inferred=True)
setup.adopt(common_rules.dtype_is_bf16_or_fp8)
setup.adopt(common_rules.fp8_hidden_fits, text=_INVALID_CONFIG)


@setup.add("hidden-not-multiple-of-16", verbatim, _INVALID_CONFIG, fix="Pad the hidden size.")
def _(job: HybridJob) -> str | None:
    """`hidden` is a multiple of 16."""
    return f"hidden size {job.workload.hidden} is no multiple of 16" if job.workload.hidden % 16 else None


@setup.add("domain-experts-not-multiple-of-4", verbatim, _INVALID_CONFIG, fix="Change ep, or add redundant experts.")
def _(job: HybridJob) -> str | None:
    """The experts of a domain are a multiple of 4."""
    count = job.workload.local_experts * layout.domain_size(job)
    return f"a domain has {count} experts, which is no multiple of 4" if count % 4 else None


@setup.add("chunk-not-aligned", verbatim, _INVALID_CONFIG, fix="Use chunks of a multiple of 4 tokens.")
def _(job: HybridJob) -> str | None:
    """A chunk's tokens times the domain size is a multiple of 4."""
    for phase in ("dispatch", "combine"):
        chunk, size = layout.chunk_tokens(job, phase), layout.domain_size(job)
        if chunk * size % 4:
            return f"{phase}'s chunk of {chunk} tokens times {size} ranks is no multiple of 4"
    return None


setup.adopt(common_rules.fits_gpu(buffer_bytes, common_rules.received_tokens))


@across.add(
    "built-for-one-domain",
    verbatim,
    "",
    fix="Build with HYBRID_EP_MULTINODE=1 (features.built_with_multinode), or keep to one NVLink domain.",
    source="DeepEP 94a9f8f, docs/Hybrid-EP_Implementation.md",
)
def _(job: HybridJob) -> str | None:
    """It was built with `HYBRID_EP_MULTINODE=1`."""
    return None if job.features.built_with_multinode else "this build has no RDMA warps, and there are several domains"


@across.add(
    "too-many-tokens-across-domains",
    verbatim,
    f"exceeds the supported maximum number of {_MAX_TOKENS_ACROSS_DOMAINS} tokens in multi-node mode",
    fix="Lower max_tokens to 21824, or split the batch.",
)
def _(job: HybridJob) -> str | None:
    """`max_tokens`, rounded up to whole chunks, is at most 21844."""
    padded = layout.padded_tokens(job)
    return f"the writes of {padded} tokens do not fit a QP" if padded > _MAX_TOKENS_ACROSS_DOMAINS else None


@across.add(
    "peer-needs-rdma",
    verbatim,
    "",
    fix="Give every rank an RDMA NIC with GPUDirect on one network, or keep all ranks in one NVLink domain.",
    inferred=True,
)
def _(job: HybridJob) -> str | None:
    """RDMA joins the ranks with the same index in their domains."""
    if pair := nvlink_domains.first_off_rail(job, layout.domain_size(job)):
        return f"rank {pair[0]} can reach rank {pair[1]} only by RDMA, and no network joins them"
    return None if nvlink_domains.has_gpudirect_nics(job) else "the NICs cannot reach GPU memory"


calls.adopt(common_rules.tokens_fit, inferred=True)
calls.adopt(common_rules.sms_exist, inferred=True)

RULES = [*setup, *across, *calls]

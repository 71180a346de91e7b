"""The known bugs of hybrid-ep."""

from epsim.libraries.hybrid_ep import kernel_config
from epsim.libraries.hybrid_ep.options_and_features import HybridJob
from epsim.libraries.known_bug import KnownBugs, LogEvidence

bugs = KnownBugs[HybridJob]()


@bugs.add(
    "hybrid-pinned-count-reused",
    "hybrid-ep's blocking permute kernels read the token count from pinned host memory, which PyTorch's allocator may"
    " already have reused. That can end in an illegal memory access",
    feature="keeps_count_on_gpu",
    line="CUDA error: an illegal memory access was encountered",
    fix="Call dispatch_with_permute with non_blocking=True and num_permuted_tokens, which keeps the count on the GPU.",
    source="DeepEP issue 756; 94a9f8f, csrc/hybrid_ep/executor/executor.cu",
    in_logs=LogEvidence(
        explains="illegal memory access",
        check="See whether the caller uses dispatch_with_permute without non_blocking=True, and whether the error goes"
        " away with it.",
        requires={"stack.options.non_blocking": False},
    ),
)
def check_permute_is_non_blocking(job: HybridJob) -> str | None:
    """`non_blocking` is not false."""
    return "non_blocking is false" if job.options.non_blocking is False else None


@bugs.add(
    "hybrid-token-count-not-aligned",
    "hybrid-ep without PR 744 loads each chunk's routing map by TMA, which needs a multiple of 16 bytes. The kernels"
    " can then hang without a message",
    feature="pads_token_count",
    fix="Pad each rank's tokens to a multiple of 16, or use a build with PR 744.",
    source="DeepEP issue 561, which reports 4095 tokens on 2 ranks, and PR 744. Other sizes are inferred from 94a9f8f,"
    " csrc/hybrid_ep/backend/hybrid_ep_backend.cuh",
    inferred=True,
)
def check_routing_map_is_aligned(job: HybridJob) -> str | None:
    """`tokens` times the number of ranks per NVLink domain is a multiple of 4."""
    tokens, domain_size = job.workload.tokens, kernel_config.domain_size(job)
    if tokens * domain_size % 4 == 0:
        return None
    return f"the routing map of {tokens} tokens for {domain_size} ranks takes {4 * tokens * domain_size} bytes"

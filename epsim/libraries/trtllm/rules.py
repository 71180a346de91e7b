"""The rules of TensorRT-LLM's one-sided all-to-all.

They are inferred from its design and from FlashInfer's copy of its kernels. The tag 1.3.0rc10 itself was not read.
"""

from epsim.libraries.known_bug import KnownBugs
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules, workload_rules
from epsim.libraries.trtllm.buffer_sizes import buffer_bytes
from epsim.libraries.trtllm.options_and_features import TrtllmJob

ONE_BLOCK_PER_TOKEN = "TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN"

rules = Rules[TrtllmJob]("Workspace and calls", source="TensorRT-LLM's design: it stores straight into a peer's buffer")


@rules.add(
    "needs-one-nvlink-domain",
    verbatim,
    "",
    fix="Keep ep within one NVLink domain, or use a library that has an RDMA path.",
    inferred=True,
)
def check_ranks_share_one_nvlink_domain(job: TrtllmJob) -> str | None:
    """NVLink joins all ranks."""
    pair = connectivity.first_split_pair(job.topology.nvlink_domain, job.workload.ep)
    return f"it sends only over NVLink, which does not join ranks {pair[0]} and {pair[1]}" if pair else None


@rules.add("mnnvl-without-imex", verbatim, "", fix=f"{nvlink_rules.IMEX_FIX}.", inferred=True)
def check_mnnvl_has_imex_channel(job: TrtllmJob) -> str | None:
    """There is an IMEX channel where NVLink spans hosts."""
    return nvlink_rules.missing_imex_problem(job)


rules.add_shared(workload_rules.check_ep_divides_experts, inferred=True)
# The experts read and write in the workspace, so they need no tensor of their own.
gpu_rules.add_memory_rule(
    rules, lambda *_: "RuntimeError: CUDA error code=2(...)", buffer_bytes, lambda _: 0, inferred=True
)
rules.add_shared(workload_rules.check_tokens_are_at_most_max_tokens, inferred=True)


@rules.add(
    "too-many-ranks",
    verbatim,
    "params.ep_size > 0 && params.ep_size <= kMaxRanks",
    fix="Lower ep, or use a build with a higher kMaxRanks (stack.features.max_ranks).",
    source="TensorRT-LLM f264796 and FlashInfer 19055a6, moeAlltoAllKernels.h",
    inferred=True,
)
def check_ep_is_at_most_max_ranks(job: TrtllmJob) -> str | None:
    """`ep` is at most `max_ranks`, which is 64 by default."""
    ep, limit = job.workload.ep, job.features.max_ranks
    return f"the kernels are compiled for at most {limit} ranks, and ep is {ep}" if ep > limit else None


@rules.add(
    "unsupported-topk",
    verbatim,
    "Unsupported top_k",
    fix="Use a build that has a kernel for this top-k (stack.features.compiled_topk), or another library.",
    source="TensorRT-LLM 01f0021 and FlashInfer 19055a6, moeAlltoAllKernels.cu",
    inferred=True,
)
def check_topk_has_kernel(job: TrtllmJob) -> str | None:
    """`topk` is one of `compiled_topk`, which by default are 1, 2, 4, 6, 8, 10, 16 and 22."""
    topk, compiled = job.workload.topk, job.features.compiled_topk
    if topk in compiled:
        return None
    return f"the kernels are compiled for top-k {', '.join(map(str, compiled))}, and not {topk}"


bugs = KnownBugs[TrtllmJob]()


@bugs.add(
    "warp-per-token-hang",
    "TensorRT-LLM before PR 14550 then gives each token one warp, which hangs in some cases",
    feature="always_one_block_per_token",
    fix=f"Unset {ONE_BLOCK_PER_TOKEN}.",
    source="FlashInfer PR 3371 (a28703432), which follows TensorRT-LLM PR 14550",
)
def check_each_token_has_a_block(job: TrtllmJob) -> str | None:
    """`TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN` is not 0."""
    return None if job.stack.env_int(ONE_BLOCK_PER_TOKEN, default=1) else f"{ONE_BLOCK_PER_TOKEN} is 0"

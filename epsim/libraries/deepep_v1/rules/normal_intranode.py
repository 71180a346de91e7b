"""The checks in normal mode's intranode kernels, which run on up to 8 ranks."""

from epsim.libraries.deepep_v1.buffer_sizes import intranode_layout_bytes
from epsim.libraries.deepep_v1.kernel_config import kernel_path
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.rules.normal_arguments import add_dispatch_launch_rules
from epsim.libraries.rule import Rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert

rules = Rules[V1Job](
    "Normal mode: intranode",
    source="DeepEP dd758ca, intranode.cu and csrc/legacy/buffer.hpp",
    applies=lambda job: kernel_path(job) == "intranode",
)


@rules.add(
    "buffer-too-small",
    host_assert,
    "num_ranks * (num_ranks + num_local_experts) * sizeof(int) <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint.",
)
def check_token_counts_fit_buffer(job: V1Job) -> str | None:
    """The token counts that the ranks exchange fit in `num_nvl_bytes`."""
    return None if _counts_fit_buffer(job) else _overflow_problem(job, "dispatch")


def _counts_fit_buffer(job: V1Job) -> bool:
    return 4 * job.workload.ep * (job.workload.ep + job.workload.local_experts) <= job.options.num_nvl_bytes


@rules.add(
    "too-many-local-experts",
    host_assert,
    "num_experts / num_ranks <= kNumThreads and num_ranks <= kNumThreads",
    fix="Raise ep.",
)
def check_local_experts_are_at_most_128(job: V1Job) -> str | None:
    """A rank has at most 128 experts."""
    count = job.workload.local_experts
    return f"{count} experts on a rank are above the notify kernel's 128 threads" if count > 128 else None


@rules.add(
    "unsupported-ranks",
    host_assert,
    'false and "Unsupported ranks"',
    fix="Use 2, 4 or 8 ranks.",
    source="DeepEP dd758ca, launch.cuh",
)
def check_ep_is_2_4_or_8(job: V1Job) -> str | None:
    """`ep` is 2, 4 or 8."""
    return None if job.workload.ep in (2, 4, 8) else f"there is no intranode kernel for {job.workload.ep} ranks"


@rules.add(
    "buffer-too-small",
    host_assert,
    "num_ranks * num_ranks * sizeof(int) + ... <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint.",
)
def check_dispatch_rings_fit_buffer(job: V1Job) -> str | None:
    """Dispatch's ring buffers fit in `num_nvl_bytes`."""
    return _overflow_problem(job, "dispatch") if _counts_fit_buffer(job) else None


add_dispatch_launch_rules(rules)


@rules.add(
    "token-exceeds-tma-buffer",
    device_assert,
    "hidden_int4 % 2 == 0 and half_hidden_bytes + sizeof(uint64_t) <= kNumTMABytesPerWarp",
    fix="Dispatch FP8 if the token is too large, or pad the hidden size if it is not aligned.",
)
def check_token_fits_tma_buffer(job: V1Job) -> str | None:
    """In an SM90 build, a dispatched token takes a multiple of 32 bytes and at most 16368, so BF16 at hidden 8192
    fails.
    """
    size_bytes = job.workload.hidden_bytes
    if not job.features.built_with_sm90 or (size_bytes % 32 == 0 and size_bytes // 2 + 8 <= 8192):
        return None
    return f"a token of {size_bytes} bytes does not make two aligned halves that each fit 8 KiB with a barrier"


@rules.add(
    "combine-buffer-too-small",
    host_assert,
    "num_channels * num_ranks * sizeof(int) * 2 + ... <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint for BF16 tokens, which combine sends.",
)
def check_combine_rings_fit_buffer(job: V1Job) -> str | None:
    """Combine's ring buffers fit in `num_nvl_bytes`."""
    return _overflow_problem(job, "combine")


def _overflow_problem(job: V1Job, phase: str) -> str | None:
    needed_bytes, given_bytes = intranode_layout_bytes(job, phase), job.options.num_nvl_bytes
    return (
        f"{phase} takes {needed_bytes} bytes, and num_nvl_bytes is {given_bytes}"
        if needed_bytes > given_bytes
        else None
    )

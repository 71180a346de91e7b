"""Checks in the normal kernels for up to 8 ranks."""

from epsim.libraries.deepep_v1.buffers import intranode_layout_bytes
from epsim.libraries.deepep_v1.config import path
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rule import Rules
from epsim.libraries.shared.deepep_errors import device, host

rules = Rules[V1Job](
    "Normal mode: intranode",
    source="DeepEP dd758ca, intranode.cu and csrc/legacy/buffer.hpp",
    applies=lambda job: path(job) == "intranode",
)


@rules.add(
    "too-many-local-experts",
    host,
    "num_experts / num_ranks <= kNumThreads and num_ranks <= kNumThreads",
    fix="Raise ep.",
)
def _(job: V1Job) -> str | None:
    """A rank has at most 128 experts."""
    count = job.workload.local_experts
    return f"{count} experts on a rank are above the notify kernel's 128 threads" if count > 128 else None


@rules.add(
    "unsupported-ranks",
    host,
    'false and "Unsupported ranks"',
    fix="Use 2, 4 or 8 ranks.",
    source="DeepEP dd758ca, launch.cuh",
)
def _(job: V1Job) -> str | None:
    """`ep` is 2, 4 or 8."""
    return None if job.workload.ep in (2, 4, 8) else f"there is no intranode kernel for {job.workload.ep} ranks"


@rules.add(
    "buffer-too-small",
    host,
    "num_ranks * num_ranks * sizeof(int) + ... <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint.",
)
def _(job: V1Job) -> str | None:
    """Dispatch's rings fit `num_nvl_bytes`."""
    return _overflow(job, "dispatch")


@rules.add(
    "token-exceeds-tma-buffer",
    device,
    "hidden_int4 % 2 == 0 and half_hidden_bytes + sizeof(uint64_t) <= kNumTMABytesPerWarp",
    fix="Dispatch FP8 if the token is too large, or pad the hidden size if it is not aligned.",
)
def _(job: V1Job) -> str | None:
    """In an SM90 build a dispatched token is a multiple of 32 bytes, and at most 16368: BF16 at 8192 fails."""
    size = job.workload.hidden_bytes
    if not job.features.built_with_sm90 or (size % 32 == 0 and size // 2 + 8 <= 8192):
        return None
    return f"a token of {size} bytes does not make two aligned halves that each fit 8 KiB with a barrier"


@rules.add(
    "combine-buffer-too-small",
    host,
    "num_channels * num_ranks * sizeof(int) * 2 + ... <= num_nvl_bytes",
    fix="Take num_nvl_bytes from get_nvl_buffer_size_hint for BF16 tokens, which combine sends.",
)
def _(job: V1Job) -> str | None:
    """Combine's rings fit `num_nvl_bytes`."""
    return _overflow(job, "combine")


def _overflow(job: V1Job, phase: str) -> str | None:
    needed, given = intranode_layout_bytes(job, phase), job.options.num_nvl_bytes
    return f"{phase} takes {needed} bytes, and num_nvl_bytes is {given}" if needed > given else None

"""The options and features of TensorRT-LLM's one-sided all-to-all, and their defaults."""

from packaging.version import Version

from epsim.formats.validation import PositiveInt, StrictModel
from epsim.job.job import Job

_WIDEST_KNOWN_LIMITS = {"max_ranks": 128, "compiled_topk": (1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 22)}
"""TensorRT-LLM's source was seen with 128 ranks, and FlashInfer's copy of it has these top-k values at 5e891c6."""


class Options(StrictModel):
    pass


class Features(StrictModel):
    """The limits that the kernels are compiled with, and upstream fixes. Which release has which limits is inferred."""

    max_ranks: PositiveInt = 64
    """The value of `kMaxRanks`. Default: 64, and 128 for a version after 1.3.0rc10."""
    compiled_topk: tuple[PositiveInt, ...] = (1, 2, 4, 6, 8, 10, 16, 22)
    """The top-k values that have a kernel. Default: these, and also 12, 14 and 18 for a version after 1.3.0rc10."""
    always_one_block_per_token: bool = False
    """PR 14550: the kernels ignore `TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN=0`."""


TrtllmJob = Job[Options, Features]


def apply_defaults(job: TrtllmJob) -> TrtllmJob:
    """Fills in the data type. A version that is newer than the modelled one gets the widest known limits."""
    if Version(Version(job.stated.stack.version or "0").public) > job.stack.version:
        job = job.fill_features(**_WIDEST_KNOWN_LIMITS)
    return job.fill_dtype("fp8" if job.topology.gpu.sm_version >= 89 else "bf16")

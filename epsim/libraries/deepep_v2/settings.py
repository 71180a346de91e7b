"""DeepEP V2's arguments and upstream fixes."""

from epsim.formats.validation import Count, Natural, StrictModel, VersionText
from epsim.job.job import Job


class Options(StrictModel):
    num_sms: Natural = 0
    """SMs for dispatch and combine. 0 asks for the default. Default: DeepEP's estimate from the link speeds."""
    num_qps: Natural = 0
    """GIN contexts to use, each with a QP to every peer. Default: DeepEP's formula; for Engram, all allocated."""
    num_allocated_qps: Count = 129
    """GIN contexts to create. Default: 129, or 17 without hybrid mode, or `num_qps` if that is more."""
    num_bytes: Natural = 0
    """The GPU buffer. Default: the size hint."""
    allow_hybrid_mode: bool = True
    """Tokens cross the network once for each NVLink domain, and are forwarded inside it."""
    allow_multiple_reduction: bool = True
    """Combine may sum copies on the way, and not only at the end."""
    prefer_overlap_with_compute: bool = True
    """False takes at least 64 SMs, with at most 4 channels on each."""
    do_expand: bool = False
    """Dispatch writes a row for each token and local expert, not for each token."""
    do_zero_padding: bool = False
    """The padding between experts in an expanded output is zeroed."""
    do_cpu_sync: bool = True
    """The CPU waits for the counts, to size the output. Default: unless `cached_handle`."""


class Features(StrictModel):
    ring_last_get: bool = False
    """PR 752: Engram holds back each QP's first get, and posts it last with a ring."""
    ring_last_sequence_number: bool = False
    """PR 751, which was not merged: Engram counts each QP's gets first, and rings with the last by number."""
    strict_ordering: bool = True
    """099d5f2: the window is registered without PCIe relaxed ordering, so a signal cannot pass its data."""
    honours_disable_gin: bool = True
    """5616959: with `EP_DISABLE_GIN=1`, DeepEP does not check that GIN is available."""
    built_with_nccl: VersionText | None = None
    """The NCCL that DeepEP was compiled against, if it is not the one loaded."""
    nvcc_version: VersionText | None = None
    """The compiler that builds the kernels at run time, if it matters."""


V2Job = Job[Options, Features]

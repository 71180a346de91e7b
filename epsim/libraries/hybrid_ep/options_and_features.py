"""The options and features that a scenario can set for hybrid-ep."""

from epsim.formats.validation import PositiveInt, StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    """The arguments of `HybridEPBuffer`."""

    num_sms: PositiveInt = 24
    """The number of SMs for dispatch and combine. Default: 24 in one NVLink domain, and 8 across several."""
    non_blocking: bool | None = None
    """The argument of `dispatch_with_permute`, which is false unless the caller passes it. It changes no time, since
    the permute is not modelled. Default: the caller uses plain `dispatch`."""


class Features(StrictModel):
    """hybrid-ep's build switches and upstream fixes."""

    fabric_fallback: bool = True
    """a484936: the library reads `USE_MNNVL`, tries a small fabric allocation, and falls back to CUDA IPC."""
    built_with_multinode: bool = False
    """The build has the RDMA warps (`HYBRID_EP_MULTINODE=1`). Default: true if there are several NVLink domains."""
    keeps_count_on_gpu: bool = False
    """Issue 756: the permute kernels never read the token count from pinned host memory."""
    pads_token_count: bool = False
    """PR 744: the library rounds each call's token count up to a multiple of 16."""


HybridJob = Job[Options, Features]

"""hybrid-ep's arguments and build switches."""

from epsim.formats.validation import Count, StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    num_sms: Count = 24
    """SMs for dispatch and combine. Default: 24 in one NVLink domain, and 8 across several."""


class Features(StrictModel):
    fabric_fallback: bool = True
    """a484936: it tries a small fabric allocation and falls back to CUDA IPC, and reads `USE_MNNVL`."""
    built_with_multinode: bool = False
    """`HYBRID_EP_MULTINODE=1`: it has the RDMA warps. Default: where there are several domains."""


HybridJob = Job[Options, Features]

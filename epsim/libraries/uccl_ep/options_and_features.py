"""The options and features that a scenario can set for UCCL-EP."""

from pydantic import Field

from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel
from epsim.job.job import Job
from epsim.libraries.deepep_v1.options_and_features import ChunkOptions


class Options(ChunkOptions):
    """The arguments of UCCL-EP's `Buffer` and its calls. It accepts DeepEP's other arguments, and ignores most."""

    dispatch: ChunkOptions = Field(default_factory=ChunkOptions)
    """The chunk options that apply only to dispatch."""
    combine: ChunkOptions = Field(default_factory=ChunkOptions)
    """The chunk options that apply only to combine."""
    num_sms: PositiveInt = 24
    """The number of SMs for the normal kernels, two per channel. The library's own default is 20. Default: as in its
    benchmarks, 24 on NVIDIA GPUs, and on AMD GPUs 64, or 32 from four nodes on."""
    num_nvl_bytes: NonNegativeInt = 0
    """The size of the NVLink or xGMI buffer. Default: the size hint in normal mode, and 0 in low-latency mode."""
    num_rdma_bytes: NonNegativeInt = 0
    """The size of the RDMA buffer. Default: the size hint."""
    return_recv_hook: bool = False
    """A low-latency call only sends, and its hook receives."""


OPTIONS_OF_MODE = {
    "normal": (*ChunkOptions.model_fields, "dispatch", "combine", "num_sms"),
    "low_latency": ("return_recv_hook",),
}
"""The options that have an effect in only one mode."""


class Features(StrictModel):
    """UCCL-EP's upstream changes. A description starts with the pull request that it models."""

    yields_in_sender_lock: bool = True
    """PR 903: a sender warp sleeps between two tries of its channel's lock. The same change enlarges the default RDMA
    ring buffers on EFA from 128 to 512 tokens, for 16 and 32 ranks."""
    max_topk: PositiveInt = 16
    """PR 1016: the value of `kNumMaxTopK` in the low-latency kernels, which was 9 before. Default: 16, but 9 on AMD
    GPUs, where the kernels do not start with 16."""
    has_10_bit_expert_index: bool = True
    """PR 1021: on EFA, a low-latency write names its expert in 10 bits instead of 9."""
    has_large_tma_buffer: bool = True
    """PR 1020: the internode kernels stage a token in 20 KiB instead of 16 KiB, which fits hidden size 8192."""
    aggressive_atomic_on_amd: bool = True
    """PR 921: on AMD GPUs, `UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC` is 1 by default. The release 0.1.1 lacks this."""
    accepts_two_nearest_nics: bool = True
    """PR 950: of 16 EFA NICs, two may be nearest to a GPU, as on a p6-b300. The release 0.1.1 lacks this."""
    emulates_missing_atomics: bool = True
    """PR 1019: on NICs without RDMA atomics, a signal is a write with an immediate. The release 0.1.1 lacks this."""


UcclJob = Job[Options, Features]

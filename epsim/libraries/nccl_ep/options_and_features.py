"""The options and features that a scenario can set for NCCL EP."""

from typing import Literal

from epsim.formats.validation import PositiveInt, StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    """The fields of `ncclEpGroupConfig_t`, and the arguments of the handle and the calls."""

    num_sms: PositiveInt = 16
    """The group's `max_num_sms`. Default: 16 in normal mode, and all in low-latency mode."""
    layout: Literal["expert_major", "rank_major"] = "expert_major"
    """Whether a rank gets and returns one row per token and expert, or one per token, which the caller has summed."""
    rdma_buffer_size: PositiveInt | None = None
    """The bytes of the low-latency buffer. Default: what the layout needs."""
    send_only: bool = False
    """Whether a call only sends, and `ncclEpComplete` receives. A scenario may call that as `dispatch_complete` and
    `combine_complete`."""
    enable_mask: bool = False
    """Whether a rank that times out masks the silent ranks and carries on."""
    max_recv_tokens_per_rank: PositiveInt = 1
    """The tokens that a rank has room to receive. Default: `ep` x `max_tokens`, which is the worst case."""
    num_qp_per_rank: PositiveInt = 32
    """The number of GIN contexts. Default: 2 per SM."""
    uses_windows: bool = False
    """Whether the caller's token tensors are NCCL windows, so that no call copies them to or from its own buffers."""


class Features(StrictModel):
    """NCCL EP's upstream fixes, by their commits in NVIDIA/nccl-extensions."""

    sized_at_run_time: bool = True
    """0d22cfa: normal mode sizes its kernels for `max_tokens`, and not for 8192. Default: true from 0.2.0."""
    compiles_low_latency: bool = True
    """8cbf344: low-latency kernels are compiled at run time, for any multiple of 512 as `hidden`. Default: true from
    0.2.0."""
    guards_buffers: bool = True
    """0271aed and e3a8588: in normal mode, a call waits until its peers have finished with the buffers that it writes.
    Default: true from 0.2.0."""
    fits_shared_memory: bool = True
    """70aa291: normal mode uses fewer stages if they do not all fit in shared memory. Default: true from 0.2.0."""
    alternates_signals: bool = True
    """33c183a: consecutive low-latency calls use different GIN signals. Default: true from 0.2.0."""
    fences_combine_stages: bool = True
    """16842cd: low-latency combine fences its reads of shared memory before reusing it. Default: true from 0.2.0."""
    has_64_bit_rank_major_offsets: bool = True
    """361aff75 in NVIDIA/nccl: the rank-major combine computes its offsets in 64 bits. Default: true from 0.2.0."""
    allows_any_token_count: bool = True
    """dd8c389: low-latency mode needs no multiple of 4 token slots. Default: true from 0.2.0."""
    allows_topk_32: bool = True
    """ea81c51: low-latency mode takes a `topk` of up to 32, and not 9. Default: true from 0.2.0."""


NcclEpJob = Job[Options, Features]

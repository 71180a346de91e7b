"""The options and features that a scenario can set for DeepEP V1."""

from pydantic import Field

from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel
from epsim.job.job import Job


class ChunkOptions(StrictModel):
    """The chunk sizes of DeepEP's `Config`."""

    num_max_nvl_chunked_send_tokens: NonNegativeInt | None = None
    """The number of tokens in an NVLink chunk. Default: DeepEP's table for the version and `ep`."""
    num_max_nvl_chunked_recv_tokens: NonNegativeInt | None = None
    """The number of slots in an NVLink ring buffer. Default: the same table."""
    num_max_rdma_chunked_send_tokens: NonNegativeInt | None = None
    """The number of tokens in an RDMA chunk. Default: the same table."""
    num_max_rdma_chunked_recv_tokens: NonNegativeInt | None = None
    """The number of slots in an RDMA ring buffer, which DeepEP rounds up to whole chunks. Default: the same table."""


class Options(ChunkOptions):
    """The arguments of DeepEP V1's `Buffer` and its calls, under DeepEP's own names."""

    dispatch: ChunkOptions = Field(default_factory=ChunkOptions)
    """The chunk options that apply only to dispatch."""
    combine: ChunkOptions = Field(default_factory=ChunkOptions)
    """The chunk options that apply only to combine."""
    num_sms: PositiveInt = 20
    """The number of SMs for the normal kernels, two per channel. Default: 20, or fewer if a rank has fewer."""
    num_worst_tokens: NonNegativeInt = 0
    """If this is above 0, intranode dispatch allocates this many rows and skips the CPU wait."""
    allow_nvlink_for_normal_mode: bool = True
    """False selects the PCIe path of the hybrid-ep branch (PR 375), which sends everything through the NIC."""
    low_latency_mode: bool = False
    """The buffer can be used for low-latency calls. Default: true in low-latency mode."""
    num_nvl_bytes: NonNegativeInt = 0
    """The size of the NVLink buffer. Default: the size hint in normal mode, and 0 in low-latency mode."""
    num_rdma_bytes: NonNegativeInt = 0
    """The size of the RDMA buffer. Default: the size hint."""
    num_qps_per_rank: PositiveInt = 24
    """The number of QPs to each peer. Default: one per local expert, or in normal mode one per SM."""
    allow_nvlink_for_low_latency_mode: bool = True
    """False sends to every other rank by RDMA."""
    allow_mnnvl: bool = False
    """NVSHMEM may use NVLink between hosts. Default: true where NVLink spans hosts."""
    use_fabric: bool = False
    """Memory is shared by fabric handles, not CUDA IPC. Default: the same as `allow_mnnvl`, if the build has it."""
    return_recv_hook: bool = False
    """A low-latency call only sends, and its hook receives."""
    async_finish: bool = False
    """The call returns an event to wait on."""
    use_logfmt: bool = False
    """Low-latency combine sends 10 bits per value."""
    zero_copy: bool = False
    """The experts write straight into low-latency combine's send buffer."""
    enable_shrink: bool = False
    """A low-latency wait that times out masks the silent rank and continues. This needs `low_latency_timeout`."""
    round_scale: bool = False
    """FP8 scales are powers of two. Default: the same as `use_ue8m0`."""
    use_ue8m0: bool = False
    """FP8 scales are returned as UE8M0."""


OPTIONS_OF_MODE = {
    "normal": (
        *ChunkOptions.model_fields,
        "dispatch",
        "combine",
        "num_sms",
        "num_worst_tokens",
        "allow_nvlink_for_normal_mode",
    ),
    "low_latency": (
        "allow_nvlink_for_low_latency_mode",
        "return_recv_hook",
        "use_logfmt",
        "zero_copy",
        "enable_shrink",
    ),
}
"""The options that have an effect in only one mode."""


class Features(StrictModel):
    """DeepEP V1's build switches and upstream fixes. A description starts with the commit or PR that it models."""

    built_with_sm90: bool = True
    """False is the Ampere build (`DISABLE_SM90_FEATURES=1`), with no TMA or FP8. Default: true on Hopper and later."""
    built_with_nvshmem: bool = True
    """False leaves only the intranode kernels. Default: the same as `built_with_sm90`."""
    caller_checks_sm90: bool = True
    """NeMo Automodel PR 1275: the caller skips the RDMA size hint when `is_sm90_compiled()` is false."""
    skip_qp_check_without_rdma: bool = False
    """PR 695: the QP count is checked only if some peer has no P2P mapping."""
    follows_qp_table_layout: bool = False
    """29d31c0 and PR 696: the QP table is indexed as the NVSHMEM in use fills it."""
    low_latency_timeout: bool = True
    """c475ec6: low-latency waits time out after 2e11 cycles. Default: true from 2.1.0."""
    has_use_fabric: bool = True
    """9249c25: the buffer can be shared by fabric handles. Default: true from 2.1.0."""
    has_hidden_3072: bool = True
    """73b6ea4: the low-latency kernels are compiled for hidden size 3072 too. Default: true from 2.1.0."""
    fits_grid_to_sms: bool = True
    """1b92be8: the number of experts per low-latency block follows the GPU's SM count, instead of always being 3."""
    max_topk: PositiveInt = 11
    """The value of `kNumMaxTopK` in the low-latency kernels, which was 9 before 9af0e0d."""
    sglang_wheel: bool = False
    """sgl-deep-ep 0.1.2 or later: low-latency mode has hidden size 3584 and NVFP4, and `max_topk` defaults to 16."""
    atomic_signals: bool = True
    """458cdcb and 2d0cf41: counts, flags and tails are atomics, which adaptive routing cannot deliver early."""
    drains_before_reset: bool = True
    """b65b22e: the notify kernels wait for every QP before their first barrier."""
    publishes_to_cpu_handler: bool = False
    """PR 677: when a CPU thread rings the doorbell, the producer index is written where that thread reads it."""
    nic_per_process: bool = True
    """PR 466: each process in normal mode names its own NIC, so that NVSHMEM does not have to break ties."""
    fills_new_tensors: bool = False
    """The caller has torch's deterministic mode on, with `fill_uninitialized_memory`."""
    efa_patch: bool = False
    """AWS's `setup_deepep_efa.sh` on 567632d: NVSHMEM's CPU proxy and libfabric take the place of IBGDA."""
    fences_combine_stages: bool | None = None
    """d4f41e4: low-latency combine fences its reads of shared memory before reusing it. Default: true from 2.1.0."""
    has_64_bit_offsets: bool | None = None
    """4623c67: offsets into the ring buffers have 64 bits. Default: true from 2.1.0, and with `has_hidden_3072`."""
    nvshmem_clears_ah_attr: bool | None = None
    """llm-d PR 407: NVSHMEM zeroes the attributes of IBGDA's address handle. Default: true from NVSHMEM 3.5.19."""


V1Job = Job[Options, Features]

"""The options and features that a scenario can set for DeepEP V2."""

from typing import Any

from pydantic import model_validator

from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel, VersionString
from epsim.job.job import Job


class Options(StrictModel):
    """The arguments of `ElasticBuffer` and its calls, under DeepEP's own names."""

    num_sms: NonNegativeInt = 0
    """The number of SMs for dispatch and combine. 0 means the default. Default: DeepEP's estimate from link speeds."""
    num_qps: NonNegativeInt = 0
    """The GIN contexts to use, each with a QP to every peer. Default: DeepEP's formula, or for Engram all allocated."""
    num_allocated_qps: PositiveInt = 129
    """The GIN contexts to create. Default: 129, or 65 on ConnectX-8, 11 with `unordered_kernels` and 17 without
    hybrid mode. Engram's is at least `num_qps`, and with `ring_last_batch` it is DeepEP's estimate."""
    num_bytes: NonNegativeInt = 0
    """The size of the GPU buffer. Default: the size hint."""
    allow_hybrid_mode: bool = True
    """A token crosses the network once per NVLink domain, and is forwarded inside the domain."""
    allow_multiple_reduction: bool = True
    """Combine may sum copies on the way, and not only at the end."""
    prefer_overlap_with_compute: bool = True
    """False uses at least 64 SMs, with at most 4 channels per SM."""
    do_expand: bool = False
    """Dispatch writes one row per token and selected local expert, instead of one row per token."""
    do_zero_padding: bool = False
    """The padding between experts in an expanded output is zeroed."""
    do_cpu_sync: bool = True
    """The CPU waits for the token counts, to size the output. Default: true unless `cached_handle` is set."""


class Features(StrictModel):
    """DeepEP V2's build settings and upstream fixes. A description starts with the commit or PR that it models."""

    ring_last_get: bool = False
    """PR 752: Engram holds back each QP's first get, posts it last, and rings the doorbell with it."""
    ring_last_sequence_number: bool = False
    """PR 751 (not merged): Engram counts each QP's gets, and rings the doorbell with the highest-numbered one."""
    ring_last_batch: bool = False
    """PR 763: Engram's kernel is rewritten, and each warp rings the doorbell with its last batch of gets. It replaces
    the two fixes above. Default: true from 2.5.0."""
    fences_direct_barrier: bool = False
    """PR 715 and PR 763: across NVLink domains, the direct kernels fence their NVLink stores before they signal the
    barrier by RDMA. It is also accepted as `fence_before_gin_barrier`. Default: true from 2.5.0."""
    estimates_sms_for_combine: bool = False
    """PR 763: the SM estimate covers combine too, and assumes slower SMs. Default: true from 2.5.0."""
    max_local_experts: PositiveInt = 256
    """PR 763: the workspace has room for this many experts per rank. Default: 256, or 512 from 2.5.0."""
    requires_gdaki: bool = False
    """PR 763: GDAKI is the only GIN backend that is accepted. Default: true from 2.5.0 without `unordered_kernels`."""
    unordered_kernels: bool = False
    """amazon-contributing/DeepEP, and its port to 2.5 in whn09/DeepEP: the hybrid kernels count what has arrived, so
    they need no ordered delivery. They use EFA-GDA where it exists, unless `NCCL_GIN_TYPE` is set."""
    strict_ordering: bool = True
    """099d5f2: the window is registered without PCIe relaxed ordering, so a signal cannot pass its data."""
    honours_disable_gin: bool = True
    """5616959: with `EP_DISABLE_GIN=1`, DeepEP does not check that GIN is available."""
    built_with_nccl: VersionString | None = None
    """The NCCL version that DeepEP was compiled against, if it differs from the one that is loaded."""
    nvcc_version: VersionString | None = None
    """The version of the nvcc that compiles the kernels at run time. It is checked only if it is set."""
    has_64_bit_bulk_size: bool = False
    """PR 692 (not merged): the kernel that zeroes the padding also compiles for Blackwell with CUDA before 13.1."""

    @model_validator(mode="before")
    @classmethod
    def _accept_other_name_of_fence(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and "fence_before_gin_barrier" in given):
            return given
        if "fences_direct_barrier" in given:
            raise ValueError("fence_before_gin_barrier is another name for fences_direct_barrier, so set only one")
        renamed = dict(given)
        renamed["fences_direct_barrier"] = renamed.pop("fence_before_gin_barrier")
        return renamed


V2Job = Job[Options, Features]

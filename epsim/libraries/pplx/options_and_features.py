"""The options and features that a scenario can set for pplx-garden."""

from typing import Literal

from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel
from epsim.job.job import Job

BENCHMARK_PRIVATE_TOKENS = 256


class Options(StrictModel):
    """The arguments of `P2PAllToAll`."""

    nets_per_gpu: PositiveInt = 1
    """The most NICs that a rank uses. Default: as many of its GPU's own as the library supports."""
    node_size: PositiveInt = 8
    """The number of ranks in `node_group`, which store into each other's memory. With 1, all tokens go by RDMA.
    Default: the largest of 8, 4, 2 and 1 for which every group is on one host's NVLink."""
    max_private_tokens: NonNegativeInt | Literal["auto"] = BENCHMARK_PRIVATE_TOKENS
    """The tokens that a rank may send to each peer before it knows the counts. The rest take a second round. 256 is
    what the library's benchmark passes. `auto` stands for `None`, which gives up to 1.2 times the mean."""
    expert_padding: PositiveInt = 1
    """The multiple of rows to which each expert's tokens are padded. It affects only the buffers' size."""


class Features(StrictModel):
    """pplx-garden's build switches and upstream fixes, and the property of the host that those fixes depend on."""

    built_for_gpu: bool = True
    """`a2a-kernels/build.rs` lists the GPU's architecture. As published, it lists only sm_90a and sm_100a."""
    kernel_has_dma_buf: bool = True
    """The hosts run Linux 5.12 or later, whose RDMA stack accepts DMA-BUF."""
    checks_kernel_for_dma_buf: bool = True
    """f62aac5: the library uses DMA-BUF only on Linux 5.12 or later. Default: true from 2025.11.19."""
    allocates_rdma_capable: bool = True
    """f84bc41: the buffers are allocated as capable of GPUDirect RDMA, which registering them without DMA-BUF needs.
    Default: true from 2025.12.25."""


PplxJob = Job[Options, Features]

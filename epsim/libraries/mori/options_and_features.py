"""The options and features that a scenario can set for MORI-EP."""

from typing import Annotated, Literal

from pydantic import Field

from epsim.formats.validation import NonNegativeInt, PositiveInt, StrictModel
from epsim.job.job import Job

KernelType = Literal["IntraNode", "IntraNodeLL", "InterNodeV1", "InterNodeV1LL"]


class Options(StrictModel):
    """The fields of `EpDispatchCombineConfig`. Its `max_num_inp_token_per_rank` is `workload.max_tokens`."""

    kernel_type: KernelType = "IntraNode"
    """The kernels. Default: `IntraNode` in one node, and otherwise `InterNodeV1`, or `InterNodeV1LL` in low latency."""
    block_num: PositiveInt = 128
    """The number of blocks of the main kernel. Default: 96 for `InterNodeV1`, 256 for `InterNodeV1LL`, or else 128."""
    rdma_block_num: NonNegativeInt = 0
    """How many of those blocks handle other nodes' tokens. Default: 2/3 for `InterNodeV1`, 1/2 for `InterNodeV1LL`."""
    warp_num_per_block: Annotated[PositiveInt, Field(le=16)] = 16
    """The number of warps, of 64 lanes each, per block. Default: 8 for the internode kernels, and otherwise 16."""
    num_qp_per_pe: Annotated[PositiveInt, Field(le=64)] = 1
    """The number of QPs to each peer. Default: the number of ports per NIC."""
    use_external_inp_buf: bool = True
    """Whether an intranode combine pushes from the caller's tensor. If false, peers read MORI's buffer (zero copy)."""
    max_token_type_size: Literal[2, 4] = 2
    """The bytes per element that the buffers are sized for."""
    max_total_recv_tokens: NonNegativeInt = 0
    """The number of tokens that a rank's receive buffers are sized for. With 0, it is `ep` x `max_tokens`."""


class Features(StrictModel):
    """MORI's build switches and upstream fixes."""

    asserts_receive_fits: bool = True
    """Dispatch asserts that each token has a slot, unless built with `NDEBUG`. Default: false only for `IntraNode`."""
    checks_combine_indices: bool = True
    """PR 546: combine refuses indices that do not have a row per dispatched token. The release 1.2.2 lacks this."""


MoriJob = Job[Options, Features]

"""Which kernels a MORI job runs, and how its ranks form nodes."""

import numpy as np

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.mori.options_and_features import MoriJob

WARP_SIZE = 64
CHUNK_TOKENS = WARP_SIZE
"""The internode kernels send tokens in chunks, with one lane per token."""
SAFE_MAX_TOKENS = 256
"""The smallest `max_tokens` that gave correct output in the report of sgl-project/sglang issue 27194."""


def ranks_per_node(job: MoriJob) -> int:
    """Returns MORI's `gpu_per_node`, which is the number of ranks on the first node."""
    return int(np.count_nonzero(job.topology.node == job.topology.node[0]))


def num_nodes(job: MoriJob) -> int:
    return ceil_div(job.workload.ep, ranks_per_node(job))


def is_internode(job: MoriJob) -> bool:
    """Returns whether the job runs the kernels that can use RDMA. They also run within one node."""
    return job.options.kernel_type.startswith("InterNode")


def is_low_latency(job: MoriJob) -> bool:
    return job.options.kernel_type.endswith("LL")


def num_chunks(job: MoriJob) -> int:
    return ceil_div(job.workload.tokens, CHUNK_TOKENS)


def main_kernel_cus(job: MoriJob) -> int:
    """Returns the CUs that the main kernel takes. A CU can hold several blocks."""
    return min(job.options.block_num, job.topology.num_sms)

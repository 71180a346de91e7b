"""hybrid-ep's main buffers (`csrc/hybrid_ep/buffer/intranode.cu`). Its RDMA staging buffers are left out."""

from epsim.libraries.hybrid_ep.kernel_config import domain_size, padded_tokens
from epsim.libraries.hybrid_ep.options_and_features import HybridJob


def buffer_bytes(job: HybridJob) -> int:
    """Returns the size of buffers that can hold every rank's tokens.

    Dispatch reuses combine's token and probability buffers.
    """
    shape = job.workload
    value_bytes, scale_bytes = 2 * shape.hidden, shape.hidden // 32
    probability_bytes = 4 * shape.local_experts * domain_size(job)
    return padded_tokens(job) * shape.ep * (value_bytes + probability_bytes + scale_bytes)

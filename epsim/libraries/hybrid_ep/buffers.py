"""hybrid-ep's main buffers (`csrc/hybrid_ep/buffer/intranode.cu`). Its RDMA staging buffers are left out."""

from epsim.libraries.hybrid_ep.layout import domain_size, padded_tokens
from epsim.libraries.hybrid_ep.settings import HybridJob


def buffer_bytes(job: HybridJob) -> int:
    """Every rank's tokens could come to one. Dispatch reuses combine's token and probability buffers."""
    shape = job.workload
    tokens, probabilities, scales = 2 * shape.hidden, 4 * shape.local_experts * domain_size(job), shape.hidden // 32
    return padded_tokens(job) * shape.ep * (tokens + probabilities + scales)

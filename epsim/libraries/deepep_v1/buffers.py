"""DeepEP V1's message and buffer sizes (`csrc/legacy/config.hpp`)."""

from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.sizes import round_up

HEADER_BYTES = 16
ALIGNMENT_BYTES = 128


def low_latency_layout_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """Two sets of send, receive and signal areas."""
    scale_bytes = 4 * (hidden // 128)
    dispatch = HEADER_BYTES + max(2 * hidden, hidden + scale_bytes)
    combine = 2 * hidden + scale_bytes
    send = max(max_tokens * dispatch, experts * max_tokens * combine)
    receive = experts * max_tokens * max(dispatch, combine)
    return 2 * (send + receive + round_up(4 * experts, ALIGNMENT_BYTES))


def low_latency_rdma_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """`get_low_latency_rdma_size_hint`, which adds a unit even to a size that is aligned."""
    return (low_latency_layout_bytes(max_tokens, hidden, experts) // ALIGNMENT_BYTES + 1) * ALIGNMENT_BYTES


def buffer_bytes(job: V1Job) -> int:
    return job.options.num_rdma_bytes

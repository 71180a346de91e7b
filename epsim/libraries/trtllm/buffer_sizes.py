"""The workspace size of TensorRT-LLM's one-sided all-to-all. It is estimated from the design, not from the source."""

from epsim.libraries.trtllm.options_and_features import TrtllmJob


def buffer_bytes(job: TrtllmJob) -> int:
    """Returns the size of one slot per phase for every token that any rank may send.

    A dispatch slot also holds the token's expert indices and weights.
    """
    shape = job.workload
    return shape.ep * shape.max_tokens * (shape.hidden_bytes + shape.scale_bytes + 8 * shape.topk + 2 * shape.hidden)

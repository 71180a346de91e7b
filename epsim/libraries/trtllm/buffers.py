"""The workspace of TensorRT-LLM's one-sided all-to-all: an estimate from its design, not its own size function."""

from epsim.libraries.trtllm.settings import TrtllmJob


def buffer_bytes(job: TrtllmJob) -> int:
    """A slot in each phase for every token that any rank may send, with its experts and weights in dispatch."""
    shape = job.workload
    return shape.ep * shape.max_tokens * (shape.hidden_bytes + shape.scale_bytes + 8 * shape.topk + 2 * shape.hidden)

"""The tensors that an all-gather and a reduce-scatter need. NCCL's own channel buffers are left out."""

from epsim.libraries.nccl_agrs.options_and_features import AgRsJob


def gathered_token_bytes(job: AgRsJob) -> int:
    """Returns the size of one token in dispatch. Each selected expert has a 4-byte index and a 4-byte weight."""
    shape = job.workload
    return shape.hidden_bytes + shape.scale_bytes + (8 * shape.topk if job.options.gather_topk else 0)


def buffer_bytes(job: AgRsJob) -> int:
    """Returns the size of dispatch's output and of combine's input. Each has a row for every token of every rank."""
    shape = job.workload
    return shape.ep * shape.tokens * (gathered_token_bytes(job) + 2 * shape.hidden)

"""The tensors that a plain all-to-all allocates. NCCL's own channel buffers are left out."""

from epsim.libraries.nccl.options_and_features import NcclJob


def buffer_bytes(job: NcclJob) -> int:
    """Returns the size of combine's send and receive tensors under an even load.

    Each has one BF16 row per token and selected expert.
    """
    shape = job.workload
    return 2 * shape.tokens * shape.topk * 2 * shape.hidden

"""The tensors that a plain all-to-all allocates. NCCL's own channel buffers are left out."""

from epsim.libraries.nccl.settings import NcclJob


def buffer_bytes(job: NcclJob) -> int:
    """Combine's send and receive tensors under an even load, with a BF16 row for each token and expert."""
    shape = job.workload
    return 2 * shape.tokens * shape.topk * 2 * shape.hidden

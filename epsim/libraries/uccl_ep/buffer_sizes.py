"""UCCL-EP's buffer sizes (`include/ep_config.hpp`). Those of normal mode are DeepEP V1's."""

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v1 import buffer_sizes as v1
from epsim.libraries.uccl_ep.kernel_config import kernel_job
from epsim.libraries.uccl_ep.options_and_features import UcclJob


def low_latency_layout_bytes(job: UcclJob) -> int:
    """Returns the size of two signal, two send and two receive areas. A slot of combine has no room for scales."""
    shape = job.workload
    dispatch_bytes, combine_bytes = v1.HEADER_BYTES + 2 * shape.hidden, 2 * shape.hidden
    send_bytes = shape.max_tokens * max(dispatch_bytes, shape.experts * combine_bytes)
    receive_bytes = shape.experts * shape.max_tokens * dispatch_bytes
    return 2 * (round_up(4 * shape.experts, v1.ALIGNMENT_BYTES) + send_bytes + receive_bytes)


def size_hints_bytes(job: UcclJob) -> tuple[int, int]:
    """Returns `num_nvl_bytes` and `num_rdma_bytes` as callers compute them."""
    if job.workload.mode == "low_latency":
        return 0, round_up(low_latency_layout_bytes(job) + 1, v1.ALIGNMENT_BYTES)
    return v1.size_hints_bytes(kernel_job(job))


def buffer_bytes(job: UcclJob) -> int:
    return job.options.num_nvl_bytes + job.options.num_rdma_bytes

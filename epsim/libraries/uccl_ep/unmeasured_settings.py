"""The settings of UCCL-EP that change its times, and that the calibration's measurements do not cover."""

from collections.abc import Iterator

from epsim.libraries.uccl_ep.kernel_config import counts_at_receiver, crosses_nodes, is_amd, uses_tma
from epsim.libraries.uccl_ep.options_and_features import UcclJob


def why_extrapolated(job: UcclJob) -> Iterator[str]:
    if not (uses_tma(job) or is_amd(job)):
        yield "its build without TMA was not measured on NVIDIA GPUs"
    if not crosses_nodes(job):
        return
    if job.topology.stages_through_host:
        yield "its RDMA buffer moves to host memory without GPUDirect, which was not measured"
    if any(name.startswith("UCCL_IB_MAX_INFLIGHT") for name in job.stack.env):
        yield "no measurement states other limits on the commands in flight than the library's own"
    if counts_at_receiver(job) and job.workload.mode == "normal" and job.options.num_sms not in range(20, 33):
        yield "on EFA, the cost of its counters in host memory was measured only with 24 SMs"

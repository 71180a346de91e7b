"""The settings of NCCL EP that no measurement covers."""

from collections.abc import Iterator

from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared import nccl_gin


def why_extrapolated(job: NcclEpJob) -> Iterator[str]:
    """Yields each setting of the job for which NCCL EP was not measured."""
    is_normal, num_domains = job.workload.mode == "normal", kernel_config.num_domains(job)
    backend = nccl_gin.backend(job) if num_domains > 1 else None
    if job.workload.dispatch_dtype != "bf16":
        yield "NCCL EP was measured with BF16 only"
    if is_normal and num_domains != 2:
        yield "NCCL EP's high-throughput kernels were measured on two nodes only"
    if is_normal and job.options.uses_windows:
        yield "NCCL EP was not measured with the caller's own windows"
    if not is_normal and kernel_config.is_rank_major(job):
        yield "NCCL EP's rank-major layout was not measured, and the caller's own sum before combine is left out"
    if backend == "efa-gda" or (backend == "proxy" and not (is_normal and nccl_gin.needs_plugin(job))):
        yield f"this mode of NCCL EP was not measured with GIN's {backend} backend on this network"

"""What pplx-garden prints when a run fails. It has no timeout, so a hang prints nothing."""

from epsim.libraries.log_patterns import Explanation, KnownMessage, LogPatterns
from epsim.libraries.shared import torch_log_patterns as torch

_MESSAGES = (
    KnownMessage(
        texts=("Failed to create GDR copy handle", "Failed to pin GDR buffer", "Failed to map GDR buffer"),
        role="cause",
        explanation=Explanation(
            id="pplx-gdrcopy-unusable",
            message="pplx-garden's CPU worker signals the GPU through GDRCopy, which could not be used",
            check="Look for /dev/gdrdrv, both on the host and in the container.",
            fix="Load the gdrdrv module, and pass /dev/gdrdrv into the container.",
        ),
    ),
    KnownMessage(
        texts=("Not enough CPUs in device group for cuda:",),
        role="cause",
        explanation=Explanation(
            id="pplx-too-few-cores",
            message="pplx-garden pins three threads per GPU, and the GPU's NUMA node has too few physical cores",
            check="Divide the physical cores of each NUMA node in lscpu by the number of its GPUs.",
            fix="Give the machine at least three physical cores per GPU on each NUMA node.",
        ),
    ),
    KnownMessage(
        texts=("context: fi_mr_regattr",),
        role="cause",
        explanation=Explanation(
            id="pplx-efa-registration-failed",
            message="libfabric could not register one of pplx-garden's buffers with an EFA NIC",
            check="Check that uname -r gives 5.12 or later, or that a peer-memory module is loaded.",
            fix="Enable GPUDirect RDMA. Before Linux 5.12, also use pplx-garden from f84bc41 (2025.12.25).",
        ),
    ),
    KnownMessage(
        texts=("fabric-lib transfer error",),
        role="secondary",
        explanation=Explanation(
            id="pplx-write-failed",
            message="an earlier RDMA write of pplx-garden ended with an error, as it does if a peer or a link has died",
            check="Look for a rank that ended first, and at the error counters of the NICs.",
            fix=torch.READ_OTHER_LOGS,
        ),
    ),
)

LOG_PATTERNS = LogPatterns(
    messages=(*_MESSAGES, *torch.KERNEL_ERRORS, torch.WATCHDOG_TIMEOUT),
    package_names=("pplx_garden", "fabric_lib"),
)

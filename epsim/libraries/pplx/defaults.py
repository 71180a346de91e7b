"""The settings that epsim chooses for pplx-garden where a scenario leaves them out."""

import math

from packaging.version import Version

from epsim.libraries.pplx.nic_sharing import nics_in_use, nics_per_gpu, supported_nic_counts
from epsim.libraries.pplx.options_and_features import PplxJob
from epsim.libraries.shared.connectivity import group_sizes

VERSIONS = ("2025.11.5", "2025.11.19", "2025.12.25", "2026.5.27")
"""The repository states no version, so these are the dates of b3c4b59, f62aac5, f84bc41 and 2446003."""
NODE_SIZES = (1, 2, 4, 8)


def largest_node_size(job: PplxJob) -> int:
    """Returns the largest supported size that divides the ranks into groups that are each on one host's NVLink."""
    return math.gcd(max(NODE_SIZES), job.topology.nvlink_domain_size, *group_sizes(job.topology.node))


def apply_defaults(job: PplxJob) -> PplxJob:
    """Returns the job with the fixes of its version, and with each rank striping over the NICs that it uses."""
    available = nics_per_gpu(job)
    job = (
        job.fill_dtype("bf16" if job.workload.hidden % 128 else "fp8")
        .fill_features(
            checks_kernel_for_dma_buf=job.stack.version >= Version("2025.11.19"),
            allocates_rdma_capable=job.stack.version >= Version("2025.12.25"),
        )
        .fill_options(
            node_size=largest_node_size(job),
            nets_per_gpu=max((count for count in supported_nic_counts(job) if count <= available), default=1),
        )
    )
    if available <= 1:
        return job
    num_used, all_nics = nics_in_use(job), range(job.topology.nics_per_node)
    usable = tuple(nic for nic in all_nics if nic % available < num_used) if num_used < available else None
    return job.using_paths(stripes_over_nics=True, usable_nics=usable)

"""Which build of UCCL-EP a job runs, and that job as DeepEP V1's kernels see it."""

from dataclasses import dataclass

from epsim.job.job import Job
from epsim.job.time_model_constants import Constant
from epsim.libraries.deepep_v1 import options_and_features as v1
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_rdma_bytes
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.uccl_ep.options_and_features import UcclJob


@dataclass(frozen=True, kw_only=True)
class _KernelJob(Job[v1.Options, v1.Features]):
    """A job of DeepEP V1 that reads its constants through UCCL-EP's job, so that a fit sees them."""

    original: UcclJob

    def constant(self, constant: Constant) -> float:
        return self.original.constant(constant)


def kernel_job(job: UcclJob) -> v1.V1Job:
    """Returns the job for V1's programs, sizes and rules. UCCL-EP's kernels and default chunks are those of 1.2.1."""
    shape, options = job.workload, dict(job.options)
    if shape.mode == "low_latency":
        # The race checker places tokens by V1's layout, whose slots are slightly larger.
        options["num_rdma_bytes"] = low_latency_rdma_bytes(shape.max_tokens, shape.hidden, shape.experts)
    features = v1.Features(
        built_with_sm90=uses_tma(job), low_latency_timeout=False, has_use_fabric=False, has_hidden_3072=False
    )
    return _KernelJob(
        topology=job.topology,
        workload=shape,
        stack=job.stack,
        options=v1.Options.model_construct(**options),
        features=features,
        stated=job.stated,
        calibration=job.calibration,
        original=job,
    )


def is_amd(job: UcclJob) -> bool:
    return job.topology.gpu.vendor == "amd"


def uses_tma(job: UcclJob) -> bool:
    """Returns whether the build has the SM90 features, which those for AMD GPUs and for Ampere leave out."""
    return job.topology.gpu.sm_version >= 90


def crosses_nodes(job: UcclJob) -> bool:
    return job.topology.num_nodes > 1


def counts_at_receiver(job: UcclJob) -> bool:
    """Returns whether the build for EFA runs across nodes. Its receiving proxies stand in for atomics and order."""
    network = job.topology.network
    return crosses_nodes(job) and network.rdma and not (network.atomics and network.ordered_delivery)


def needs_strict_flow_control(job: UcclJob) -> bool:
    """Returns whether traffic crosses NICs such as Thor 2 and Pollara, for which UCCL-EP advises lower limits."""
    network = job.topology.network
    return crosses_nodes(job) and network.rdma and not (network.mlx5_queues or counts_at_receiver(job))


def forwarder_warps(job: UcclJob) -> int:
    """Returns the number of forwarder warps that combine has per destination node. They total 16, and not V1's 24."""
    return max(16 * RANKS_PER_NODE // job.workload.ep, 1)

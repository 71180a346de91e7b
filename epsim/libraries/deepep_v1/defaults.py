"""What a careful operator would choose for DeepEP V1."""

from dataclasses import replace

from epsim.libraries import nvshmem
from epsim.libraries.deepep_v1.buffers import low_latency_rdma_bytes
from epsim.libraries.deepep_v1.settings import V1Job


def complete(job: V1Job) -> V1Job:
    topology, shape = job.topology, job.workload
    if len(usable := nvshmem.usable_nics(job)) < topology.nics_per_node:
        job = replace(job, topology=topology.using_nics(usable))
    depth = min(max(2 * (shape.max_tokens + 1), 1024), nvshmem.QP_DEPTHS[-1])
    return (
        job.fill_features(low_latency_timeout=job.stack.version.major >= 2)
        .fill_dtype("fp8")
        .fill_env(NVSHMEM_QP_DEPTH=str(depth))
        .fill_options(
            allow_mnnvl=topology.nvlink_spans_nodes,
            num_qps_per_rank=max(shape.local_experts, 1),
            num_rdma_bytes=low_latency_rdma_bytes(shape.max_tokens, shape.hidden, shape.experts),
        )
    )

"""How epsim's kernels run in the place of DeepEP V1 on a GPU."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.libraries.deepep_v1 import kernel_config, transport
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.gpu_backend_settings import GpuBackendSettings, IbgdaRequest, RingSize, Startup


def _startup(job: V1Job) -> Startup:
    features = job.features
    asks_for_size_hint = "num_rdma_bytes" not in job.stated.stack.options and (
        features.built_with_sm90 or not features.caller_checks_sm90
    )
    return Startup(
        nvshmem=str(job.stack.nvshmem) if features.built_with_nvshmem else None,
        portable=not features.built_with_sm90,
        fabric_handle="required" if job.options.use_fabric else "unused",
        asks_for_rdma=asks_for_size_hint
        or kernel_config.kernel_path(job) != "intranode"
        or job.options.low_latency_mode,
    )


def _why_needs_real_nics(job: V1Job) -> str | None:
    stack = job.stated.stack
    if "nic_per_process" in stack.features or "NVSHMEM_ENABLE_NIC_PE_MAPPING" in stack.env:
        return "only the simulator and real NICs follow a choice of NIC"
    if "NVSHMEM_IBGDA_NIC_HANDLER" in stack.env:
        return "only the simulator and real NICs follow NVSHMEM_IBGDA_NIC_HANDLER"
    return None


def _why_unsupported(job: V1Job) -> str | None:
    if job.stated.fault and job.options.enable_shrink:
        return "a GPU run cannot mask a rank that does not answer"
    return None


def _p2p_groups(job: V1Job) -> Ints:
    if job.workload.mode == "low_latency":
        return transport.p2p_group_ids(job)
    path = kernel_config.kernel_path(job)
    if path == "intranode" and job.options.use_fabric and job.topology.nvlink_spans_nodes:
        return job.topology.peer_domain
    return np.arange(job.workload.ep) if path == "pcie" else job.topology.node


def _ring_size(job: V1Job) -> RingSize:
    chunks = kernel_config.chunk_config(job, "dispatch")
    return RingSize(chunk_tokens=chunks.nvl_send, capacity_tokens=chunks.nvl_recv)


def _ibgda_request(job: V1Job) -> IbgdaRequest | None:
    if kernel_config.kernel_path(job) == "intranode":
        return None
    return IbgdaRequest(
        env={
            "NVSHMEM_IB_ENABLE_IBGDA": "1",
            "NVSHMEM_IBGDA_NUM_RC_PER_PE": str(job.options.num_qps_per_rank),
            "NVSHMEM_DISABLE_P2P": "0" if job.options.allow_nvlink_for_low_latency_mode else "1",
        },
        qps_per_peer=job.options.num_qps_per_rank,
        checks_only_with_rdma=job.features.skip_qp_check_without_rdma,
    )


GPU_BACKEND_SETTINGS = GpuBackendSettings(
    startup=_startup,
    failures={
        "fabric-not-permitted": "gpu-fabric-handle",
        "needs-nvshmem": "gpu-no-rdma",
        "rdma-hint-without-nvshmem": "gpu-no-rdma",
        "sm90-check-misses-build": "gpu-no-rdma",
        "qp-check-without-rdma": "gpu-qp-check",
        "too-few-qps": "gpu-qp-check",
        "peer-needs-rdma": "gpu-rank-failed",
    },
    build_features=("built_with_sm90", "built_with_nvshmem"),
    runs_across_nodes=True,
    fault_deadline_s=transport.TIMEOUT_S,
    why_unsupported=_why_unsupported,
    why_needs_real_nics=_why_needs_real_nics,
    p2p_groups=_p2p_groups,
    signals_can_overtake=transport.signals_can_overtake,
    ring_size=_ring_size,
    ibgda_request=_ibgda_request,
)

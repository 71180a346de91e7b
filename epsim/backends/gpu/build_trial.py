"""How a job is acted out on a machine: the build, the steps of the library's start, and the exchange."""

import math

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import fault_injection
from epsim.backends.gpu.buffer_layout import MAX_CHUNK_TOKENS, LowLatencyLayout, NormalLayout
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import QpCheck, SoftwareNicSettings, Startup, Trial
from epsim.job.constants import EFFICIENCY
from epsim.job.job import AnyJob
from epsim.libraries.deepep_v1 import config, transport

THREADS_PER_SM = 1024
_NIC_GBYTES_S_PER_SM = 12.5  # A quarter of an SM's copy rate, since a warp moves only one QP's bytes.
_CHUNK_TOKENS, _RING_TOKENS = 8, 256  # For libraries that have no such options.


def startup_of(job: AnyJob) -> Startup:
    match job.stack.library:
        case "deepep-v1":
            features = job.features
            asks_for_hint = "num_rdma_bytes" not in job.stated.stack.options and (
                features.built_with_sm90 or not features.caller_checks_sm90
            )
            return Startup(
                nvshmem=str(job.stack.nvshmem) if features.built_with_nvshmem else None,
                portable=not features.built_with_sm90,
                fabric_handle="required" if job.options.use_fabric else "unused",
                asks_for_rdma=asks_for_hint or config.path(job) != "intranode" or job.options.low_latency_mode,
            )
        case "hybrid-ep" if not job.features.fabric_fallback:
            return Startup(nvshmem=None, fabric_handle="required")
        case "hybrid-ep" if not job.stack.switch("USE_MNNVL", default=True):
            return Startup(nvshmem=None)
        case "hybrid-ep" | "deepep-v2":
            return Startup(nvshmem=None, fabric_handle="tried")
    raise UnavailableError(f"The GPU kernels stand in for DeepEP and hybrid-ep, not for {job.stack.library}.")


def p2p_groups(job: AnyJob) -> Ints:
    """Equal for the ranks that reach each other without a NIC."""
    if job.stack.library != "deepep-v1":
        return job.topology.node
    if job.workload.mode == "low_latency":
        return transport.mapped_peers(job)
    return np.arange(job.workload.ep) if config.path(job) == "pcie" else job.topology.node


def emulates_nics(job: AnyJob, machine: Machine) -> bool:
    """Whether the job has NICs that are not this machine's own."""
    return all(job.topology.nics) and (not machine.num_nics or job.topology.num_nodes != machine.num_hosts)


def nvshmem_settings(job: AnyJob, machine: Machine) -> dict[str, str]:
    """What DeepEP's low-latency buffer exports before it starts NVSHMEM."""
    if job.workload.mode != "low_latency" or emulates_nics(job, machine):
        return {}
    return {
        "NVSHMEM_IB_ENABLE_IBGDA": "1",
        "NVSHMEM_IBGDA_NUM_RC_PER_PE": str(job.options.num_qps_per_rank),
        "NVSHMEM_DISABLE_P2P": str(int(not job.options.allow_nvlink_for_low_latency_mode)),
    }


def paced_nic(job: AnyJob, *, max_sms: int, qps_per_peer: int) -> SoftwareNicSettings:
    """At the rate of a GPU's share of the NICs, and the latency from the first rank to the last."""
    topology = job.topology
    gbytes_s = topology.gbit_per_gpu / 8 * job.constant(EFFICIENCY["network"])
    route = topology.routes(np.array([0]), np.array([topology.num_ranks - 1]), np.array([True]))
    return SoftwareNicSettings(
        gbytes_s=gbytes_s,
        latency_us=float(topology.links.latency_us[route].sum()),
        num_sms=max(min(math.ceil(gbytes_s / _NIC_GBYTES_S_PER_SM), max_sms), 1),
        qps_per_peer=qps_per_peer,
    )


def build_trial(job: AnyJob, machine: Machine) -> Trial:
    workload, groups = job.workload, p2p_groups(job)
    if workload.dispatch_dtype not in ("bf16", "fp8"):
        raise UnavailableError(
            f"The GPU kernels dispatch 'bf16' or 'fp8', not {workload.dispatch_dtype!r}. "
            "Change workload.dispatch_dtype, or use the simulator."
        )
    low_latency, emulated = workload.mode == "low_latency", emulates_nics(job, machine)
    num_sms, nic, qp_check = machine.sms_per_rank(workload.ep), None, None
    if emulated and np.ptp(groups):
        wanted = workload.local_experts if low_latency else job.options.num_sms
        nic = paced_nic(job, max_sms=num_sms // 4, qps_per_peer=max(min(wanted, THREADS_PER_SM // workload.ep), 1))
        num_sms -= nic.num_sms
    if low_latency:
        qp_check = QpCheck(
            only_with_rdma=job.features.skip_qp_check_without_rdma,
            num_emulated_qps=job.options.num_qps_per_rank if emulated else None,
        )
    trial = Trial(
        shape=_shape(job, num_sms),
        topk_idx=job.routing.topk_idx.tolist(),
        seed=workload.seed,
        p2p_groups=groups.tolist(),
        nic=nic,
        qp_check=qp_check,
    )
    return fault_injection.injected(trial, job.stated.fault)


def _shape(job: AnyJob, max_sms: int) -> LowLatencyLayout | NormalLayout:
    workload = job.workload
    sizes = LowLatencyLayout(
        ep=workload.ep,
        max_tokens=max(workload.max_tokens, 1),
        hidden=workload.hidden,
        experts=workload.experts,
        topk=workload.topk,
        use_fp8=workload.dispatch_dtype == "fp8",
    )
    if workload.mode == "low_latency":
        return sizes
    chunk_tokens, ring_tokens = _CHUNK_TOKENS, _RING_TOKENS
    if job.stack.library == "deepep-v1":
        chunks = config.chunks(job, "dispatch")
        chunk_tokens, ring_tokens = min(max(chunks.nvl_send, 1), MAX_CHUNK_TOKENS), chunks.nvl_recv
    return NormalLayout(
        **vars(sizes),
        num_channels=min(job.options.num_sms, max_sms) // 2,
        chunk_tokens=chunk_tokens,
        num_stages=ring_tokens // chunk_tokens,
    )

"""Turns a job into a trial: the buffer layout, routes, software NIC and faults that the rank processes run."""

import math

import numpy as np

from epsim import libraries
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import fault_injection
from epsim.backends.gpu.buffer_layout_and_limits import MAX_CHUNK_TOKENS, LowLatencyLayout, NormalLayout
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import QpCheck, SoftwareNicSettings, Trial
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import EFFICIENCY
from epsim.libraries.gpu_backend_settings import GpuBackendSettings, Startup

THREADS_PER_SM = 1024
_NIC_GBYTES_S_PER_SM = 12.5  # This is a quarter of an SM's copy rate, since one warp moves all the bytes of a QP.


def backend_settings(job: AnyJob) -> GpuBackendSettings:
    """Returns how the kernels run in place of the job's library. Raises `UnavailableError` if they cannot."""
    if backend := libraries.find(job.stack.library).gpu:
        return backend
    supported = ", ".join(library.name for library in libraries.find_all() if library.gpu)
    raise UnavailableError(f"epsim has GPU kernels for {supported}, and not for {job.stack.library}.")


def library_startup(job: AnyJob) -> Startup:
    return backend_settings(job).startup(job)


def emulates_nics(job: AnyJob, machine: Machine) -> bool:
    """Returns whether the job has NICs that this machine lacks, so that software NICs must take their place."""
    return all(job.topology.nics) and (not machine.num_nics or job.topology.num_nodes != machine.num_hosts)


def nvshmem_settings(job: AnyJob, machine: Machine) -> dict[str, str]:
    """Returns the variables that the library exports before it starts NVSHMEM. Software NICs need none."""
    request = backend_settings(job).ibgda_request(job)
    return dict(request.env) if request and not emulates_nics(job, machine) else {}


def software_nic_settings(job: AnyJob, *, max_sms: int, qps_per_peer: int) -> SoftwareNicSettings:
    """Returns a NIC with one GPU's share of the NICs' rate, and the latency from the first rank to the last."""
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
    """Raises `UnavailableError` if the kernels lack the job's library or data type."""
    workload, backend = job.workload, backend_settings(job)
    if workload.dispatch_dtype not in ("bf16", "fp8"):
        raise UnavailableError(
            f"The GPU kernels dispatch 'bf16' or 'fp8', not {workload.dispatch_dtype!r}. "
            "Change workload.dispatch_dtype, or use the simulator."
        )
    groups, emulated = backend.p2p_groups(job), emulates_nics(job, machine)
    num_sms, nic, qp_check = machine.sms_per_rank(workload.ep), None, None
    if emulated and np.ptp(groups):
        wanted_qps = workload.local_experts if workload.mode == "low_latency" else job.options.num_sms
        qps_per_peer = max(min(wanted_qps, THREADS_PER_SM // workload.ep), 1)
        nic = software_nic_settings(job, max_sms=num_sms // 4, qps_per_peer=qps_per_peer)
        num_sms -= nic.num_sms
    if request := backend.ibgda_request(job):
        qp_check = QpCheck(
            only_with_rdma=request.checks_only_with_rdma, num_emulated_qps=request.qps_per_peer if emulated else None
        )
    trial = Trial(
        layout=_buffer_layout(job, backend, num_sms),
        topk_idx=job.routing.topk_idx.tolist(),
        seed=workload.seed,
        p2p_groups=groups.tolist(),
        nic=nic,
        qp_check=qp_check,
    )
    return fault_injection.inject_faults(trial, job.stated.fault, backend)


def _buffer_layout(job: AnyJob, backend: GpuBackendSettings, max_sms: int) -> LowLatencyLayout | NormalLayout:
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
    ring = backend.ring_size(job)
    chunk_tokens = min(max(ring.chunk_tokens, 1), MAX_CHUNK_TOKENS)
    return NormalLayout(
        **vars(sizes),
        num_channels=min(job.options.num_sms, max_sms) // 2,
        chunk_tokens=chunk_tokens,
        num_stages=ring.capacity_tokens // chunk_tokens,
    )
